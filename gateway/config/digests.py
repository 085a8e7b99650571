"""Keys and tokens, which are held and compared as SHA-256 digests."""

import hashlib
import re
from typing import Annotated

from pydantic import (
    PlainValidator,
    ValidationInfo,
)

from gateway.config.slips import key_slip
from gateway.config.values import as_text, surroundings


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def written_digest(text: str) -> bytes | None:
    """Of "sha256:" and a key's hash. None for other text."""
    if text[:7].lower() != "sha256:":
        return None
    if not re.fullmatch("[0-9A-Fa-f]{64}", text[7:]):
        raise ValueError('"sha256:" needs 64 hex digits after it; `gateway key NAME` makes a key')
    return bytes.fromhex(text[7:])


def _key_digest(value: object, info: ValidationInfo) -> bytes:
    if not (text := as_text(value, "sha256:...")):
        raise ValueError("a key cannot be empty")
    if "," not in text and (hashed := written_digest(text)):
        return hashed
    if slip := key_slip(text, surroundings(info).keys_have_scheme):
        raise ValueError(f'{slip} (if callers do send just this, list "sha256:" and its hash)')
    return digest(text)


KeyDigest = Annotated[bytes, PlainValidator(_key_digest)]

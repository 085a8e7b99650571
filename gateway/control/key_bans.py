"""How an operator names a key, and whose key it is."""

import re

from gateway.config.digests import digest, written_digest
from gateway.config.loading import Config
from gateway.config.slips import bare_key
from gateway.config.sources import Source
from gateway.control.change_list import BadChange
from gateway.identity.caller import Client
from gateway.identity.provider import key_id
from gateway.identity.tokens import looks_like_token
from gateway.limiter.bans import hashed_key
from gateway.limiter.limiter import Limiter
from gateway.subjects import HASHED, display

SHORT_HASH = "a short hash cannot be matched with a client, so check that the key is now refused"

_SHORT = re.compile(HASHED + "([0-9a-f]{24})", re.I)
_NOT_A_HASH = f'a hash is "sha256:" and 64 hex digits as in the file, or "{HASHED}" and 24'


def written_hash(text: str) -> bytes | None:
    """A whole hash as the file has it, or its start as `gateway bans` shows it."""
    if short := _SHORT.fullmatch(text):
        return bytes.fromhex(short[1])
    if not re.fullmatch(r"sha256(:.*|-[0-9a-f]+)", text, re.I):
        return None
    try:
        return written_digest(f"sha256:{text[7:]}")
    except ValueError:
        raise BadChange(_NOT_A_HASH) from None


def hash_subject(hashed: bytes) -> str:
    return f"={HASHED}{hashed[:12].hex()}"


def read_key(text: str, config: Config | None = None) -> str:
    """The one key, token or hash in pasted text. The file may show that all of the text is one."""
    if config and (whole := text.strip()):
        has_scheme = (
            " " in whole and Source("header", "authorization") in config.settings.keys.places
        )
        if has_scheme or config.by_key.get(digest(whole)):
            return whole
    if len((key := bare_key(text)).split()) != 1:
        raise BadChange("give one key or token, and nothing else")
    if re.match(r"(?i)(https?|wss?)://", key):
        raise BadChange("that is a URL; give only the key that is in it")
    return key


def as_hash(key: str) -> str:
    """A WHO that stands for the key. A whole hash lets the gateway find its client."""
    if written_hash(key):
        return key
    return display(hashed_key(key)) if looks_like_token(key) else f"sha256:{digest(key).hex()}"


async def client_of(limiter: Limiter, key: str) -> str | None:
    """The name of the client that has this key, or a key with this hash."""
    lookup, tokens = limiter.authenticator.lookup, limiter.authenticator.tokens
    hashed = written_hash(key)
    if listing := limiter.config.by_key.get(hashed or digest(key)):
        return listing[0]
    answer: object = None
    if hashed and lookup:
        ending = f"/{key_id(hashed)}"
        answer = next((c for c in lookup.known_clients() if c.key_subject.endswith(ending)), None)
    elif tokens and looks_like_token(key):
        answer = tokens.recall(key)
    elif lookup:
        answer = await lookup.ask(key)
    return answer.name if isinstance(answer, Client) else None

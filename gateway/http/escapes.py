"""Decodes what a client has escaped, at the same small cost for any input."""

import re
from binascii import a2b_qp

from gateway.http.fields import encode

_ESCAPE = re.compile(rb"%(?=[0-9A-Fa-f]{2})")


def percent_decoded(text: bytes) -> bytes:
    """As `unquote_to_bytes`, which spends half a microsecond on each "%"."""
    if b"%" not in text:
        return text
    # Quoted-printable has the same escapes, with "=" for "%", and a decoder in C.
    return a2b_qp(_ESCAPE.sub(b"=", text.replace(b"=", b"=3D")))


def unquoted(text: str, errors: str = "replace") -> str:
    """As `unquote`, but raw bytes that are not UTF-8 are decoded together with the escaped ones."""
    return percent_decoded(encode(text)).decode(errors=errors) if "%" in text else text


def as_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:  # as Django and Tomcat read it
        return value.decode("latin-1")

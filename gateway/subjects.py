"""Subjects: whose bucket a charge goes to, as text that is safe in a store key or a log.

An address stands as it is, a client's name follows "@", one of its keys follows that and "/", and
any other value follows "=". The parts of a compound subject are joined by "|". So no outside text
can pose as another kind.
"""

import hashlib
import re
from urllib.parse import quote, unquote

GLOBAL = "global"
HASHED = "sha256-"

_PLAIN = re.compile(r"[\w.@-]*", re.ASCII)
_LONGEST_VALUE = 64
_SECRET_NAME = re.compile("key|token|secret|auth|cookie|session|passw|signature")


def _escape(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else quote(text, "@", errors="surrogatepass")


def client_subject(name: str) -> str:
    return "@" + _escape(name)


def key_subject(client: str, key_id: str) -> str:
    """`client` is the subject of the key's client."""
    return f"{client}/{_escape(key_id)}"


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def value_subject(value: str, secret: bool = False) -> str:
    if secret or len(value) > _LONGEST_VALUE:
        return f"={HASHED}" + hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:24]
    return "=" + _escape(value)


def claim_subject(claim: str, value: str) -> str:
    return value_subject(value, looks_secret(claim.lower()))


def display(subject: str) -> str:
    """The subject as people know it, with anything unprintable still escaped."""
    parts = [part[1:] if part[:1] in "@=" else part for part in subject.split("|")]
    return "|".join(unquote(part) if unquote(part).isprintable() else part for part in parts)

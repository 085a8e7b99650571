"""The signed cookie that makes a browser a visitor. Nothing about one is stored.

Its value is ID.TIME.HASH.SIGNATURE, where HASH stands for the address that it was issued to.
"""

import hmac
import secrets
from collections.abc import Callable
from hashlib import blake2b
from time import time

from multidict import istr

from gateway.addresses import Address
from gateway.config.visitors import Visitors
from gateway.http.fields import encode
from gateway.http.request import RequestInfo
from gateway.identity.caller import Visitor
from policies.cache import BoundedCache

NAME = "gateway-visitor"

_COOKIE = istr("Cookie")
_PREFIX = f"{NAME}="
_PREFIX_BYTES = _PREFIX.encode()
# A browser sends one for each Domain that has set it.
_MOST_CHECKED = 4
_REMEMBERED = 16_384


def _mac(key: bytes, text: str) -> str:
    """Keyed BLAKE2 is a MAC by itself (RFC 7693), and much quicker to set up than HMAC."""
    return blake2b(encode(text), key=key, digest_size=16).hexdigest()


class VisitorCookies:
    def __init__(self, settings: Visitors, clock: Callable[[], float] = time) -> None:
        self._keys = [blake2b(encode(secret)).digest() for secret in settings.secret]
        self._lifetime = int(settings.lifetime)
        self._clock = clock
        self._verified: BoundedCache[str, Visitor | None] = BoundedCache(_REMEMBERED, self._verify)
        self._hashes: BoundedCache[str, str] = BoundedCache(_REMEMBERED, self._hash)

    def read(self, request: RequestInfo) -> Visitor | None:
        lines = request.headers.getall(_COOKIE, None)
        if lines:
            for rest in ";".join(lines).split(_PREFIX, _MOST_CHECKED)[1:]:
                visitor = self._verified[rest.partition(";")[0]]
                if visitor and self.age(visitor) < self._lifetime:
                    return visitor
        return None

    def _verify(self, value: str) -> Visitor | None:
        signed, _, signature = value.strip().rpartition(".")
        for key in self._keys:
            if hmac.compare_digest(encode(signature), encode(_mac(key, f"cookie {signed}"))):
                name, issued, address_hash = signed.split(".")
                return Visitor(name, int(issued), address_hash)
        return None

    def age(self, visitor: Visitor) -> float:
        """In seconds."""
        return self._clock() - visitor.issued / 1000

    def address_hash(self, address: Address) -> str:
        """As in a cookie that is issued to it."""
        return self._hashes[address.subject]

    def _hash(self, subject: str) -> str:
        return _mac(self._keys[0], f"address {subject}")[:16]

    def issue(self, address: Address, secure: bool) -> str:
        """The value of a Set-Cookie field."""
        now_ms = int(self._clock() * 1000)
        signed = f"{secrets.token_hex(8)}.{now_ms}.{self.address_hash(address)}"
        signature = _mac(self._keys[0], f"cookie {signed}")
        attributes = f"Max-Age={self._lifetime}; Path=/; HttpOnly; SameSite=Lax"
        return f"{_PREFIX}{signed}.{signature}; {attributes}{'; Secure' * secure}"


def without_cookie(head: bytes) -> bytes:
    """A request's head, less our cookie, whether or not that is valid."""
    parts: list[bytes] = []
    done = 0
    at = head.find(_PREFIX_BYTES)
    while at >= 0:
        start, end = head.rfind(b"\r\n", 0, at), head.index(b"\r\n", at)
        if start >= 0 and head[start + 2 : start + 9].lower() == b"cookie:":
            cookies = head[start + 9 : end].split(b";")
            kept = b";".join([c for c in cookies if not c.lstrip().startswith(_PREFIX_BYTES)])
            parts.append(head[done : start + 9] + kept if kept.strip() else head[done:start])
            done = end
        at = head.find(_PREFIX_BYTES, end)
    return b"".join(parts) + head[done:] if parts else head

"""What the engine knows of a request."""

from typing import NamedTuple
from urllib.parse import quote

from multidict import CIMultiDict, CIMultiDictProxy

from gateway.engine.addresses import Address
from gateway.engine.subjects import client_subject

Headers = CIMultiDictProxy[str]
NO_HEADERS: Headers = CIMultiDictProxy(CIMultiDict())

_VISIBLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")


class Client:
    __slots__ = ("billing_day", "fields", "name", "subject", "tier")

    def __init__(self, name: str, tier: str, billing_day: int = 1) -> None:
        self.name = name
        self.tier = tier
        self.billing_day = billing_day
        self.subject = client_subject(name)
        # Quoting is slow, and a name that its subject did not have to escape needs none.
        if self.subject[1:] != name or not (tier.isascii() and tier.isalnum()):
            name, tier = (quote(text, _VISIBLE, errors="replace") for text in (name, tier))
        self.fields = f"X-Gateway-Client: {name}\r\nX-Gateway-Tier: {tier}\r\n".encode()


class Objection(NamedTuple):
    """A reason, other than a limit, for the gateway to answer a request itself."""

    status: int
    error: str
    message: str
    retry_after: int = 0  # microseconds


class Visit:
    __slots__ = (
        *("method", "path", "query", "host", "headers", "address"),
        *("client", "objection", "unconfirmed", "key_unchecked"),
    )

    def __init__(
        self, method: str, target: str, host: str, headers: Headers, peer: Address
    ) -> None:
        self.method = method
        self.path, _, self.query = target.partition("?")
        self.host = host
        self.headers = headers
        self.address = peer
        self.client: Client | None = None
        self.objection: Objection | None = None
        self.unconfirmed: tuple[str, ...] = ()  # keys about which a service has yet to be asked
        self.key_unchecked = False  # that service could not say

    @property
    def is_preflight(self) -> bool:
        headers = self.headers
        return (
            self.method == "OPTIONS"
            and "Origin" in headers
            and "Access-Control-Request-Method" in headers
            and "Transfer-Encoding" not in headers
            and not headers.get("Content-Length", "").strip("0")
        )

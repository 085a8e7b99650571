"""A request, with who it is from."""

from urllib.parse import quote

from gateway.addresses import Address
from gateway.http.errors import ErrorReply
from gateway.http.request import RequestInfo
from gateway.subjects import client_subject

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
        self.fields = f"X-Gateway-Client: {name}\r\nX-Gateway-Tier: {tier}\r\n"  # for upstreams


class Caller:
    """Filled in as the request is identified. Its one subclass is the limiter's Decision."""

    __slots__ = ("address", "client", "error", "key_unchecked", "request", "unresolved")

    request: RequestInfo
    address: Address
    client: Client | None
    error: ErrorReply | None
    unresolved: tuple[str, ...]  # keys about which a provider has yet to be asked
    key_unchecked: bool  # that provider could not say

    @property
    def subject(self) -> str:
        return (self.client or self.address).subject

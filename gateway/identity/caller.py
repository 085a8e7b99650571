"""A request, with who it is from."""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from gateway.addresses import Address
from gateway.config.limits import OwnNumbers
from gateway.http.body import NO_BODY, Body
from gateway.http.errors import ErrorReply
from gateway.http.request import RequestInfo
from gateway.subjects import client_subject, key_subject

_VISIBLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
_NO_CLAIMS: Mapping[str, str] = {}


class Terms(NamedTuple):
    """What a client's limits depend on, besides its tier."""

    billing_day: int = 1
    verified: bool = False  # it is listed, or a token or the lookup service named it
    own_numbers: OwnNumbers = ()
    granted: tuple[tuple[str, int], ...] = ()  # by limit, the part of those that grants added


class Client:
    __slots__ = (
        "billing_day",
        "claims",
        "fields",
        "key_subject",
        "name",
        "subject",
        "terms",
        "tier",
    )

    def __init__(
        self,
        name: str,
        tier: str,
        billing_day: int = 1,
        verified: bool = True,
        own_numbers: OwnNumbers = (),
    ) -> None:
        self.name = name
        self.tier = tier
        self.billing_day = billing_day
        self.terms = Terms(billing_day, verified, own_numbers)
        # These two are set on a caller's `credential`.
        self.key_subject = ""
        self.claims: Mapping[str, str] = _NO_CLAIMS  # only those that the file counts by
        self.subject = client_subject(name)
        # Quoting is slow, and a name that its subject did not have to escape needs none.
        if self.subject[1:] != name or not (tier.isascii() and tier.isalnum()):
            name, tier = (quote(text, _VISIBLE, errors="replace") for text in (name, tier))
        self.fields = f"X-Gateway-Client: {name}\r\nX-Gateway-Tier: {tier}\r\n"  # for upstreams

    def set_key_id(self, key_id: str) -> None:
        self.key_subject = key_subject(self.subject, key_id)


class Visitor:
    """A browser with our signed cookie."""

    def __init__(self, id: str, issued: int, address_hash: str) -> None:
        self.id = id
        self.issued = issued  # milliseconds since 1970
        self.address_hash = address_hash  # of the address that it was issued to


class Caller:
    """Only the Authenticator writes to one, and only before handing it on."""

    def __init__(
        self, request: RequestInfo, address: Address, client: Client | None = None
    ) -> None:
        self.request = request
        self.address = address
        self.body: Body | None = NO_BODY if request.body_length == 0 else None  # None while unread
        self.client = client
        self.credential = client  # the client as this request's key or token names it
        self.error: ErrorReply | None = None  # about its keys
        self.unresolved: tuple[str, ...] = ()  # keys about which a provider has yet to be asked
        self.key_unchecked = False  # that provider could not say
        self.token_rejected = False
        self.visitor: Visitor | None = None

    @property
    def has_key(self) -> bool:
        """A verified key or token."""
        return self.client is not None and self.client.terms.verified

    @property
    def subject(self) -> str:
        return self.client.subject if self.client else self.address.subject

    def with_body(self, body: Body | None) -> "Caller":
        caller = Caller(self.request, self.address, self.client)
        caller.body, caller.credential, caller.error = body, self.credential, self.error
        caller.unresolved, caller.key_unchecked = self.unresolved, self.key_unchecked
        caller.token_rejected, caller.visitor = self.token_rejected, self.visitor
        return caller

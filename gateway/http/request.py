"""A request's head, and where it came from."""

from typing import Final, TypeAlias

from multidict import CIMultiDict, CIMultiDictProxy, istr

from gateway.addresses import Address
from gateway.http.fields import HOP_BY_HOP, connection_options, encode
from policies.cache import BoundedCache

Headers: TypeAlias = CIMultiDictProxy[str]
NO_HEADERS: Final[Headers] = CIMultiDictProxy(CIMultiDict())

_CONNECTION: Final = istr("Connection")
# These are read here, and then dropped or written afresh, whether or not Connection names them.
_FOR_THIS_HOP: Final = {
    *map(str.encode, HOP_BY_HOP),
    b"close",
    b"expect",
    b"host",
    b"x-forwarded-for",
}
_NAMED: Final = BoundedCache[str, set[bytes]](
    256, lambda options: connection_options(encode(options)) - _FOR_THIS_HOP
)


class RequestInfo:
    """It never changes.

    It lacks the fields that Connection names. The origin never gets those, so nothing may be
    decided on them.

    Text that was not UTF-8 is held with surrogate escapes, so it is forwarded as it came.
    """

    def __init__(
        self,
        method: str,
        target: str,
        path: str,
        query: str,
        host: str,
        headers: Headers,
        peer: Address,
        trusted: bool,
        secure: bool,
        head: bytes,
        http11: bool,
        keep_alive: bool,
        body_length: int | None,
        wants_websocket: bool,
    ) -> None:
        self.method: Final = method
        self.target: Final = target  # the path and the query
        self.path: Final = path
        self.query: Final = query
        self.host: Final = host
        self.headers: Final = headers
        self.peer: Final = peer
        self.trusted: Final = trusted  # whether the peer is one of trusted_proxies
        self.secure: Final = secure
        self.head: Final = head
        self.http11: Final = http11
        self.keep_alive: Final = keep_alive  # as the client wishes
        self.body_length: Final = body_length  # None if it comes in chunks
        self.wants_websocket: Final = wants_websocket

    @property
    def is_preflight(self) -> bool:
        return (
            self.method == "OPTIONS"
            and "Origin" in self.headers
            and "Access-Control-Request-Method" in self.headers
            and self.body_length == 0
        )


def named_by_connection(headers: Headers) -> set[bytes] | None:
    options = headers.getall(_CONNECTION, None)
    return _NAMED[",".join(options)] if options else None


def without_headers(headers: Headers, names: set[bytes]) -> Headers:
    kept = ((name, value) for name, value in headers.items() if encode(name.lower()) not in names)
    return CIMultiDictProxy(CIMultiDict(kept))


def describe_request(
    method: str, target: str, host: str, headers: Headers, peer: Address, trusted: bool = False
) -> RequestInfo:
    """One that came on no connection: from a log, or the command line."""
    path, _, query = target.partition("?")
    declared = headers.get("Content-Length", "").lstrip("0")[:20]
    length = int(declared) if declared.isdecimal() else 0
    upgrades = False
    if _CONNECTION in headers:
        headers = without_headers(headers, named_by_connection(headers) or set())
        asked = "upgrade" in headers[_CONNECTION].lower() and not length
        upgrades = asked and headers.get("Upgrade", "").lower() == "websocket"
    return RequestInfo(
        method,
        target,
        path,
        query,
        host,
        headers,
        peer,
        trusted,
        False,
        b"",
        True,
        True,
        length,
        upgrades,
    )

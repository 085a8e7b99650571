"""A request's head, and where it came from."""

from dataclasses import dataclass
from typing import Final

from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import Address

Headers = CIMultiDictProxy[str]
NO_HEADERS: Headers = CIMultiDictProxy(CIMultiDict())


@dataclass(slots=True, eq=False)
class RequestInfo:
    """It never changes. mypy holds that, since `frozen` would cost each request 2 µs.

    Text that was not UTF-8 is held with surrogate escapes, so it is forwarded as it came.
    """

    method: Final[str]
    target: Final[str]  # the path and the query
    path: Final[str]
    query: Final[str]
    host: Final[str]
    headers: Final[Headers]
    peer: Final[Address]
    trusted: Final[bool]  # whether the peer is one of trusted_proxies
    secure: Final[bool]
    head: Final[bytes]  # as it came
    http11: Final[bool]
    keep_alive: Final[bool]  # as the client wishes
    body_length: Final[int | None]  # None if it comes in chunks
    wants_websocket: Final[bool]

    @property
    def is_preflight(self) -> bool:
        return (
            self.method == "OPTIONS"
            and "Origin" in self.headers
            and "Access-Control-Request-Method" in self.headers
            and self.body_length == 0
        )


def describe_request(
    method: str, target: str, host: str, headers: Headers, peer: Address, trusted: bool = False
) -> RequestInfo:
    """One that came on no connection: from a log, or the command line."""
    path, _, query = target.partition("?")
    declared = headers.get("Content-Length", "").lstrip("0")[:20]
    length = int(declared) if declared.isdecimal() else 0
    unknown = False, b"", True, True
    return RequestInfo(
        method, target, path, query, host, headers, peer, trusted, *unknown, length, False
    )

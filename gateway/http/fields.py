"""Rules about header fields that hold in both directions."""

import time
from email.utils import formatdate
from typing import Final

from policies.cache import BoundedCache

MAX_HEAD: Final = 64 * 1024

# RFC 9110 section 7.6.1; and Trailer, since trailers are dropped.
HOP_BY_HOP: Final = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# What origins and frameworks take as a proxy's word for the client, besides X-Forwarded-*.
_FORWARDING: Final = {"forwarded", "x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip"}
UPGRADE: Final = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
CHUNKED: Final = b"Transfer-Encoding: chunked\r\n"

_DATES: Final = BoundedCache[int, bytes](
    2, lambda second: b"Date: %b\r\n" % formatdate(second, usegmt=True).encode()
)


def date_field() -> bytes:
    return _DATES[int(time.time())]


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def is_forwarding(name: str) -> bool:
    """Whether only a trusted proxy may send this field. Its name is in lower case."""
    return name in _FORWARDING or name.startswith("x-forwarded-")


def connection_options(value: bytes) -> set[bytes]:
    """The hop-by-hop fields that it names.

    Never Content-Length: without it, the upstream would read the body as a new request.
    """
    return {token.strip() for token in value.lower().split(b",")} - {b"content-length", b""}


def without_fields(head: bytes, names: set[bytes]) -> bytes:
    start, *lines = head.split(b"\r\n")
    return b"\r\n".join([start, *(x for x in lines if x.partition(b":")[0].lower() not in names)])


def host_name(host: str) -> str:
    """Without its port, final dot or capitals."""
    name = host[: host.find("]") + 1] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")

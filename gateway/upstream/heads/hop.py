"""What belongs to one hop only, in either direction."""

from collections.abc import Iterable

from aiohttp.hdrs import CONNECTION

from gateway.engine.visit import Headers

RawHeaders = Iterable[tuple[bytes, bytes]]

# RFC 9110 section 7.6.1; and Trailer, since trailers are dropped.
HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
USUAL_CONNECTION = (["keep-alive"], ["close"], ["Keep-Alive"], ())
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def without_named(raw: RawHeaders, headers: Headers) -> RawHeaders:
    """Drop the fields that Connection names. Never the length: the body would be a new request."""
    named = {
        token.strip() for token in encode(",".join(headers.getall(CONNECTION))).lower().split(b",")
    }
    named.discard(b"content-length")
    return [field for field in raw if field[0].lower() not in named]

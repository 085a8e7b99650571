"""What belongs to one hop only, in either direction."""

from collections.abc import Iterable

from aiohttp.hdrs import CONNECTION
from aiohttp.http import RawRequestMessage, RawResponseMessage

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
_USUAL_CONNECTION = (["keep-alive"], ["close"], ["Keep-Alive"], ())
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def without_named(message: RawRequestMessage | RawResponseMessage) -> Iterable[tuple[bytes, bytes]]:
    """Drop the fields that Connection names. Never the length: the body would be a new request."""
    values = message.headers.getall(CONNECTION, ())
    if values in _USUAL_CONNECTION:
        return message.raw_headers
    named = {token.strip() for token in encode(",".join(values)).lower().split(b",")}
    named.discard(b"content-length")
    return [field for field in message.raw_headers if field[0].lower() not in named]

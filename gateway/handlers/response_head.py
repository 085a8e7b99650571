"""The head that goes back to the client."""

from gateway.downstream.connection import ClientConnection
from gateway.handlers.limit_fields import merge_limits
from gateway.http.fields import CHUNKED, UPGRADE, date_field
from gateway.http.request import RequestInfo
from gateway.upstream.response_head import ResponseHead


def response_head(
    client: ClientConnection,
    request: RequestInfo,
    head: ResponseHead,
    fields: bytes,
    prefixed: bool,
) -> tuple[bytes, bool]:
    """The head with our `fields`, and whether the body that follows must be sent in chunks.

    `prefixed` says that those may include the X-RateLimit ones.
    """
    if head.ratelimit or prefixed:
        fields = merge_limits(fields, head)
    if b"\nDate:" not in head.lines and head.get("Date") is None:
        fields += date_field()
    chunked, delimited = False, True
    if head.length is None and head.status not in (204, 304) and request.method != "HEAD":
        chunked = delimited = request.http11
        fields += CHUNKED if chunked else b""
    parts = b"HTTP/1.1", head.lines, fields, client.begin_response(delimited), b"\r\n"
    return b"".join(parts), chunked


def interim_head(head: ResponseHead, fields: bytes = b"") -> bytes:
    """For a 1xx, the 101 that opens a tunnel included."""
    fields = merge_limits(fields, head) + (UPGRADE if head.status == 101 else b"")
    return b"HTTP/1.1%b%b\r\n" % (head.lines, fields)

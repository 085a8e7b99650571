"""Reads one whole request head.

aiohttp parses the fields. The request line is read here, since aiohttp refuses methods and targets
that nginx forwards. So is the body's length, which the connection follows by itself.
"""

import re
from typing import Any, Final, cast

from aiohttp.hdrs import CONTENT_LENGTH, HOST, TRANSFER_ENCODING
from aiohttp.http import HttpProcessingError, HttpRequestParser, RawRequestMessage
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import Address
from gateway.http.errors import ClientError
from gateway.http.fields import MAX_HEAD, without_fields
from gateway.http.request import Headers, RequestInfo, named_by_connection, without_headers
from policies.cache import BoundedCache

MAX_LINE: Final = 32 * 1024
MAX_FIELDS: Final = 256

# A method in lower case is refused: Django would read "post" as POST, past a limit on POST.
METHOD: Final = "[A-Z][A-Z_-]{0,31}"
_IS_METHOD: Final = BoundedCache[str, bool](64, lambda name: bool(re.fullmatch(METHOD, name)))
_CONTROL: Final = re.compile(r"[\0-\x1f\x7f]")
_VERSION: Final = re.compile(r"HTTP/\d\.\d", re.ASCII)
_REQUEST_START: Final = re.compile(rb"\Z|%b(?: |\Z)" % METHOD.encode())
_BARE_NEWLINE: Final = re.compile(rb"\n(?<!\r\n)")
_ABSOLUTE: Final = re.compile(r"https?://([^/?#]+)/?(.*)", re.IGNORECASE)
_HOST: Final = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.~%!$&'()*+;=-]*)(:[0-9]{0,5})?", re.ASCII)
HOST_IS_VALID: Final = BoundedCache[str, bool](4096, lambda host: bool(_HOST.fullmatch(host)))
# The fields that aiohttp accepts only once, and that say nothing of framing or routing.
_REPEATABLE: Final = re.compile(
    rb"\n(?=(?:content-(?:location|range|type)|etag|max-forwards|server|user-agent):)", re.I
)
# In place of the request line, for HTTP/1.0 and 1.1. These cost aiohttp least.
_PLAIN_LINES: Final = (b"OPTIONS * HTTP/1.0", b"OPTIONS * HTTP/1.1")
_MALFORMED: Final = "this is not valid HTTP/1.1"

_idle_parsers: Final[list[HttpRequestParser]] = []


def _too_large() -> ClientError:
    return ClientError("the headers may have at most 64 KiB, 256 fields and 32 KiB a line", 431)


def check_unfinished(start: bytes, checked: int) -> None:
    """Refuse at once what cannot become a head. Its first `checked` bytes have passed before."""
    if not _REQUEST_START.match(start) or _BARE_NEWLINE.search(start, checked):
        raise ClientError(_MALFORMED)
    if len(start) >= MAX_HEAD:
        raise _too_large()


def parse_head(
    head: bytes, peer: Address, trusted: bool, secure: bool, client_ip_header: str = ""
) -> RequestInfo:
    """Raises ClientError."""
    line = head[: head.find(b"\r\n")]
    parts = line.decode("utf-8", "surrogateescape").split(" ")
    if len(parts) != 3:
        raise ClientError(_MALFORMED)
    method, target, version = parts
    http11 = version == "HTTP/1.1"
    target_is_valid = target.isprintable() or not _CONTROL.search(target)  # the first is quicker
    if not (
        _IS_METHOD[method]
        and target
        and target_is_valid
        and (http11 or _VERSION.fullmatch(version))
    ):
        raise ClientError(_MALFORMED)
    if len(head) > MAX_LINE and max(map(len, head.split(b"\r\n"))) > MAX_LINE:
        raise _too_large()
    if not http11 and version != "HTTP/1.0":
        raise ClientError("speak HTTP/1.1", 505)
    plain = head.replace(line, _PLAIN_LINES[http11], 1)
    try:
        message = _parse(plain)
        headers = message.headers
    except HttpProcessingError:
        message, headers = _parse_repeated_fields(plain)
    if named := named_by_connection(headers):
        # Through a proxy that passes Connection on, a client could otherwise hide its address.
        named = named - {client_ip_header.lower().encode()}
        head, headers = without_fields(head, named), without_headers(headers, named)

    host = headers.get(HOST, "")
    if method == "CONNECT":
        raise ClientError("this is not a forward proxy")
    if target[0] != "/" and (target, method) != ("*", "OPTIONS"):
        absolute = _ABSOLUTE.fullmatch(target)
        if not absolute:
            raise ClientError("the target is neither a path nor an http URL")
        host, target = absolute[1], "/" + absolute[2]
    if not HOST_IS_VALID[host]:
        raise ClientError("the Host header is not a valid host")
    has_body = CONTENT_LENGTH in headers or TRANSFER_ENCODING in headers
    length = _body_length(headers, http11) if has_body else 0
    path, _, query = target.partition("?")
    return RequestInfo(
        method,
        target,
        path,
        query,
        host,
        headers,
        peer,
        trusted,
        secure,
        head,
        http11,
        not message.should_close,
        length,
        message.upgrade and http11 and length == 0 and headers["Upgrade"].lower() == "websocket",
    )


def _parse(head: bytes) -> RawRequestMessage:
    # A parser sees only whole heads, so nothing can pass from one request to the next.
    parser = _idle_parsers.pop() if _idle_parsers else _new_parser()
    messages = parser.feed_data(head)[0]
    if not messages:
        raise ClientError(_MALFORMED)
    message = messages[0][0]
    if not (message.should_close or message.upgrade):  # after those, as after an error, it stops
        _idle_parsers.append(parser)
    return message


def _new_parser() -> HttpRequestParser:
    unused = cast(Any, None)  # with no body to read, it needs neither a protocol nor a loop
    return HttpRequestParser(
        unused,
        unused,
        0,
        max_headers=MAX_FIELDS,
        max_field_size=MAX_LINE,
        response_with_body=False,
        auto_decompress=False,
    )


def _parse_repeated_fields(head: bytes) -> tuple[RawRequestMessage, Headers]:
    """For a head that aiohttp refused. It may only have a harmless field twice."""
    names = [line.partition(b":")[0] for line in head.split(b"\r\n")[1:-2]]
    if len(names) > MAX_FIELDS:
        raise _too_large()
    lowered = [name.lower() for name in names]
    for field in ("Host", "Content-Length", "Transfer-Encoding"):
        if lowered.count(field.lower().encode()) > 1:
            raise ClientError(f"send {field} only once")
    try:
        message = _parse(_REPEATABLE.sub(b"\nrepeatable-", head))
    except HttpProcessingError:  # whose text quotes the client's bytes, which may hold a key
        raise ClientError(_MALFORMED) from None
    headers = CIMultiDict(zip(map(bytes.decode, names), message.headers.values(), strict=True))
    return message, CIMultiDictProxy(headers)


def _body_length(headers: Headers, http11: bool) -> int | None:
    """RFC 9112, section 6.3, with every doubtful case refused."""
    if TRANSFER_ENCODING not in headers:
        declared = headers[CONTENT_LENGTH]
        if not (declared.isascii() and declared.isdecimal() and len(declared) < 19):
            raise ClientError("Content-Length is not a valid length")
        return int(declared)
    codings = headers[TRANSFER_ENCODING].lower()
    if CONTENT_LENGTH in headers:
        raise ClientError("send Content-Length or Transfer-Encoding, not both")
    if not http11:
        raise ClientError("HTTP/1.0 has no Transfer-Encoding")
    if codings != "chunked":
        status = 501 if codings.rpartition(",")[2].strip() == "chunked" else 400
        raise ClientError("the only Transfer-Encoding understood is chunked", status)
    return None

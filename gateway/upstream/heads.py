"""Writes the head that goes on, in each direction, from the bytes of the one that came."""

import re
from collections.abc import Iterable

from aiohttp.hdrs import CONNECTION
from aiohttp.http import RawResponseMessage

from gateway.config.schema import Upstream
from gateway.config.values import Endpoint
from gateway.engine.visit import Headers
from gateway.memo import Memo
from gateway.server.answers import date_field
from gateway.server.request import Request

RawHeaders = Iterable[tuple[bytes, bytes]]

# RFC 9110 section 7.6.1; and Trailer, since trailers are dropped.
_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
_OURS = {b"host", b"expect", b"x-gateway-client", b"x-gateway-tier", b"x-forwarded-for"}
# What origins and frameworks take as a proxy's word for the client, besides X-Forwarded-*.
_FORWARDING = {b"forwarded", b"x-real-ip", b"x-client-ip", b"true-client-ip", b"cf-connecting-ip"}
_USUAL_CONNECTION = (["keep-alive"], ["close"], ["Keep-Alive"], ())
_UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _without_named(raw: RawHeaders, headers: Headers) -> RawHeaders:
    """Drop the fields that Connection names. Never the length: the body would be a new request."""
    named = {
        token.strip() for token in _encode(",".join(headers.getall(CONNECTION))).lower().split(b",")
    }
    named.discard(b"content-length")
    return [field for field in raw if field[0].lower() not in named]


def _host_of(endpoint: Endpoint) -> str:
    default_port = ":443" if endpoint.tls else ":80"
    return "localhost" if endpoint.path else str(endpoint).removesuffix(default_port)


def _added_fields(settings: Upstream) -> bytes:
    added = {name: value for name, value in settings.set_headers.items() if name.lower() != "host"}
    return _encode("".join(f"{name}: {value}\r\n" for name, value in added.items() if value))


def _fixed_host(settings: Upstream) -> str:
    return next((v for name, v in settings.set_headers.items() if name.lower() == "host"), "")


def probe_head(settings: Upstream, endpoint: Endpoint) -> bytes:
    host = _fixed_host(settings) or _host_of(endpoint)
    start = f"GET {settings.health_path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n"
    return _encode(start) + _added_fields(settings) + b"\r\n"


def wants_websocket(request: Request) -> bool:
    return (
        request.message.upgrade
        and request.http11
        and request.body.at_eof()
        and request.headers.get("Upgrade", "").lower() == "websocket"
    )


class RequestHeads:
    def __init__(self, settings: Upstream, client_ip_header: str, counted: set[str]) -> None:
        """`counted` are the headers that name a client or a limit's subject."""
        self._counted = {name.encode() for name in counted}
        self._replaced = {name.lower().encode() for name in settings.set_headers}
        self._added = _added_fields(settings)
        self._fixed_host = _fixed_host(settings)
        self._preserve_host = settings.preserve_host and not self._fixed_host
        self._forwarding = {*_FORWARDING, client_ip_header.lower().encode()}
        self._passes = {
            trusted: Memo[bytes, bool](lambda name, t=trusted: self._may_pass(name, t))  # type: ignore[misc]
            for trusted in (False, True)
        }

    def _may_pass(self, name: bytes, trusted: bool) -> bool:
        name = name.lower()
        # CGI and WSGI read X_Gateway_Client as X-Gateway-Client.
        alias = name.replace(b"_", b"-")
        if name in self._replaced or alias in self._replaced:
            return False
        if alias in _HOP_BY_HOP or alias in _OURS:
            return False
        if name not in self._counted and any(alias == n.replace(b"_", b"-") for n in self._counted):
            return False
        if alias in self._forwarding or alias.startswith(b"x-forwarded-"):
            return trusted and name == alias
        return True

    def build(self, request: Request, endpoint: Endpoint, strip: str, uncompressed: bool) -> bytes:
        message, headers, connection = request.message, request.headers, request.connection
        raw: RawHeaders = message.raw_headers
        if headers.getall(CONNECTION, ()) not in _USUAL_CONNECTION:
            raw = _without_named(raw, headers)
        ours = self._added
        if uncompressed:
            raw = [field for field in raw if field[0].lower() != b"accept-encoding"]
            ours += b"Accept-Encoding: identity\r\n"
        if message.chunked:
            ours += b"Transfer-Encoding: chunked\r\n"
        elif message.upgrade and wants_websocket(request):
            ours += _UPGRADE
        target = request.target
        if strip:
            target = "/" + target[len(strip) :].removeprefix("/")
        host = request.host
        if not (self._preserve_host and host):
            host = self._fixed_host or _host_of(endpoint)

        lines = [
            f"{request.method} {target} HTTP/1.1\r\nHost: {host}".encode(errors="surrogateescape")
        ]
        passes = self._passes[connection.trusted]
        for field in raw:
            if passes[field[0]]:
                lines.append(b": ".join(field))
        gateway = self._forwarding_fields(request)
        if request.client:
            gateway += request.client.fields
        if self._replaced:
            gateway = self._unless_replaced(gateway)
        lines.append(gateway + ours + b"\r\n")
        return b"\r\n".join(lines)

    def _forwarding_fields(self, request: Request) -> bytes:
        connection, headers = request.connection, request.headers
        cached = connection.forwarding_fields
        if cached and cached[0] == request.host and request.http11:
            return cached[1]
        earlier = headers.getall("X-Forwarded-For", ()) if connection.trusted else ()
        text = f"X-Forwarded-For: {', '.join([*earlier, connection.peer.text])}\r\n"
        if not (connection.trusted and "X-Forwarded-Proto" in headers):
            text += f"X-Forwarded-Proto: {'https' if connection.secure else 'http'}\r\n"
        if request.host and not (connection.trusted and "X-Forwarded-Host" in headers):
            text += f"X-Forwarded-Host: {request.host}\r\n"
        fields = _encode(f"{text}Via: {'1.1' if request.http11 else '1.0'} gateway\r\n")
        if not connection.trusted and request.http11:
            connection.forwarding_fields = request.host, fields
        return fields

    def _unless_replaced(self, fields: bytes) -> bytes:
        lines = fields.splitlines(keepends=True)
        return b"".join(x for x in lines if x.partition(b":")[0].lower() not in self._replaced)


_PLAIN, _DROPPED, _DATE, _LENGTH, _LIMIT, _MISSHAPEN = range(6)
_OLD_FIELDS = (b"ratelimit-limit", b"ratelimit-remaining", b"ratelimit-reset")
_LIST_FIELDS = (b"ratelimit", b"ratelimit-policy")
# Drafts before 8 had other shapes, and one such member would spoil the whole list.
_LIST_MEMBER = re.compile(rb'"|[A-Za-z][\w.-]*(;|,|$)')


def _kind(name: bytes) -> int:
    name = name.lower()
    if name != name.strip():
        return _MISSHAPEN
    if name in _HOP_BY_HOP:
        return _DROPPED
    if name in _OLD_FIELDS or name in _LIST_FIELDS:
        return _LIMIT
    return {b"date": _DATE, b"content-length": _LENGTH}.get(name, _PLAIN)


_KINDS = Memo(_kind)
_STATUS_LINES = Memo[tuple[int, str], bytes](
    lambda s: _encode(f"HTTP/1.1 {s[0]} {s[1][:200]}"), 256
)


def response_head(
    request: Request, message: RawResponseMessage, our_fields: bytes
) -> tuple[bytes, bool]:
    """The head, and whether the body that follows it must be sent in chunks."""
    raw: RawHeaders = message.raw_headers
    if message.headers.getall(CONNECTION, ()) not in _USUAL_CONNECTION:
        raw = _without_named(raw, message.headers)
    status = message.code
    lines = [_STATUS_LINES[status, message.reason]]
    dated = sized = False
    theirs = []
    for field in raw:
        kind = _KINDS[field[0]]
        if kind:
            if kind == _MISSHAPEN:  # RFC 9112 section 5.1: a proxy removes the space
                field = field[0].strip(), field[1]
                kind = _KINDS[field[0]]
            if kind == _DATE:
                dated = True
            elif kind == _LENGTH:
                sized = True
                if status == 204:
                    continue
            elif kind == _DROPPED:
                continue
            elif kind == _LIMIT:
                theirs.append(field)
                continue
        lines.append(b": ".join(field))
    if theirs:
        our_fields = _merge_limits(our_fields, theirs)
    if not dated:
        our_fields += date_field()
    chunked = False
    if status < 200:
        our_fields += _UPGRADE if status == 101 else b""
    elif sized or status in (204, 304) or request.method == "HEAD":
        our_fields += request.begin_response(status)
    else:
        chunked = request.http11
        our_fields += request.begin_response(status, delimited=chunked)
        our_fields += b"Transfer-Encoding: chunked\r\n" if chunked else b""
    lines.append(our_fields + b"\r\n")
    return b"\r\n".join(lines), chunked


def _merge_limits(our_fields: bytes, theirs: list[tuple[bytes, bytes]]) -> bytes:
    """The tighter side's three fields stand. In the lists, the upstream's members follow ours."""
    ours = [tuple(line.split(b": ", 1)) for line in our_fields.splitlines()]
    merged: list[tuple[bytes, ...]] = [*ours, *theirs]
    if our_fields.startswith(b"RateLimit-Limit"):
        their_three = [field for field in theirs if field[0].lower() in _OLD_FIELDS]
        merged = [*(their_three if _tightness(their_three) < _tightness(ours) else ours[:3])]
        for name, value in ours[3:]:
            members = [v for n, v in theirs if n.lower() == name.lower() and _LIST_MEMBER.match(v)]
            merged.append((name, b", ".join([value, *members])))
    return b"".join(b": ".join(field) + b"\r\n" for field in merged)


def _tightness(fields: Iterable[tuple[bytes, ...]]) -> tuple[float, float]:
    """Lower is tighter: fewer left, then longer until there are more."""
    numbers = {n.lower(): int(v) for n, v in fields if v.isdigit() and len(v) < 19}
    return numbers.get(b"ratelimit-remaining", float("inf")), -numbers.get(b"ratelimit-reset", 0)

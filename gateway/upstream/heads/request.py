"""The head that goes to an upstream."""

from functools import partial

from gateway.config.schema import Upstream
from gateway.config.values import Endpoint
from gateway.memo import Memo
from gateway.server.request import Request
from gateway.upstream.heads.hop import HOP_BY_HOP, UPGRADE, encode, without_named

_OURS = {b"host", b"expect", b"x-gateway-client", b"x-gateway-tier", b"x-forwarded-for"}
# What origins and frameworks take as a proxy's word for the client, besides X-Forwarded-*.
_FORWARDING = {b"forwarded", b"x-real-ip", b"x-client-ip", b"true-client-ip", b"cf-connecting-ip"}


def _host_of(endpoint: Endpoint) -> str:
    default_port = ":443" if endpoint.tls else ":80"
    return "localhost" if endpoint.path else str(endpoint).removesuffix(default_port)


def _added_fields(settings: Upstream) -> bytes:
    added = {name: value for name, value in settings.set_headers.items() if name.lower() != "host"}
    return encode("".join(f"{name}: {value}\r\n" for name, value in added.items() if value))


def _fixed_host(settings: Upstream) -> str:
    return next((v for name, v in settings.set_headers.items() if name.lower() == "host"), "")


def probe_head(settings: Upstream, endpoint: Endpoint) -> bytes:
    host = _fixed_host(settings) or _host_of(endpoint)
    start = f"GET {settings.health_path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n"
    return encode(start) + _added_fields(settings) + b"\r\n"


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
            trusted: Memo(partial(self._may_pass, trusted=trusted)) for trusted in (False, True)
        }

    def _may_pass(self, name: bytes, trusted: bool) -> bool:
        name = name.lower()
        # CGI and WSGI read X_Gateway_Client as X-Gateway-Client.
        alias = name.replace(b"_", b"-")
        if name in self._replaced or alias in self._replaced:
            return False
        if alias in HOP_BY_HOP or alias in _OURS:
            return False
        if name not in self._counted and any(alias == n.replace(b"_", b"-") for n in self._counted):
            return False
        if alias in self._forwarding or alias.startswith(b"x-forwarded-"):
            return trusted and name == alias
        return True

    def build(self, request: Request, endpoint: Endpoint, strip: str, uncompressed: bool) -> bytes:
        message, connection = request.message, request.connection
        raw = without_named(message)
        ours = self._added
        if uncompressed:
            raw = [field for field in raw if field[0].lower() != b"accept-encoding"]
            ours += b"Accept-Encoding: identity\r\n"
        if message.chunked:
            ours += b"Transfer-Encoding: chunked\r\n"
        elif wants_websocket(request):
            ours += UPGRADE
        target = request.target
        if strip:
            target = "/" + target[len(strip) :].removeprefix("/")
        host = request.host
        if not (self._preserve_host and host):
            host = self._fixed_host or _host_of(endpoint)

        lines = [encode(f"{request.method} {target} HTTP/1.1\r\nHost: {host}")]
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
        fields = encode(f"{text}Via: {'1.1' if request.http11 else '1.0'} gateway\r\n")
        if not connection.trusted and request.http11:
            connection.forwarding_fields = request.host, fields
        return fields

    def _unless_replaced(self, fields: bytes) -> bytes:
        lines = fields.splitlines(keepends=True)
        return b"".join(x for x in lines if x.partition(b":")[0].lower() not in self._replaced)

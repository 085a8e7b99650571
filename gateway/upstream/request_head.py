"""The head that goes to an upstream."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Final

from aiohttp.hdrs import (
    AUTHORIZATION,
    X_FORWARDED_FOR,
    X_FORWARDED_HOST,
    X_FORWARDED_PROTO,
)

from gateway.config.endpoints import Endpoint
from gateway.config.upstreams import Upstream
from gateway.http.fields import (
    CHUNKED,
    HOP_BY_HOP,
    UPGRADE,
    encode,
    is_forwarding,
    without_fields,
)
from gateway.http.request import RequestInfo
from gateway.identity.caller import Client
from policies.cache import BoundedCache

_OURS: Final = {"host", "expect", "x-gateway-client", "x-gateway-tier", "x-forwarded-for"}
# They say how a body is read. WSGI servers have taken Content_Type for Content-Type.
_OF_THE_BODY: Final = {"content-encoding", "content-length", "content-type"}
_PROTO: Final = ("X-Forwarded-Proto: http\r\n", "X-Forwarded-Proto: https\r\n")
_VIA: Final = ("Via: 1.0 gateway\r\n", "Via: 1.1 gateway\r\n")
_CONNECTION_SCHEMES: Final = ("ntlm", "negotiate", "kerberos")

_Picker = Callable[[list[bytes]], tuple[bytes, ...]]


def signs_in_connection(request: RequestInfo) -> bool:
    """After NTLM and its kin, the origin takes all requests on the connection for that user's."""
    for credentials in request.headers.getall(AUTHORIZATION, ()):
        if credentials[:9].lower().startswith(_CONNECTION_SCHEMES):
            return True
    return False


def public_prefix(request: RequestInfo, strip_prefix: str) -> str:
    """All that was stripped from the path, by a trusted proxy and then by us."""
    outer = request.headers.get("X-Forwarded-Prefix", "") if request.trusted else ""
    return outer.rstrip("/") + strip_prefix


def _alias(name: str) -> str:
    """WSGI reads X_Gateway_Client as X-Gateway-Client, and PHP reads X.Gateway.Client so too."""
    return name.replace("_", "-").replace(".", "-")


def _host_of(endpoint: Endpoint) -> str:
    default_port = ":443" if endpoint.tls else ":80"
    return "localhost" if endpoint.path else str(endpoint).removesuffix(default_port)


def _added_fields(settings: Upstream) -> bytes:
    added = {name: value for name, value in settings.set_headers.items() if name.lower() != "host"}
    return encode("".join(f"{name}: {value}\r\n" for name, value in added.items() if value))


def _fixed_host(settings: Upstream) -> str:
    return next((v for name, v in settings.set_headers.items() if name.lower() == "host"), "")


def probe_head(settings: Upstream, endpoint: Endpoint) -> bytes:
    settings = settings.for_server(endpoint)
    host = _fixed_host(settings) or _host_of(endpoint)
    start = f"GET {settings.health_path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n"
    return encode(start) + _added_fields(settings) + b"\r\n"


class RequestHeads:
    def __init__(self, settings: Upstream, client_ip_header: str, counted: set[str]) -> None:
        """`counted` are the headers that the rules depend on."""
        self._counted = counted | _OF_THE_BODY
        self._counted_aliases = set(map(_alias, self._counted))
        self._of_server: dict[Endpoint, RequestHeads] = {
            endpoint: RequestHeads(settings.for_server(endpoint), client_ip_header, counted)
            for endpoint in settings.url
            if endpoint.set_headers
        }
        self._replaced = {name.lower() for name in settings.set_headers}
        self._ending = _added_fields(settings) + b"\r\n"
        self._fixed_host = _fixed_host(settings)
        self._preserve_host = settings.preserve_host and not self._fixed_host
        self._client_ip_header = client_ip_header.lower()
        # By whether the peer is trusted. Each kind of client sends the same names every time.
        self._kept_lines = [
            BoundedCache(1024, partial(self._line_picker, trusted=trusted), longest_key=2048)
            for trusted in (False, True)
        ]

    def own_hosts(self, endpoint: Endpoint) -> set[str]:
        """What the server may call itself, other than the host that the client asked for."""
        fixed = self._of_server.get(endpoint, self)._fixed_host
        return {fixed.lower(), _host_of(endpoint).lower(), str(endpoint).lower()}

    def _line_picker(self, shape: str, trusted: bool) -> _Picker | None:
        """Of a head's lines, picks the first, the fields that go on, and the last.

        `shape` has three lines: the fields' names, their number, and the names that this request
        loses too. The result is None if there are fewer names than that number.
        """
        names, count, more = shape.lower().split("\n")
        if len(names.split()) < int(count):
            return None
        lost = more.split(",")
        fields = enumerate(names.split(), 1)
        kept = (at for at, n in fields if self._may_pass(n, trusted) and n not in lost)
        return itemgetter(0, *kept, -1)

    def _may_pass(self, name: str, trusted: bool) -> bool:
        alias = _alias(name)
        if name in self._replaced or alias in self._replaced:
            return False
        if alias in HOP_BY_HOP or alias in _OURS:
            return False
        if name not in self._counted and alias in self._counted_aliases:
            return False
        if is_forwarding(alias) or alias == self._client_ip_header:
            return trusted and name == alias
        return True

    def build(
        self,
        request: RequestInfo,
        client: Client | None,
        endpoint: Endpoint,
        strip_prefix: str,
        uncompressed: bool,
        restore_prefix: bool = False,
    ) -> bytes:
        if self._of_server and (own := self._of_server.get(endpoint)):
            return own.build(request, client, endpoint, strip_prefix, uncompressed, restore_prefix)
        headers, host, target = request.headers, request.host, request.target
        hops, proto, their_host = request.peer.text, _PROTO[request.secure], ""
        if request.trusted:
            if earlier := headers.getall(X_FORWARDED_FOR, None):
                hops = f"{', '.join(earlier)}, {hops}"
            if X_FORWARDED_PROTO in headers:
                proto = ""
        if host and not (request.trusted and X_FORWARDED_HOST in headers):
            their_host = f"X-Forwarded-Host: {host}\r\n"
        via, identity = _VIA[request.http11], client.fields if client else ""
        text = f"X-Forwarded-For: {hops}\r\n{proto}{their_host}{via}{identity}"
        lost = ""
        if restore_prefix:
            lost += ",x-forwarded-prefix"
            text += f"X-Forwarded-Prefix: {public_prefix(request, strip_prefix)}\r\n"
        ours = text.encode("utf-8", "surrogateescape")
        if self._replaced:
            ours = without_fields(b"\r\n" + ours, {*map(str.encode, self._replaced)})[2:]
        if request.body_length is None:
            ours += CHUNKED
        elif request.wants_websocket:
            ours += UPGRADE
        if uncompressed:
            lost += ",accept-encoding"
            ours += b"Accept-Encoding: identity\r\n"

        if strip_prefix:
            target = "/" + target[len(strip_prefix) :].removeprefix("/")
        if endpoint.base_path and target != "*":
            target = endpoint.base_path + target
        if not (self._preserve_host and host):
            host = self._fixed_host or _host_of(endpoint)
        lines = request.head.split(b"\n")
        text = f"{request.method} {target} HTTP/1.1\r\nHost: {host}\r"
        lines[0], lines[-1] = text.encode("utf-8", "surrogateescape"), ours + self._ending
        pickers, count = self._kept_lines[request.trusted], len(headers)
        pick = pickers[f"{' '.join(headers)}\n{count}\n{lost}"]
        if pick is None:  # since multidict 7, a repeated name comes once
            pick = pickers[f"{' '.join([name for name, _ in headers.items()])}\n{count}\n{lost}"]
        assert pick
        return b"\n".join(pick(lines))

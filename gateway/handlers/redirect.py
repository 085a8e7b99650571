"""Sends requests that came without TLS to https."""

import re

from gateway.downstream.connection import ClientConnection, RequestHandler
from gateway.handlers.proxy import Proxy
from gateway.http.errors import ClientError, ErrorReply, HttpError
from gateway.http.fields import date_field, encode, host_name
from gateway.http.request import RequestInfo
from gateway.limiter.decision import Outcome

# A token and nothing more (RFC 8555, section 8.3), so that dot segments cannot lead elsewhere.
_ACME_CHALLENGE = re.compile(r"/\.well-known/acme-challenge/[A-Za-z0-9_-][A-Za-z0-9_.-]*")
_REDIRECT = b"HTTP/1.1 308 Permanent Redirect\r\n%b%bLocation: %b\r\nContent-Length: 0\r\n\r\n"


class Redirector:
    """Stands before the proxy, which gets every request that is not redirected."""

    def __init__(self, proxy: Proxy, tls_port: int) -> None:
        self._proxy = proxy
        self._port = "" if tls_port == 443 else f":{tls_port}"

    def handler(self, connection: ClientConnection, request: RequestInfo) -> RequestHandler:
        """Raises ClientError."""
        if _came_by_https(request) or _ACME_CHALLENGE.fullmatch(request.path):
            return self._proxy.handler(connection, request)
        name = host_name(request.host)
        if not name:
            raise ClientError("send a Host header, or use https")
        # A client that used port 80 expects 443, whichever of our ports that is mapped to.
        named_port = request.host.rpartition("]")[2].partition(":")[2]
        port = "" if named_port in ("", "80") else self._port
        url = f"https://{name}{port}{request.target.removeprefix('*')}"
        return _Redirect(self._proxy, connection, request, url)

    def reject(self, reply: ErrorReply) -> bytes:
        return self._proxy.reject(reply)


def _came_by_https(request: RequestInfo) -> bool:
    """A balancer may have ended TLS. To redirect its requests would be a loop."""
    if request.secure or not request.trusted:
        return request.secure
    return request.headers.get("X-Forwarded-Proto", "").lower().startswith("https")


class _Redirect:
    def __init__(
        self, proxy: Proxy, client: ClientConnection, request: RequestInfo, url: str
    ) -> None:
        self._proxy = proxy
        self._client = client
        self._request = request
        self._url = url

    def start(self) -> None:
        proxy, client = self._proxy, self._client
        outcome = Outcome(proxy.limiter.undecided(self._request), 308)
        proxy.recorder.record(outcome, proxy.recorder.start_time())
        client.end_response(_REDIRECT % (date_field(), client.begin_response(), encode(self._url)))

    def fail(self, error: HttpError) -> None:
        self._client.end_response(self._proxy.reject(error.reply))

    def on_request_body(self) -> None:
        pass

    def on_client_writable(self) -> None:
        pass

    def on_disconnect(self) -> None:
        pass

"""The responses that the gateway writes itself. Each method returns the status and the bytes."""

import json
from http import HTTPStatus

from gateway.downstream.connection import ClientConnection
from gateway.http.errors import STORE_AWAY, ErrorReply
from gateway.http.fields import date_field, encode
from gateway.http.request import RequestInfo
from gateway.limiter.decision import Decision
from policies.model import MILLISECOND, SECOND
from policies.queue.dispatcher import Shed

Reply = tuple[int, bytes]

_EXPOSE = (
    b"Access-Control-Expose-Headers: Retry-After, Retry-After-Ms, RateLimit, RateLimit-Policy,"
    b" RateLimit-Limit, RateLimit-Remaining, RateLimit-Reset, X-Should-Retry\r\nVary: Origin\r\n"
)
_RETRY_AFTER = b"Retry-After: %d\r\nRetry-After-Ms: %d\r\n"
_FRAMES = {
    status.value: (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n%b%b"
        "Cache-Control: no-store\r\nContent-Type: application/json\r\n"
        "Content-Length: %d\r\n\r\n%b"
    ).encode()
    for status in HTTPStatus
}
_SHED_MESSAGES = {
    "queue_full": "too many requests are waiting for the upstream",
    "queue_timeout": "the upstream had no turn for this request in time",
    "store_unavailable": STORE_AWAY.message,
}


def shed_reply(shed: Shed) -> ErrorReply:
    return ErrorReply(503, shed.reason, _SHED_MESSAGES[shed.reason], shed.retry_after)


def rejection(reply: ErrorReply) -> bytes:
    """The response to what never became a request."""
    fields, body = _error_parts(reply)
    fields += b"Connection: close\r\n"
    return _FRAMES[reply.status] % (date_field(), fields, len(body), body)


def _error_parts(reply: ErrorReply) -> tuple[bytes, bytes]:
    fields = b"WWW-Authenticate: Bearer\r\n" if reply.status == 401 else b""
    body: dict[str, object] = {"error": reply.error, "message": reply.message}
    if wait := reply.retry_after:
        body["retry_after_seconds"] = seconds = -(-wait // SECOND)
        fields += _RETRY_AFTER % (seconds, -(-wait // MILLISECOND))
    return fields, json.dumps(body).encode() + b"\n"


class LocalReplies:
    def __init__(self, cors_origins: list[str]) -> None:
        self.origins = frozenset(cors_origins)

    def refusal(self, client: ClientConnection, decision: Decision) -> Reply:
        rule, wait = decision.refused_by, decision.wait
        assert rule
        seconds = -(-wait // SECOND)
        error, fields = "rate_limited", _RETRY_AFTER % (seconds, -(-wait // MILLISECOND))
        if rule.calendar:
            error, fields = "quota_exceeded", fields + b"X-Should-Retry: false\r\n"
        elif rule.algorithm == "slots":
            error = "too_many_in_flight"
        body = (
            f'{{"error": "{error}", "limit": "{rule.limit}", "retry_after_seconds": {seconds}}}\n'
        )
        return self._reply(client, decision, 429, fields, body.encode())

    def error(self, client: ClientConnection, decision: Decision, reply: ErrorReply) -> Reply:
        return self._reply(client, decision, reply.status, *_error_parts(reply))

    def document(self, client: ClientConnection, decision: Decision, content: object) -> Reply:
        return self._reply(client, decision, 200, b"", json.dumps(content).encode() + b"\n")

    def exposure(self, request: RequestInfo) -> bytes:
        """Lets a listed page read our fields, on a response that the upstream lets it read."""
        return _EXPOSE if self._permission(request) else b""

    def _permission(self, request: RequestInfo) -> bytes:
        origin = request.headers.get("Origin")
        if origin and origin in self.origins:
            return (
                f"Access-Control-Allow-Origin: {origin}\r\n"
                "Access-Control-Allow-Credentials: true\r\n"
            ).encode()
        return b"Access-Control-Allow-Origin: *\r\n" if origin and "*" in self.origins else b""

    def _reply(
        self, client: ClientConnection, decision: Decision, status: int, fields: bytes, body: bytes
    ) -> Reply:
        request = decision.request
        fields += decision.limits.headers.render(decision.verdict)
        if self.origins and (permission := self._permission(request)):
            # A browser hides a refused preflight from the page. Once we approve it, the page sends
            # its real request, and can read the refusal of that.
            if status in (200, 429, 503) and request.is_preflight:
                status, fields, body = 200, _approval(request), b"{}\n"
            fields += permission + _EXPOSE
        fields += client.begin_response()
        content = b"" if request.method == "HEAD" else body
        return status, _FRAMES[status] % (date_field(), fields, len(body), content)


def _approval(preflight: RequestInfo) -> bytes:
    """It is not cached, so the upstream has the say again as soon as it can be asked."""
    method = preflight.headers["Access-Control-Request-Method"]
    names = preflight.headers.get("Access-Control-Request-Headers", "")
    return encode(
        f"Access-Control-Allow-Methods: {method}\r\n"
        f"Access-Control-Allow-Headers: {names}\r\n"
        "Access-Control-Max-Age: 0\r\n"
    )

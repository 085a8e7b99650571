"""The responses that the gateway writes itself."""

import json
import time
from email.utils import formatdate
from http import HTTPStatus

from gateway.engine.terms import Terms
from gateway.engine.visit import Objection
from gateway.memo import Memo
from gateway.server.request import Request
from policies.model import MILLISECOND, SECOND, Rule, Verdict

_EXPOSE = (
    b"Access-Control-Expose-Headers: Retry-After, Retry-After-Ms, RateLimit, RateLimit-Policy,"
    b" RateLimit-Limit, RateLimit-Remaining, RateLimit-Reset, X-Should-Retry\r\nVary: Origin\r\n"
)
STORE_AWAY = Objection(503, "store_unavailable", "the limits cannot be checked just now", SECOND)
NO_DESCRIPTORS = Objection(503, "overloaded", "too many connections", SECOND)

_DATES = Memo[int, bytes](
    lambda second: b"Date: %b\r\n" % formatdate(second, usegmt=True).encode(), 2
)
_FRAMES = Memo[int, bytes](
    lambda status: (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n%b%b"
        "Cache-Control: no-store\r\nContent-Type: application/json\r\n"
        "Content-Length: %d\r\n\r\n%b"
    ).encode()
)


def date_field() -> bytes:
    return _DATES[int(time.time())]


def _refusal_parts(rule: Rule, wait: int) -> tuple[bytes, bytes]:
    seconds = -(-wait // SECOND)
    waits = seconds, -(-wait // MILLISECOND)
    error, fields = "rate_limited", b"Retry-After: %d\r\nRetry-After-Ms: %d\r\n" % waits
    if rule.calendar:
        error, fields = "quota_exceeded", fields + b"X-Should-Retry: false\r\n"
    elif rule.algorithm == "slots":
        error = "too_many_in_flight"
    body = f'{{"error": "{error}", "limit": "{rule.limit}", "retry_after_seconds": {seconds}}}\n'
    return fields, body.encode()


def _objection_parts(objection: Objection) -> tuple[bytes, bytes]:
    fields = b"WWW-Authenticate: Bearer\r\n" if objection.status == 401 else b""
    body: dict[str, object] = {"error": objection.error, "message": objection.message}
    if wait := objection.retry_after:
        body["retry_after_seconds"] = seconds = -(-wait // SECOND)
        fields += b"Retry-After: %d\r\nRetry-After-Ms: %d\r\n" % (seconds, -(-wait // MILLISECOND))
    return fields, json.dumps(body).encode() + b"\n"


def parting_words(objection: Objection) -> bytes:
    """An answer to what never became a request."""
    fields, body = _objection_parts(objection)
    fields += b"Connection: close\r\n"
    return _FRAMES[objection.status] % (date_field(), fields, len(body), body)


class Answers:
    def __init__(self, cors_origins: list[str]) -> None:
        self.origins = frozenset(cors_origins)

    def exposure(self, request: Request) -> bytes:
        """Lets a listed page read our fields, on a response that the upstream lets it read."""
        return _EXPOSE if self._permission(request) else b""

    def _permission(self, request: Request) -> bytes:
        origin = request.headers.get("Origin")
        if origin and origin in self.origins:
            return (
                f"Access-Control-Allow-Origin: {origin}\r\n"
                "Access-Control-Allow-Credentials: true\r\n"
            ).encode()
        return b"Access-Control-Allow-Origin: *\r\n" if origin and "*" in self.origins else b""

    def refusal(self, request: Request, terms: Terms, verdict: Verdict) -> tuple[bytes, Rule]:
        """The 429, and the limit that it names."""
        rule, wait = terms.fields.refuser(verdict)
        fields, body = _refusal_parts(rule, wait)
        return self._respond(request, 429, fields + terms.fields.render(verdict), body), rule

    def objection(self, request: Request, objection: Objection, limit_fields: bytes) -> bytes:
        fields, body = _objection_parts(objection)
        return self._respond(request, objection.status, fields + limit_fields, body)

    def document(self, request: Request, content: object, limit_fields: bytes) -> bytes:
        return self._respond(request, 200, limit_fields, json.dumps(content).encode() + b"\n")

    def preflight(self, request: Request, limit_fields: bytes) -> bytes:
        """For the usage path, of which no upstream knows."""
        asked = request.headers.get("Access-Control-Request-Headers", "")
        allowed = f"Access-Control-Allow-Headers: {asked}\r\n".encode(errors="replace")
        return self._respond(request, 200, limit_fields + allowed, b"{}\n")

    def _respond(self, request: Request, status: int, fields: bytes, body: bytes) -> bytes:
        if self.origins and (permission := self._permission(request)):
            fields += permission + _EXPOSE
        fields += request.begin_response(status)
        content = b"" if request.method == "HEAD" else body
        return _FRAMES[status] % (date_field(), fields, len(body), content)

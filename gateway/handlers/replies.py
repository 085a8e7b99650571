"""The responses that the gateway writes itself."""

import json
from functools import partial
from http import HTTPStatus
from typing import Final

import structlog

from gateway.config.schema import Settings
from gateway.downstream.connection import ClientConnection
from gateway.handlers.error_bodies import BUILT_IN_PAGE, as_json, as_page, as_waiting_page
from gateway.handlers.request_ids import RequestIds
from gateway.http import browsers
from gateway.http.errors import INTERNAL, STORE_DOWN, ErrorReply, HttpError
from gateway.http.fields import date_field, encode
from gateway.http.request import RequestInfo
from gateway.identity.caller import Caller
from gateway.identity.visitors import VisitorCookies
from gateway.limiter.decision import Decision
from policies.cache import BoundedCache
from policies.model import MILLISECOND, SECOND, Rule, StoreUnavailable

Answer = tuple[int, bytes, bytes]  # the status, the fields and the body
Reply = tuple[int, bytes]  # the status, and all the bytes

_JSON: Final = b"Content-Type: application/json\r\n"
_EXPOSED: Final = (
    "Retry-After, Retry-After-Ms, RateLimit, RateLimit-Policy,"
    " RateLimit-Limit, RateLimit-Remaining, RateLimit-Reset, X-Should-Retry"
)
_STATUS_LINES: Final = {
    each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n".encode() for each in HTTPStatus
}
_ENDINGS: Final = BoundedCache[int, bytes](
    1024, lambda length: b"Cache-Control: no-store\r\nContent-Length: %d\r\n\r\n" % length
)

log = structlog.get_logger()


def as_http_error(error: Exception) -> HttpError:
    """Call it while handling the error: one that nobody expected is logged."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, StoreUnavailable):
        return HttpError(STORE_DOWN)
    log.exception("request_failed")
    return HttpError(INTERNAL)


def frame(answer: Answer, connection_field: bytes, head_only: bool = False) -> bytes:
    status, fields, body = answer
    content = b"" if head_only else body
    start, ending = _STATUS_LINES[status], _ENDINGS[len(body)]
    return b"".join([start, date_field(), fields, connection_field, ending, content])


def _refusal(rule: Rule, seconds: int, crowded: bool) -> ErrorReply:
    """`crowded` says that only open reservations stand in the way."""
    error = "too_many_in_flight" if rule.algorithm == "slots" else "rate_limited"
    error = "quota_exceeded" if rule.calendar and not crowded else error
    return ErrorReply(429, error, "", seconds * SECOND, rule.limit)


def _cookie_helps(decision: Decision, error: ErrorReply) -> bool:
    """Whether the request was shed, or refused by nothing but challenges."""
    if decision.error or not decision.refused_by:
        return error.error in ("queue_full", "queue_timeout")
    waits = zip(decision.limits.limits, decision.verdict.waits, strict=True)
    return all(limit.challenge or limit.shadow for limit, wait in waits if wait)


def _wait_fields(wait: int) -> bytes:
    seconds, milliseconds = -(-wait // SECOND), -(-wait // MILLISECOND)
    return f"Retry-After: {seconds}\r\nRetry-After-Ms: {milliseconds}\r\n".encode()


class LocalReplies:
    def __init__(self, settings: Settings) -> None:
        responses = settings.responses
        self.origins = frozenset(settings.server.cors_origins)
        self.ids = RequestIds(responses.request_id) if responses.request_id else None
        self._as_json = partial(as_json, responses.errors)
        self._page = responses.page.text if responses.page else BUILT_IN_PAGE
        self._cookies = VisitorCookies(settings.visitors) if settings.visitors else None
        self._refusals = BoundedCache(4096, self._refusal_parts)
        exposed = [_EXPOSED, responses.request_id]
        if "x-ratelimit" in responses.fields:
            exposed.append("X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset")
        self._expose = encode(
            f"Access-Control-Expose-Headers: {', '.join(filter(None, exposed))}\r\nVary: Origin\r\n"
        )

    def answer(self, decision: Decision, error: ErrorReply | None = None) -> Answer:
        """To the error given, or else to the decision's own error or refusal."""
        request = decision.caller.request
        if error := error or decision.error:
            status, wait = error.status, error.retry_after
            fields, body = self._as_json(error)
        else:
            assert decision.refused_by
            status, wait = 429, decision.wait
            rule, reservation = decision.refused_by, decision.reservation
            crowded = reservation is not None and rule in reservation.crowded
            error, fields, body = self._refusals[rule, -(-wait // SECOND), crowded]
            if reservation and rule in reservation.explanations:
                error = error._replace(message=reservation.explanations[rule])
                fields, body = self._as_json(error)
        may_return = self._cookies is not None and _cookie_helps(decision, error)
        waits = may_return and browsers.is_person_loading_page(request)
        if waits:
            reloads = request.method == "GET"
            fields, body = as_waiting_page(self._page, error, decision.request_id, reloads)
            fields += browsers.reload_field(request) if reloads else b""
        elif browsers.wants_page(request):
            fields, body = as_page(self._page, error, decision.request_id)
        if waits or (may_return and browsers.is_from_own_page(request)):
            fields += self._cookie_field(decision.caller)
        if wait:
            fields += _wait_fields(wait)
        if status == 401:
            detail = b' error="invalid_token"' if decision.caller.token_rejected else b""
            fields += b"WWW-Authenticate: Bearer%b\r\n" % detail
        elif error.error == "quota_exceeded":
            fields += b"X-Should-Retry: false\r\n"
        return status, fields + self._common_fields(decision), body

    def _cookie_field(self, caller: Caller) -> bytes:
        """A visitor keeps the cookie that it has, since its age is its place in the queue."""
        if caller.visitor or not self._cookies:
            return b""
        cookie = self._cookies.issue(caller.address, browsers.uses_https(caller.request))
        return encode(f"Set-Cookie: {cookie}\r\n")

    def _refusal_parts(self, key: tuple[Rule, int, bool]) -> tuple[ErrorReply, bytes, bytes]:
        reply = _refusal(*key)
        return reply, *self._as_json(reply)

    def error(
        self, client: ClientConnection, decision: Decision, error: ErrorReply | None = None
    ) -> Reply:
        return self._reply(client, decision, self.answer(decision, error))

    def document(self, client: ClientConnection, decision: Decision, content: object) -> Reply:
        fields = _JSON + self._common_fields(decision)
        return self._reply(client, decision, (200, fields, json.dumps(content).encode() + b"\n"))

    def bare_answer(self, reply: ErrorReply) -> Answer:
        """To what never became a request."""
        fields, body = self._as_json(reply)
        fields += _wait_fields(reply.retry_after) if reply.retry_after else b""
        return reply.status, fields, body

    def rejection(self, reply: ErrorReply) -> bytes:
        return frame(self.bare_answer(reply), b"Connection: close\r\n")

    def exposure(self, request: RequestInfo) -> bytes:
        """Lets a listed page read our fields, on a response that the upstream lets it read."""
        return self._expose if self._permission(request) else b""

    def _permission(self, request: RequestInfo) -> bytes:
        origin = request.headers.get("Origin")
        if origin and origin in self.origins:
            return (
                f"Access-Control-Allow-Origin: {origin}\r\n"
                "Access-Control-Allow-Credentials: true\r\n"
            ).encode()
        return b"Access-Control-Allow-Origin: *\r\n" if origin and "*" in self.origins else b""

    def _common_fields(self, decision: Decision) -> bytes:
        first = decision.refused_at if decision.refused_by else None
        fields = decision.limits.headers.render(decision.verdict, first)
        if self.ids and decision.request_id:
            fields += self.ids.field(decision.request_id)
        if self.origins and (permission := self._permission(decision.caller.request)):
            fields += permission + self._expose
        return fields

    def _reply(self, client: ClientConnection, decision: Decision, answer: Answer) -> Reply:
        request = decision.caller.request
        # A browser hides a refused preflight from the page. Once we approve it, the page sends
        # its real request, and can read the refusal of that.
        if (
            self.origins
            and answer[0] in (200, 429, 503)
            and request.is_preflight
            and self._permission(request)
        ):
            answer = 200, _JSON + _approval(request) + self._common_fields(decision), b"{}\n"
        return answer[0], frame(answer, client.begin_response(), request.method == "HEAD")


def _approval(preflight: RequestInfo) -> bytes:
    """Browsers may not cache it, so the upstream answers the next preflight that passes."""
    method = preflight.headers["Access-Control-Request-Method"]
    names = preflight.headers.get("Access-Control-Request-Headers", "")
    return encode(
        f"Access-Control-Allow-Methods: {method}\r\n"
        f"Access-Control-Allow-Headers: {names}\r\n"
        "Access-Control-Max-Age: 0\r\n"
    )

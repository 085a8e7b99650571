"""Tells another proxy whether a request may pass. Nothing is forwarded from here."""

import re
from collections.abc import Callable, Set
from dataclasses import replace
from ipaddress import ip_network

from multidict import istr

from gateway.addresses import Address, Networks, span_of
from gateway.config.decide import for_heads
from gateway.config.limits import ANONYMOUS
from gateway.downstream.connection import ClientConnection
from gateway.downstream.request_head import HOST_IS_VALID, METHOD
from gateway.handlers.recorder import Recorder
from gateway.handlers.replies import Answer, LocalReplies, as_http_error, frame
from gateway.http.body import NO_BODY, Body
from gateway.http.errors import ClientError, ErrorReply, HttpError
from gateway.http.fields import date_field
from gateway.http.request import RequestInfo
from gateway.limiter.admission import Admission
from gateway.limiter.decision import Decision
from gateway.limiter.limiter import Limiter

_LOOPBACK = Networks(span_of(ip_network(network)) for network in ("127.0.0.0/8", "::1"))
_METHOD, _URI, _HOST = (istr(f"X-Forwarded-{name}") for name in ("Method", "Uri", "Host"))
_IS_METHOD = re.compile(METHOD).fullmatch
_IDENTITY = ("x-gateway-client", "x-gateway-tier")
_YES = b"HTTP/1.1 200 OK\r\n%b%b%b%b%bContent-Length: 0\r\n\r\n"
# A cached yes would let everyone in. nginx.conf passes Cache-Control on to the client, so nginx is
# told in a header of its own.
_NO_STORE, _NGINX_NO_STORE = b"Cache-Control: no-store\r\n", b"X-Accel-Expires: 0\r\n"
# Sent for every request, so that the proxy overwrites what a client forged.
_NO_CLIENT = f"X-Gateway-Client: \r\nX-Gateway-Tier: {ANONYMOUS}\r\n".encode()
_FOR_NGINX = b"%bX-Gateway-Status: %d\r\nX-Gateway-Body: %b\r\n"
_ONE_LINE = bytes.maketrans(bytes([*range(0x20), 0x7F]), b" " * 33)
# With the other fields, it must fit the proxy_buffer_size of docs/deploy/nginx.conf.
_LONGEST_BODY_FIELD = 24 * 1024

_UNTRUSTED = "only loopback and trusted_proxies may ask for decisions; add this proxy there"
_UNDESCRIBED = "send X-Forwarded-Method, X-Forwarded-Uri and X-Forwarded-Host, once each"
_NO_USAGE = ErrorReply(404, "no_route", "usage is served only on the gateway's own address")


class Decider:
    """Serves the [decide] listener under one configuration."""

    def __init__(self, limiter: Limiter, recorder: Recorder) -> None:
        settings = limiter.settings
        assert settings.decide
        self.limiter = _for_heads_only(limiter)
        self.recorder = recorder
        self.replies = LocalReplies(settings)
        self._proxy = settings.decide.proxy
        self.no_store = _NGINX_NO_STORE if self._proxy == "nginx" else _NO_STORE
        self._misspelt = _misspellings({*_IDENTITY, *settings.counted_headers})

    def handler(self, connection: ClientConnection, call: RequestInfo) -> "Question":
        """Raises ClientError."""
        if not (call.trusted or call.peer in _LOOPBACK):
            raise ClientError(_UNTRUSTED, 403)
        if self._misspelt.search(call.head):
            raise ClientError("a header that the rules depend on is misspelt; check its dashes")
        method, target, host = call.method, call.target, call.host
        if self._proxy != "envoy":
            method, target, host = _described(call)
        path, _, query = target.partition("?")
        request = RequestInfo(
            method,
            target,
            path,
            query,
            host,
            call.headers,
            call.peer,
            True,  # so that the client's address is read from its header
            call.secure,
            call.head,
            call.http11,
            call.keep_alive,
            0,
            call.wants_websocket,
        )
        return Question(self, connection, request, call.method == "HEAD")

    def reject(self, reply: ErrorReply) -> bytes:
        self.recorder.stats.record_rejection(reply)
        answer = self.replies.bare_answer(reply)
        if reply.message not in (_UNTRUSTED, _UNDESCRIBED):  # those are the proxy's own faults
            answer = self.for_proxy(answer)
        return frame(answer, b"Connection: close\r\n")

    def for_proxy(self, refusal: Answer) -> Answer:
        """nginx takes any status but 401 and 403 for a failure, and does not read the body."""
        if self._proxy != "nginx":
            return refusal
        status, fields, body = refusal
        line = body.translate(_ONE_LINE).strip() if len(body) <= _LONGEST_BODY_FIELD else b""
        return 403, _FOR_NGINX % (fields, status, line), b""


class Question:
    """One call from the proxy, and its answer."""

    def __init__(
        self, decider: Decider, client: ClientConnection, request: RequestInfo, head_only: bool
    ) -> None:
        self._decider = decider
        self._client = client
        self._head_only = head_only
        self._started_at = decider.recorder.start_time()
        ids = decider.replies.ids
        self._admission = Admission(decider.limiter, request, self, ids.of(request) if ids else "")

    def start(self) -> None:
        self._admission.start()

    def read_body(
        self, address: Address, max_size: int, timeout: float, then: Callable[[Body], None]
    ) -> None:
        then(NO_BODY)

    def has_left(self) -> bool:
        return self._client.has_left()

    def on_decision(self, decision: Decision) -> None:
        decider, client, replies = self._decider, self._client, self._decider.replies
        try:
            decider.recorder.stats.record_decision(decision)
            error = decision.error
            if decision.route.reads_usage and not (error or decision.refused_by):
                error = _NO_USAGE  # the router has let it past the checks of whatever route matches

            self._admission.release()
            if client.disconnected and not decision.refused_by:
                outcome, data = self._admission.finish(0, False), b""
            elif error or decision.refused_by:
                status, cause = (error.status, error.error) if error else (429, "")
                outcome = self._admission.finish(status, False, cause)
                refusal = decider.for_proxy(replies.answer(outcome.decision, error))
                data = frame(refusal, client.begin_response(), self._head_only)
            else:
                outcome, caller = self._admission.finish(200, True), decision.caller
                fields = decision.limits.headers.render(decision.verdict)
                if replies.ids:
                    fields += replies.ids.field(decision.request_id)
                identity = caller.client.fields.encode() if caller.client else _NO_CLIENT
                ending = client.begin_response()
                data = _YES % (date_field(), decider.no_store, fields, identity, ending)

            decider.recorder.record(outcome, self._started_at)
            client.end_response(data)
        except Exception as fault:
            self.fail(as_http_error(fault))

    def on_disconnect(self) -> None:
        self._admission.withdraw()

    def fail(self, error: HttpError) -> None:
        self._client.end_response(self._decider.reject(error.reply))

    def on_request_body(self) -> None:
        """A body plays no part. The connection drops it, or closes."""

    def on_client_writable(self) -> None:
        pass


def _for_heads_only(limiter: Limiter) -> Limiter:
    """One without the limits and routes that need a body or a response."""
    settings = limiter.settings
    limits = for_heads(settings.limits)
    routes = [route for route in settings.routes if not route.tests_body]
    if limits == settings.limits and len(routes) == len(settings.routes):
        return limiter
    settings = settings.model_copy(update={"limits": limits, "routes": routes})
    return limiter.with_rules(replace(limiter.config, settings=settings))


def _described(call: RequestInfo) -> tuple[str, str, str]:
    """The method, target and host of the request that the call is about."""
    getall = call.headers.getall
    try:
        (method,), (target,), (host,) = getall(_METHOD), getall(_URI), getall(_HOST)
    except (KeyError, ValueError):
        raise ClientError(_UNDESCRIBED) from None
    is_path = target[:1] == "/" or (method, target) == ("OPTIONS", "*")
    if not (is_path and _IS_METHOD(method) and HOST_IS_VALID[host]):
        raise ClientError("the request's method, target or host is malformed")
    return method, target, host


def _misspellings(names: Set[str]) -> re.Pattern[bytes]:
    """WSGI reads X_Gateway_Client as X-Gateway-Client, and PHP reads X.Gateway.Client so too."""
    exact = "|".join(map(re.escape, names))
    alike = "|".join("[-_.]".join(map(re.escape, re.split("[-_.]", name))) for name in names)
    return re.compile(rf"\n(?=(?:{alike}):)(?!(?:{exact}):)".encode(), re.IGNORECASE)

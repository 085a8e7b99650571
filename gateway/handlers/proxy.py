"""A proxied request, top to bottom: admit, queue, connect, send, relay, finish.

Each phase calls the next, or leaves a callback that will. An ordinary request makes no task and
waits for no future. Every exit goes through `_finish`, once.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import TypeVar, cast

from gateway.addresses import Address
from gateway.buffers import joined
from gateway.downstream.connection import ClientConnection
from gateway.handlers.bodies import BodyReader
from gateway.handlers.metering import MeteredExchange
from gateway.handlers.recorder import Recorder
from gateway.handlers.replies import LocalReplies, as_http_error
from gateway.handlers.response_head import interim_head, response_head
from gateway.handlers.slot import Slot
from gateway.handlers.tunnel import open_tunnel
from gateway.http.body import Body
from gateway.http.errors import (
    BODY_TOO_LARGE,
    ErrorReply,
    HttpError,
    UpstreamError,
)
from gateway.http.framing import chunk
from gateway.http.request import RequestInfo
from gateway.identity.visitors import without_cookie
from gateway.limiter.admission import Admission
from gateway.limiter.decision import Decision, Outcome
from gateway.limiter.limiter import Limiter
from gateway.limiter.usage import own_usage
from gateway.upstream.connection import UpstreamConnection
from gateway.upstream.location import rewrite_location
from gateway.upstream.request_head import signs_in_connection
from gateway.upstream.response_head import ResponseHead
from gateway.upstream.upstreams import Upstream
from policies.waiting.queue import Permit

Result = TypeVar("Result")

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})


class State(enum.Enum):
    CHECKING = enum.auto()  # the limiter has yet to decide
    WAITING = enum.auto()  # for a turn in the queue, or a connection
    SENT = enum.auto()  # the upstream has the request's head, and has not answered
    RELAYING = enum.auto()  # the response has begun
    TUNNEL = enum.auto()
    FINISHED = enum.auto()


class Proxy:
    """Serves one configuration. A reload makes a new one, and open requests keep the old."""

    def __init__(
        self, limiter: Limiter, upstreams: dict[str, Upstream], recorder: Recorder
    ) -> None:
        self.limiter = limiter
        self.upstreams = upstreams
        self.recorder = recorder
        self.stats = recorder.stats
        self.replies = LocalReplies(limiter.settings)
        self.has_visitors = limiter.settings.visitors is not None

    def handler(self, connection: ClientConnection, request: RequestInfo) -> "Exchange":
        return Exchange(self, connection, request)

    def reject(self, reply: ErrorReply) -> bytes:
        self.stats.record_rejection(reply)
        return self.replies.rejection(reply)


class Exchange:
    """One request and its response."""

    _decision: Decision
    _chunked: bool  # whether the response goes to the client in chunks

    def __init__(self, proxy: Proxy, client: ClientConnection, request: RequestInfo) -> None:
        self._proxy = proxy
        self._client = client
        self._request = request
        self._state = State.CHECKING
        self._upstream: Upstream | None = None
        self._connection: UpstreamConnection | None = None
        self._pending: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._slot: Slot | None = None
        self._meter: MeteredExchange | None = None
        self._reader: BodyReader | None = None
        self._body_end: bytes | None = None  # while an upload waits to have its slot back
        self._last_bytes: bytes | None = None  # while they wait for a slot's release
        self._status = self._uploaded = 0
        self._started_at = proxy.recorder.start_time()
        self._sent_at = 0.0  # stays so unless some of the request goes to an upstream
        self._resent = False
        self._sticky = ""  # the subject that picks the server
        ids = proxy.replies.ids
        self._admission = Admission(proxy.limiter, request, self, ids.of(request) if ids else "")

    # 1. Admit

    def start(self) -> None:
        self._admission.start()

    def read_body(
        self, address: Address, max_size: int, timeout: float, then: Callable[[Body], None]
    ) -> None:
        self._reader = BodyReader(self._client, self._request, address, max_size, then)
        self._reader.start(timeout)

    def has_left(self) -> bool:
        return self._client.has_left()

    def on_decision(self, decision: Decision) -> None:
        self._decision, self._state = decision, State.WAITING
        proxy = self._proxy
        try:
            proxy.stats.record_decision(decision)
            if decision.refused_by:
                self._reply(proxy.replies.error(self._client, decision))
            elif decision.error:
                self._finish(error=decision.error)
            elif self._client.disconnected:
                self._finish()
            elif decision.route.reads_usage:
                self._wait(partial(own_usage, proxy.limiter, decision.caller), self._report_usage)
            else:
                self._upstream = upstream = proxy.upstreams[decision.route.upstream]
                if decision.route.sticky:
                    self._sticky = decision.route.sticky.subject(decision.caller)
                if upstream.queue is None:
                    self._connect(upstream)
                else:
                    self._admission.take_turn(upstream.queue, self._on_turn)
        except Exception as error:
            self.fail(as_http_error(error))

    def _report_usage(self, usage: object) -> None:
        self._reply(self._proxy.replies.document(self._client, self._decision, usage))

    def _reply(self, reply: tuple[int, bytes]) -> None:
        self._status, data = reply
        self._finish(data)

    # 2. Queue

    def _on_turn(self, turn: Permit | ErrorReply) -> None:
        upstream = self._upstream
        assert upstream
        try:
            if not isinstance(turn, Permit):
                if self._client.has_left():
                    self._client.evict()
                self._finish(error=None if self._client.has_left() else turn)
                return
            self._slot = Slot(turn)
            if self._body_end is None:
                self._proxy.stats.queue_waits[upstream.name].append(turn.waited)
                self._connect(upstream)
            elif self._connection:
                self._connection.uploading = False
                self._connection.write(self._body_end)
        except Exception as error:
            self.fail(as_http_error(error))

    # 3. Connect

    def _connect(self, upstream: Upstream) -> None:
        client, pool = self._client, upstream.pool
        if client.pinned and (own := client.pinned.pop(pool, None)):
            self._send(pool.take_pinned(cast(UpstreamConnection, own), self._sticky))
        else:
            self._send(pool.take_idle(self._sticky))

    # 4. Send

    def _send(self, connection: UpstreamConnection | None) -> None:
        upstream, request, decision = self._upstream, self._request, self._decision
        assert upstream
        if not connection:
            self._wait(partial(upstream.pool.connect, None, self._sticky), self._send)
            return
        self._connection, self._state = connection, State.SENT
        if decision.reservation:
            self._meter = MeteredExchange(decision)
        if signs_in_connection(request):
            connection.pinned = True
        route, server = decision.route, connection.backend.endpoint
        reads = decision.limits.reads_response_body
        data = upstream.heads.build(
            request, decision.caller.client, server, route.strip_prefix, reads, route.restore_prefix
        )
        if self._proxy.has_visitors:
            data = without_cookie(data)
        if decision.request_id and (ids := self._proxy.replies.ids):
            data = ids.added_to(data, request, decision.request_id)
        if request.body_length != 0:
            body = self._take_body(connection)
            data = self._meter.request(decision, data, body) if self._meter else data + body
        self._sent_at = monotonic()
        connection.send(data, self, upstream.read_timeout, request.method == "HEAD", reads)
        if connection.uploading:
            self._time_client()

    def _take_body(self, connection: UpstreamConnection) -> bytes:
        data, done = self._client.take_body()
        if self._reader:
            data = self._reader.take() + data
        self._uploaded += len(data)
        max_body = self._decision.route.max_body
        if max_body is not None and self._uploaded > max_body:
            raise HttpError(BODY_TOO_LARGE)
        data = data if self._request.body_length else chunk(data, done)
        if done and self._state is State.SENT and self._slot and self._slot.freed:
            self._body_end = data  # which would set the upstream to work
            self._admission.take_turn(self._slot.permit.queue, self._on_turn, resuming=True)
            return b""
        connection.uploading = not done
        return data

    def _time_client(self) -> None:
        """Call it when the request may have begun or ceased to wait on its client."""
        if self._slot and (connection := self._connection):
            awaits_body = connection.uploading and not connection.writing_paused
            self._slot.set_waiting_on_client(awaits_body or self._client.writing_paused)

    def on_request_body(self) -> None:
        connection = self._connection
        try:
            if self._state is State.CHECKING and self._reader:
                self._reader.read()
            elif self._state is State.TUNNEL or self._body_end is not None:
                return
            elif connection and connection.uploading and not connection.writing_paused:
                connection.write(self._take_body(connection))
                self._time_client()
        except Exception as error:
            self.fail(as_http_error(error))

    def on_upstream_writable(self) -> None:
        self.on_request_body()

    # 5. Relay

    def on_interim_response(self, head: ResponseHead) -> None:
        """Such as Early Hints. Whether the client should send its body is for us to say."""
        if head.status != 100 and self._request.http11:
            self._client.write(interim_head(head))

    def on_response(self, head: ResponseHead, body: bytes, done: bool) -> None:
        proxy, connection = self._proxy, self._connection
        assert connection and self._upstream
        if self._reader:  # the response may take minutes
            self._reader.release()
            if sent_body := self._decision.caller.body:
                sent_body.release()
        proxy.stats.upstream_latencies[self._upstream.name].append(monotonic() - self._sent_at)
        self._note_status(self._upstream, connection, head)
        if self._slot and not done:
            self._slot.on_response(self._request, head)
        if (route := self._decision.route).confined:
            prefix = route.strip_prefix if route.restore_prefix else ""
            server = connection.backend.endpoint
            rewrite_location(head, self._request, self._upstream.heads, server, prefix)
        headers = self._decision.limits.headers
        fields = headers.render(self._decision.verdict)
        if proxy.replies.origins:
            fields += proxy.replies.exposure(self._request)
        if head.status == 101:
            self._open_tunnel(connection, head, fields, body)
            return
        if self._meter:
            self._meter.begin(head)
        data, self._chunked = response_head(
            self._client, self._request, head, fields, headers.prefixed
        )
        self._status, self._state = head.status, State.RELAYING
        self.on_response_body(body, done, data)

    def _note_status(
        self, upstream: Upstream, connection: UpstreamConnection, head: ResponseHead
    ) -> None:
        subject, pauses = self._decision.caller.subject, head.status in upstream.pause_on
        pause = upstream.pool.on_response(connection.backend, head, pauses, subject)
        if pause and self._slot:
            self._slot.permit.queue.pause(pause, self._slot.permit.waiter.subject)

    def on_response_body(self, body: bytes, done: bool, head: bytes = b"") -> None:
        if self._meter:
            body = self._meter.relay(body, done)
        data = joined(head, chunk(body, done) if self._chunked else body)
        client = self._client
        if done:
            self._finish(data)
        elif client.disconnected:
            self.on_disconnect()
        else:
            client.write(data)
            if client.writing_paused and self._connection:
                self._connection.set_reading(False)
                self._time_client()

    def on_client_writable(self) -> None:
        if self._connection:
            self._connection.set_reading(True)
            self._time_client()

    def _open_tunnel(
        self, connection: UpstreamConnection, head: ResponseHead, fields: bytes, tail: bytes
    ) -> None:
        if not (self._request.wants_websocket and head.upgrade):
            raise UpstreamError("it switched protocols unasked")
        self._status, self._state, self._chunked = 101, State.TUNNEL, False
        self._client.write(interim_head(head, fields) + tail)
        if not open_tunnel(self._client, connection):
            self._finish()

    # What can go wrong

    def on_disconnect(self) -> None:
        """The exchange ends too, unless the upstream's work still has to be followed."""
        state, connection, upstream = self._state, self._connection, self._upstream
        self._admission.withdraw()
        if self._state is State.CHECKING:
            self.on_request_body()
        if state is State.CHECKING or self._state is State.FINISHED:
            return
        if not (connection and upstream) or connection.uploading:
            follows = False
        elif state is State.SENT:  # for its cost, or because it holds a slot while it works
            follows = bool(self._meter or (self._slot and self._slot.held))
        else:
            follows = self._decision.limits.reads_response_body
        if not (follows and connection and upstream):
            self._finish()
            return
        if self._meter:
            self._meter.on_client_left(connection.time_out)
        if not self._pending:
            connection.set_reading(True)
            self._time_client()
            loop = asyncio.get_running_loop()
            self._pending = loop.call_later(upstream.read_timeout, connection.time_out)

    def fail(self, error: HttpError) -> None:
        connection, upstream = self._connection, self._upstream
        if self._state is State.FINISHED:  # `_finish` itself failed, and may not have answered
            self._client.abort()
        if isinstance(error, UpstreamError) and connection and upstream:
            if error.unanswered and self._may_resend(upstream, connection):
                self._state, self._connection, self._resent = State.WAITING, None, True
                upstream.pool.release(connection)
                again = partial(upstream.pool.connect, connection.backend, self._sticky)
                self._wait(again, self._send)
                return
            if self._state is not State.TUNNEL and not self._client.disconnected:
                upstream.failures.add(error.cause)
                if self._state is State.SENT:
                    connection.backend.count_failure(error.cause)
        self._finish(error=error.reply)

    def _may_resend(self, upstream: Upstream, connection: UpstreamConnection) -> bool:
        # Most likely the upstream closed a kept connection just as we used it.
        likely_to_help = connection.reused or len(upstream.pool.backends) > 1
        harmless = self._request.body_length == 0 and self._request.method in _IDEMPOTENT
        return likely_to_help and harmless and not (self._resent or self._client.disconnected)

    def _wait(self, work: Callable[[], Awaitable[Result]], then: Callable[[Result], None]) -> None:
        """For the rare waits that need a task. Finishing cancels it."""

        async def run() -> None:
            try:
                result = await work()
                self._pending = None
                then(result)
            except Exception as error:
                self._pending = None
                self.fail(as_http_error(error))

        self._pending = asyncio.create_task(run())

    # 6. Finish

    def _finish(self, last_bytes: bytes = b"", error: ErrorReply | None = None) -> None:
        """Give back what the request holds, settle its charges, record it, and end its response."""
        state, self._state = self._state, State.FINISHED
        if state is State.FINISHED:
            return
        proxy, client, upstream = self._proxy, self._client, self._upstream
        if self._pending:
            self._pending.cancel()
        if upstream and (connection := self._connection):
            if state is State.TUNNEL:
                connection.close_gently()
            self._connection = None
            if upstream.pool.release(connection) and connection.pinned:
                client.pin(upstream.pool, connection)
        if self._slot:
            self._slot.end(self._request, error.status if error else self._status)
        if self._reader:
            self._reader.release()

        if error and (client.disconnected or state is State.TUNNEL):
            error = None
        status = self._status or (error.status if error else 0)
        meter = self._meter.end() if self._meter else None
        cause, name = error.error if error else "", upstream.name if upstream else ""
        releasing = self._admission.holds_slots and self._admission.release(self._released)
        outcome = self._admission.finish(status, bool(self._sent_at), cause, name, meter)
        if error and not self._status:
            status, last_bytes = proxy.replies.error(client, outcome.decision, error)
            outcome = Outcome(outcome.decision, status, cause, name, outcome.costs)
        proxy.recorder.record(outcome, self._started_at)

        if error and self._status:
            client.break_response()
        elif releasing:  # or the client's next request could find its own slot still taken
            self._last_bytes = last_bytes
        else:
            client.end_response(last_bytes)

    def _released(self) -> None:
        if self._last_bytes is not None:
            self._client.end_response(self._last_bytes)

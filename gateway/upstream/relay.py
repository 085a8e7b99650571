"""One exchange with an upstream: the request there and the response back, both as they flow."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from aiohttp import StreamReader
from aiohttp.http import RawResponseMessage
from aiohttp.streams import EMPTY_PAYLOAD

from gateway.engine.engine import TOO_LARGE, Policy
from gateway.engine.visit import Objection
from gateway.reporting.tally import UpstreamTally
from gateway.server.answers import STORE_AWAY
from gateway.server.request import Failure, Request, bad_request
from gateway.upstream.connection import (
    BODY_BUFFER,
    UNAVAILABLE,
    Response,
    Unanswered,
    UpstreamConnection,
)
from gateway.upstream.heads.request import RequestHeads, wants_websocket
from gateway.upstream.heads.response import response_head
from gateway.upstream.metering import Meter
from gateway.upstream.pool import Pool
from gateway.upstream.tunnel import tunnel
from policies.queue.dispatcher import Permit, Queue, Shed

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_LAST_CHUNK = b"0\r\n\r\n"
_SHED_MESSAGES = {
    "queue_full": "too many requests are waiting for the upstream",
    "queue_timeout": "the upstream had no turn for this request in time",
    "store_unavailable": STORE_AWAY.message,
}


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


class Relay:
    """An upstream as requests use it."""

    def __init__(
        self, pool: Pool, heads: RequestHeads, queue: Queue | None, tally: UpstreamTally
    ) -> None:
        self.pool = pool
        self.queue = queue
        self._heads = heads
        self.tally = tally
        self._read_timeout = pool.settings.read_timeout
        # The upstream works on when a client leaves, so its place there is still taken.
        self._sees_it_through = bool(pool.settings.queue and pool.settings.queue.in_flight)

    async def forward(
        self, request: Request, policy: Policy, our_fields: bytes, meter: Meter | None
    ) -> bytes:
        """Queue, then relay all but the response's last bytes and return those. Raises Failure."""
        turn = None if self.queue is None else await self._wait_for_turn(request, self.queue)
        pool, upstream, complete = self.pool, None, False
        try:
            member = pool.choose()
            upstream = pool.take_idle(member) or await pool.connect(member)
            started = monotonic()
            try:
                message, content = await self._send(request, policy, upstream, meter)
            except Unanswered:
                if not self._may_resend(request, upstream):
                    raise
                lost, upstream = upstream, None
                pool.release(lost, complete=False)
                upstream = await pool.connect(pool.choose(avoid=[lost.member]))
                message, content = await self._send(request, policy, upstream, meter)
            upstream.member.strikes = 0
            self.tally.latencies.append(monotonic() - started)
            if message.code == 101:
                await self._tunnel(request, upstream, message, our_fields)
                return b""

            head, chunked = response_head(request, message, our_fields)
            if meter:
                meter.begin(message.headers)
            if not isinstance(content, bytes):
                if not policy.terms.reads_body:
                    request.on_leave = request.connection.cancel
                    if request.gone:
                        return b""
                if not content.is_eof():
                    request.connection.write(head)
                    head = b""
                content = await self._stream(request, upstream, content, chunked, meter)
            if meter:
                meter.feed(content)
            complete = not request.upload or (request.upload.done() and request.body.at_eof())
            return head + _chunk(content) + _LAST_CHUNK if chunked else head + content
        except Failure as failure:
            at_fault = failure.objection.status >= 500 and not (request.status or request.gone)
            if upstream and at_fault:
                upstream.member.strike(failure.objection.message)
            raise
        finally:
            request.on_leave = None
            if request.give_up:
                request.give_up.cancel()
            if upstream:
                pool.release(upstream, complete)
            if turn:
                turn.release()
            if request.upload and request.upload.cancel():
                await asyncio.wait([request.upload])  # only one reader may wait on the body

    async def _wait_for_turn(self, request: Request, queue: Queue) -> Permit:
        joined = monotonic()
        try:
            turn = await queue.enter((request.client or request.address).subject)
        except Shed as shed:
            message = _SHED_MESSAGES[shed.reason]
            raise Failure(Objection(503, shed.reason, message, shed.retry_after)) from None
        self.tally.waits.append(monotonic() - joined)
        if request.connection.has_left():
            turn.release()
            request.gone = True
            raise bad_request("the client left")
        return turn

    def _may_resend(self, request: Request, upstream: UpstreamConnection) -> bool:
        # Most likely the upstream closed a kept connection just as we used it.
        worth_it = (upstream.reused or len(self.pool.members) > 1) and not request.gone
        return worth_it and request.body is EMPTY_PAYLOAD and request.method in _IDEMPOTENT

    def _send(
        self, request: Request, policy: Policy, upstream: UpstreamConnection, meter: Meter | None
    ) -> asyncio.Future[Response]:
        body = request.body
        data = self._heads.build(
            request, upstream.member.endpoint, policy.strip_prefix, policy.terms.reads_body
        )
        if body is not EMPTY_PAYLOAD:
            _check_body(body, policy)
            if not body.is_eof():
                request.upload = asyncio.create_task(_upload(request, policy, upstream))
            elif request.message.chunked:
                data += _chunk(body.read_nowait()) + _LAST_CHUNK
            else:
                data += body.read_nowait()
        if meter or self._sees_it_through:
            request.on_leave = self._outlast(request, upstream)
        request.sent = True
        return upstream.send(data, self._read_timeout, request)

    def _outlast(self, request: Request, upstream: UpstreamConnection) -> Callable[[], None]:
        def read_on_for_a_while() -> None:
            loop = asyncio.get_running_loop()
            request.give_up = loop.call_later(self._read_timeout, upstream.time_out)

        return read_on_for_a_while

    async def _stream(
        self,
        request: Request,
        upstream: UpstreamConnection,
        content: StreamReader,
        chunked: bool,
        meter: Meter | None,
    ) -> bytes:
        """Relay all but the last piece, and return that."""
        client = request.connection
        while True:
            data = await content.readany()
            if content.at_eof():
                return data
            if meter:
                meter.feed(data)
            client.write(_chunk(data) if chunked else data)
            if client.writing_paused:
                upstream.excuse(+1)
                await client.flushed()
                upstream.excuse(-1)

    async def _tunnel(
        self,
        request: Request,
        upstream: UpstreamConnection,
        message: RawResponseMessage,
        our_fields: bytes,
    ) -> None:
        if not (wants_websocket(request) and message.upgrade):
            raise Failure(UNAVAILABLE)
        client = request.connection
        request.status, request.on_leave = 101, None
        upstream.deadline = inf
        client.write(response_head(request, message, our_fields)[0] + upstream.tail)
        upstream.write(client.take_over())
        ends = client.transport, upstream.transport
        if client.draining:
            return
        if ends[0] and ends[1] and not (ends[0].is_closing() or ends[1].is_closing()):
            await tunnel(ends[0], ends[1])
            upstream.close_gently()


def _check_body(body: StreamReader, policy: Policy) -> None:
    if error := body.exception():
        raise error
    if policy.max_body is not None and body.total_bytes > policy.max_body:
        raise Failure(TOO_LARGE)


async def _upload(request: Request, policy: Policy, upstream: UpstreamConnection) -> None:
    body, chunked = request.body, request.message.chunked
    body.set_read_chunk_size(BODY_BUFFER)
    request.invite_body()
    try:
        while upstream.transport:
            upstream.excuse(+1)
            try:
                data = await request.connection.read(body)
            finally:
                upstream.excuse(-1)
            _check_body(body, policy)
            if chunked:
                data = _chunk(data) + (_LAST_CHUNK if body.at_eof() else b"")
            upstream.write(data)
            if body.at_eof():
                return
            await upstream.flushed()
    except Failure as failure:
        upstream.fail(failure)  # so the origin never takes part of a request for the whole

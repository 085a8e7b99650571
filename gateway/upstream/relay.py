"""One exchange with an upstream: the request there and the response back, both as they flow."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from aiohttp import StreamReader
from aiohttp.http import RawResponseMessage
from aiohttp.streams import EMPTY_PAYLOAD

from gateway.engine.engine import TOO_LARGE, Policy
from gateway.reporting.tally import UpstreamTally
from gateway.server.request import Failure, Request
from gateway.upstream.connection import (
    BODY_BUFFER,
    UNAVAILABLE,
    Response,
    Unanswered,
    UpstreamConnection,
)
from gateway.upstream.heads import RequestHeads, response_head, wants_websocket
from gateway.upstream.metering import Meter
from gateway.upstream.pool import Pool
from gateway.upstream.tunnel import tunnel
from policies.queue.dispatcher import Queue

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_LAST_CHUNK = b"0\r\n\r\n"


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
        """Relay all but the response's last bytes, and return those. Raises Failure."""
        pool, body = self.pool, request.body
        member = pool.choose()
        upstream = pool.take_idle(member) or await pool.connect(member)
        upload = None
        complete = False
        started = monotonic()
        try:
            response, upload = self._send(request, policy, upstream, meter)
            try:
                message, content = await response
            except Unanswered:
                # Most likely the upstream closed a kept connection just as we used it.
                worth_retrying = upstream.reused or len(pool.members) > 1
                repeatable = body is EMPTY_PAYLOAD and request.method in _IDEMPOTENT
                if not (worth_retrying and repeatable) or request.gone:
                    raise
                fresh = await pool.connect(pool.choose(avoid=[upstream.member]))
                pool.release(upstream, False)
                upstream = fresh
                message, content = await self._send(request, policy, upstream, meter)[0]
            upstream.member.strikes = 0
            self.tally.latencies.append(monotonic() - started)
            if message.code == 101:
                await self._tunnel(request, upstream, message, our_fields)
                return b""

            head, chunked = response_head(request, message, our_fields)
            if meter:
                meter.begin(message.headers)
            if isinstance(content, bytes) or content.is_eof():
                last = content if isinstance(content, bytes) else content.read_nowait()
                if meter:
                    meter.feed(last)
            else:
                if not policy.terms.reads_body:
                    request.on_leave, meter = request.connection.cancel, None
                    if request.gone:
                        return b""
                last = await self._stream(request, upstream, head, content, chunked, meter)
                head = b""
            complete = not upload or (upload.done() and body.at_eof())
            return head + _chunk(last) + _LAST_CHUNK if chunked else head + last
        except Failure as failure:
            if not request.status and failure.objection.status >= 500 and not request.gone:
                upstream.member.strike(failure.objection.message)
            raise
        finally:
            request.on_leave = None
            if request.give_up:
                request.give_up.cancel()
            pool.release(upstream, complete)
            if upload and upload.cancel():
                await asyncio.wait([upload])  # only one reader may wait on the body

    def _send(
        self, request: Request, policy: Policy, upstream: UpstreamConnection, meter: Meter | None
    ) -> tuple[asyncio.Future[Response], asyncio.Task[None] | None]:
        body, upload = request.body, None
        data = self._heads.build(
            request, upstream.member.endpoint, policy.strip_prefix, policy.terms.reads_body
        )
        if body is not EMPTY_PAYLOAD:
            _check_body(body, policy)
            if not body.is_eof():
                upload = asyncio.create_task(_upload(request, policy, upstream))
            elif request.message.chunked:
                data += _chunk(body.read_nowait()) + _LAST_CHUNK
            else:
                data += body.read_nowait()
        if meter or self._sees_it_through:
            request.on_leave = self._outlast(request, upstream)
        request.sent = True
        return upstream.send(data, self._read_timeout, request), upload

    def _outlast(self, request: Request, upstream: UpstreamConnection) -> Callable[[], None]:
        def read_on_for_a_while() -> None:
            loop = asyncio.get_running_loop()
            request.give_up = loop.call_later(self._read_timeout, upstream.time_out)

        return read_on_for_a_while

    async def _stream(
        self,
        request: Request,
        upstream: UpstreamConnection,
        head: bytes,
        content: StreamReader,
        chunked: bool,
        meter: Meter | None,
    ) -> bytes:
        client = request.connection
        client.write(head)
        while True:
            data = await content.readany()
            if meter:
                meter.feed(data)
            if content.at_eof():
                return data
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

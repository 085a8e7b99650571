"""A client's connection. The only module that builds on aiohttp's RequestHandler.

Parsing, pipelining and flow control are aiohttp's. This adds deadlines, a bound on the head,
the drain, and a serving loop that makes no task for each request.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic
from typing import Any, cast

import structlog
from aiohttp import StreamReader, web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpRequestParser, RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD
from aiohttp.web_protocol import MAX_MSG_QUEUE_SIZE, _ErrInfo

from gateway import outbox
from gateway.config.schema import Server
from gateway.engine.addresses import Address, Networks
from gateway.server import kernel
from gateway.server.answers import parting_words
from gateway.server.request import Failure, Request, bad_request
from gateway.watchdog import Watchdog

MAX_HEAD = 64 * 1024
MAX_LINE = 32 * 1024
MAX_FIELDS = 256
# Reading pauses at twice this, so the body of a request that waits stays in the network.
_BODY_BUFFER = 32 * 1024
# Closing on unread data resets the connection, and the client may lose our answer. So we read
# on, until it falls silent or has had long enough.
_LINGER_SILENCE = 2.0
_LINGER_TOTAL = 30.0
# An idle connection's next request may already be on its way when a drain begins.
_DRAIN_GRACE = 0.25

PARSER_OPTIONS: dict[str, Any] = {
    "max_line_size": MAX_LINE,
    "max_field_size": MAX_LINE,
    "max_headers": MAX_FIELDS,
    "auto_decompress": False,
}
_TOO_LARGE = _ErrInfo(431, LineTooLong("", MAX_HEAD), "")

log = structlog.get_logger()


class Outlet(BaseProtocol):
    """How a connection on either side writes."""

    __slots__ = ()

    def write(self, data: bytes) -> None:
        outbox.send(self.transport, data)

    async def flushed(self) -> None:
        if self.transport:
            await self._drain_helper()


class HttpServer(web.Server):
    """What all of a process's client connections share."""

    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__(None)  # type: ignore[arg-type]  # our connections call `handle` instead
        self.watchdog = watchdog
        self.draining = False

    def configure(self, settings: Server, handle: Callable[[Request], Awaitable[None]]) -> None:
        self.handle = handle
        self.settings = settings
        self.trusted = Networks(settings.trusted_proxies)
        for connection in self.clients:
            connection.adopt_settings()

    @property
    def clients(self) -> list["ClientConnection"]:
        return self.connections  # type: ignore[return-value]

    def drain(self) -> None:
        self.draining = True
        for connection in self.clients:
            connection.drain()


class ClientConnection(Outlet, web.RequestHandler):
    def __init__(self, server: HttpServer, descriptor: int, peer: Address, secure: bool) -> None:
        super().__init__(
            server,
            loop=server._loop,
            keepalive_timeout=0,
            tcp_keepalive=False,
            access_log=None,  # type: ignore[arg-type]
            read_bufsize=_BODY_BUFFER,
            **PARSER_OPTIONS,
        )
        self.peer = peer
        self.secure = secure
        self.closing = server.draining  # no request is served after the present one
        self.forwarding_fields: tuple[str, bytes] | None = None  # a cache for upstream.heads
        self._server = server
        self._descriptor = descriptor
        self.adopt_settings()
        self.deadline = monotonic() + server.settings.header_timeout
        self.request: Request | None = None
        self.cancel: Callable[[], object] = lambda: None  # interrupts the present request
        self._stall: asyncio.TimerHandle | None = None
        self._linger_until = 0.0
        self._delivered = False
        # What the parser is in the middle of. `_simple` means between messages.
        self._simple = True
        self._incoming: StreamReader = EMPTY_PAYLOAD
        self._chunked = False
        self._fruitless = 0  # bytes since the last head or piece of body
        self._last_bytes = b""

    def adopt_settings(self) -> None:
        self.trusted = self.peer in self._server.trusted
        self._idle_timeout = self._server.settings.idle_timeout
        self.forwarding_fields = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # Not aiohttp's, which sets TCP_NODELAY at some cost although uvloop has done so.
        self.transport = cast(asyncio.Transport, transport)
        self._server.connection_made(self, self.transport)
        self._task_handler = self._loop.create_task(self.start())
        self.cancel = self._task_handler.cancel
        self._server.watchdog.watched.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._server.watchdog.watched.discard(self)
        if self._stall:
            self._stall.cancel()
        if request := self.request:
            request.gone = True
            if request.on_leave:
                request.on_leave()
        if self._incoming is not EMPTY_PAYLOAD:
            self._fail_body(bad_request("the client left"))
        super().connection_lost(None)

    # Serving

    async def start(self) -> None:
        try:
            await self._serve()
        except Failure as failure:
            self.write(parting_words(failure.objection))
            self._finish(linger=True)
        except Exception:
            log.exception("request_failed")
            self.abort()
        finally:
            self.request = None
            self.cancel = lambda: None

    async def _serve(self) -> None:
        messages, server = self._messages, self._server
        while self.transport:
            if not messages:
                if self._close:
                    return self._finish(linger=True)
                self._waiter = self._loop.create_future()
                await self._waiter
                self._waiter = None
                continue
            message, body = messages.popleft()
            self._parser.message_consumed()  # type: ignore[union-attr]
            if self._buffer_paused and len(messages) <= self._msg_queue_resume_size:
                self._resume_reading_if_drained()
            if not isinstance(message, RawRequestMessage):
                raise _unreadable(message)
            # What follows an upgrade is not HTTP, even if the upgrade is declined.
            if (self._upgraded or self._close) and not messages:
                self.closing = True
            self.deadline = inf
            self.request = request = Request(self, message, body)
            await server.handle(request)
            self.request = None
            if not request.keep_alive:
                return self._finish(linger=bool(messages) or not body.is_eof())
            if body is not EMPTY_PAYLOAD:
                try:
                    while not body.at_eof():
                        await self.read(body)
                except Failure:
                    return self._finish(linger=True)
            if self._paused:
                await self.flushed()
            elif messages:
                await asyncio.sleep(0)  # a long pipeline of refusals would never yield by itself
            self.deadline = monotonic() + (_DRAIN_GRACE if self.closing else self._idle_timeout)
        return None

    def _finish(self, linger: bool) -> None:
        self._close = True
        if not (transport := self.transport):
            return
        self.write(b"")  # what is still in the outbox
        if not linger or transport.is_closing():
            transport.close()
            self._linger_until = 0.0
            self.deadline = monotonic() if self.secure else inf
            self._watch_stall()
            return
        self._linger_until = monotonic() + _LINGER_TOTAL
        self.deadline = monotonic() + _LINGER_SILENCE
        transport.resume_reading()
        if transport.can_write_eof():
            transport.write_eof()

    def drain(self) -> None:
        self.closing = True
        if not self.request:
            if self._simple:
                self.deadline = min(self.deadline, monotonic() + _DRAIN_GRACE)
        elif self.request.status == 101:
            self._finish(linger=False)

    @property
    def draining(self) -> bool:
        return self._server.draining

    def has_left(self) -> bool:
        """While reading is paused for a large body, the loop does not see a client leave."""
        return self._reading_paused and kernel.hung_up(self._descriptor)

    def expire(self) -> None:
        if self.transport and self.transport.is_closing():
            # TLS would wait for the client's goodbye, which an idle one never sends. Having had
            # nothing left to deliver at two sweeps in a row is enough.
            delivered, self._delivered = self._delivered, self._unsent() == (0, 0)
            if delivered and self._delivered:
                self.transport.abort()
            return
        if self.request and not self._incoming.is_eof():
            self.deadline = inf
            self._fail_body(bad_request("the body stalled", 408))
            return
        if self._fruitless and self._incoming.is_eof() and not self._close:
            self.write(parting_words(bad_request("the head took too long", 408).objection))
        self._finish(linger=False)

    # Reading

    def data_received(self, data: bytes) -> None:
        if self._close:
            if self._linger_until:
                self.deadline = min(monotonic() + _LINGER_SILENCE, self._linger_until)
            return
        messages = self._messages
        before = len(messages)
        if self._simple:
            web.RequestHandler.data_received(self, data)
            whole = len(messages) == before + 1 and messages[-1][1] is EMPTY_PAYLOAD
            if whole and len(data) <= MAX_HEAD:
                return
            self._follow(data, before, progressed=False)
        else:
            had = self._incoming.total_bytes
            web.RequestHandler.data_received(self, data)
            self._follow(data, before, self._incoming.total_bytes > had)

    def _follow(self, data: bytes, before: int, progressed: bool) -> None:
        """Keep track of a read that was anything but one whole request without a body."""
        messages = self._messages
        if self._simple and len(messages) == before and data in (b"\r\n", b"\n"):
            return None  # some clients send one after a body
        if not self._fruitless and data and self._simple and not self.request:
            self.deadline = monotonic() + self._server.settings.header_timeout
        self._fruitless += len(data)
        for index in range(before, len(messages)):
            message, body = messages[index]
            if self._chunked and self._incoming.is_eof():
                return self._stop_reading(index)
            if not isinstance(message, RawRequestMessage):
                return self._stop_reading(index, message)
            if self._fruitless > MAX_HEAD and _size(message) > MAX_HEAD:
                return self._stop_reading(index, _TOO_LARGE)
            self._incoming, self._chunked, progressed = body, message.chunked, True
        if progressed or self._upgraded:
            self._fruitless = 0
        elif self._fruitless > MAX_HEAD and data and not self._buffer_paused:
            return self._stop_reading(len(messages), _TOO_LARGE)
        if self._chunked:
            self._last_bytes = (self._last_bytes + data[-4:])[-4:]
            if self._incoming.is_eof():
                self._replace_parser()
        if self._incoming.is_eof():
            self._incoming = EMPTY_PAYLOAD
        self._simple = self._incoming is EMPTY_PAYLOAD and not self._fruitless
        return None

    def _replace_parser(self) -> None:
        """aiohttp's parser would put a chunked message's trailer among the next one's headers."""
        self._chunked, self._fruitless = False, 0
        if self._last_bytes != b"\r\n\r\n" or self._buffer_paused or self._upgraded:
            self._stop_reading(len(self._messages))  # it may hold part of the next request
        else:
            self._parser = HttpRequestParser(
                self,
                self._loop,
                _BODY_BUFFER,
                max_msg_queue_size=MAX_MSG_QUEUE_SIZE,
                **PARSER_OPTIONS,
            )

    def _stop_reading(self, keep: int, error: _ErrInfo | None = None) -> None:
        """Serve the first `keep` messages, report the error if there is one, and close."""
        self._close = True
        while len(self._messages) > keep:
            self._messages.pop()
        if not self._incoming.is_eof():
            self._fail_body(bad_request("the body is malformed"))
        elif error:
            self._messages.append((error, EMPTY_PAYLOAD))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail_body(self, failure: Failure) -> None:
        if not self._incoming.is_eof():
            self._incoming.set_exception(failure)

    async def read(self, body: StreamReader) -> bytes:
        """The next piece of a body; empty at its end. Raises Failure."""
        self.deadline = monotonic() + self._server.settings.stall_timeout
        try:
            return await body.readany()
        except RuntimeError:  # aiohttp's word for a connection that closed before we asked
            raise bad_request("the client left") from None
        finally:
            self.deadline = inf

    def take_over(self) -> bytes:
        """Stop reading HTTP. Returns what has arrived since the request."""
        tail, self._message_tail = self._message_tail, b""
        return tail

    # Writing

    def pause_writing(self) -> None:
        self._paused = True
        self._watch_stall()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall and not self._close:
            self._stall.cancel()

    def _unsent(self) -> tuple[int, int | None]:
        """Ours and the kernel's. Ours alone moves too rarely to show a slow reader's progress."""
        assert self.transport
        return self.transport.get_write_buffer_size(), kernel.unacknowledged(self._descriptor)

    def _watch_stall(self, before: object = None) -> None:
        """Give up on a client that takes nothing of what we wrote for a whole stall_timeout."""
        if self._stall:
            self._stall.cancel()
        if not self.transport or not (self.secure or self.transport.get_write_buffer_size()):
            return
        if (unsent := self._unsent()) == before:
            self.abort()
        else:
            timeout = self._server.settings.stall_timeout
            self._stall = self._loop.call_later(timeout, self._watch_stall, unsent)

    def abort(self) -> None:
        """Reset the connection: even a client that reads until the close sees the fault."""
        if self.transport:
            with contextlib.suppress(OSError, AttributeError):  # it is closed already
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            self.transport.abort()


def _size(message: RawRequestMessage) -> int:
    return len(message.path) + sum(
        len(name) + len(value) + 4 for name, value in message.raw_headers
    )


def _unreadable(error: _ErrInfo) -> Failure:
    """aiohttp's own text quotes the client's bytes, which may hold a key."""
    if isinstance(error.exc, LineTooLong) or error.message.startswith("Too many headers"):
        return bad_request("a head may be 64 KiB in 256 fields, and one line 32 KiB", 431)
    return bad_request("this is not valid HTTP/1.1")

"""HTTP/1.1 on a client's connection: one request at a time, each given to a handler.

The handler pulls the request's body with `take_body`, and answers with `begin_response`, `write`
and `end_response`. Until then, what the client sends is buffered, and past a bound not read.
"""

import asyncio
from math import inf
from time import monotonic
from typing import Final, Protocol

import structlog

from gateway.addresses import Address
from gateway.buffers import cut, joined
from gateway.config.schema import Server
from gateway.downstream.client_socket import ClientSocket
from gateway.downstream.request_head import check_unfinished, parse_head
from gateway.http.errors import INTERNAL, ClientError, ErrorReply, HttpError
from gateway.http.fields import MAX_HEAD
from gateway.http.framing import ChunkedDecoder, Decoder, FramingError, LengthDecoder
from gateway.http.request import RequestInfo
from gateway.net import backlog, kernel
from gateway.net.watchdog import Watchdog
from policies.batching import soon

# Reading pauses past this, so the body of a request that waits stays in the socket. An unwanted
# body with no more than this to come is read and dropped, which saves the client a new connection.
_BODY_BUFFER: Final = 64 * 1024
# An idle connection's next request may already be on its way when a drain begins.
_DRAIN_GRACE: Final = 0.25

log = structlog.get_logger()


class RequestHandler(Protocol):
    def start(self) -> None: ...

    def on_request_body(self) -> None:
        """`take_body` has more, or an error."""

    def on_client_writable(self) -> None: ...

    def on_disconnect(self) -> None: ...

    def fail(self, error: HttpError) -> None: ...


class Closable(Protocol):
    def close(self) -> None: ...


class Service(Protocol):
    def handler(self, connection: "ClientConnection", request: RequestInfo) -> RequestHandler: ...

    def reject(self, reply: ErrorReply) -> bytes:
        """The response to what never became a request."""


class HttpServer:
    """What all of a process's client connections share."""

    settings: Server
    service: Service

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.clients: dict[ClientConnection, None] = {}  # oldest first
        self.draining = False

    def configure(self, settings: Server, service: Service) -> None:
        self.settings = settings
        self.service = service
        self.client_ip_header: str = settings.client_ip_header
        self.idle_timeout: float = settings.idle_timeout
        for connection in self.clients:
            connection.set_peer(connection.peer)

    def drain(self) -> None:
        self.draining = True
        for connection in list(self.clients):
            connection.drain()


class ClientConnection(ClientSocket):
    _request: RequestInfo

    def __init__(self, server: HttpServer, descriptor: int, peer: Address, secure: bool) -> None:
        super().__init__(server.watchdog, descriptor, secure, server.settings.header_timeout)
        self.server = server
        self.set_peer(peer)
        self.pinned: dict[object, Closable] = {}  # upstream connections that end with this one
        self.disconnected = self.writing_paused = self._reading_paused = False
        self._buffer = b""  # what follows the present request
        self._checked = 0  # how much of that is known to be the start of a head
        self._handler: RequestHandler | None = None
        self._decoder: Decoder | None = None  # while a body is arriving
        self._body: list[bytes] = []
        self._body_size = 0
        self._body_error: ClientError | None = None
        self._behind = False  # the buffer holds body that waits in the backlog to be decoded
        self._continue_sent = self._keep_alive = self._tunnel = False
        self._input_ended = False  # whatever else arrives is dropped
        server.clients[self] = None

    def set_peer(self, peer: Address) -> None:
        self.peer = peer
        self.trusted = peer in self.server.settings.trusted_proxies

    def pin(self, pool: object, connection: Closable) -> None:
        if self.disconnected:
            connection.close()
        else:
            self.pinned[pool] = connection

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.server.clients.pop(self, None)
        self.disconnected = self._input_ended = True
        self.writing_paused = False
        while self.pinned:
            self.pinned.popitem()[1].close()
        if self._handler:
            self._handler.on_disconnect()

    # Reading

    def data_received(self, data: bytes) -> None:
        if self._input_ended:
            self._linger_on()
            return
        if self._decoder and not self._behind:
            self._read_body(self._decoder, data)
            self._offer_body()
        else:
            self._buffer = joined(self._buffer, data)
            soon(ClientConnection._read_head, self)
        if self._body_size or len(self._buffer) > MAX_HEAD:
            self._throttle()

    def _offer_body(self) -> None:
        if self._handler:
            self.deadline = inf
            self._handler.on_request_body()
        else:
            self._await_request()

    def _catch_up(self) -> None:
        self._behind = False
        if self._decoder and not self._input_ended:
            self._read_body(self._decoder, self._buffer)
            self._offer_body()
        self._throttle()

    def _read_head(self) -> None:
        if self._handler or self._decoder or self._input_ended or self.writing_paused:
            return
        data = self._buffer.lstrip(b"\r\n")  # some clients send a line end after a body
        end = data.find(b"\r\n\r\n", self._checked - 3 if self._checked > 3 else 0, MAX_HEAD) + 4
        try:
            if end < 4:
                self._await_rest_of_head(data)
                return
            head, rest = cut(data, end)
            self._request = request = parse_head(
                head, self.peer, self.trusted, self.secure, self.server.client_ip_header
            )
            self._buffer, self._checked, self.deadline = rest, 0, inf
            self._keep_alive = False
            if (length := request.body_length) != 0:
                self._continue_sent = False
                self._decoder = LengthDecoder(length) if length else ChunkedDecoder()
                self._read_body(self._decoder, self._buffer)
            if self._reading_paused:
                self._throttle()
            self._handler = self.server.service.handler(self, request)
            self._handler.start()
        except ClientError as error:
            self._fail(error)
        except Exception:
            log.exception("request_failed")
            self._fail(HttpError(INTERNAL))

    def _await_rest_of_head(self, start: bytes) -> None:
        check_unfinished(start, self._checked)
        if start and not self._checked:
            self.deadline = monotonic() + self.server.settings.header_timeout
        self._buffer, self._checked = start, len(start)
        self._throttle()

    def _fail(self, error: HttpError) -> None:
        if self._handler:
            self._handler.fail(error)
        else:
            self.write(self.server.service.reject(error.reply))
            self._close(linger=True)

    def _read_body(self, decoder: Decoder, data: bytes) -> None:
        try:
            piece, self._buffer = decoder.feed(data)
        except FramingError as error:
            self._fail_body(ClientError(f"the body is malformed: {error}"))
            return
        if piece:
            self._body.append(piece)
            self._body_size += len(piece)
        if decoder.done:
            self._decoder = None
        elif self._buffer:
            self._behind = True
            self._throttle()
            backlog.add(self._catch_up)

    def _fail_body(self, error: ClientError) -> None:
        self._body_error, self._input_ended, self._buffer = error, True, b""
        self._keep_alive = False

    def take_body(self) -> tuple[bytes, bool]:
        """What has arrived since the last call, and whether that is all. Raises ClientError."""
        if error := self._body_error:
            raise ClientError(error.reply.message, error.reply.status)
        data = b"".join(self._body)
        self._drop_body()
        if self._decoder:
            self.deadline = monotonic() + self.server.settings.stall_timeout
            if self._awaits_continue:
                self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._continue_sent = True
        return data, not self._decoder

    def _drop_body(self) -> None:
        self._body.clear()
        self._body_size = 0
        if self._reading_paused:
            self._throttle()

    @property
    def _awaits_continue(self) -> bool:
        if self._continue_sent or not self._request.http11:
            return False
        return self._request.headers.get("Expect", "").lower() == "100-continue"

    def _throttle(self) -> None:
        full = self._behind or len(self._buffer) > MAX_HEAD or self._body_size > _BODY_BUFFER
        if full != self._reading_paused and self.transport and not self.transport.is_closing():
            self._reading_paused = full
            (self.transport.pause_reading if full else self.transport.resume_reading)()

    def has_left(self) -> bool:
        """While reading is paused for a large body, the loop does not see a client leave."""
        return self.disconnected or (self._reading_paused and kernel.hung_up(self._descriptor))

    def take_over(self) -> bytes:
        """Stop reading HTTP, for a tunnel. Returns what has arrived since the request."""
        tail, self._buffer, self._tunnel = self._buffer, b"", True
        return tail

    # Writing

    def begin_response(self, delimited: bool = True) -> bytes:
        """Decides whether the connection outlives the response, and returns the field to say so."""
        request = self._request
        if not (delimited and request.keep_alive) or self.server.draining or self._input_ended:
            return b"Connection: close\r\n"
        if decoder := self._decoder:
            small = isinstance(decoder, LengthDecoder) and decoder.left <= _BODY_BUFFER
            if not small or self._awaits_continue:
                return b"Connection: close\r\n"
        self._keep_alive = True
        return b"" if request.http11 else b"Connection: keep-alive\r\n"

    def end_response(self, data: bytes) -> None:
        """Write the response's last bytes, and go on to the next request."""
        self._handler = None
        self.post(data)
        if self._keep_alive:
            self._await_request()
        else:
            self._input_ended = True
            soon(self._close, bool(self._buffer or self._decoder))

    def break_response(self) -> None:
        """End a response that has begun, so that the client sees that it is incomplete."""
        self._keep_alive = False
        if not self._request.http11:  # where a close is how a whole body ends
            self.abort()
        self.end_response(b"")

    def _await_request(self) -> None:
        if self._body_size:
            self._drop_body()
        server = self.server
        if self._input_ended or (self._decoder and server.draining):
            self._close(linger=True)
        elif self._decoder:
            self.deadline = monotonic() + server.settings.stall_timeout
        else:
            idle = _DRAIN_GRACE if server.draining else server.idle_timeout
            self.deadline = monotonic() + idle
            if self._buffer:  # in a turn of its own, or a long pipeline would hold the loop
                asyncio.get_running_loop().call_soon(self._read_head)

    def pause_writing(self) -> None:
        self.writing_paused = True
        self._watch_stall(self.server.settings.stall_timeout)

    def resume_writing(self) -> None:
        self.writing_paused = False
        if self._stall and not self._input_ended:
            self._stall.cancel()
        if self._handler:
            self._handler.on_client_writable()
        elif self._buffer:
            asyncio.get_running_loop().call_soon(self._read_head)

    # Ending

    @property
    def idle(self) -> bool:
        """Whether closing it would cut no request short."""
        unsent = self.transport and self.transport.get_write_buffer_size()
        return not (self._handler or unsent or len(self._buffer) > self._checked)

    def drain(self) -> None:
        if self._tunnel:
            self._close(linger=False)
        elif self._decoder and not self._handler:  # answered, with a body still to be dropped
            self._close(linger=True)
        elif not (self._handler or self._checked):
            self.deadline = min(self.deadline, monotonic() + _DRAIN_GRACE)

    def expire(self) -> None:
        if not self.transport or self.transport.is_closing():
            super().expire()
        elif self._handler:
            self.deadline = inf
            self._fail_body(ClientError("the body stalled", 408))
            self._handler.on_request_body()
        else:
            if self._checked and not self._input_ended:
                late = ClientError("the request's head took too long to arrive", 408)
                self.write(self.server.service.reject(late.reply))
            self._close(linger=False)

    def shed(self, reply: ErrorReply) -> None:
        """Answer a request that is waiting, and close. To its handler, the client has left."""
        self.write(self.server.service.reject(reply))
        self.disconnected = True
        self._fail_body(ClientError(reply.message, reply.status))
        self._close(linger=False)

    def _close(self, linger: bool) -> None:
        self._input_ended, self._buffer = True, b""
        if not (transport := self.transport):
            return
        self.flush()
        if linger and not transport.is_closing():
            self._drop_body()
            self._linger(transport)
        else:
            self._close_gently(transport, self.server.settings.stall_timeout)

"""HTTP/1.1 on a connection to an upstream: one request at a time, answered to a handler."""

import asyncio
import contextlib
import os
import re
from functools import partial
from math import inf
from time import monotonic
from typing import Final, Protocol, cast

import structlog

from gateway.buffers import cut, joined
from gateway.http.errors import INTERNAL, HttpError, UpstreamError
from gateway.http.fields import MAX_HEAD
from gateway.http.framing import (
    Decoder,
    FramingError,
    LengthDecoder,
    LenientChunkedDecoder,
    UntilCloseDecoder,
)
from gateway.net import backlog
from gateway.net.outbox import Writer
from gateway.net.watchdog import Watchdog
from gateway.upstream.backend import Backend
from gateway.upstream.response_head import ResponseHead

_find_head_end: Final = re.compile(rb"\n(?:\r\n|\n)").search
_UNTIL_CLOSE: Final = UntilCloseDecoder()
# How much is handled in one step. The rest waits in the backlog.
_INSPECTED_A_STEP: Final = 16 * 1024
_INTERIM_HEADS_A_STEP: Final = 16

log = structlog.get_logger()


class ResponseHandler(Protocol):
    """The last call is one with `done`, or `fail`."""

    def on_interim_response(self, head: ResponseHead) -> None: ...

    def on_response(self, head: ResponseHead, body: bytes, done: bool) -> None:
        """`body` is as much of it as came with the head."""

    def on_response_body(self, body: bytes, done: bool) -> None: ...

    def on_upstream_writable(self) -> None: ...

    def fail(self, error: HttpError) -> None: ...


class UpstreamConnection(Writer):
    def __init__(self, backend: Backend["UpstreamConnection"], watchdog: Watchdog) -> None:
        super().__init__()
        self.backend = backend
        self.address = ""
        self.deadline = inf
        self.reused = False
        self.keep_alive = 0.0  # after a whole response, for how long the upstream keeps it open
        self.pinned = False  # it is signed in as one client, and may serve no other
        self.uploading = False  # more of the request is to come, so silence is no fault
        self.writing_paused = self._reading_paused = False
        self._watchdog = watchdog
        self._timeout = self._offered_keep_alive = 0.0
        self._handler: ResponseHandler | None = None
        self._head_only = False
        self._buffer = b""  # what has arrived and is not yet relayed
        self._searched = 0  # how much of that is known to hold no end of a head
        self._head_room = MAX_HEAD  # what interim responses have left of it
        self._decoder: Decoder | None = None  # while a body is arriving
        self._behind = False  # the buffer waits in the backlog, and nothing more is read
        self._inspected = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._watchdog.watched.add(self)

    # Writing

    def send(
        self,
        data: bytes,
        handler: ResponseHandler,
        timeout: float,
        head_only: bool,
        inspected: bool = False,
    ) -> None:
        """Begin a request. The upstream may be silent for `timeout`.

        If the response's body is `inspected`, which takes time, the handler gets it in steps.
        """
        self._handler = handler
        self._inspected = inspected
        self._timeout = timeout
        self._head_only = head_only
        self._head_room = MAX_HEAD
        self.deadline = monotonic() + timeout
        self.keep_alive = 0.0
        if self.transport:
            self.post(data)
        else:
            self.connection_lost(None)

    def write(self, data: bytes) -> None:
        self.deadline = monotonic() + self._timeout
        super().write(data)

    def pause_writing(self) -> None:
        self.writing_paused = True
        self.deadline = monotonic() + self._timeout

    def resume_writing(self) -> None:
        self.writing_paused = False
        if self._handler:
            self.deadline = monotonic() + self._timeout
            self._handler.on_upstream_writable()

    # Reading

    def set_reading(self, reading: bool) -> None:
        if reading == self._reading_paused and self.transport and not self.transport.is_closing():
            self._reading_paused = not reading
            self.deadline = monotonic() + self._timeout
            self._throttle()

    def _throttle(self) -> None:
        if self.transport and not self.transport.is_closing():
            paused = self._reading_paused or self._behind
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def _fall_behind(self, rest: bytes) -> None:
        self._buffer, self._behind = rest, True
        self._throttle()
        backlog.add(self._catch_up)

    def _catch_up(self) -> None:
        self._behind = False
        self._read()
        self._throttle()

    def data_received(self, data: bytes) -> None:
        if not self._handler:  # nobody asked for this
            self.close()
            return
        self._buffer = joined(self._buffer, data)
        self._read()

    def _read(self) -> None:
        handler, data = self._handler, self._buffer
        if not (handler and data) or self._behind:
            return
        self._buffer = b""
        try:
            head, decoder = None, self._decoder
            if not decoder:
                head, data = self._read_head(handler, data)
                if not head:
                    return
                decoder = self._decoder_for(head)
            if self._inspected and not (head and head.status == 101):
                data, later = cut(data, _INSPECTED_A_STEP)
                body, rest = decoder.feed(data)
                rest = joined(rest, later)
            else:
                body, rest = decoder.feed(data)
            if decoder.done:
                self._handler = self._decoder = None
                spoilt = rest or self.uploading or not self.transport
                self.keep_alive = 0.0 if spoilt else self._offered_keep_alive
            else:
                self._decoder = decoder
                self.deadline = monotonic() + self._timeout
                if rest:
                    self._fall_behind(rest)
            if head:
                handler.on_response(head, body, decoder.done)
            else:
                handler.on_response_body(body, decoder.done)
        except HttpError as error:
            self._fail(handler, error)
        except FramingError as fault:  # compiled code gives a name one type
            self._fail(handler, UpstreamError(f"its body is malformed: {fault}"))
        except Exception:
            log.exception("request_failed")
            self._fail(handler, HttpError(INTERNAL))

    def _read_head(
        self, handler: ResponseHandler, data: bytes
    ) -> tuple[ResponseHead | None, bytes]:
        """The final head, once it is whole, and what follows it."""
        data, searched, self._searched = data.lstrip(b"\r\n"), self._searched, 0
        interim = 0
        while found := _find_head_end(data, searched, self._head_room):
            if interim == _INTERIM_HEADS_A_STEP:
                self._fall_behind(data)
                return None, b""
            end = found.end()
            head, data = ResponseHead(data[:end]), data[end:]
            self._head_room -= end
            if head.status >= 200 or head.status == 101:
                return head, data
            handler.on_interim_response(head)
            data, searched, interim = data.lstrip(b"\r\n"), 0, interim + 1
        if not b"HTTP/1.".startswith(data[:7]):
            raise UpstreamError("the status line is malformed")
        if len(data) >= self._head_room:
            raise UpstreamError("its head is over 64 KiB")
        self._buffer, self._searched = data, len(data) - 2
        self.deadline = monotonic() + self._timeout
        return None, b""

    def _decoder_for(self, head: ResponseHead) -> Decoder:
        """RFC 9112, section 6.3."""
        self._offered_keep_alive = head.keep_alive
        if head.status == 101:
            return _UNTIL_CLOSE
        if self._head_only or head.status in (204, 304):
            return LengthDecoder(0)
        if head.chunked:
            return LenientChunkedDecoder()
        return _UNTIL_CLOSE if head.length is None else LengthDecoder(head.length)

    # Ending

    def expire(self) -> None:
        waits_for_client = self._reading_paused or (self.uploading and not self.writing_paused)
        if not self._handler:
            self.close()
        elif waits_for_client:
            self.deadline = monotonic() + self._timeout
        else:
            self.time_out()

    def time_out(self) -> None:
        if self._handler:
            self._fail(self._handler, UpstreamError("read_timeout passed", timed_out=True))

    def _fail(self, handler: ResponseHandler, error: HttpError) -> None:
        self.close()
        handler.fail(error)

    def close(self) -> None:
        """The handler, if any, hears nothing more."""
        self._handler, self.keep_alive = None, 0.0
        self.backend.idle.pop(self, None)
        transport, self.transport = self.transport, None
        if transport:
            transport.abort()

    def abort(self) -> None:
        """As `close`, but the handler is told."""
        if self.transport:
            self.transport.abort()

    def close_gently(self) -> None:
        """Deliver what was written first, within the read timeout."""
        transport, self.transport = self.transport, None
        if transport:
            transport.close()
            asyncio.get_running_loop().call_later(self._timeout, transport.abort)
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.watched.discard(self)
        if exc and self._handler and not self._decoder:
            self._fetch_early_response()
        self.transport = None
        self._end(exc)

    def _end(self, exc: Exception | None) -> None:
        """Once all that arrived has been relayed."""
        self._read()
        handler = self._handler
        if handler and self._behind:
            backlog.add(partial(self._end, exc))
            return
        self.close()
        if not handler:
            return
        if self._decoder is _UNTIL_CLOSE and not exc:
            handler.on_response_body(b"", True)
        elif self._buffer or self._head_room < MAX_HEAD:
            handler.fail(UpstreamError("it closed the connection within its response"))
        else:
            handler.fail(UpstreamError("it closed the connection unanswered", unanswered=True))

    def _fetch_early_response(self) -> None:
        """An origin that refuses an upload and hangs up fails our write before we have read why."""
        if self.transport and not self.backend.endpoint.tls:
            with contextlib.suppress(OSError, AttributeError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                self.uploading = True  # so that it is not kept
                self._buffer += os.read(descriptor, 4 * MAX_HEAD)

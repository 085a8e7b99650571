"""A connection to an upstream. The only module that builds on aiohttp's response parser."""

import asyncio
import contextlib
import os
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, cast

from aiohttp import StreamReader
from aiohttp.hdrs import CONTENT_LENGTH
from aiohttp.http import HttpProcessingError, HttpResponseParser, RawResponseMessage
from aiohttp.streams import EMPTY_PAYLOAD

from gateway import outbox
from gateway.engine.visit import Objection
from gateway.server.connection import MAX_HEAD, PARSER_OPTIONS, Outlet
from gateway.server.request import Failure, Request, has_unknown_coding
from gateway.upstream.heads.response import response_head
from gateway.watchdog import Watchdog

if TYPE_CHECKING:
    from gateway.upstream.pool import Member

# Reading pauses at twice this.
BODY_BUFFER = 256 * 1024

UNAVAILABLE = Objection(502, "upstream_unavailable", "the upstream did not answer properly")
TIMED_OUT = Objection(504, "upstream_timeout", "the upstream did not answer in time")

Response = tuple[RawResponseMessage, bytes | StreamReader]


class Unanswered(Failure):
    """The connection closed before any byte of a response."""


class UpstreamConnection(Outlet):
    def __init__(self, member: "Member", watchdog: Watchdog) -> None:
        super().__init__(asyncio.get_running_loop())
        self.member = member
        self.address = ""
        self.reused = False
        self.reusable = False
        self.deadline = inf
        self.excused = 0  # while we wait for the client, the upstream's silence is no fault
        self.tail = b""  # what came after a 101
        self._watchdog = watchdog
        self._timeout = 0.0
        self._response: asyncio.Future[Response] | None = None
        self._body: StreamReader = EMPTY_PAYLOAD
        self._head_parser = self._new_parser(with_body=False)  # only ever fed whole heads
        self._head_size = 0
        self._request: Request | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._watchdog.watched.add(self)

    def send(
        self, data: bytes, timeout: float, request: Request | None = None
    ) -> asyncio.Future[Response]:
        """Begin a request. The future, and the response's body, raise Failure."""
        self._request = request
        self._parser = None
        self._head_size = 0
        self._timeout = timeout
        self.deadline = monotonic() + timeout
        self.reusable = False
        self._response = response = self._loop.create_future()
        if self.transport is None:
            self.fail(Unanswered(UNAVAILABLE))
        outbox.post(self.transport, data)
        return response

    def _new_parser(self, with_body: bool) -> HttpResponseParser:
        return HttpResponseParser(
            self,
            self._loop,
            BODY_BUFFER,
            response_with_body=with_body,
            read_until_eof=True,
            **PARSER_OPTIONS,
        )

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._upgraded:  # a tunnel may be silent, but may not stop reading
            self.deadline = monotonic() + self._timeout

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._upgraded:
            self.deadline = inf

    def excuse(self, change: int) -> None:
        self.excused += change
        self.deadline = monotonic() + self._timeout

    def data_received(self, data: bytes) -> None:
        try:
            if self._response is None:
                if self._upgraded:
                    self.tail += data
                elif not self._body.is_eof():
                    self._parse(data)
                elif data:  # nobody asked for this
                    self.close()
            elif self._parser or not self._take_whole(data):
                self._parse(data)
        except HttpProcessingError:
            self.fail(Failure(UNAVAILABLE))

    def _take_whole(self, data: bytes) -> bool:
        """Most responses come in one read. Those need no stream, and no parser of their own."""
        start = data.find(b"\r\n\r\n", 0, MAX_HEAD) + 4
        # Not a 1xx, after which comes another head; nor one whose lines end in bare newlines.
        if start < 4 or data.startswith(b"1", 9) or data.find(b"\n\n", 0, start) >= 0:
            return False
        messages = self._head_parser.feed_data(data[:start])[0]
        if not messages:
            return False
        message = messages[0][0]
        if message.code < 200:
            return False
        if message.code in (204, 304) or self._head_only():
            end = start
        elif length := message.headers.get(CONTENT_LENGTH):
            end = start + int(length[-20:])
        else:
            return False
        if end > len(data):
            return False
        self._answer(message, data[start:end])
        if end < len(data):
            self.reusable = False
        return True

    def _head_only(self) -> bool:
        return self._request is not None and self._request.method == "HEAD"

    def _parse(self, data: bytes) -> None:
        # A parser for each response: a used one leaks trailers and stray bytes into the next.
        self._parser = self._parser or self._new_parser(with_body=not self._head_only())
        self.deadline = monotonic() + self._timeout
        if self._response:
            self._head_size += len(data)
        messages, upgraded, tail = self._parser.feed_data(data)
        for message, body in messages:
            if not self._response:
                self.reusable = False
            elif message.code < 100 or has_unknown_coding(message):
                self.fail(Failure(UNAVAILABLE))
            elif message.code >= 200 or message.code == 101:
                self._body = body
                self._answer(message, body)
            elif message.code != 100 and self._request and self._request.http11:
                # Such as Early Hints. Whether to send the body is for us to say.
                self._request.connection.write(response_head(self._request, message, b"")[0])
        if upgraded:
            self._upgraded, self.tail, self.reusable = True, tail, False
            self._pause_transport_reading()
        elif self._response and self._head_size > MAX_HEAD:
            self.fail(Failure(UNAVAILABLE))

    def _answer(self, message: RawResponseMessage, body: bytes | StreamReader) -> None:
        response, self._response, self._request = self._response, None, None
        self.reusable = not message.should_close
        if response and not response.done():
            response.set_result((message, body))

    def expire(self) -> None:
        if self.excused:
            self.deadline = inf
        else:
            self.time_out()

    def time_out(self) -> None:
        self.fail(Failure(TIMED_OUT))

    def fail(self, failure: Failure) -> None:
        response, self._response = self._response, None
        if response and not response.done():
            response.set_exception(failure)
        if not self._body.is_eof() and not self._body.exception():
            self._body.set_exception(failure)
        self.close()

    def close(self) -> None:
        self.reusable = False
        self.member.forget(self)
        if self.transport and not self.transport.is_closing():
            self.transport.abort()

    def close_gently(self) -> None:
        """Deliver what was written first, within the read timeout."""
        if self.transport:
            self.transport.close()
            self._loop.call_later(self._timeout, self.transport.abort)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._watchdog.watched.discard(self)
        if exc and self._response:
            self._read_parting_answer()
        while self._reading_paused and not self._body.is_eof() and not self._body.exception():
            self._reading_paused = False
            self.data_received(b"")  # what the paused parser still holds
        if self._parser and not exc and not self._body.is_eof() and not self._body.exception():
            with contextlib.suppress(HttpProcessingError):  # unless the close is what ends it
                self._parser.feed_eof()
        super().connection_lost(None)
        self.fail((Failure if self._head_size else Unanswered)(UNAVAILABLE))
        self._parser = None
        del self._head_parser  # it refers to us, and a cycle would wait for the collector

    def _read_parting_answer(self) -> None:
        """An origin that refuses an upload and hangs up fails our write before we have read why."""
        if self.transport and not self.member.endpoint.tls:
            with contextlib.suppress(OSError, AttributeError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                self.data_received(os.read(descriptor, BODY_BUFFER))

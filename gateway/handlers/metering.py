"""An exchange's part in metering: it asks for usage, shows the response, and passes on a cancel."""

import asyncio
import re
from collections.abc import Callable
from time import monotonic

from gateway.http.fields import without_fields
from gateway.http.framing import chunk
from gateway.limiter.decision import Decision
from gateway.metering.bodies import EventStream
from gateway.metering.meter import Meter
from gateway.metering.usage_chunk import UsageChunkFilter, asking_for_usage
from gateway.upstream.response_head import ResponseHead

# After its client has left, a stream is read for this long, in case its usage is about to come.
CANCEL_GRACE = 1.0

_LENGTH = {b"content-length"}
_LENGTH_LINE = re.compile(rb"\ncontent-length:[^\r]*", re.IGNORECASE)


class MeteredExchange:
    def __init__(self, decision: Decision) -> None:
        self._llm = llm = decision.reservation.llm if decision.reservation else None
        self._meter = Meter(decision.limits.cost_sources, bool(llm and llm.call.has_hosted_tools))
        self._asked = self._whole = False
        self._filter: UsageChunkFilter | None = None
        # A figure at a pointer has no estimate, so its response is always followed.
        self._may_cancel = all(source.kind != "json" for source in decision.limits.cost_sources)
        self._begun_at = self._cancelled_after = 0.0
        self._cancelling: asyncio.TimerHandle | None = None

    def request(self, decision: Decision, head: bytes, body: bytes) -> bytes:
        """The bytes to send in place of these."""
        llm = self._llm
        if not (llm and llm.call.withholds_usage and decision.caller.body):
            return head + body
        self._asked = True
        body = asking_for_usage(decision.caller.body.data, llm.call.has_stream_options)
        if decision.caller.request.body_length is None:
            return head + chunk(body, True)
        return _LENGTH_LINE.sub(b"\nContent-Length: %d" % len(body), head, 1) + body

    def begin(self, head: ResponseHead) -> None:
        """Call it before the head is relayed, since a shortened body cannot keep its length."""
        self._meter.begin(head)
        self._begun_at = monotonic()
        if self._asked and self._meter.format is EventStream:
            self._filter = UsageChunkFilter()
            if head.length is not None:
                head.length, head.lines = None, without_fields(head.lines, _LENGTH)

    def relay(self, body: bytes, done: bool) -> bytes:
        """Returns what the client gets of it."""
        self._whole = done
        self._meter.feed(body)
        return self._filter.filter(body, done) if self._filter else body

    def on_client_left(self, close: Callable[[], None]) -> None:
        """Call it again as more of the response comes. `close` ends the call at the provider."""
        if self._may_cancel and not self._cancelling and self._can_be_estimated():
            loop = asyncio.get_running_loop()
            self._cancelling = loop.call_later(CANCEL_GRACE, self._cancel, close)

    def _can_be_estimated(self) -> bool:
        """Not one that is not streamed, which providers bill in full however early it is closed."""
        meter = self._meter
        if not self._llm:
            return meter.begun  # it costs no tokens
        call = self._llm.call
        return (call.streams or meter.is_stream) and (call.is_sized or meter.knows_input())

    def _cancel(self, close: Callable[[], None]) -> None:
        self._cancelled_after = monotonic() - self._begun_at if self._begun_at else 0.0
        close()

    def end(self) -> Meter:
        if self._cancelling:
            self._cancelling.cancel()
        self._meter.end(self._whole, self._cancelled_after)
        return self._meter

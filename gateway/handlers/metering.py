"""The part that an exchange plays in metering: it may ask for usage, and it shows the response."""

import re

from gateway.http.fields import without_fields
from gateway.http.framing import chunk
from gateway.limiter.decision import Decision
from gateway.metering.bodies import EventStream, body_format
from gateway.metering.meter import Meter
from gateway.metering.usage_chunk import UsageChunkFilter, asking_for_usage
from gateway.upstream.response_head import ResponseHead

_LENGTH = {b"content-length"}
_LENGTH_LINE = re.compile(rb"\ncontent-length:[^\r]*", re.IGNORECASE)


class MeteredExchange:
    __slots__ = ("_asked", "_filter", "_meter", "_whole")

    def __init__(self, decision: Decision) -> None:
        self._meter = Meter(decision.limits.cost_sources)
        self._asked = self._whole = False
        self._filter: UsageChunkFilter | None = None

    def request(self, decision: Decision, head: bytes, body: bytes) -> bytes:
        """The bytes to send in place of these."""
        llm = decision.reservation and decision.reservation.llm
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
        if self._asked and body_format(head.get("Content-Type") or "") is EventStream:
            self._filter = UsageChunkFilter()
            if head.length is not None:
                head.length, head.lines = None, without_fields(head.lines, _LENGTH)

    def relay(self, body: bytes, done: bool) -> bytes:
        """Returns what the client gets of it."""
        self._whole = done
        self._meter.feed(body)
        return self._filter.filter(body, done) if self._filter else body

    def end(self) -> Meter:
        self._meter.end(self._whole)
        return self._meter

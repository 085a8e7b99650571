"""A request's slot in its upstream's queue, which it keeps only while the upstream is working."""

import asyncio
import re
from time import monotonic

from gateway.http.request import RequestInfo
from gateway.upstream.response_head import ResponseHead
from policies.waiting.queue import Permit

# For how long, in all, a request may wait on its client.
_CLIENT_TIME = 1.0
# An event stream that answers a GET is a subscription, and mostly idle after its first events.
_STREAM_TIME = 2.0
_OVERLOADED = frozenset({429, 503, 504, 529})
# A path's first segments, up to one that looks like an id. Requests that share them cost alike.
_KIND = re.compile(r"(?:/(?:v\d|[^/\d]{0,40})(?=/|$)){0,3}")


class Slot:
    def __init__(self, permit: Permit) -> None:
        self.permit = permit
        self._client_time_left = _CLIENT_TIME
        self._waiting_since = 0.0
        self._client_timer: asyncio.TimerHandle | None = None
        self._stream_timer: asyncio.TimerHandle | None = None

    @property
    def held(self) -> bool:
        return self.permit.held

    @property
    def freed(self) -> bool:
        return self.permit.counts and not self.permit.held

    def set_waiting_on_client(self, waiting: bool) -> None:
        if waiting and self.held and not self._client_timer:
            self._waiting_since = monotonic()
            loop = asyncio.get_running_loop()
            self._client_timer = loop.call_later(self._client_time_left, self.free)
        elif self._client_timer and not waiting:
            self._client_time_left -= monotonic() - self._waiting_since
            self._client_timer.cancel()
            self._client_timer = None

    def on_response(self, request: RequestInfo, head: ResponseHead) -> None:
        """For a response whose body is still to come."""
        if head.status == 101:
            self.free()
        elif self.held and request.method == "GET" and _is_event_stream(head):
            loop = asyncio.get_running_loop()
            self._stream_timer = loop.call_later(_STREAM_TIME, self.end, request, head.status)

    def end(self, request: RequestInfo, status: int) -> None:
        """Free it, and tell the queue how the upstream did. Status 0 says nothing."""
        if status and self.permit.wants_sample():
            self.set_waiting_on_client(False)
            start = _KIND.match(request.path)
            kind = request.method + (start[0] if start else "")
            excused = _CLIENT_TIME - self._client_time_left
            self.permit.sample(kind, excused, status < 400, status in _OVERLOADED)
        self.free()

    def free(self) -> None:
        self.permit.release()
        if self._client_timer:
            self._client_timer.cancel()
        if self._stream_timer:
            self._stream_timer.cancel()


def _is_event_stream(head: ResponseHead) -> bool:
    return (head.get("Content-Type") or "").lower().startswith("text/event-stream")

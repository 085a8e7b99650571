"""Takes one type of event from an outbox to the webhook, and retries those that fail."""

import asyncio
import contextlib
import random
from collections import Counter

import structlog

from gateway.events.webhook import Webhook
from gateway.summed_log import SummedLog
from policies.model import SECOND, StoreError
from policies.outbox.model import LEASE, Message, Outbox

MAX_OPEN_CALLS = 4
_MOST_HELD = 32  # events leased from the outbox at once; a kill can repeat this many

# A sender pauses this long after a failure, so that a dead receiver costs little CPU.
_REST_AFTER_FAILURE = 0.1
_RENEW_EVERY = 1.0  # well within the lease
_LOOK_EVERY = 5.0  # for events that another process has left
_SHORTEST_PAUSE = 0.05
_FIRST_RETRY = 2 * SECOND
_LONGEST_RETRY = 300 * SECOND
_RETRY_FOR = 3 * 86_400 * SECOND  # an outage over a weekend

log = structlog.get_logger()


class Tally:
    """Counts and logs what becomes of events."""

    def __init__(self) -> None:
        self.counts = Counter[tuple[str, str]]()  # by type and outcome
        self._failures = SummedLog("event_failed", "cause", "warning")
        self._drops = SummedLog("event_dropped", "cause", "error")

    def delivered(self, kind: str) -> None:
        self.counts[kind, "delivered"] += 1

    def failed(self, kind: str, cause: str) -> None:
        self._failures.add(cause)
        self.counts[kind, "failed"] += 1

    def dropped(self, kind: str, cause: str, count: int = 1) -> None:
        self._drops.add(cause, count)
        self.counts[kind, "dropped"] += count


class Delivery:
    def __init__(self, kind: str, outbox: Outbox, webhook: Webhook, tally: Tally) -> None:
        self.backlog = 0  # as the outbox last said
        self._kind = kind
        self._outbox = outbox
        self._webhook = webhook
        self._tally = tally
        self._held: set[str] = set()  # in `_unsent`, or in a call
        self._unsent = asyncio.Queue[Message]()
        # For the outbox: the delay until each one's next attempt, or None if it is finished.
        self._results: dict[str, int | None] = {}
        self._woken = asyncio.Event()
        self._idle = asyncio.Event()
        work = [self._follow_outbox(), *(self._make_calls() for _ in range(MAX_OPEN_CALLS))]
        self._tasks = [asyncio.create_task(each) for each in work]

    def wake(self) -> None:
        """There may be new events."""
        self._idle.clear()
        self._woken.set()

    async def wait_until_idle(self) -> None:
        await self._idle.wait()

    async def close(self) -> None:
        """Gives back what it holds, so that the next process need not wait for a lease to end."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._results.update(dict.fromkeys(self._held, 0))
        self._held.clear()
        if self._results:
            with contextlib.suppress(StoreError):
                await self._exchange(0)

    async def _follow_outbox(self) -> None:
        while True:
            self._woken.clear()
            pause = _LOOK_EVERY
            try:
                if self._webhook.settings or self._held or self._results:
                    paused = self._webhook.pause
                    next_due = await self._exchange(0 if paused else _MOST_HELD - len(self._held))
                    pause = min(pause, max(next_due, paused, _SHORTEST_PAUSE))
            except StoreError:  # the store logs its own outages
                pause = _RENEW_EVERY
            except Exception:
                log.exception("background_step_failed")
            if self._held:
                pause = _RENEW_EVERY
                self._idle.clear()
            elif not self._woken.is_set():
                self._idle.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._woken.wait()

    async def _exchange(self, wanted: int) -> float:
        """Report results, renew leases, and take more. Returns the seconds until more are due."""
        results = dict(self._results)
        finished = [id for id, delay in results.items() if delay is None]
        delays = {id: delay for id, delay in results.items() if delay is not None}
        delays.update(dict.fromkeys(self._held, LEASE))
        taken = await self._outbox.exchange(self._kind, finished, delays, wanted)
        for id in results:
            del self._results[id]
        for message in taken.messages:
            self._held.add(message.id)
            self._unsent.put_nowait(message)
        self.backlog = taken.size
        return _LOOK_EVERY if taken.next_due is None else taken.next_due / SECOND

    async def _make_calls(self) -> None:
        while True:
            message = await self._unsent.get()
            try:
                result = 0 if self._webhook.pause else await self._attempt(message)
            except Exception:
                log.exception("background_step_failed")
                result = _LONGEST_RETRY
            self._results[message.id] = result
            self._held.remove(message.id)
            if self._unsent.empty():
                self._woken.set()

    async def _attempt(self, message: Message) -> int | None:
        """Returns the delay until the next one, if there is to be one."""
        failure = await self._webhook.post(message.id, message.body.encode())
        if not failure:
            self._tally.delivered(self._kind)
            return None
        self._tally.failed(self._kind, failure.cause)
        await asyncio.sleep(_REST_AFTER_FAILURE)
        if message.age > _RETRY_FOR:
            self._tally.dropped(self._kind, "the receiver did not accept it within three days")
            return None
        # Waiting for as long as the event's age doubles the pause each time.
        backoff = min(max(message.age, _FIRST_RETRY), _LONGEST_RETRY) * random.uniform(0.75, 1)
        return round(max(backoff, failure.wait * SECOND))

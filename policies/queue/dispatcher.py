"""Lets waiting requests leave at the upstream's pace.

The dispatcher claims departure times from the store, and picks a waiter only when a time
comes. A time reserved for each request would rule out both fairness and giving up a turn.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from policies.algorithms.pace import GRANT_AHEAD
from policies.model import SECOND, Claim, Pace, StoreUnavailable
from policies.queue.turns import Turns
from policies.stores import Store

# One claim covers this long, so a fast queue needs no round trip for each request.
_CLAIM_SPAN = 4_000
# A queue with a backlog makes up for this much lateness: timers and round trips are never
# exact. With a claim's span, it is under 1% of any second.
_CATCH_UP = 4_000
_MAX_CLAIM = 256
# Another process's slots come free without a word, so a full queue asks this often.
_POLL = 0.01
# A process keeps its place in the fleet's line only by asking.
_LONGEST_SLEEP = 0.2
# The loop's timers count whole milliseconds; a shorter sleep would spin.
_SHORTEST_SLEEP = 0.001

Reason = Literal["queue_full", "queue_timeout", "store_unavailable"]


class Shed(Exception):
    def __init__(self, reason: Reason, retry_after: int) -> None:
        self.reason = reason
        self.retry_after = retry_after


class Turn(NamedTuple):
    queue: "Queue"
    pace: Pace
    ticket: str

    def leave(self) -> None:
        if self.pace.in_flight:
            self.queue.vacate(self.pace, self.ticket)


class Queue:
    def __init__(
        self,
        store: Store,
        pace: Pace,
        size: int,
        max_wait: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store = store
        self._clock = clock
        self._turns: Turns[asyncio.Future[Turn | Shed]] = Turns()
        self._dispatcher: asyncio.Task[None] | None = None
        self._nudged = asyncio.Event()
        self._held_up = False  # whether those in `_turns` really wait, or are about to leave
        self._last_departure = -math.inf
        self._usual_gap = 0.0
        self.configure(pace, size, max_wait)

    def __len__(self) -> int:
        return len(self._turns)

    def configure(self, pace: Pace, size: int, max_wait: float) -> None:
        self._pace = pace
        self._size = size
        self._max_wait = max_wait
        self._nudged.set()

    async def enter(self, client: str) -> Turn:
        """Wait for a turn, which must be left when the request ends. Raises Shed."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[Turn | Shed] = loop.create_future()
        self._turns.add(client, waiter)
        if self._held_up:
            self._trim()
        if not self._dispatcher:
            self._dispatcher = asyncio.create_task(self._dispatch())
        timer = loop.call_later(self._max_wait, self._shed, waiter, "queue_timeout")
        try:
            outcome = await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and isinstance(unused := waiter.result(), Turn):
                unused.leave()
            raise
        finally:
            timer.cancel()
            self._turns.discard(client, waiter)
        if isinstance(outcome, Shed):
            raise outcome
        return outcome

    def vacate(self, pace: Pace, ticket: str) -> None:
        self._store.vacate(pace, ticket)
        self._nudged.set()

    def shed_all(self, reason: Reason) -> None:
        while self._turns:
            self._shed(self._turns.pop_excess(), reason)

    def _trim(self) -> None:
        while len(self._turns) > self._size:
            self._shed(self._turns.pop_excess(), "queue_full")

    def _shed(self, waiter: asyncio.Future[Turn | Shed], reason: Reason) -> None:
        if not waiter.done():
            gap = max(self._pace.interval, int(self._usual_gap * SECOND))
            waiter.set_result(Shed(reason, max(SECOND, gap * max(1, len(self._turns)))))

    async def _dispatch(self) -> None:
        backlog = False
        try:
            while self._turns:
                pace = self._pace
                self._nudged.clear()
                wanted = _CLAIM_SPAN // pace.interval + 1 if pace.interval else _MAX_CLAIM
                wanted = min(wanted, _MAX_CLAIM, len(self._turns))
                claim = await self._store.claim(pace, wanted, self._earliest(backlog))
                if claim.tickets:
                    await self._hand_out(claim)
                else:
                    early = (claim.delay - GRANT_AHEAD // 2) / SECOND
                    await self._hold(min(max(early, _POLL), _LONGEST_SLEEP))
                    if not self._turns:
                        self._store.give_back(claim, 0)
                backlog = bool(claim.tickets)
        except StoreUnavailable:
            self.shed_all("store_unavailable")
        finally:
            self._dispatcher = None

    def _earliest(self, backlog: bool) -> int:
        """How soon the next may leave. One that left late pushes it back, so none bunch."""
        since = min(self._clock() - self._last_departure, 1e9)
        spaced = self._pace.interval - _CATCH_UP - int(since * SECOND)
        return max(spaced, -_CATCH_UP if backlog else 0)

    async def _hand_out(self, claim: Claim) -> None:
        first = self._clock() + claim.delay / SECOND
        for used, ticket in enumerate(claim.tickets):
            due = first + used * claim.pace.interval / SECOND
            while (left := due - self._clock()) > 0:
                self._nudged.clear()
                await self._hold(max(left, _SHORTEST_SLEEP))
            if not self._send_next(Turn(self, claim.pace, ticket)):
                self._store.give_back(claim, used)
                return

    def _send_next(self, turn: Turn) -> bool:
        while self._turns:
            waiter = self._turns.pop_next()
            if not waiter.done():
                waiter.set_result(turn)
                now = self._clock()
                if self._turns and now - self._last_departure < self._max_wait:
                    self._usual_gap += (now - self._last_departure - self._usual_gap) / 8
                self._last_departure = now
                return True
        return False

    async def _hold(self, seconds: float) -> None:
        """Sleep, unless a slot comes free here or the settings change."""
        self._held_up = True
        self._trim()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._nudged.wait()
        self._held_up = False

"""Lets waiting requests leave at the upstream's pace.

The dispatcher claims departure times from the store, and picks a waiter only when a time
comes. A time reserved for each request would rule out both fairness and giving up a turn.
It claims the next times a round trip before it runs out, so a distant store costs no throughput.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from policies.algorithms.pace import GRANT_AHEAD
from policies.model import SECOND, Claim, Pace, StoreUnavailable
from policies.queue.priority_queue import PriorityQueue, fingerprint
from policies.stores import QueueStore

# A claim covers this long plus the round trip, so that a fast queue claims in batches.
_CLAIM_SPAN = 0.004
# A queue with a backlog makes up for this much lateness: timers and round trips are never
# exact. With a claim's span, it is under 1% of any second.
_CATCH_UP = 0.004
# A departure that is later than this would crowd those of other processes, so it is skipped.
_TOO_LATE = 0.02
_MAX_CLAIM = 1024
# The next round trip may be this much longer than the longest of the last few.
_ROUND_TRIP_MARGIN = 1.25
_ROUND_TRIPS_KEPT = 8
# Nothing tells us when another process frees a slot, so a full queue polls this often.
_POLL = 0.01
# A process loses its place in the fleet's line unless it keeps polling.
_LONGEST_SLEEP = 0.2
# The loop's timers count whole milliseconds; a shorter sleep would spin.
_SHORTEST_SLEEP = 0.001
# In the fleet's line, the rank of a process where only demoted clients wait.
_LAST_RANK = 1 << 16

Reason = Literal["queue_full", "queue_timeout", "store_unavailable"]


class Shed(Exception):
    def __init__(self, reason: Reason, retry_after: int) -> None:
        self.reason = reason
        self.retry_after = retry_after


class Permit(NamedTuple):
    """Lets one request go to the upstream. It must be released when the request ends."""

    queue: "Queue"
    pace: Pace
    ticket: str

    def release(self) -> None:
        if self.pace.in_flight:
            self.queue.vacate(self.pace, self.ticket)


class _Departure(NamedTuple):
    due: float
    claim: Claim
    number: int  # within the claim


class Queue:
    def __init__(
        self,
        store: QueueStore,
        pace: Pace,
        size: int,
        max_wait: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store = store
        self._clock = clock
        self._waiters: PriorityQueue[asyncio.Future[Permit | Shed]] = PriorityQueue()
        self._departures: deque[_Departure] = deque()
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS_KEPT)
        self._claimer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._nudged = asyncio.Event()
        self._denied = False  # whether the store granted nothing when it was last asked
        self._last_due = self._last_departure = self._paused_until = -math.inf
        self._usual_gap = 0.0
        self.configure(pace, size, max_wait)

    def __len__(self) -> int:
        return len(self._waiters)

    def configure(
        self, pace: Pace, size: int, max_wait: float, priority: Sequence[str] = ()
    ) -> None:
        """`priority` lists tiers, first served first. Those already waiting keep their ranks."""
        self._ranks = {tier: rank for rank, tier in enumerate(dict.fromkeys(priority))}
        self._pace = pace
        self._size = size
        self._max_wait = max_wait
        self._nudged.set()

    async def enter(self, client: str, tier: str = "") -> Permit:
        """Wait for a turn. Raises Shed."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[Permit | Shed] = loop.create_future()
        self._waiters.add(client, self._ranks.get(tier, len(self._ranks)), waiter)
        if self._denied or self._departures:  # otherwise the next claim may serve them all
            self._trim()
        if not self._claimer:
            self._claimer = asyncio.create_task(self._claim_while_needed())
        timer = loop.call_later(self._max_wait, self._shed, waiter, "queue_timeout")
        try:
            outcome = await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and isinstance(unused := waiter.result(), Permit):
                unused.release()
            raise
        finally:
            timer.cancel()
            self._waiters.discard(waiter)
        if isinstance(outcome, Shed):
            raise outcome
        return outcome

    def vacate(self, pace: Pace, ticket: str) -> None:
        self._store.vacate(pace, ticket)
        self._denied = False
        self._nudged.set()

    def pause(self, seconds: float, client: str) -> None:
        """Hold the whole fleet's queue. Afterwards this client, which caused it, goes last."""
        if seconds > 0:
            self._hold(seconds, fingerprint(client))
            self._store.pause(self._pace, round(seconds * SECOND), fingerprint(client))

    def _hold(self, seconds: float, caused_by: int) -> None:
        self._paused_until = max(self._paused_until, self._clock() + seconds)
        self._last_departure = -math.inf  # a pause says nothing about the usual gap
        self._waiters.demote(caused_by)
        self._give_back()

    def shed_all(self, reason: Reason) -> None:
        while self._waiters:
            self._shed(self._waiters.pop_excess(), reason)

    def _trim(self) -> None:
        """Shed those past the queue's size. One who leaves within a round trip does not count."""
        soon = self._clock() + _CATCH_UP + max(self._round_trips, default=0)
        excess = len(self._waiters) - self._size
        leaving = sum(each.due <= soon for each in islice(self._departures, max(excess, 0)))
        for _ in range(excess - leaving):
            self._shed(self._waiters.pop_excess(), "queue_full")

    def _shed(self, waiter: asyncio.Future[Permit | Shed], reason: Reason) -> None:
        if not waiter.done():
            gap = max(self._pace.interval, int(self._usual_gap * SECOND))
            pause = int(max(0, self._paused_until - self._clock()) * SECOND)
            wait = pause + gap * max(1, len(self._waiters))
            waiter.set_result(Shed(reason, max(SECOND, wait)))

    # Claiming departures

    async def _claim_while_needed(self) -> None:
        last: Claim | None = None
        try:
            while self._waiters:
                self._nudged.clear()
                lead = _ROUND_TRIP_MARGIN * max(self._round_trips, default=0)
                if (spare := self._time_until_next_claim(lead)) > 0:
                    await self._sleep(max(spare, _SHORTEST_SLEEP))
                    continue
                last = await self._claim(lead, last)
                if not last.tickets:
                    early = (last.delay - GRANT_AHEAD // 2) / SECOND - 2 * lead
                    await self._sleep(min(max(early, _POLL), _LONGEST_SLEEP))
            if last and not last.tickets:
                self._store.give_back(last, 0)
        except StoreUnavailable:
            self.shed_all("store_unavailable")
        finally:
            self._claimer, self._denied = None, False

    def _time_until_next_claim(self, lead: float) -> float:
        if not self._departures:
            return 0
        spare = self._schedule_end() - lead - self._clock()
        return spare if len(self._waiters) > len(self._departures) else max(spare, _SHORTEST_SLEEP)

    async def _claim(self, lead: float, last: Claim | None) -> Claim:
        pace, asked, one_way = self._pace, self._clock(), min(self._round_trips, default=0) / 2
        interval = pace.interval / SECOND
        wanted = int((_CLAIM_SPAN + lead) / interval) + 1 if interval else _MAX_CLAIM
        # No sooner than the answer can be here, nor than an interval after the last one granted.
        backlog = bool(last and last.tickets)
        next_due = self._schedule_end() + interval
        earliest = max(next_due - _CATCH_UP - asked - one_way, one_way - _CATCH_UP * backlog)
        paused_until, (rank, waiting) = self._paused_until, self._next_in_line()
        claim = await self._store.claim(
            pace,
            min(wanted, _MAX_CLAIM, waiting),
            round(max(earliest, paused_until - asked - one_way) * SECOND),
            GRANT_AHEAD + round(2 * lead * SECOND),
            rank,
        )
        self._round_trips.append(self._clock() - asked)
        first = asked + min(self._round_trips) / 2 + claim.delay / SECOND
        if last and backlog and claim.first == last.last_of(len(last.tickets)) + pace.interval:
            first = next_due  # it continues the last claim, whatever the network's jitter
        self._departures.extend(
            _Departure(first + number * claim.pace.interval / SECOND, claim, number)
            for number in range(len(claim.tickets))
        )
        if claim.pause:
            self._hold(claim.pause / SECOND - one_way, claim.paused_by)
        elif self._paused_until != paused_until:  # it began while the store was answering
            self._give_back()
        self._denied = not claim.tickets
        self._send_due()
        if self._denied or self._departures:
            self._trim()
        return claim

    def _next_in_line(self) -> tuple[int, int]:
        """This process's rank in the fleet's line, and how many departures it may ask for at it."""
        (demoted, rank), waiting = self._waiters.next_group()
        # Demoted clients give way for half of max_wait only, or a busy fleet would starve them.
        gives_way = demoted and self._clock() < self._paused_until + self._max_wait / 2
        return _LAST_RANK if gives_way else rank, waiting

    def _schedule_end(self) -> float:
        """When the last departure that has been granted leaves, or left."""
        if not self._departures:
            return self._last_due
        granted = len(self._departures) * self._departures[0].claim.pace.interval / SECOND
        return max(self._departures[-1].due, self._last_due + granted)

    async def _sleep(self, seconds: float) -> None:
        """Wakes early if a slot comes free here or the settings change."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._nudged.wait()

    # Sending requests

    def _send_due(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._departures:
            now, (due, claim, number) = self._clock(), self._departures[0]
            if now - due > _TOO_LATE and claim.pace.interval and len(self._departures) > 1:
                self._departures.popleft()
                Permit(self, claim.pace, claim.tickets[number]).release()
                continue
            # One that left late pushes the rest back, so that none bunch.
            due = max(due, self._last_due + claim.pace.interval / SECOND, self._paused_until)
            if due > now:
                delay = max(due - now, _SHORTEST_SLEEP)
                self._timer = asyncio.get_running_loop().call_later(delay, self._send_due)
                return
            if not self._send_next(Permit(self, claim.pace, claim.tickets[number])):
                self._give_back()
                return
            self._departures.popleft()
            self._last_due = max(due, now - _CATCH_UP)

    def _send_next(self, permit: Permit) -> bool:
        while self._waiters:
            waiter = self._waiters.pop_next()
            if not waiter.done():
                waiter.set_result(permit)
                now = self._clock()
                if self._waiters and now - self._last_departure < self._max_wait:
                    self._usual_gap += (now - self._last_departure - self._usual_gap) / 8
                self._last_departure = now
                return True
        return False

    def _give_back(self) -> None:
        """The latest claim first, since the store takes back only the last that it granted."""
        while self._departures:
            _, claim, number = self._departures.pop()
            if not number or not self._departures:
                self._store.give_back(claim, number)

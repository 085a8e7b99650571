"""Lets waiting requests leave at the upstream's pace.

The queue claims departure times from the store, and picks a waiter only when a time
comes. A time reserved for each request would rule out both fairness and giving up a turn.
It claims the next times a round trip before it runs out, so a distant store costs no throughput.
"""

import asyncio
import contextlib
import math
from collections import deque
from itertools import islice
from typing import NamedTuple, Protocol

from policies.algorithms.pace import GRANT_AHEAD
from policies.model import SECOND, Claim, Pace, StoreUnavailable
from policies.stores import QueueStore
from policies.waiting.line import Line, fingerprint
from policies.waiting.room import RESUMING, WaitingRoom
from policies.waiting.waiter import Applicant, Gate, Reason, Shed, Waiter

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
# In the fleet's line, the rank of a process where only demoted subjects wait.
_LAST_RANK = 1 << 16
# For this long after it has shed a request, a queue counts as overloaded.
_SHEDDING_FOR = 10.0
# For this long after a turn found no slot, slots count as scarcer than turns.
_SHORT_FOR = 1.0


class QueuedRequest(Applicant, Protocol):
    def on_permit(self, permit: "Permit") -> None: ...


class Place(Waiter):
    """A request's place in a queue."""

    def __init__(self, request: QueuedRequest, subject: str, rank: int, has_key: bool) -> None:
        super().__init__(request, subject, rank, has_key)
        self.request = request


class Permit:
    """Lets one request go to the upstream. Release it when the upstream stops working on that."""

    def __init__(self, queue: "Queue", waiter: Waiter, pace: Pace, slot: str) -> None:
        self.queue = queue
        self.waiter = waiter
        self.pace = pace
        self.slot = slot if pace.in_flight else ""  # its name in the store, while it holds one
        self.counts = self.held = pace.in_flight > 0
        self.waited = queue.clock() - waiter.arrived

    def wants_sample(self) -> bool:
        """Whether to call `sample` before `release`."""
        return False

    def sample(self, kind: str, seconds_excused: float, succeeded: bool, overloaded: bool) -> None:
        """Say how the upstream answered. The excused time was spent waiting on the client."""

    def release(self) -> None:
        self.held = False
        if self.slot:
            self.queue.vacate(self)
            self.slot = ""


class _Departure(NamedTuple):
    due: float
    claim: Claim
    number: int  # within the claim


class Queue(Gate):
    def __init__(
        self, room: WaitingRoom, store: QueueStore, pace: Pace, size: int, max_wait: float
    ) -> None:
        self.clock = room.clock
        self._room = room
        self._store = store
        self._line = Line()
        self._departures: deque[_Departure] = deque()
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS_KEPT)
        self._claimer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._nudged = asyncio.Event()
        self._denied = False  # whether the store granted nothing when it was last asked
        self._last_due = self._last_departure = self._paused_until = self._last_shed = -math.inf
        self._short_of_slots_at = -math.inf
        self._usual_gap = 0.0
        self._pace = pace
        self._size = size
        self._max_wait = max_wait

    def __len__(self) -> int:
        return len(self._line)

    @property
    def limit(self) -> int:
        return self._pace.in_flight

    def configure(self, pace: Pace, size: int, max_wait: float) -> None:
        self._pace = pace
        self._size = size
        self._max_wait = max_wait
        self._nudged.set()

    def close(self) -> None:
        """No more requests will enter. Those that wait are still served."""

    def enter(self, place: Place) -> None:
        """Its request gets a permit, or is shed."""
        place.arrived = self.clock()
        place.deadline = place.arrived + self._max_wait
        place.newcomer = place.rank != RESUMING and self._room.is_newcomer(place)
        self._room.enter(place, self)

    def add(self, waiter: Waiter) -> None:
        self._line.add(waiter)
        if not self._claimer:
            self._claimer = asyncio.create_task(self._claim_while_needed())
        if self._denied or self._departures:  # otherwise the next claim may serve them all
            self._trim()

    def discard(self, waiter: Waiter) -> None:
        self._line.discard(waiter)

    def promote(self, waiter: Waiter) -> None:
        self._line.promote(waiter)

    def time_out(self, waiter: Waiter) -> None:
        self._shed(waiter, "queue_timeout")

    def is_shedding(self) -> bool:
        return self.clock() - self._last_shed < _SHEDDING_FOR

    def vacate(self, permit: Permit) -> None:
        self._line.count_open(permit.waiter, -1)
        self._free(permit.pace, permit.slot)

    def _free(self, pace: Pace, slot: str) -> None:
        self._store.vacate(pace, slot)
        self._denied = False
        self._nudged.set()

    def pause(self, seconds: float, subject: str) -> None:
        """Hold the whole fleet's queue. Afterwards this subject, which caused it, goes last."""
        if seconds > 0:
            self._hold(seconds, fingerprint(subject))
            self._store.pause(self._pace, round(seconds * SECOND), fingerprint(subject))

    def _hold(self, seconds: float, caused_by: int) -> None:
        self._paused_until = max(self._paused_until, self.clock() + seconds)
        self._last_departure = -math.inf  # a pause says nothing about the usual gap
        self._line.demote(caused_by)
        self._give_back()

    def _trim(self) -> None:
        """Shed those past the queue's size. One who leaves within a round trip does not count."""
        soon = self.clock() + _CATCH_UP + max(self._round_trips, default=0)
        excess = len(self._line) - self._size
        leaving = sum(each.due <= soon for each in islice(self._departures, max(excess, 0)))
        for _ in range(excess - leaving):
            if (waiter := self._line.excess()).rank != RESUMING:
                self._shed(waiter, "queue_full")

    def _shed(self, waiter: Waiter, reason: Reason) -> None:
        self._room.leave(waiter)
        self._last_shed = now = self.clock()
        gap = max(self._pace.interval, int(self._usual_gap * SECOND))
        wait = int(max(0.0, self._paused_until - now) * SECOND) + gap * max(1, len(self._line))
        waiter.applicant.on_shed(Shed(reason, max(SECOND, wait)))

    # Claiming departures

    async def _claim_while_needed(self) -> None:
        last: Claim | None = None
        try:
            while self._line:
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
            while self._line:
                self._shed(self._line.excess(), "store_unavailable")
        finally:
            self._claimer, self._denied = None, False

    def _time_until_next_claim(self, lead: float) -> float:
        if not self._departures:
            return 0
        spare = self._schedule_end() - lead - self.clock()
        return spare if len(self._line) > len(self._departures) else max(spare, _SHORTEST_SLEEP)

    async def _claim(self, lead: float, last: Claim | None) -> Claim:
        pace, asked, one_way = self._pace, self.clock(), min(self._round_trips, default=0) / 2
        interval = pace.interval / SECOND
        wanted = int((_CLAIM_SPAN + lead) / interval) + 1 if interval else _MAX_CLAIM
        # No sooner than the answer can be here, nor than an interval after the last one granted.
        backlog = bool(last and last.tickets)
        next_due = self._schedule_end() + interval
        earliest = max(next_due - _CATCH_UP - asked - one_way, one_way - _CATCH_UP * backlog)
        paused_until, (rank, waiting) = self._paused_until, self._next_in_line()
        horizon = GRANT_AHEAD + round(2 * lead * SECOND)
        claim = await self._store.claim(
            pace,
            min(wanted, _MAX_CLAIM, waiting),
            round(max(earliest, paused_until - asked - one_way) * SECOND),
            horizon,
            rank,
            self._line.load_of_first(),
        )
        self._round_trips.append(self.clock() - asked)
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
        if self._denied and claim.delay <= 0 and pace.in_flight:
            self._short_of_slots_at = asked
        # Where the rate is what binds, a subject with slow requests keeps its share of the turns.
        self._line.by_load = not interval or asked - self._short_of_slots_at < _SHORT_FOR
        self._send_due()
        if self._denied or self._departures:
            self._trim()
        return claim

    def _next_in_line(self) -> tuple[int, int]:
        """This process's rank in the fleet's line, and how many departures it may ask for at it."""
        demoted, rank = group = self._line.next_group()
        # Demoted subjects give way for half of max_wait only, or a busy fleet would starve them.
        gives_way = demoted and self.clock() < self._paused_until + self._max_wait / 2
        return _LAST_RANK if gives_way else rank, self._line.size_of(group)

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
            now, (due, claim, number) = self.clock(), self._departures[0]
            if now - due > _TOO_LATE and claim.pace.interval and len(self._departures) > 1:
                self._departures.popleft()
                self._free(claim.pace, claim.tickets[number])
                continue
            # One that left late pushes the rest back, so that none bunch.
            due = max(due, self._last_due + claim.pace.interval / SECOND, self._paused_until)
            if due > now + 1 / SECOND:
                delay = max(due - now, _SHORTEST_SLEEP)
                self._timer = asyncio.get_running_loop().call_later(delay, self._send_due)
                return
            if not (place := self._next_place()):
                self._give_back()
                return
            self._departures.popleft()
            self._last_due = max(due, now - _CATCH_UP)
            self._send(place, self._permit(place, claim.pace, claim.tickets[number]), now)

    def _permit(self, place: Place, pace: Pace, slot: str) -> Permit:
        return Permit(self, place, pace, slot)

    def _next_place(self) -> Place | None:
        while self._line:
            place = self._line.pop()
            assert isinstance(place, Place)
            if place.request.may_wait():
                return place
        return None

    def _send(self, place: Place, permit: Permit, now: float) -> None:
        self._room.leave(place)
        if permit.slot:
            self._line.count_open(place, 1)
        self._room.note_served(place)
        if self._line and now - self._last_departure < self._max_wait:
            self._usual_gap += (now - self._last_departure - self._usual_gap) / 8
        self._last_departure = now
        place.request.on_permit(permit)

    def _give_back(self) -> None:
        """The latest claim first, since the store takes back only the last that it granted."""
        while self._departures:
            _, claim, number = self._departures.pop()
            if not number or not self._departures:
                self._store.give_back(claim, number)

"""Everyone who waits in this process: who is a newcomer, and whose wait must end.

A newcomer has no key, and has not been served in the last minute by any process of the fleet.
For a visitor, which has our cookie, that time is 15 minutes.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from policies.cache import BoundedCache
from policies.model import SECOND
from policies.stores import QueueStore
from policies.waiting.waiter import Gate, Shed, Waiter

# An upload that has begun goes before every priority, and is not shed to make room or by a drain.
RESUMING = -1

_REMEMBERED = 60.0
_VISITOR_REMEMBERED = 900.0
# A busy subject is noted in the store only this often, and so may be remembered that much longer.
_NOTED_EVERY = 3.0
# A forgotten subject is looked up in the store, or else is a newcomer for one request.
MAX_REMEMBERED = 200_000
# Where others are being shed, a newcomer's longer wait would only hold a connection.
_BRIEF_WAIT = 1.0
_TIMER_PRECISION = 0.001
# After a ban, each look checks so many waiters, which keeps it to a few milliseconds.
_LOOK_EVERY = 0.02
_CHECKED_AT_ONCE = 1_000


class WaitingRoom:
    def __init__(
        self,
        store: QueueStore,
        bans_made: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`bans_made` gives another number after each new ban."""
        self.clock = clock
        self._store = store
        self._bans_made = bans_made
        self._waiters: dict[Waiter, None] = {}
        self._newcomers: dict[str, dict[Waiter, None]] = {}  # by subject
        self._served_until = BoundedCache[str, float](MAX_REMEMBERED)
        self._bans_seen = 0
        self._unchecked: list[Waiter] = []  # since the last ban
        self._looking = False

    def __len__(self) -> int:
        return len(self._waiters)

    def is_newcomer(self, waiter: Waiter) -> bool:
        """As far as this process knows."""
        return not waiter.has_key and self._served_until.get(waiter.subject, -1.0) <= self.clock()

    def enter(self, waiter: Waiter, gate: Gate) -> None:
        """Set the waiter's arrival and deadline first, and whether it is a newcomer."""
        waiter.gate = gate
        self._waiters[waiter] = None
        self._set_timer(waiter)
        if not self._looking:
            self._looking, self._bans_seen = True, -1
            asyncio.get_running_loop().call_later(_LOOK_EVERY, self._look_for_bans)
        if waiter.newcomer:
            self._newcomers.setdefault(waiter.subject, {})[waiter] = None
            # Among others it could be shed as a newcomer before the store has answered.
            waits = len(gate) > 0
            then = partial(self._heard, waiter, gate if waits else None)
            if self._store.ask_served(waiter.subject, then) and waits:
                return
        gate.add(waiter)

    def _heard(self, waiter: Waiter, gate: Gate | None, remembered_for: int) -> None:
        if remembered_for > 0:
            self._remember(waiter.subject, self.clock() + remembered_for / SECOND)
        if gate is not None and waiter.gate is gate:
            gate.add(waiter)

    def leave(self, waiter: Waiter) -> bool:
        """False if it is not here, or the store is deciding it."""
        gate = waiter.gate
        if gate is None or waiter.asking:
            return False
        waiter.gate = None
        del self._waiters[waiter]
        if waiter.timer:
            waiter.timer.cancel()
            waiter.timer = None
        if waiter.newcomer:
            del self._newcomers[waiter.subject][waiter]
            if not self._newcomers[waiter.subject]:
                del self._newcomers[waiter.subject]
        gate.discard(waiter)
        return True

    def note_served(self, waiter: Waiter) -> None:
        if waiter.has_key:
            return
        length = _REMEMBERED if waiter.cookie_issued is None else _VISITOR_REMEMBERED
        until = self.clock() + length
        if self._served_until.get(waiter.subject, 0.0) < until:
            self._store.note_served(waiter.subject, round((length + _NOTED_EVERY) * SECOND))
            self._remember(waiter.subject, until + _NOTED_EVERY)

    def _remember(self, subject: str, until: float) -> None:
        self._served_until.put(subject, until)
        for waiter in self._newcomers.pop(subject, {}):
            assert waiter.gate is not None
            waiter.gate.promote(waiter)

    def shed(self, waiter: Waiter, shed: Shed) -> None:
        if self.leave(waiter):
            waiter.applicant.on_shed(shed)

    def shed_all(self) -> None:
        """For a drain. Another gateway may have room at once."""
        for waiter in list(self._waiters):
            if waiter.rank != RESUMING:
                self.shed(waiter, Shed("queue_timeout", SECOND))

    def _set_timer(self, waiter: Waiter) -> None:
        delay = waiter.deadline - self.clock()
        if waiter.newcomer and waiter.gives_way:
            delay = min(delay, _BRIEF_WAIT)
        delay = max(delay, 2 * _TIMER_PRECISION) if waiter.asking else delay
        waiter.timer = asyncio.get_running_loop().call_later(delay, self._check_time, waiter)

    def _check_time(self, waiter: Waiter) -> None:
        gate = waiter.gate
        assert gate is not None
        late = waiter.deadline - self.clock() < _TIMER_PRECISION
        waited_long = self.clock() - waiter.arrived > waiter.newcomer_wait - _TIMER_PRECISION
        brief = waiter.newcomer and waiter.gives_way and (waited_long or gate.is_shedding())
        if (late or brief) and not waiter.asking:
            gate.time_out(waiter)
        else:
            self._set_timer(waiter)

    def _look_for_bans(self) -> None:
        if not self._unchecked and self._bans_seen != (made := self._bans_made()):
            self._bans_seen, self._unchecked = made, list(self._waiters)
        checking = self._unchecked[-_CHECKED_AT_ONCE:]
        del self._unchecked[-_CHECKED_AT_ONCE:]
        self._looking = bool(self._waiters)
        if self._looking:
            asyncio.get_running_loop().call_later(_LOOK_EVERY, self._look_for_bans)
        else:
            self._unchecked.clear()
        for waiter in checking:
            if waiter.gate is not None:
                waiter.applicant.may_wait()

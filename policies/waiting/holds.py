"""`max_wait`: holds a request that would soon fit, in a line for each limit and subject.

A held request has been charged nothing. The first in each line asks the store again when there
should be room, so the limit stays exact across a fleet. Within a line, what is held does count
towards its other limits, so that a caller takes no more places in a shared one than those would let
through.
"""

import asyncio
from functools import partial

from policies.background import spawn
from policies.model import SECOND, Rule, StoreError, Verdict
from policies.stores import LimitStore
from policies.waiting.hold import Bucket, Hold, LineKey, holding_limit
from policies.waiting.line import Line
from policies.waiting.room import WaitingRoom
from policies.waiting.waiter import Gate, Waiter

MAX_HELD = 20_000
MAX_LINE = 2_000

# A release or a refund in this process wakes its line. Nothing tells of another process's, so a
# line also polls: soon at first, and then less often, the more lines there are.
_FIRST_POLL = 0.025
_REFUND_POLL = 0.25
_UNSHARED_POLL = 1.0  # for an operator's reset
_POLLS_A_SECOND = 500
# This often a line leaves a freed slot for one poll, or no other process would ever find it free.
_GIVE_WAY_EVERY = 0.25
# A timer and a round trip make each turn a little late, which adds up along a line.
_LATENESS = 0.05
_DRIFT = 1.1


class Holds:
    def __init__(self, room: WaitingRoom, store: LimitStore) -> None:
        self.room = room
        self.store = store
        self.size = 0
        self.lines: dict[LineKey, _HeldLine] = {}

    def admit(self, hold: Hold) -> None:
        """The request hears of its fate now or later."""
        hold.arrived = self.room.clock()
        for index in hold.holding():
            line = self.lines.get(hold.line_key(index))
            if line is not None and line.members:
                line.enter(hold, index)
                return
        hold.newcomer = self.room.is_newcomer(hold)
        self.ask(hold)

    def move_if_outranked(self, hold: Hold) -> bool:
        """At its turn. It must not take what a higher priority waits for at another limit."""
        for index in hold.holding():
            other = self.lines.get(hold.line_key(index))
            if other is not None and other.line and other.line.first().rank < hold.rank:
                self.room.leave(hold)
                other.enter(hold, index)
                return True
        return False

    def ask(self, hold: Hold) -> None:
        """For one that is in no line."""
        hold.asking = True
        hold.request.ask(partial(self.checked, hold))

    def limit_to_wait_for(self, hold: Hold, outcome: Verdict | StoreError) -> int | None:
        if not isinstance(outcome, Verdict) or outcome.allowed:
            return None
        waited = max(0.0, self.room.clock() - hold.arrived - _LATENESS)
        return holding_limit(outcome, hold.max_waits, waited)

    def checked(self, hold: Hold, outcome: Verdict | StoreError) -> None:
        hold.asking = False
        index = self.limit_to_wait_for(hold, outcome)
        if index is None or not isinstance(outcome, Verdict):
            if isinstance(outcome, Verdict) and outcome.allowed:
                self._count_open(hold, 1)
            hold.request.on_verdict(outcome)
        elif hold.request.may_wait():
            line = self._line(hold, index)
            if not line.members:
                line.note(outcome, index)
            hold.used = [status.used for status in outcome.statuses]
            line.enter(hold, index)

    def finished(self, hold: Hold, sent: bool) -> None:
        """Call it for a request that passed, once its slots are released and its costs settled."""
        if sent:
            self.room.note_served(hold)
        self._count_open(hold, -1)
        for index in hold.holding():
            line = self.lines.get(hold.line_key(index))
            if line is not None:
                line.wake()

    def _count_open(self, hold: Hold, change: int) -> None:
        for index in hold.plan.slots:
            if hold.max_waits[index] and hold.subjects[index] != hold.subject:
                self._line(hold, index).line.count_open(hold, change)

    def _line(self, hold: Hold, index: int) -> "_HeldLine":
        key = hold.line_key(index)
        if key not in self.lines:
            self.lines[key] = _HeldLine(self, key, hold.plan.charges[index].rule)
        return self.lines[key]


class _HeldLine(Gate):
    def __init__(self, holds: Holds, key: LineKey, rule: Rule) -> None:
        self.line = Line()
        self.line.by_load = rule.algorithm == "slots"
        self.members = 0  # in the line, on their way to it, or being decided
        self._holds = holds
        self._room = holds.room
        self._key = key
        self._rule = rule
        self._placed: set[Waiter] = set()
        self._units = 0
        self._owed: dict[Bucket, int] = {}  # what those waiting will cost their other limits
        # By the store's last answer: at `_due` there is room for `_due_units`.
        self._due = 0.0
        self._due_units = 0
        self._shared = False
        self._poll = _FIRST_POLL
        self._gave_way_at = self._room.clock()
        self._timer: asyncio.TimerHandle | None = None
        self._asking = 0
        self._staying: list[Hold] = []  # refused, while others of the same turn are being decided
        self._woken = False

    def __len__(self) -> int:
        return len(self._placed)

    def note(self, verdict: Verdict, index: int) -> None:
        wait = verdict.wait(index)
        self._due, self._shared = self._room.clock() + wait / SECOND, verdict.shared
        if wait:
            self._due_units = verdict.plan.charges[index].cost or 1
        else:
            self._due_units, self._poll = verdict.status(index).remaining, _FIRST_POLL

    def _wait_for(self, units: int) -> float:
        """Until the limit has had room for so many."""
        rule, short = self._rule, units - self._due_units
        if rule.algorithm == "slots":
            return 1.0  # nobody knows when a request will end
        if rule.algorithm == "token_bucket":
            refill = short * rule.period / rule.count
        else:
            refill = float(max(0, short) // rule.capacity * rule.period)
        return max(0.0, self._due - self._room.clock() + refill / SECOND)

    # Joining and leaving

    def enter(self, hold: Hold, index: int) -> None:
        hold.index, hold.cost = index, hold.plan.charges[index].cost or 1
        hold.deadline = hold.arrived + hold.max_waits[index]
        if not self.line.by_load:
            hold.deadline = hold.arrived + _DRIFT * hold.max_waits[index] + _LATENESS
        hold.newcomer = hold.subjects[index] != hold.subject and self._room.is_newcomer(hold)
        self.members += 1
        self._room.enter(hold, self)

    def add(self, waiter: Waiter) -> None:
        assert isinstance(waiter, Hold)
        hold, others = waiter, waiter.others()
        wait = self._wait_for(self.line.units_ahead(hold) + hold.cost)
        patience = hold.arrived + hold.max_waits[hold.index] - self._room.clock()
        ahead = {index: self._owed.get(bucket, 0) for index, bucket, _ in others}
        crowded = any(
            hold.crowded_out(index, hold.used[index] if hold.used else 0, units, wait)
            for index, units in ahead.items()
        )
        if crowded or not (self.line.by_load or wait <= patience + _LATENESS):
            self._refuse(hold)
            return
        first = self.line.first() if self.line else None
        self.line.add(hold)
        self._count(hold, 1)
        if not hold.used and (others or len(hold.subjects) > len(hold.holding())):
            spawn(self._drop_if_refused(hold, wait, ahead))
        if self.line.first() is not first:
            self._schedule()
        if len(self._placed) > MAX_LINE or self._holds.size > MAX_HELD:
            self._refuse(self.line.excess())

    def discard(self, waiter: Waiter) -> None:
        assert isinstance(waiter, Hold)
        self.members -= 1
        was_first = bool(self.line) and self.line.first() is waiter
        self.line.discard(waiter)
        if waiter in self._placed:
            self._count(waiter, -1)
        if was_first or not self.members:  # the next may cost less
            self._schedule()

    def promote(self, waiter: Waiter) -> None:
        self.line.promote(waiter)

    def time_out(self, waiter: Waiter) -> None:
        self._refuse(waiter)

    def _count(self, hold: Hold, change: int) -> None:
        (self._placed.add if change > 0 else self._placed.remove)(hold)
        self._holds.size += change
        self._units += change * hold.cost
        for _, bucket, cost in hold.others():
            if owed := self._owed.pop(bucket, 0) + change * cost:
                self._owed[bucket] = owed

    def _refuse(self, hold: Waiter) -> None:
        """All who stay in the line will have gone before it is back."""
        assert isinstance(hold, Hold)
        self._room.leave(hold)
        wait = self._wait_for(self._units + hold.cost)
        hold.request.on_no_place(hold.index, max(1, round(wait * SECOND)))

    async def _drop_if_refused(self, hold: Hold, wait: float, ahead: dict[int, int]) -> None:
        """It joined unchecked, and keeps no place if another limit refuses it.

        `ahead` is what was owed to each of those as it joined.
        """
        try:
            statuses = await self._holds.store.peek(hold.plan, hold.subjects)
        except StoreError:
            return  # it is decided when its turn comes
        if hold.gate is not self or hold.asking:
            return
        for index, (rule, _) in enumerate(hold.plan.charges):
            if statuses[index].wait and not (hold.max_waits[index] or rule.shadow):
                self._room.leave(hold)
                self._holds.ask(hold)
                return
        for index, bucket, cost in hold.others():
            # Those that have passed meanwhile are in `used`, and no longer owed.
            still_ahead = min(ahead[index], self._owed.get(bucket, 0) - cost)
            if hold.crowded_out(index, statuses[index].used, still_ahead, wait):
                self._refuse(hold)
                return

    # Asking the store

    def wake(self) -> None:
        """A release or a refund may have made room."""
        if not (self.line or self._asking):
            self._schedule()
        elif self._rule.settles:
            self._woken = True
            self._schedule()

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._asking:
            return
        if self.line:
            self._timer = asyncio.get_running_loop().call_later(self._delay(), self._ask)
        elif not (self.members or self.line.open) and self._holds.lines.get(self._key) is self:
            del self._holds.lines[self._key]

    def _delay(self) -> float:
        now = self._room.clock()
        if self._woken:
            if not (self._shared and self.line.by_load):
                return 0.0
            if now - self._gave_way_at > _GIVE_WAY_EVERY:
                self._gave_way_at = now + 1.2 * _FIRST_POLL
            return max(0.0, self._gave_way_at - now)
        if self.line.by_load:
            return self._poll if self._due > now or not self._due_units else 0.0
        delay = self._wait_for(self.line.first().cost)
        if self._rule.settles:
            delay = min(delay, self._poll)
        # Timers are good to a millisecond, and asking early would only be refused.
        return delay + 0.001 if delay > 0 else 0.0

    def _ask(self) -> None:
        """For the first in line, and as many more as there was room for."""
        self._timer, self._woken = None, False
        turn: list[Hold] = []
        room = self._due_units if self._due <= self._room.clock() else 0
        self._asking += 1
        while self.line and not (turn and room < self.line.first().cost):
            hold = self.line.pop()
            assert isinstance(hold, Hold)
            if hold.request.may_wait() and not self._holds.move_if_outranked(hold):
                room -= hold.cost
                hold.asking = True
                turn.append(hold)
        self._asking += len(turn)
        self._slow_down()
        for hold in turn:
            hold.request.ask(partial(self._answered, hold))
        self._end_answer()

    def _slow_down(self) -> None:
        slowest = _FIRST_POLL if self.line.by_load else _REFUND_POLL
        slowest = slowest if self._shared else _UNSHARED_POLL
        self._poll = min(2 * self._poll, max(slowest, len(self._holds.lines) / _POLLS_A_SECOND))

    def _answered(self, hold: Hold, outcome: Verdict | StoreError) -> None:
        if isinstance(outcome, Verdict) and outcome.numbers:
            self.note(outcome, hold.index)
        else:  # the store checks nothing just now
            self._due, self._due_units = self._room.clock(), self._units
        if self._holds.limit_to_wait_for(hold, outcome) == hold.index:
            self._staying.append(hold)
            self._end_answer()
            return
        hold.asking = False
        self._room.leave(hold)
        self._end_answer()
        self._holds.checked(hold, outcome)

    def _end_answer(self) -> None:
        self._asking -= 1
        if self._asking:
            return
        staying, self._staying = self._staying, []
        for hold in reversed(staying):
            hold.asking = False
            self.line.put_back(hold)
        for hold in staying:
            hold.request.may_wait()  # it could not leave while the store was deciding it
        self._schedule()

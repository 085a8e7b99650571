"""`max_wait`: holds a request that would soon fit, in a line for each limit and subject.

A held request has been charged nothing. The first in each line asks the store again when its wait
is over, so the limit stays exact across a fleet. Within a line, what is held does count towards its
other limits, so that a subject takes no more places in a shared one than those would let through.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from math import inf
from time import monotonic
from typing import NamedTuple

from gateway.http.errors import ErrorReply
from gateway.limiter.decision import Decision
from gateway.subjects import GLOBAL
from policies.background import spawn
from policies.model import SECOND, Rule, StoreError, Verdict
from policies.stores import LimitStore, OnVerdict

MAX_HELD = 20_000
MAX_LINE = 2_000

# Nothing says when a slot or a refund will make room.
_SLOT_POLL = 0.025
_REFUND_POLL = 0.25
# A timer and a round trip make each turn a little late.
_LATENESS = 0.05
_LEFT = ErrorReply(408, "bad_request", "the connection closed while the request was held")

Check = Callable[..., None]  # as LimitStore.check
_LineKey = tuple[str, str, int, int]
_Bucket = tuple[str, str]  # a rule's family, and a subject


class _Request(NamedTuple):
    decision: Decision
    subjects: tuple[str, ...]
    arrived: float
    has_left: Callable[[], bool]
    check: Check

    def ask(self, then: OnVerdict) -> None:
        self.check(self.decision.limits.plan, self.subjects, then)

    def line_key(self, index: int) -> _LineKey:
        """New numbers, from a reload or an override, begin a new line."""
        rule = self.decision.limits.plan.charges[index].rule
        return rule.family, self.subjects[index], rule.count, rule.capacity

    def cost(self, index: int) -> int:
        return self.decision.limits.plan.charges[index].cost or 1

    def patience(self, index: int) -> float:
        return self.arrived + self.decision.limits.limits[index].max_wait - monotonic()

    def others(self, index: int) -> Iterator[tuple[int, _Bucket, int]]:
        """The index, bucket and cost of each limit that tells it from others in this one's line."""
        shared_by_all = self.subjects[index], GLOBAL
        for other, (rule, cost) in enumerate(self.decision.limits.plan.charges):
            if self.subjects[other] not in shared_by_all and not rule.shadow:
                yield other, (rule.family, self.subjects[other]), cost

    def crowded_out(self, index: int, used: int, ahead: int, wait: float) -> bool:
        """Whether the units held ahead of it take all that this limit admits within the wait."""
        rule, cost = self.decision.limits.plan.charges[index]
        max_wait = self.decision.limits.limits[index].max_wait
        refill = 0.0
        if rule.algorithm == "slots":
            refill = inf if max_wait else 0
        elif not rule.calendar:
            refill = max(wait, max_wait) * SECOND * rule.count / rule.period
        return ahead > 0 and used + ahead > rule.room(cost) + refill


class _Line:
    def __init__(self, key: _LineKey, rule: Rule, wait: int) -> None:
        self.key = key
        self.rule = rule
        self.waiting: dict[Decision, tuple[_Request, int]] = {}  # with the limit's index
        self.asking: set[Decision] = set()
        self.units = 0
        self.owed: Counter[_Bucket] = Counter()  # what those waiting will cost their other limits
        self.room = 0  # what the store last said remains
        self.due = monotonic() + wait / SECOND  # when the first will fit
        self.timer: asyncio.TimerHandle | None = None

    def add(self, request: _Request, index: int) -> None:
        """Ahead of any that came while the store was being asked about this one."""
        waiting = self.waiting
        later = [*takewhile(lambda d: waiting[d][0].arrived > request.arrived, reversed(waiting))]
        waiting[request.decision] = request, index
        for decision in reversed(later):
            waiting[decision] = waiting.pop(decision)
        self.units += request.cost(index)
        for _, bucket, cost in request.others(index):
            self.owed[bucket] += cost

    def remove(self, decision: Decision) -> None:
        request, index = self.waiting.pop(decision)
        self.units -= request.cost(index)
        for _, bucket, cost in request.others(index):
            self.owed[bucket] -= cost
            if not self.owed[bucket]:
                del self.owed[bucket]

    def wait_for(self, cost: int) -> float:
        """The least that a newcomer would wait."""
        rule, first = self.rule, next(iter(self.waiting.values()), None)
        behind = self.units + cost - (first[0].cost(first[1]) if first else cost)
        if rule.algorithm == "token_bucket":
            refill = behind * rule.period / rule.count
        else:
            refill = behind // rule.capacity * rule.period
        return max(0.0, self.due - monotonic()) + refill / SECOND


def holding_limit(decision: Decision, verdict: Verdict, waited: float = 0) -> int | None:
    """Which limit to wait for, if each that refused would admit within its `max_wait`."""
    limits = decision.limits.limits
    refusing = [i for i, wait in enumerate(verdict.waits) if wait and not limits[i].shadow]
    for index in refusing:
        wait = _SLOT_POLL if limits[index].in_flight else verdict.wait(index) / SECOND
        if not limits[index].max_wait or waited + wait > limits[index].max_wait:
            return None
    return max(refusing, key=verdict.wait, default=None)


def _refuse(request: _Request, index: int, wait: float) -> None:
    """It gets no place in this limit's line. No other limit has refused it, so none is reported."""
    decision = request.decision
    decision.limits = limits = decision.limits.singly[index]
    delay = max(1, round(wait * SECOND))
    decision.conclude(Verdict(limits.plan, (request.subjects[index],), False, (delay, 0, delay)))


class Holds:
    def __init__(self, store: LimitStore) -> None:
        self._store = store
        self.ban_on: Callable[[Decision], ErrorReply | None] = lambda decision: None
        self._lines: dict[_LineKey, _Line] = {}
        self._held: dict[Decision, _Line] = {}

    def admit(
        self,
        decision: Decision,
        subjects: tuple[str, ...],
        has_left: Callable[[], bool],
        check: Check,
    ) -> None:
        """Concludes the decision, now or later."""
        request = _Request(decision, subjects, monotonic(), has_left, check)
        for index in decision.limits.holding:
            if line := self._lines.get(request.line_key(index)):
                wait = line.wait_for(request.cost(index))
                ahead = {at: line.owed[bucket] for at, bucket, _ in request.others(index)}
                self._join(line, request, index, [0] * len(subjects))
                may_be_refused = ahead or len(subjects) > len(decision.limits.holding)
                if may_be_refused and decision in self._held:
                    spawn(self._drop_if_refused(line, request, index, wait, ahead))
                return
        request.ask(partial(self._checked, request))

    def withdraw(self, decision: Decision, cause: ErrorReply = _LEFT) -> None:
        if self._leave(decision):
            decision.conclude(cause)

    async def _drop_if_refused(
        self, line: _Line, request: _Request, index: int, wait: float, ahead: dict[int, int]
    ) -> None:
        """It joined a line unchecked, and keeps no place there if another limit refuses it.

        `ahead` is what was owed to each of those as it joined.
        """
        limits = request.decision.limits
        try:
            statuses = await self._store.peek(limits.plan, request.subjects)
        except StoreError:
            return  # it is decided when its turn comes
        met = zip(limits.limits, statuses, strict=True)
        refused = any(status.wait and not (each.max_wait or each.shadow) for each, status in met)
        # Those that have passed meanwhile are in `used`, and no longer owed.
        crowded = any(
            request.crowded_out(at, statuses[at].used, min(ahead[at], still_owed), wait)
            for at, bucket, cost in request.others(index)
            if (still_owed := line.owed[bucket] - cost)
        )
        if (refused or crowded) and self._leave(request.decision):
            if refused:
                request.ask(partial(self._checked, request))
            else:
                _refuse(request, index, wait)

    def _leave(self, decision: Decision) -> bool:
        """Before its turn. False if that has already come."""
        line = self._held.get(decision)
        if not line or decision in line.asking:
            return False
        if line.timer and decision is next(iter(line.waiting)):  # the next may cost less
            line.timer.cancel()
            line.timer = asyncio.get_running_loop().call_later(0, self._ask, line)
        self._remove(line, decision)
        return True

    def _holding_limit(self, request: _Request, outcome: Verdict | StoreError) -> int | None:
        if not isinstance(outcome, Verdict) or outcome.allowed or request.has_left():
            return None
        waited = max(0.0, monotonic() - request.arrived - _LATENESS)
        return holding_limit(request.decision, outcome, waited)

    def _checked(self, request: _Request, outcome: Verdict | StoreError) -> None:
        index = self._holding_limit(request, outcome)
        if index is None or not isinstance(outcome, Verdict):
            request.decision.conclude(outcome)
            return
        if not (line := self._lines.get(key := request.line_key(index))):
            rule = outcome.plan.charges[index].rule
            line = self._lines[key] = _Line(key, rule, outcome.wait(index))
            self._schedule(line)
        self._join(line, request, index, [status.used for status in outcome.statuses])

    def _join(self, line: _Line, request: _Request, index: int, used: Sequence[int]) -> None:
        """Or else refuses it. `used` is what each of its limits is known to have in use."""
        decision, wait = request.decision, line.wait_for(request.cost(index))
        in_time = line.rule.algorithm == "slots" or wait <= request.patience(index) + _LATENESS
        full = len(line.waiting) >= MAX_LINE or len(self._held) >= MAX_HELD
        crowded = any(
            request.crowded_out(at, used[at], line.owed[bucket], wait)
            for at, bucket, _ in request.others(index)
        )
        if full or crowded or not in_time:
            _refuse(request, index, wait)
            return
        line.add(request, index)
        self._held[decision] = line

    def _remove(self, line: _Line, decision: Decision) -> None:
        line.remove(decision)
        del self._held[decision]

    def _schedule(self, line: _Line) -> None:
        delay = line.due - monotonic()
        if line.rule.settles:
            delay = min(delay, _SLOT_POLL if line.rule.algorithm == "slots" else _REFUND_POLL)
        # Timers are good to a millisecond, and asking early would only be refused.
        delay = delay + 0.001 if delay > 0 else 0
        line.timer = asyncio.get_running_loop().call_later(delay, self._ask, line)

    def _ask(self, line: _Line) -> None:
        """For the first in line, and as many more as there was room for."""
        turn: list[tuple[_Request, OnVerdict]] = []
        gone = []
        line.timer = None
        for request, index in line.waiting.values():
            if turn and line.room < request.cost(index):
                break
            if cause := _LEFT if request.has_left() else self.ban_on(request.decision):
                gone.append((request.decision, cause))
            else:
                line.room -= request.cost(index)
                line.asking.add(request.decision)
                turn.append((request, partial(self._answered, line, request, index)))
        line.room = 0
        if not turn:
            del self._lines[line.key]
        for decision, cause in gone:
            self.withdraw(decision, cause)
        for request, then in turn:
            request.ask(then)

    def _answered(
        self, line: _Line, request: _Request, index: int, outcome: Verdict | StoreError
    ) -> None:
        decision = request.decision
        line.asking.remove(decision)
        stays = self._holding_limit(request, outcome) == index
        if isinstance(outcome, Verdict) and outcome.numbers:
            line.room = outcome.status(index).remaining
            line.due = monotonic() + (outcome.wait(index) / SECOND if stays else 0)
        if not stays:
            self._remove(line, decision)
        if not line.asking:
            self._schedule(line)
        if not stays:
            self._checked(request, outcome)

"""`max_wait`: holds a request that would soon fit, in a line for each limit and subject.

A held request has been charged nothing. The first in each line asks the store again when its wait
is over, so the limit stays exact across a fleet.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import NamedTuple

from gateway.http.errors import ErrorReply
from gateway.limiter.decision import Decision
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


class _Line:
    def __init__(self, key: _LineKey, rule: Rule, wait: int) -> None:
        self.key = key
        self.rule = rule
        self.waiting: dict[Decision, tuple[_Request, int]] = {}  # with the limit's index
        self.asking: set[Decision] = set()
        self.units = 0
        self.room = 0  # what the store last said remains
        self.due = monotonic() + wait / SECOND  # when the first will fit
        self.timer: asyncio.TimerHandle | None = None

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
        wait = _SLOT_POLL if limits[index].in_flight else verdict.waits[index] / SECOND
        if not limits[index].max_wait or waited + wait > limits[index].max_wait:
            return None
    return max(refusing, key=verdict.waits.__getitem__, default=None)


class Holds:
    def __init__(self, store: LimitStore) -> None:
        self._store = store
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
                self._join(line, request, index)
                if decision in self._held and len(subjects) > len(decision.limits.holding):
                    spawn(self._drop_if_refused(request))
                return
        request.ask(partial(self._checked, request))

    def withdraw(self, decision: Decision) -> None:
        """Its client has left."""
        if self._leave(decision):
            decision.conclude(_LEFT)

    async def _drop_if_refused(self, request: _Request) -> None:
        """It joined a line unchecked, and keeps no place there if another limit refuses it."""
        limits = request.decision.limits
        try:
            statuses = await self._store.peek(limits.plan, request.subjects)
        except StoreError:
            return  # it is decided when its turn comes
        met = zip(limits.limits, statuses, strict=True)
        refused = any(status.wait and not (each.max_wait or each.shadow) for each, status in met)
        if refused and self._leave(request.decision):
            request.ask(partial(self._checked, request))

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
            line = self._lines[key] = _Line(key, rule, outcome.waits[index])
            self._schedule(line)
        self._join(line, request, index)

    def _join(self, line: _Line, request: _Request, index: int) -> None:
        decision, wait = request.decision, line.wait_for(request.cost(index))
        in_time = line.rule.algorithm == "slots" or wait <= request.patience(index) + _LATENESS
        if in_time and len(line.waiting) < MAX_LINE and len(self._held) < MAX_HELD:
            line.waiting[decision] = request, index
            line.units += request.cost(index)
            self._held[decision] = line
            return
        # The store was not asked about the other limits, so the refusal reports this one alone.
        decision.limits = limits = decision.limits.singly[index]
        waits = [max(1, round(wait * SECOND))]
        decision.conclude(Verdict(limits.plan, (line.key[1],), False, waits, [0], waits))

    def _remove(self, line: _Line, decision: Decision) -> None:
        request, index = line.waiting.pop(decision)
        line.units -= request.cost(index)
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
            if request.has_left():
                gone.append(request.decision)
            else:
                line.room -= request.cost(index)
                line.asking.add(request.decision)
                turn.append((request, partial(self._answered, line, request, index)))
        line.room = 0
        if not turn:
            del self._lines[line.key]
        for decision in gone:
            self.withdraw(decision)
        for request, then in turn:
            request.ask(then)

    def _answered(
        self, line: _Line, request: _Request, index: int, outcome: Verdict | StoreError
    ) -> None:
        decision = request.decision
        line.asking.remove(decision)
        stays = self._holding_limit(request, outcome) == index
        if isinstance(outcome, Verdict) and outcome.waits:
            line.room = outcome.remaining[index]
            line.due = monotonic() + (outcome.waits[index] / SECOND if stays else 0)
        if not stays:
            self._remove(line, decision)
        if not line.asking:
            self._schedule(line)
        if not stays:
            self._checked(request, outcome)

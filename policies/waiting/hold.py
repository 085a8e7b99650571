"""One request under a limit with `max_wait`, and which limit it would wait for."""

from collections.abc import Sequence
from math import inf
from typing import Protocol

from policies.model import SECOND, Plan, StoreError, Verdict
from policies.stores import OnVerdict
from policies.waiting.waiter import Applicant, Waiter

LineKey = tuple[str, str, int, int, int]
Bucket = tuple[str, str]  # a rule's family, and a subject


class HeldRequest(Applicant, Protocol):
    def ask(self, then: OnVerdict) -> None:
        """Check its plan with the store."""

    def on_verdict(self, outcome: Verdict | StoreError) -> None: ...

    def on_no_place(self, index: int, wait: int) -> None:
        """It is refused by the limit at this index, though the store has not said so."""


class Hold(Waiter):
    """A request under a limit with `max_wait`, whether or not it comes to wait."""

    def __init__(
        self,
        request: HeldRequest,
        subject: str,
        rank: int,
        has_key: bool,
        plan: Plan,
        subjects: tuple[str, ...],
        max_waits: Sequence[float],
    ) -> None:
        """`max_waits` has one for each charge, and 0 for those that do not hold."""
        super().__init__(request, subject, rank, has_key)
        self.request = request
        self.plan = plan
        self.subjects = subjects
        self.max_waits = max_waits
        self.index = 0  # of the limit that it waits for
        self.used: Sequence[int] = ()  # in each limit; unknown if it joined a line unchecked

    def holding(self) -> list[int]:
        return [index for index, max_wait in enumerate(self.max_waits) if max_wait]

    def line_key(self, index: int) -> LineKey:
        """New numbers, from a reload or an override, begin a new line."""
        rule = self.plan.charges[index].rule
        return rule.family, self.subjects[index], rule.count, rule.period, rule.capacity

    def others(self) -> list[tuple[int, Bucket, int]]:
        """The index, bucket and cost of each limit that tells it from others in its line."""
        return [
            (index, (rule.family, self.subjects[index]), cost)
            for index, (rule, cost) in enumerate(self.plan.charges)
            if self.subjects[index] != self.subjects[self.index]
            and not (rule.shadow or rule.per == "global")
        ]

    def crowded_out(self, index: int, used: int, ahead: int, wait: float) -> bool:
        """Whether the units held ahead of it take all that this limit admits within the wait."""
        rule, cost = self.plan.charges[index]
        refill = 0.0
        if rule.algorithm == "slots":
            refill = inf if self.max_waits[index] else 0.0
        elif not rule.calendar:
            refill = max(wait, self.max_waits[index]) * SECOND * rule.count / rule.period
        return ahead > 0 and used + ahead > rule.room(cost) + refill


def holding_limit(verdict: Verdict, max_waits: Sequence[float], waited: float = 0.0) -> int | None:
    """Which limit to wait for, if each that refused may admit within its `max_wait`."""
    charges = verdict.plan.charges
    refusing = [i for i, wait in enumerate(verdict.waits) if wait and not charges[i].rule.shadow]
    for index in refusing:
        wait = 0.0 if charges[index].rule.algorithm == "slots" else verdict.wait(index) / SECOND
        if waited + wait > max_waits[index] or not max_waits[index]:
            return None
    return max(refusing, key=verdict.wait, default=None)

"""The words that the algorithms, the stores and their callers share.

Times and durations are whole microseconds. They count from the epoch on the store's clock.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Literal, NamedTuple

from policies.periods import Calendar

MILLISECOND: Final = 1_000
SECOND: Final = 1_000_000

# Above any real plan, and small enough that sums of units stay exact in Lua's doubles.
MAX_UNITS = 10**12
# An overage that no use reaches, and that is still exact there.
UNLIMITED = 2**52

Algorithm = Literal["token_bucket", "sliding_window", "sliding_log", "fixed_window", "slots"]


class StoreError(Exception):
    """The store gives no verdict."""


class StoreUnavailable(StoreError):
    """The store cannot be reached. The message is the cause, and holds no password."""


class Overloaded(StoreError):
    """A bound of this process is reached. The message names it."""


class QuotaTerms(NamedTuple):
    """What the record keeps of a quota's rule, since the file may have changed when it is read."""

    tier: str
    allowance: int | None  # None if unlimited
    in_dollars: bool
    timezone: str
    billing_day: int
    # These are stored once the period has ended, and its terms are fixed.
    start: int = 0
    shadow: bool = False
    announced: bool = False  # its event has been stored, or it is to have none

    def encode(self) -> str:
        return json.dumps(list(self)[: None if self.start else 5], separators=(",", ":"))


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """One limit's numbers for one tier. A quota is a fixed window that follows a calendar."""

    limit: str
    per: str
    algorithm: Algorithm
    count: int
    period: int
    capacity: int
    slices: int = 1
    calendar: Calendar | None = None
    shadow: bool = False
    settles: bool = False  # a refund can make room at any time, so refusals are not cached
    overage: int = 0  # units that are served past the capacity
    unlimited: bool = False  # a quota that only counts: it never refuses, and is not reported
    charged_after: bool = False  # admitted at no cost, but only while a unit remains
    recorded: bool = False  # a verified client's quota: never evicted, and kept once it has ended
    tier: str = ""  # for that record
    in_dollars: bool = False  # likewise
    per_address: bool = False  # it counts attempts, so a request that is never sent stays charged
    own_subjects: bool = False  # they may differ from those of another rule with the same `per`
    granted: int = 0  # the part of a quota's capacity that grants have added
    follows_account: bool = field(init=False)  # for its periods
    family: str = field(init=False)  # with a subject, names a bucket
    ceiling: int = field(init=False)  # no charge is admitted that would take the use past this
    recorded_terms: str = field(init=False)  # encoded; empty unless it is recorded

    def __post_init__(self) -> None:
        # Only what gives a stored state its meaning is in the name, so other edits keep it.
        if self.calendar:
            shape = f"quota-{self.calendar.unit}"
        elif self.algorithm in ("token_bucket", "slots"):
            shape = self.algorithm
        else:
            shape = f"{self.algorithm}-{self.period // MILLISECOND}-{self.slices}"
        object.__setattr__(self, "family", f"{self.limit}:{self.per}:{shape}")
        ceiling = UNLIMITED if self.unlimited else min(self.capacity + self.overage, UNLIMITED)
        object.__setattr__(self, "ceiling", ceiling)
        object.__setattr__(self, "follows_account", self.recorded and shape == "quota-month")
        object.__setattr__(self, "recorded_terms", self.terms.encode() if self.recorded else "")

    @property
    def terms(self) -> QuotaTerms:
        assert self.calendar
        allowance = None if self.unlimited else int(self.capacity)
        _, timezone, day = self.calendar
        return QuotaTerms(self.tier, allowance, self.in_dollars, timezone, day, 0, self.shadow)

    def for_period(self, billing_day: int, withheld: int) -> "Rule":
        """As it holds in one of an account's periods. Overage shrinks with the allowance."""
        assert self.calendar
        overage = self.ceiling - self.capacity
        overage -= int(overage * (withheld / self.capacity)) if withheld else 0
        calendar, capacity = self.calendar.on(billing_day), self.capacity - withheld
        rule = replace(self, calendar=calendar, capacity=capacity, overage=overage)
        object.__setattr__(rule, "recorded_terms", self.recorded_terms)
        return rule

    def room(self, cost: int) -> int:
        """The most that may be in use for this cost to be admitted."""
        return self.ceiling - (cost or self.charged_after)

    def window_end(self, time: int) -> int:
        """When the fixed window that holds `time` ends."""
        if self.calendar:
            return self.calendar.period_at(time)[1]
        return time - time % self.period + self.period


class Charge(NamedTuple):
    rule: Rule
    cost: int


class Lease(NamedTuple):
    """The part of one request's charges that is only held while the request is open.

    The store gives it back when the lease is ended, or by itself if the process is killed. Until
    then the record shows nothing of those charges.
    """

    id: str
    units: Mapping[int, int]  # by the charge's index


class Plan:
    """The charges that a kind of request meets. Built once, and compared by identity."""

    def __init__(
        self, charges: list[Charge], base: "Plan | None" = None, lease: Lease | None = None
    ) -> None:
        self.base = base  # set if this is that plan, with one request's own costs
        self.lease = lease  # only such a plan has one
        self.charges = tuple(charges)
        self.families: list[str] = base.families if base else [rule.family for rule, _ in charges]
        self.shadows: list[int] = base.shadows if base else []
        self.slots: list[int] = base.slots if base else []
        for index, (rule, _) in enumerate([] if base else charges):
            if rule.shadow:
                self.shadows.append(index)
            if rule.algorithm == "slots":
                self.slots.append(index)

    def lasting_cost(self, index: int) -> int:
        """What stays charged once any lease has ended."""
        return self.charges[index].cost - (self.lease.units.get(index, 0) if self.lease else 0)

    def with_costs(self, costs: Mapping[int, int]) -> "Plan":
        """For one request: the charges at these indexes cost so much. Stores do not cache it."""
        charges = [
            Charge(c.rule, costs[i]) if i in costs else c for i, c in enumerate(self.charges)
        ]
        return Plan(charges, self.base or self, self.lease)


class LimitStatus(NamedTuple):
    """How one bucket stands after a decision."""

    wait: int  # until this cost fits; 0 if it did
    remaining: int
    reset: int  # until the allowance is full again
    used: int = 0  # above the capacity in overage or in debt
    # Only a peek at a quota that follows an account gives these.
    withheld: int = 0  # what a short period lacks of the capacity; a verdict counts it as used
    period_end: int = 0


# A verdict has three numbers for each charge, at these places. A balance is what remains, and is
# negative past the capacity.
WAIT: Final = 0
BALANCE: Final = 1
RESET: Final = 2
WIDTH: Final = 3


class Verdict:
    """A store's answer, and the receipt by which its charges are settled."""

    def __init__(
        self,
        plan: Plan,
        subjects: tuple[str, ...],
        allowed: bool,
        numbers: tuple[int, ...] = (),
        at: int = 0,
        ticket: str = "",
        shared: bool = False,
        age: int = 0,
    ) -> None:
        self.plan = plan
        self.subjects = subjects  # one for each charge, in order; see `Rule.own_subjects`
        self.allowed = allowed
        # As Redis sends them, perhaps with the time after them, which spares every request an
        # object for each limit. Empty if the request passed unchecked.
        self.numbers = numbers
        self.at = at
        self.ticket = ticket  # names the slots that it holds
        self.shared = shared  # whether Redis was charged, rather than this process
        self.age = age  # of a remembered refusal, whose waits and resets are that much shorter

    def for_plan(self, plan: Plan) -> "Verdict":
        """A copy for a plan that has the first of these rules, or other costs."""
        subjects = self.subjects[: len(plan.charges)]
        return Verdict(
            plan, subjects, self.allowed, self.numbers, self.at, self.ticket, self.shared, self.age
        )

    def wait(self, index: int) -> int:
        wait = self.numbers[WIDTH * index + WAIT] - self.age if self.numbers else 0
        return wait if wait > 0 else 0

    def balance(self, index: int) -> int:
        """What remains; negative past the capacity."""
        return self.numbers[WIDTH * index + BALANCE]

    def used(self, index: int) -> int:
        """The units in use after this decision."""
        return self.plan.charges[index].rule.capacity - self.balance(index)

    def reset(self, index: int) -> int:
        return max(0, self.numbers[WIDTH * index + RESET] - self.age)

    def status(self, index: int) -> LimitStatus:
        remaining = max(0, self.balance(index))
        return LimitStatus(self.wait(index), remaining, self.reset(index), self.used(index))

    def charged(self, index: int) -> bool:
        """A shadow limit that would have refused is not charged, though the request passed."""
        return self.allowed and not self.wait(index)

    def leased(self) -> list[tuple[int, int]]:
        """The index and the leased units of each such charge that was made."""
        lease = self.plan.lease
        return [each for each in lease.units.items() if self.charged(each[0])] if lease else []

    @property
    def waits(self) -> Sequence[int]:
        if self.age:
            return list(map(self.wait, self._checked))
        return self.numbers[WAIT : WIDTH * len(self.subjects) : WIDTH]

    @property
    def statuses(self) -> list[LimitStatus]:
        return list(map(self.status, self._checked))

    @property
    def _checked(self) -> range:
        return range(len(self.subjects) if self.numbers else 0)

    def reporting(self, statuses: Iterable[LimitStatus]) -> "Verdict":
        """A copy whose charges stand so instead."""
        numbers: list[int] = []
        for (rule, _), status in zip(self.plan.charges, statuses, strict=False):
            numbers += status.wait, rule.capacity - status.used, status.reset
        verdict = self.for_plan(self.plan)
        verdict.numbers, verdict.age = tuple(numbers), 0
        return verdict


class Pace(NamedTuple):
    """What one upstream can take. Zero sets no bound."""

    name: str
    interval: int
    in_flight: int


class Claim(NamedTuple):
    """Departures granted to one process: the first after `delay`, then one each interval."""

    pace: Pace
    tickets: list[str]  # one for each departure
    delay: int
    first: int  # the first departure, on the store's clock
    previous: int  # the one before it, for giving these back
    shared: bool = False
    pause: int = 0  # how long the fleet's queue is still paused
    paused_by: int = 0  # the fingerprint of the client that caused that

    def last_of(self, used: int) -> int:
        """The store's last departure, if only the first `used` of these take place."""
        return self.first + (used - 1) * self.pace.interval if used else self.previous

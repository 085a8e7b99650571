"""Units that are waiting for Redis, summed by bucket."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from policies.model import Rule
from policies.periods import Calendar
from policies.stores.ledger import KEPT_FOR
from policies.stores.redis.channel import CallId
from policies.tickets import new_ticket

Window = tuple[Rule, int]  # with the last instant that is sure to be in the same period


class Adjustment(NamedTuple):
    rule: Rule
    subject: str
    units: int
    at: int  # when they were charged

    @property
    def window(self) -> Window:
        rule, at = self.rule, self.at
        if rule.calendar and rule.follows_account:  # whose period may end at any midnight
            return rule, Calendar("day", rule.calendar.timezone).period_at(at)[1] - 1
        return rule, rule.window_end(at) - 1

    @property
    def lapses(self) -> int:
        """When they stop counting. A rate's may outlast their window by a period."""
        end = self.rule.window_end(self.at)
        if self.rule.recorded:  # its ended period can be amended
            return end + KEPT_FOR
        return end if self.rule.calendar else end + self.rule.period


class Unconfirmed(NamedTuple):
    """Units that Redis already has, if this call ran and its reply shows that it charged them."""

    adjustment: Adjustment
    call: CallId
    time_offset: int  # where the reply has the operation's time, which is positive if it passed
    wait_offset: int | None = None  # and the limit's wait, which a shadow limit can have even so


class Batch:
    """It takes units until it is sealed, and is sent only after that.

    Redis applies each of its buckets once, so any copy of it may be sent, any number of times.
    """

    def __init__(self, id: str = "") -> None:
        self.id = id or new_ticket()
        self.units: dict[Window, Counter[str]] = {}  # by subject
        self.numbers: dict[Window, int] = {}  # with a subject, identifies a bucket in Redis
        self.unconfirmed: list[Unconfirmed] = []
        self.in_flight: set[tuple[Window, str]] = set()
        self.began = 0  # when its first units were charged
        self.size = 0
        self.edits = 0

    def __iter__(self) -> Iterator[Adjustment]:
        for (rule, at), subjects in self.units.items():
            for subject, units in subjects.items():
                yield Adjustment(rule, subject, units, at)

    def __bool__(self) -> bool:
        return bool(self.size or self.unconfirmed)

    def units_of(self, window: Window, subject: str) -> int:
        return self.units[window][subject] if window in self.units else 0

    def add(self, adjustment: Adjustment) -> None:
        window, subject = adjustment.window, adjustment.subject
        units = self.units_of(window, subject) + adjustment.units
        # A rate refills by itself, so its refund only cancels units that are still pending.
        if units == 0 or (units < 0 and not adjustment.rule.calendar):
            self.remove(window, subject)
            return
        if not self.size:
            self.began = adjustment.at
        if window not in self.units:
            self.units[window] = Counter()
            self.numbers.setdefault(window, len(self.numbers))
        self.size += not self.units[window].pop(subject, 0)
        self.units[window][subject] = units
        self.edits += 1

    def remove(self, window: Window, subject: str) -> None:
        if self.units_of(window, subject):
            del self.units[window][subject]
            self.size -= 1
            self.edits += 1
            if not self.units[window]:
                del self.units[window]

    def add_unconfirmed(self, unconfirmed: Unconfirmed) -> None:
        self.unconfirmed.append(unconfirmed)
        self.edits += 1

    def drop_lapsed(self, now: int) -> None:
        for rule, at in list(self.units):
            if Adjustment(rule, "", 0, at).lapses <= now:
                self.size -= len(self.units.pop((rule, at)))

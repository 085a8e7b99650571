"""A verified client's account: the tier that it was last given, and how its months are cut.

A month ends on the first billing date after its start, by the day that was in force when it began.
A new day takes effect after the last period that has been opened, so periods never overlap.
periods.lua and statements.lua do the same in Redis.
"""

import json
from typing import NamedTuple

from policies.model import SECOND, Rule
from policies.periods import Calendar
from policies.rates import DAY

# With only a tier, an account is kept for longer than any period lasts. Otherwise it is kept as
# long as the last period that it opened.
TIER_KEPT_FOR = 62 * DAY
ACCOUNT_KEPT_FOR = 430 * DAY

_MOST_TIERS = 8
_MOST_DAYS = 16
# In seconds. By then the periods on both sides of a change of day are long final.
_CHANGE_KEPT_FOR = 124 * 86_400
_CLOCK_SKEW = 60


def owner_of(subject: str) -> str:
    """The client's part of a subject, or else its first part."""
    parts = subject.split("|")
    return next((part for part in parts if part[:1] == "@"), parts[0]).partition("/")[0]


class Statement(NamedTuple):
    """A client's tier and billing day, from a token or the lookup. Times are in seconds."""

    tier: str
    issued: int
    day: int  # 0 if it gave none
    heard: int


class Period(NamedTuple):
    start: int
    end: int
    day: int
    whole: int  # the length of a whole month that ends then

    def withheld(self, allowance: int) -> int:
        """The part of this allowance that a short period does not get. In doubles, as in Lua."""
        return int(allowance * (1 - (self.end - self.start) / self.whole))


class Account(NamedTuple):
    """Its fields, in this order, are the stored format. Times are in seconds, for Lua's JSON."""

    issued: int = 0  # of the newest statement
    tiers: tuple[tuple[int, str], ...] = ()  # each with when it was first heard
    day: int = 0  # the lookup's
    days: tuple[tuple[int, int], ...] = ()  # each applies after the period that holds its time
    opened: int = 0  # a time in the last period that has been opened

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"), ensure_ascii=False)

    def tier_at(self, time: int) -> str | None:
        return next((tier for at, tier in reversed(self.tiers) if at * SECOND <= time), None)

    @property
    def tier(self) -> str | None:
        return self.tiers[-1][1] if self.tiers else None

    def told(self, statement: Statement) -> "Account":
        tier, issued, day, heard = statement
        account = self._replace(day=day or self.day)
        # A time far ahead came from a clock that has since been put right.
        if issued < self.issued <= heard + _CLOCK_SKEW:
            return account
        tiers = self.tiers if tier == self.tier else (*self.tiers, (heard, tier))[-_MOST_TIERS:]
        return account._replace(issued=issued, tiers=tiers)

    def period(self, calendar: Calendar, time: int) -> Period:
        """The one that holds `time`. Only a monthly quota's follows the account."""
        days = self.days if calendar.unit == "month" else ()
        cut, day = 0, days[0][1] if days else calendar.billing_day or self.day or 1
        for at, new_day in days[1:]:
            boundary = cut if at * SECOND < cut else calendar.on(day).period_at(at * SECOND)[1]
            if boundary > time:
                break
            cut, day = boundary, new_day
        start, end = calendar.on(day).period_at(time)
        return Period(max(start, cut), end, day, end - start)

    def opening(self, calendar: Calendar, time: int, now: int, open_end: int = 0) -> "Account":
        """The account after opening the period that holds `time`. A new billing day follows it.

        `open_end` is the end of a quota in use. An account with no billing day takes it from that.
        """
        days, opened, wanted = self.days, self.opened, calendar.billing_day or self.day
        if not days and open_end and (day := calendar.on(wanted).day_ending(open_end)):
            days, opened = ((0, day),), now // SECOND
        at = min(opened, now // SECOND)
        if not days:
            days = ((0, wanted or 1),)
        elif wanted and wanted != days[-1][1] and time // SECOND >= at >= days[-1][0]:
            days = _with_change(days, at, wanted, now // SECOND)
        account = self._replace(days=days, opened=opened)
        if opened * SECOND < account.period(calendar, time).start:
            return account._replace(opened=min(time, now) // SECOND)
        return account

    def merged(self, theirs: "Account", now: int) -> "Account":
        """Merges a backup's account into ours. Its billing days win, unless ours changed later."""
        newer = theirs if theirs.issued > self.issued or not self.tiers else self
        account = newer._replace(day=self.day or theirs.day, days=self.days, opened=self.opened)
        is_recent = theirs.opened > now // SECOND - _CHANGE_KEPT_FOR
        if not self.days or (is_recent and len(theirs.days) >= len(self.days)):
            same_start = self.days[:1] == theirs.days[:1]
            opened = max(self.opened, theirs.opened) if same_start else theirs.opened
            if not (len(self.days) == len(theirs.days) > 1 and same_start):
                account = account._replace(days=theirs.days)
            account = account._replace(opened=opened)
        return account

    @property
    def kept_for(self) -> int:
        return ACCOUNT_KEPT_FOR if self.days else TIER_KEPT_FOR


NO_ACCOUNT = Account()


def decode_account(text: str | bytes) -> Account:
    issued, tiers, day, days, opened = json.loads(text)  # Lua writes an empty list as {}
    return Account(issued, tuple(map(tuple, tiers)), day, tuple(map(tuple, days)), opened)


def _with_change(
    days: tuple[tuple[int, int], ...], at: int, day: int, now: int
) -> tuple[tuple[int, int], ...]:
    if len(days) > 1 and days[-1][0] == at:  # that one has not taken effect
        days = days[:-1]
    while len(days) > 1 and days[1][0] < now - _CHANGE_KEPT_FOR:
        days = ((0, days[1][1]), *days[2:])
    return days if days[-1][1] == day or len(days) >= _MOST_DAYS else (*days, (at, day))


def withheld(rule: Rule, period: Period) -> int:
    """A short period has its share of the allowance, and the whole of any grant."""
    return period.withheld(rule.capacity - rule.granted)

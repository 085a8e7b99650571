"""Days, weeks and months, as a customer's calendar has them."""

from calendar import monthrange
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

Unit = Literal["day", "week", "month"]

# In place of a billing day that only the client's account has.
ACCOUNT_DAY = 0

_MICROSECONDS = 1_000_000
# Every time zone's midnight falls on a quarter of an hour, so one answer serves all of it.
QUARTER_HOUR = 900 * _MICROSECONDS
_DAY = 86_400
_EPOCH = date(1970, 1, 1)
_OFFSETS_REACH = 430  # days, either way: usage can arrive for as long as its period is kept


class Calendar(NamedTuple):
    unit: Unit
    timezone: str = "UTC"
    billing_day: int = 1

    def period_at(self, time: int) -> tuple[int, int]:
        """The start and end of the period that holds `time`."""
        return _period(self, time // QUARTER_HOUR)

    def on(self, billing_day: int) -> "Calendar":
        return Calendar(self.unit, self.timezone, billing_day)

    def latest_end(self, time: int) -> int:
        """Whatever its billing day, a period that ends after this had not begun by `time`."""
        return _latest_end(self, time // QUARTER_HOUR)

    def day_ending(self, end: int) -> int:
        """The billing day on which a period ends then: ours if it fits, and 0 if none does."""
        date_there = datetime.fromtimestamp(end // _MICROSECONDS, ZoneInfo(self.timezone))
        days = self.billing_day or 1, date_there.day
        return next((day for day in days if self.on(day).period_at(end - 1)[1] == end), 0)

    def start_before(self, end: int) -> int:
        """The start of the whole period that ends then, even if it has another billing day."""
        return self.on(self.day_ending(end) or self.billing_day).period_at(end - 1)[0]

    def offsets(self, time: int) -> str:
        """The time zone around then, as calendar.lua takes it."""
        return _offsets(self.timezone, time // _MICROSECONDS // _DAY)


def nearest_quarter_hour(time: int) -> int:
    """A period ends at midnight, so this takes skew and latency out of a measured end."""
    return (time + QUARTER_HOUR // 2) // QUARTER_HOUR * QUARTER_HOUR


def crosses_midnight(one: int, other: int) -> bool:
    """Whether it may be midnight somewhere between these times."""
    return one // QUARTER_HOUR != other // QUARTER_HOUR


@lru_cache(maxsize=4096)
def _period(calendar: Calendar, quarter: int) -> tuple[int, int]:
    zone = ZoneInfo(calendar.timezone)
    today = datetime.fromtimestamp(quarter * QUARTER_HOUR // _MICROSECONDS, zone).date()
    if calendar.unit == "day":
        first, following = today, today + timedelta(days=1)
    elif calendar.unit == "week":
        first = today - timedelta(days=today.weekday())
        following = first + timedelta(weeks=1)
    else:
        month = today.year * 12 + today.month - 1
        if today < _billing_date(month, calendar.billing_day):
            month -= 1
        first = _billing_date(month, calendar.billing_day)
        following = _billing_date(month + 1, calendar.billing_day)
    return _midnight(first, zone), _midnight(following, zone)


@lru_cache(maxsize=1024)
def _latest_end(calendar: Calendar, quarter: int) -> int:
    return max(_period(calendar.on(day), quarter)[1] for day in range(1, 32))


@lru_cache(maxsize=64)
def _offsets(timezone: str, today: int) -> str:
    zone = ZoneInfo(timezone)
    changes: list[int] = []
    for day in range(today - _OFFSETS_REACH, today + _OFFSETS_REACH):
        offset = day * _DAY - _midnight(_EPOCH + timedelta(days=day), zone) // _MICROSECONDS
        if not changes or changes[-1] != offset:
            changes += day, offset
    return str(changes[1:])


def _billing_date(months_since_year_zero: int, day: int) -> date:
    year, month = divmod(months_since_year_zero, 12)
    return date(year, month + 1, min(day or 1, monthrange(year, month + 1)[1]))


def _midnight(day: date, zone: ZoneInfo) -> int:
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp()) * _MICROSECONDS

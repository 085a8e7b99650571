"""Days, weeks and months, as a customer's calendar has them."""

from calendar import monthrange
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

Unit = Literal["day", "week", "month"]

# A billing day that another process may know. A period that has begun keeps its end, and a new one
# ends on the 1st until that process moves it.
UNKNOWN_DAY = 0

_MICROSECONDS = 1_000_000
# Every time zone's midnight falls on a quarter of an hour, so one answer serves all of it.
_QUARTER_HOUR = 900


class Calendar(NamedTuple):
    unit: Unit
    timezone: str = "UTC"
    billing_day: int = 1

    def period_at(self, time: int) -> tuple[int, int]:
        """The start and end of the period that holds `time`."""
        return _period(self, time // _MICROSECONDS // _QUARTER_HOUR)

    def possible_ends(self, time: int) -> tuple[int, int]:
        """The earliest and latest end of the period that holds `time`, if the day is unknown."""
        if self.billing_day == UNKNOWN_DAY:
            return _ends_on_any_day(self, time // _MICROSECONDS // _QUARTER_HOUR)
        end = self.period_at(time)[1]
        return end, end

    def latest_end(self, time: int) -> int:
        """Whatever its billing day, a period that ends after this had not begun by `time`."""
        return self._replace(billing_day=UNKNOWN_DAY).possible_ends(time)[1]

    def start_before(self, end: int) -> int:
        """The start of the period that ends then, even if it has another billing day."""
        start, own_end = self.period_at(end - 1)
        if own_end == end:
            return start
        day = datetime.fromtimestamp(end // _MICROSECONDS, ZoneInfo(self.timezone)).day
        return self._replace(billing_day=day).period_at(end - 1)[0]


def crosses_midnight(one: int, other: int) -> bool:
    """Whether it may be midnight somewhere between these times."""
    return one // _MICROSECONDS // _QUARTER_HOUR != other // _MICROSECONDS // _QUARTER_HOUR


@lru_cache(maxsize=4096)
def _period(calendar: Calendar, quarter: int) -> tuple[int, int]:
    zone = ZoneInfo(calendar.timezone)
    today = datetime.fromtimestamp(quarter * _QUARTER_HOUR, zone).date()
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
def _ends_on_any_day(calendar: Calendar, quarter: int) -> tuple[int, int]:
    ends = [_period(calendar._replace(billing_day=day), quarter)[1] for day in range(1, 32)]
    return min(ends), max(ends)


def _billing_date(months_since_year_zero: int, day: int) -> date:
    year, month = divmod(months_since_year_zero, 12)
    return date(year, month + 1, min(day or 1, monthrange(year, month + 1)[1]))


def _midnight(day: date, zone: ZoneInfo) -> int:
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp()) * _MICROSECONDS

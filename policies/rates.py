"""Rates, quotas and durations, as people write them."""

import re
from fractions import Fraction
from typing import NamedTuple

from policies.model import MAX_UNITS, MILLISECOND, SECOND
from policies.periods import Unit

DAY = 86_400 * SECOND
MAX_PERIOD = 366 * DAY

# Only a quota follows the calendar; to a rate, a month is 30 days.
LENGTHS: dict[Unit, int] = {"day": DAY, "week": 7 * DAY, "month": 30 * DAY}

_UNITS = {
    spelling: length
    for length, spellings in {
        MILLISECOND: "ms msec millisecond milliseconds",
        SECOND: "s sec secs second seconds",
        60 * SECOND: "m min mins minute minutes",
        3600 * SECOND: "h hr hrs hour hours",
        LENGTHS["day"]: "d day days",
        LENGTHS["week"]: "w wk week weeks",
        LENGTHS["month"]: "mo month months",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_SPAN = re.compile(rf"({_NUMBER})? ?([a-z]+)")
_COUNT = r"(?:[0-9]{1,3}(?:[,_][0-9]{3}){1,5}|[0-9]{1,18})"
_DOLLARS = rf"\$ ?{_COUNT}(?:\.[0-9]{{1,6}})?"
_RATE = re.compile(rf"({_COUNT}|{_DOLLARS}) ?(?:r|reqs?|requests?)? ?(?:/|per ) ?(.+)")

DOLLAR = 1_000_000


class Dollars(int):
    """A count of millionths of a dollar, which prints as dollars."""

    def __str__(self) -> str:
        whole, part = divmod(abs(self), DOLLAR)
        cents = f".{part:06}".rstrip("0").ljust(3, "0") if part else ""
        return f"{'-' if self < 0 else ''}${whole}{cents}"


class Rate(NamedTuple):
    units: int
    period: int


class Quota(NamedTuple):
    units: int
    unit: Unit


def parse_duration(text: str) -> int:
    """Microseconds in `250ms`, `1.5s` or `2 minutes`."""
    span = _SPAN.fullmatch(_tidy(text))
    if not span or not span[1] or span[2] not in _UNITS:
        raise ValueError('write a number and a unit, such as "250ms", "10s" or "5min"')
    return int(Fraction(span[1]) * _UNITS[span[2]])


def parse_dollars(text: str) -> Dollars:
    if not re.fullmatch(_DOLLARS, text.strip()):
        raise ValueError('write dollars with up to six decimals, such as "$0.50"')
    amount = Dollars(Fraction(re.sub(r"[$,_\s]", "", text)) * DOLLAR)
    if amount > MAX_UNITS:
        raise ValueError(f"the most is {Dollars(MAX_UNITS)}")
    return amount


def parse_rate(text: str) -> Rate:
    rate = _RATE.fullmatch(_tidy(text))
    span = _SPAN.fullmatch(rate[2]) if rate else None
    if not rate or not span:
        raise ValueError(
            'write a whole count and a period, such as "5/s", "100/min" or "10/15min"'
            ' (half a request a second is "1/2s")'
        )
    if span[2] not in _UNITS:
        raise ValueError("the period's unit must be ms, s, min, hour, day, week or month")
    units = parse_dollars(rate[1]) if rate[1][0] == "$" else int(re.sub("[,_]", "", rate[1]))
    period = Fraction(span[1] or 1) * _UNITS[span[2]]
    if not 1 <= units <= MAX_UNITS:
        raise ValueError(f"the count must be from 1 to {MAX_UNITS:,}")
    if not MILLISECOND <= period <= MAX_PERIOD or period % MILLISECOND:
        raise ValueError("the period must be whole milliseconds, from 1ms to 366 days")
    return Rate(units, int(period))


def parse_quota(text: str) -> Quota:
    units, period = parse_rate(text)
    for unit, length in LENGTHS.items():
        if period == length:
            return Quota(units, unit)
    raise ValueError("a quota is per day, week or month; for any other period use rate")


def format_duration(duration: int) -> str:
    for name in ("day", "hour", "min", "s"):
        if duration % _UNITS[name] == 0:
            return f"{duration // _UNITS[name]}{name}"
    return f"{duration // MILLISECOND}ms"


def format_rate(units: int, period: int) -> str:
    return f"{units}/{re.sub('^1(?=[a-z])', '', format_duration(period))}"


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())

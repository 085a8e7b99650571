"""Numbers, dollars, rates, quotas and durations, as people write them."""

import re
from collections.abc import Callable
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
# Whatever might be meant as a number. `parse_number` says whether it is one.
NUMERAL = r"[0-9](?:[0-9.,_ ]{0,38}[0-9])?"
_NUMBER = re.compile(
    r"([0-9]+(?:_[0-9]+)*|[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+))(?:\.([0-9]+))?"
)
# A thousand in much of the world, and one in the rest.
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_SPAN = re.compile(rf"({NUMERAL})? ?([a-z]+) ?")
_RATE = re.compile(rf"((?:\$ ?)?{NUMERAL}) ?(?:r|reqs?|requests?)? ?(?:(?:/|per ) ?(.+))?")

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


def parse_number(text: str) -> Fraction:
    """Reads `1000`, `1,000` or `2.5`. What people read in two ways, as `1.000`, is an error."""
    if _EITHER_WAY.fullmatch(text := _tidy(text)):
        raise ValueError(
            "a dot before three digits is ambiguous; write a thousand as 1000, and a fraction"
            " with fewer or more decimals, as 1.5 or 1.1250"
        )
    return _decimal(text)


def _decimal(text: str) -> Fraction:
    if not re.fullmatch(NUMERAL, text):
        raise ValueError("write a number in digits, such as 1000")
    if not (number := _NUMBER.fullmatch(text)):
        raise ValueError(
            "its separators are ambiguous; write a thousand as 1000 or 1,000, and a fraction"
            " with a dot, as 2.5"
        )
    return Fraction(f"{re.sub('[,_ ]', '', number[1])}.{number[2] or 0}")


def parse_count(text: str) -> int:
    number = parse_number(text)
    if number.denominator != 1:
        raise ValueError("write a whole number")
    return int(number)


def parse_duration(text: str) -> int:
    """Microseconds in `250ms`, `1.5s`, `2 minutes` or `1h30m`."""
    if not (spans := _spans(text)) or not all(number and u in _UNITS for number, u in spans):
        raise ValueError('write a number and a unit, such as "250ms", "10s", "5min" or "1h30m"')
    return int(_length(spans))


def _spans(text: str) -> list[tuple[str, str]]:
    """Each number with its unit. Empty if there is anything else."""
    if re.search(r"(?<![A-Za-z])M(?![A-Za-z])", text):
        raise ValueError('"M" is ambiguous; write "min" for minutes, or "month"')
    return [] if _SPAN.sub("", text := _tidy(text)) else _SPAN.findall(text)


def _length(spans: list[tuple[str, str]]) -> Fraction:
    units = [_UNITS[unit] for _, unit in spans]
    if units != sorted(set(units), reverse=True):
        raise ValueError('write each unit once, and the longest first, as in "1h30m"')
    return sum((parse_number(number or "1") * _UNITS[unit] for number, unit in spans), Fraction())


def parse_dollars(text: str) -> Dollars:
    """For prices, where three decimals are usual. Other amounts go through `parse_amount`."""
    return _dollars(text, _decimal)


def parse_amount(text: str) -> int:
    """A count, or Dollars if it begins with "$"."""
    return _dollars(text, parse_number) if "$" in text else parse_count(text)


def _dollars(text: str, parse: Callable[[str], Fraction]) -> Dollars:
    digits = re.fullmatch(rf"\$ ?({NUMERAL})", _tidy(text))
    if not digits or (amount := parse(digits[1]) * DOLLAR).denominator != 1:
        raise ValueError('write dollars with up to six decimals, such as "$0.50"')
    if amount > MAX_UNITS:
        raise ValueError(f"the most is {Dollars(MAX_UNITS)}")
    return Dollars(amount)


def unambiguous(printed: str) -> str:
    """Makes what we printed safe to read again: `$1.125/day` becomes `$1.1250/day`."""
    return re.sub(r"\.[0-9]{3}(?![0-9])", r"\g<0>0", printed)


def parse_rate(text: str) -> Rate:
    rate = _RATE.fullmatch(_tidy(text))
    if rate and not rate[2]:
        raise ValueError('it lacks a period; write one after the count, as in "/min" or "/month"')
    # From the text as it came, since a capital M says something.
    spans = _spans(re.split(r"(?i)/|per\s", text, maxsplit=1)[-1]) if rate else []
    whole = rate and (rate[1][0] == "$" or parse_number(rate[1]).denominator == 1)
    if not (rate and whole and spans and all(number for number, _ in spans[1:])):
        raise ValueError(
            'write a whole count and a period, such as "5/s", "100/min" or "10/15min"'
            ' (half a request a second is "1/2s")'
        )
    if any(unit not in _UNITS for _, unit in spans):
        raise ValueError("the period's unit must be ms, s, min, hour, day, week or month")
    units, period = parse_amount(rate[1]), _length(spans)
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

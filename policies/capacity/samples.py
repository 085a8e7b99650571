"""Sums of what requests met at the upstream. Those of several processes add up."""

import math
import zlib
from dataclasses import dataclass, field

# Kinds of request and subjects are hashed into this many groups, which bounds a report's size.
_GROUPS = 32
_SHORTEST = 1e-4  # seconds; a latency of 0 has no logarithm
_LEAST_VARIANCE = 0.01  # of a log latency. A few equal samples do not prove that there is no noise

_Sums = dict[str, list[float]]  # by group


def _group(name: str) -> str:
    return str(zlib.crc32(name.encode(errors="replace")) % _GROUPS)


def _add(totals: _Sums, group: str, amounts: list[float]) -> None:
    before = totals.get(group)
    totals[group] = [a + b for a, b in zip(before, amounts, strict=True)] if before else amounts


@dataclass
class Samples:
    sent: int = 0
    ended: int = 0
    seconds: float = 0.0  # of all that were timed
    squared_seconds: float = 0.0
    fastest: float = math.inf
    # By kind of request: how many were timed, and the sums of their log latency and its square.
    timings: _Sums = field(default_factory=dict)
    # By subject: how many were answered, and how many of those answers said "overloaded".
    answers: _Sums = field(default_factory=dict)

    def time(self, kind: str, seconds: float) -> None:
        self.seconds += seconds
        self.squared_seconds += seconds * seconds
        self.fastest = min(self.fastest, seconds)
        log = math.log(max(seconds, _SHORTEST))
        _add(self.timings, _group(kind), [1, log, log * log])

    def answer(self, subject: str, overloaded: bool) -> None:
        _add(self.answers, _group(subject), [1, overloaded])

    def merge(self, other: "Samples") -> None:
        self.sent += other.sent
        self.ended += other.ended
        self.seconds += other.seconds
        self.squared_seconds += other.squared_seconds
        self.fastest = min(self.fastest, other.fastest)
        for group, amounts in other.timings.items():
            _add(self.timings, group, amounts)
        for group, amounts in other.answers.items():
            _add(self.answers, group, amounts)

    @property
    def timed(self) -> float:
        return sum(count for count, _, _ in self.timings.values())

    @property
    def mean(self) -> float:
        return self.seconds / max(self.timed, 1)

    @property
    def lasting(self) -> float:
        """The latency of the requests that fill the slots, which are mostly the slow ones."""
        return min(self.squared_seconds / max(self.seconds, _SHORTEST), 5 * self.mean)

    @property
    def typical(self) -> float:
        """The geometric mean, which a few slow requests hardly move."""
        return math.exp(sum(logs for _, logs, _ in self.timings.values()) / max(self.timed, 1))

    @property
    def error(self) -> float:
        """The standard error of the log of `typical`."""
        count = max(self.timed, 1)
        squares = sum(squares for _, _, squares in self.timings.values())
        return math.sqrt(max(squares / count - math.log(self.typical) ** 2, 0) / count)

    def errors(self) -> tuple[float, float]:
        """The share of answers that said "overloaded", and the number of answers.

        The subject with most errors is left out, unless it is alone: they may be its own doing.
        """
        groups = sorted(self.answers.values(), key=lambda group: group[1])
        counted = groups[:-1] or groups
        answers = sum(count for count, _ in counted)
        return sum(errors for _, errors in counted) / max(answers, 1), answers


def slowdown(before: Samples, after: Samples) -> tuple[float, float]:
    """The rise in log latency, and its standard error.

    Each kind of request is compared with itself, so that a change in the mix is no slowdown, unless
    the kinds are so many that few appear on both sides.
    """
    by_kind = _rise(before.timings, after.timings)
    together = _rise(_together(before.timings), _together(after.timings))
    return by_kind if by_kind[1] <= 1.3 * together[1] else together


def _together(timings: _Sums) -> _Sums:
    return {"": [sum(each) for each in zip(*timings.values(), strict=True)]} if timings else {}


def _rise(before: _Sums, after: _Sums) -> tuple[float, float]:
    rise = weights = squares = freedom = 0.0
    for group in before.keys() & after.keys():
        (m, a, aa), (n, b, bb) = before[group], after[group]
        weight = m * n / (m + n)
        rise += weight * (b / n - a / m)
        weights += weight
        squares += aa - a * a / m + bb - b * b / n
        freedom += m + n - 2
    if freedom < 3:
        return 0.0, math.inf
    return rise / weights, math.sqrt(max(squares / freedom, _LEAST_VARIANCE) / weights)


def more_errors(before: Samples, after: Samples) -> bool:
    """Whether the share of errors rose by more than chance would explain."""
    (p, m), (q, n) = before.errors(), after.errors()
    if not (m and n):
        return False
    both = (p * m + q * n) / (m + n)
    return q - p > max(0.02, 2.5 * math.sqrt(both * (1 - both) * (1 / m + 1 / n)))


@dataclass
class Report:
    """What one process has seen since its last report."""

    trial: int  # the number of the trial that `low` and `high` belong to
    open: int = 0
    waiting: int = 0
    lifted: bool = False  # it gave up a tentative trial
    recent: Samples = field(default_factory=Samples)
    low: Samples = field(default_factory=Samples)
    high: Samples = field(default_factory=Samples)

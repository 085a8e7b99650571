"""What a replay finds out about one limit."""

import math
from collections import Counter
from typing import Any, Final
from zlib import crc32

from gateway.subjects import display
from policies.model import SECOND, Rule

# Past this many subjects, their number and their bursts are estimated from a sample.
MAX_SUBJECTS = 100_000

_TOP: Final = 10
_UNTOUCHED: Final = 0.99
_ROUNDING: Final = 1e-6
# A heavy sender's peak is so many times that of three in four subjects. Short of the larger figure
# it may be a page with many assets, so it must also be more than the rate gives in a minute.
_USUAL: Final = 0.75
_HEAVY, _SURELY_HEAVY = 10, 500
_SUSTAINED: Final = 60 * SECOND


class _Backlog:
    """One subject's token bucket with no cap, and the most that it ever held."""

    def __init__(self, now: int) -> None:
        self.peak = 0
        self.sustained = False
        self._stamp = now
        self._used = 0.0

    def add(self, rule: Rule, cost: int, now: int) -> None:
        earned = float(now - self._stamp) * rule.count / rule.period
        self._used = (self._used - earned if earned < self._used else 0.0) + cost
        self._stamp = now
        if self._used > self.peak + _ROUNDING:
            self.peak = math.ceil(self._used - _ROUNDING)
            self.sustained = self.peak * rule.period > _SUSTAINED * rule.count


class Findings:
    def __init__(self, statuses: frozenset[int] | None = None) -> None:
        """Only requests with these `statuses` count toward the burst. None is all."""
        self._statuses = statuses
        self.requests = 0
        self.refused: Counter[str] = Counter()
        self.banned: set[str] = set()
        self._subjects: dict[str, _Backlog] = {}  # those of the sample
        self._one_in = 1

    def count(self, rule: Rule, cost: int, subject: str, now: int, status: int = 200) -> None:
        self.requests += 1
        backlog = self._subjects.get(subject)
        if backlog is None:
            if self._one_in > 1 and not self._is_sampled(subject):
                return
            backlog = self._subjects[subject] = _Backlog(now)
            if len(self._subjects) > MAX_SUBJECTS:
                self._one_in *= 2
                self._subjects = {s: b for s, b in self._subjects.items() if self._is_sampled(s)}
        charged = cost > 0 and (self._statuses is None or status in self._statuses)
        if charged and rule.algorithm == "token_bucket":
            backlog.add(rule, cost, now)

    def _is_sampled(self, subject: str) -> bool:
        """By a hash that is the same in every run, so that a report can be repeated."""
        return crc32(subject.encode()) % self._one_in == 0

    def summary(self) -> dict[str, Any]:
        subjects = max(len(self._subjects) * self._one_in, len(self.refused))
        return self._burst() | {
            "requests": self.requests,
            "refused": self.refused.total(),
            "subjects": subjects,
            "subjects_estimated": self._one_in > 1,
            "subjects_refused": len(self.refused),
            "subjects_banned": len(self.banned),
            "share_of_subjects": len(self.refused) / subjects if subjects else 0.0,
            "top": [
                {"subject": display(subject), "refused": count}
                for subject, count in self.refused.most_common(_TOP)
            ],
        }

    def _burst(self) -> dict[str, Any]:
        """Without the heavy senders: a burst that had room for an attack would admit it."""
        backlogs = self._subjects.values()
        charged = sorted(each.peak for each in backlogs if each.peak)
        if not charged:
            return {}
        usual = charged[int((len(charged) - 1) * _USUAL)]
        peaks = sorted(
            each.peak
            for each in backlogs
            if each.peak <= usual * (_HEAVY if each.sustained else _SURELY_HEAVY)
        )
        return {
            "burst_for_99_percent": max(1, peaks[math.ceil(len(peaks) * _UNTOUCHED) - 1]),
            "heavy_senders": (len(backlogs) - len(peaks)) * self._one_in,
        }

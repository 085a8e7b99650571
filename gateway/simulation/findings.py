"""What a replay finds out about one limit."""

import math
from collections import Counter
from typing import Any
from zlib import crc32

from gateway.subjects import display
from policies.algorithms.token_bucket import TokenBucket
from policies.model import Rule

# Past this many subjects, their number and their bursts are estimated from a sample.
MAX_SUBJECTS = 100_000

_TOP = 10
_UNTOUCHED = 0.99


class Findings:
    def __init__(self) -> None:
        self.requests = 0
        self.refused: Counter[str] = Counter()
        self.banned: set[str] = set()
        # For each subject of the sample: its bucket with no cap, and the most that ever held.
        self._subjects: dict[str, tuple[bytes | bytearray | None, int]] = {}
        self._one_in = 1

    def count(self, rule: Rule, cost: int, subject: str, now: int) -> None:
        self.requests += 1
        if self._one_in > 1 and not self._is_sampled(subject):
            return
        state, peak = self._subjects.get(subject, (None, 0))
        if rule.algorithm == "token_bucket":
            bucket = TokenBucket(rule, state, now)
            bucket.add(cost)
            state, peak = bucket.dump(b""), max(peak, bucket.used)
        self._subjects[subject] = state, peak
        if len(self._subjects) > MAX_SUBJECTS:
            self._one_in *= 2
            self._subjects = {s: seen for s, seen in self._subjects.items() if self._is_sampled(s)}

    def _is_sampled(self, subject: str) -> bool:
        """By a hash that is the same in every run, so that a report can be repeated."""
        return crc32(subject.encode()) % self._one_in == 0

    def summary(self) -> dict[str, Any]:
        peaks = sorted(peak for _, peak in self._subjects.values())
        subjects = max(len(peaks) * self._one_in, len(self.refused))
        summary = {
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
        if peaks and peaks[-1]:
            summary["burst_for_99_percent"] = max(1, peaks[math.ceil(len(peaks) * _UNTOUCHED) - 1])
        return summary

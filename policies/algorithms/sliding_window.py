"""Counts per slice of the window; the oldest weighs as much as it still overlaps the window."""

from functools import cache
from struct import Struct

from policies.algorithms.bucket import LABEL_SIZE, State
from policies.model import Rule


@cache
def _layout(slices: int) -> Struct:
    return Struct(f"<{LABEL_SIZE}s{slices + 2}q")  # label, stamp, the counts


class SlidingWindow:
    """`counts` has one entry more than the window has slices, the oldest first."""

    __slots__ = ("counts", "layout", "length", "now", "stamp", "used")
    stale = False

    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.now = self.stamp = now
        self.length = length = -(-rule.period // rule.slices)
        self.layout = _layout(rule.slices)
        if state:
            _, stamp, *counts = self.layout.unpack(state)
            if stamp > now:
                self.stamp = stamp
            elif passed := now // length - stamp // length:
                counts = counts[passed:] + [0] * min(passed, len(counts))
            self.counts: list[int] = counts
            self.used = self._weigh()
        else:
            self.counts = [0] * (rule.slices + 1)
            self.used = 0

    def _weigh(self) -> int:
        return sum(self.counts) - self.counts[0] * (self.stamp % self.length) // self.length

    def until(self, level: int) -> int:
        if self.used <= level:
            return 0
        # From the newest slice back, to the one that must partly leave the window.
        counts, length = self.counts, self.length
        index = len(counts) - 1
        while counts[index] <= level:
            level -= counts[index]
            index -= 1
        gone_at = (self.stamp // length + index + 1) * length
        return gone_at - level * length // counts[index] - self.now

    def add(self, units: int) -> None:
        self.counts[-1] += units
        self.used += units

    def refund(self, units: int, charged_at: int) -> None:
        age = self.stamp // self.length - charged_at // self.length
        if 0 <= age < len(self.counts):
            self.counts[-1 - age] = max(0, self.counts[-1 - age] - units)
            self.used = self._weigh()

    def dump(self, label: bytes) -> State:
        return self.layout.pack(label, self.stamp, *self.counts)

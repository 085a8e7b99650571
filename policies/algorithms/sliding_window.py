"""Counts per slice of the window; the oldest weighs as much as it still overlaps the window."""

from functools import cache
from struct import Struct

from policies.algorithms.bucket import LABEL_SIZE, Bucket, State
from policies.model import Rule


@cache
def _layout(slices: int) -> Struct:
    return Struct(f"<{LABEL_SIZE}s{slices + 3}q")  # label, stamp, overrun, the counts


class SlidingWindow(Bucket):
    """`counts` has one entry more than the window has slices, the oldest first.

    A slice that is leaving weighs no more than the capacity, so that a rate that has fallen carries
    no more over. Debt weighs in full: `overrun` is the capacity that a charge last went past.
    """

    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.now = self.stamp = now
        self.length = length = -(-rule.period // rule.slices)
        self.layout = _layout(rule.slices)
        self.capacity = rule.capacity
        self.overrun = 0
        if state:
            _, stamp, self.overrun, *counts = self.layout.unpack(state)
            if stamp > now:
                self.stamp = stamp
            elif passed := now // length - stamp // length:
                counts = counts[passed:] + [0] * min(passed, len(counts))
            self.counts: list[int] = counts
            self.used = self._weigh()
        else:
            self.counts = [0] * (rule.slices + 1)
            self.used = 0

    def _carried(self, count: int) -> int:
        capacity = self.capacity
        return count if count <= capacity or 0 < self.overrun <= capacity else capacity

    def _weigh(self) -> int:
        oldest = self.counts[0]
        carried = self._carried(oldest)
        gone = carried * (self.stamp % self.length) // self.length
        return sum(self.counts) - oldest + carried - gone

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
        return gone_at - level * length // self._carried(counts[index]) - self.now

    def add(self, units: int) -> None:
        self.counts[-1] += units
        self.used += units
        overran = self.counts[-1] > self.capacity
        if units and (overran or 0 < self.overrun < self.capacity):
            self.overrun = self.capacity if overran else 0
            self.used = self._weigh()

    def refund(self, units: int, charged_at: int) -> None:
        age = self.stamp // self.length - charged_at // self.length
        if 0 <= age < len(self.counts):
            self.counts[-1 - age] = max(0, self.counts[-1 - age] - units)
            self.used = self._weigh()

    def dump(self, label: bytes) -> State:
        return self.layout.pack(label, self.stamp, self.overrun, *self.counts)

"""Exact: remembers when each charge was made, and counts those of the last period.

Entries are numbered from 1. As in a Fenwick tree, entry n also holds the sum of a span: the last
`n & -n` entries up to itself. So a sum or a search takes a few reads, however long the log is.
"""

from bisect import bisect_left
from math import inf
from struct import Struct

from policies.algorithms.bucket import LABEL_SIZE, Bucket, State
from policies.model import Rule

# The label; the numbers of the first entry stored and of the first that counts; the units in use.
_HEADER = Struct(f"<{LABEL_SIZE}s3q")
_ENTRY = Struct("<3q")  # time, units, the units of its span


class SlidingLog(Bucket):
    """Works on the state in place, so that a charge costs the same however long the log is."""

    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.now = now
        self.period = rule.period
        self.log = state if isinstance(state, bytearray) else bytearray(_HEADER.pack(b"", 1, 1, 0))
        _, first, head, used = _HEADER.unpack_from(self.log)
        self.first: int = first
        self.head: int = head
        self.used = used
        self.tail = self.first + (len(self.log) - _HEADER.size) // _ENTRY.size - 1
        self.stale = self.used > 0 and self._entry(head)[0] + self.period <= now
        if self.stale:
            live = self._first_since(now - self.period + 1)
            self.used -= self._walk_back(live - 1, inf)[1]
            self.head = live

    def _offset(self, number: int) -> int:
        return _HEADER.size + (number - self.first) * _ENTRY.size

    def _entry(self, number: int) -> tuple[int, ...]:
        return _ENTRY.unpack_from(self.log, self._offset(number))

    def _first_since(self, time: int) -> int:
        """The first entry at or after `time`. The search starts near the head, and widens."""
        low, stride = self.head, 1
        while low + stride <= self.tail and self._entry(low + stride)[0] < time:
            low, stride = low + stride, 2 * stride
        high = min(low + stride, self.tail + 1)
        return bisect_left(range(high), time, low, key=lambda number: self._entry(number)[0])

    def _walk_back(self, number: int, budget: float, low: int = 0) -> tuple[int, int]:
        """Pass entries, down to `low` or the head, while their units fit in the budget.

        Returns the entry at which it stopped, and the units passed.
        """
        low, total = max(low, self.head), 0
        while number >= low:
            _, units, span_units = self._entry(number)
            span = number & -number
            if number - span + 1 >= low and total + span_units <= budget:
                number, total = number - span, total + span_units
            elif total + units <= budget:
                number, total = number - 1, total + units
            else:
                break
        return number, total

    def _change(self, number: int, units: int) -> None:
        """Add to an entry, and to each span that holds it."""
        own = units
        while number <= self.tail:
            time, before, span_units = self._entry(number)
            _ENTRY.pack_into(self.log, self._offset(number), time, before + own, span_units + units)
            number, own = number + (number & -number), 0
        self.used += units

    def until(self, level: int) -> int:
        if self.used <= level:
            return 0
        # The newest entry is never empty, so waiting for all needs no search.
        time, units, _ = self._entry(self.head if level else self.tail)
        if level and self.used - units > level:
            time = self._entry(self._walk_back(self.tail, level)[0])[0]
        return time + self.period - self.now

    def add(self, units: int) -> None:
        if units and self.used and self._entry(self.tail)[0] >= self.now:
            self._change(self.tail, units)
        elif units:
            self.tail = number = self.tail + 1
            _, earlier = self._walk_back(number - 1, inf, number - (number & -number) + 1)
            self.log += _ENTRY.pack(self.now, units, earlier + units)
            self.used += units

    def refund(self, units: int, charged_at: int) -> None:
        number = self._first_since(charged_at)
        if number > self.tail:
            return
        time, charged, _ = self._entry(number)
        if time == charged_at:
            self._change(number, -min(units, charged))
            self.tail, _ = self._walk_back(self.tail, 0)
            del self.log[self._offset(self.tail + 1) :]

    def dump(self, label: bytes) -> State:
        if self._offset(self.head) > len(self.log) // 3:
            del self.log[_HEADER.size : self._offset(self.head)]
            self.first = self.head
        _HEADER.pack_into(self.log, 0, label, self.first, self.head, self.used)
        return self.log

"""Exact: remembers when each charge was made, and counts those of the last period."""

from bisect import bisect_left
from struct import Struct

from policies.algorithms.bucket import LABEL_SIZE, State
from policies.model import Rule

_HEADER = Struct(f"<{LABEL_SIZE}s2q")  # label, where the live entries begin, their sum
_ENTRY = Struct("<2q")  # time, units


class SlidingLog:
    """Works on the state in place, so that a charge costs the same however long the log is."""

    __slots__ = ("head", "log", "now", "period", "stale", "used")

    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.now = now
        self.period = rule.period
        if isinstance(state, bytearray):
            self.log = state
        else:
            self.log = bytearray(_HEADER.pack(b"", _HEADER.size, 0))
        _, head, used = _HEADER.unpack_from(self.log)
        self.stale = False
        while head < len(self.log):
            time, units = _ENTRY.unpack_from(self.log, head)
            if time + self.period > now:
                break
            head += _ENTRY.size
            used -= units
            self.stale = True
        self.head: int = head
        self.used: int = used

    def _entry(self, offset: int) -> tuple[int, int]:
        time, units = _ENTRY.unpack_from(self.log, offset)
        return time, units

    def until(self, level: int) -> int:
        if self.used <= level:
            return 0
        # The newest entry is never empty, so waiting for all needs no search.
        offset = self.head if level else len(self.log) - _ENTRY.size
        time, units = self._entry(offset)
        excess = self.used - level - units
        while level and excess > 0:
            offset += _ENTRY.size
            time, units = self._entry(offset)
            excess -= units
        return time + self.period - self.now

    def add(self, units: int) -> None:
        if not units:
            return
        last = len(self.log) - _ENTRY.size
        time, earlier = self._entry(last) if self.used else (-1, 0)
        if time >= self.now:
            _ENTRY.pack_into(self.log, last, time, earlier + units)
        else:
            self.log += _ENTRY.pack(self.now, units)
        self.used += units

    def refund(self, units: int, charged_at: int) -> None:
        offsets = range(self.head, len(self.log), _ENTRY.size)
        index = bisect_left(offsets, (charged_at, 0), key=self._entry)
        if index == len(offsets):
            return
        time, charged = self._entry(offsets[index])
        if time != charged_at:
            return
        units = min(units, charged)
        _ENTRY.pack_into(self.log, offsets[index], time, charged - units)
        self.used -= units
        while len(self.log) > self.head and not self._entry(len(self.log) - _ENTRY.size)[1]:
            del self.log[-_ENTRY.size :]

    def dump(self, label: bytes) -> State:
        if self.head > len(self.log) // 2:
            del self.log[_HEADER.size : self.head]
            self.head = _HEADER.size
        _HEADER.pack_into(self.log, 0, label, self.head, self.used)
        return self.log

"""A count that starts again when its window ends: on the clock, or by the calendar."""

from struct import Struct

from policies.algorithms.bucket import LABEL_SIZE, Bucket, State
from policies.model import Rule

STATE = Struct(f"<{LABEL_SIZE}s3q")  # label, stamp, end, used


class FixedWindow(Bucket):
    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.rule = rule
        self.now = now
        _, stamp, end, used = STATE.unpack(state) if state else (b"", 0, 0, 0)
        if end <= now:
            stamp, used = now, 0
        self.used = used
        self.stamp: int = max(stamp, now)
        self.end: int = rule.window_end(self.stamp)
        self.last_end: int = end if used else 0
        self.last_used: int = used
        # A new time zone moves the end, and keeps the units.
        self.stale: bool = used > 0 and end != self.end

    def until(self, level: int) -> int:
        return self.end - self.now if self.used > level else 0

    def add(self, units: int) -> None:
        self.used += units

    def refund(self, units: int, charged_at: int) -> None:
        if self.rule.window_end(charged_at) == self.rule.window_end(self.stamp):
            self.used = max(0, self.used - units)

    def dump(self, label: bytes) -> State:
        return STATE.pack(label, self.stamp, self.end, self.used)

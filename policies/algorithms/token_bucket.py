"""Units come back at a steady rate, up to the capacity."""

from struct import Struct

from policies.algorithms.bucket import LABEL_SIZE, State
from policies.model import Rule

_STATE = Struct(f"<{LABEL_SIZE}s6q")
# About 95 years. Lua could not add a longer wait to the time exactly.
_LONGEST_WAIT = 3 * 10**15


class TokenBucket:
    """Keeps its level in units, with the rate that it was filling at.

    So a change of rate or tier keeps the units used. `credit / period` is the part of the next
    unit that has been earned, and `since` is when the bucket was last full.
    """

    __slots__ = ("credit", "now", "rule", "since", "stale", "stamp", "used")

    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.rule = rule
        self.now = now
        if state:
            _, stamp, since, used, credit, count, period = _STATE.unpack(state)
            if now > stamp:
                earned, credit = divmod((now - stamp) * count + credit, period)
                used -= earned
                stamp = now
            if used > 0:
                self.stale = count != rule.count or period != rule.period
                self.credit: int = credit * rule.period // period if self.stale else credit
                self.used: int = used
                self.stamp: int = stamp
                self.since: int = since
                return
        self.used = self.credit = 0
        self.stamp = self.since = now
        self.stale = False

    def until(self, level: int) -> int:
        if self.used <= level:
            return 0
        rule = self.rule
        wait = -((self.credit - (self.used - level) * rule.period) // rule.count)
        return self.stamp - self.now + (wait if wait < _LONGEST_WAIT else _LONGEST_WAIT)

    def add(self, units: int) -> None:
        self.used += units

    def refund(self, units: int, charged_at: int) -> None:
        if charged_at >= self.since:
            self.used = max(0, self.used - units)
            if not self.used:
                self.credit = 0

    def dump(self, label: bytes) -> State:
        rule = self.rule
        return _STATE.pack(
            label, self.stamp, self.since, self.used, self.credit, rule.count, rule.period
        )

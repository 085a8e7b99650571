"""Units come back at a steady rate, up to the capacity."""

from struct import Struct
from typing import Final

from policies.algorithms.bucket import LABEL_SIZE, Bucket, State
from policies.model import Rule

_STATE: Final = Struct(f"<{LABEL_SIZE}s7q")
_FORMER: Final = Struct("<3q")  # follows it for a while after the numbers have fallen
# About 95 years. Lua could not add a longer wait to the time exactly.
_LONGEST_WAIT: Final = 3 * 10**15


class TokenBucket(Bucket):
    """Keeps its level in units, with the rate that it was filling at.

    So a change of rate or tier keeps the units used. `credit / period` is the part of the next
    unit that has been earned, and `since` is when the bucket was last full.

    When the numbers fall, no more than the new capacity is carried over. `former` then notes the
    old capacity, the old use, and when that would have been earned back. What is left of that use
    counts again if the numbers rise, or a client with tokens of two tiers could refill at will.
    """

    def __init__(self, rule: Rule, state: State | None, now: int) -> None:
        self.rule = rule
        self.now = self.stamp = self.since = now
        self.used = self.credit = self.remembers = 0
        self.former: tuple[int, ...] = ()
        self.stale = False
        if not state:
            return
        numbers: tuple[bytes, int, int, int, int, int, int, int] = _STATE.unpack_from(state)
        _, stamp, since, used, credit, count, period, capacity = numbers
        if now > stamp:
            credit += (now - stamp) * count
            used -= credit // period
            credit %= period
            stamp = now
        if used > 0:
            self.stamp, self.since, self.used, self.credit = stamp, since, used, credit
        if len(state) > _STATE.size:
            self._remember(_FORMER.unpack_from(state, _STATE.size))
        if count != rule.count or period != rule.period or capacity != rule.capacity:
            self._carry_over(count, period, capacity)

    def _remember(self, former: tuple[int, ...]) -> None:
        if former[2] > self.now:
            self.former = tuple(map(max, former, self.former or former))
            self.remembers = self.former[2] - self.now

    def _carry_over(self, count: int, period: int, capacity: int) -> None:
        """From these numbers to the rule's."""
        rule = self.rule
        if rule.capacity < capacity or rule.count / rule.period < count / period:
            if self.used > rule.capacity:
                wait = min(-((self.credit - self.used * period) // count), _LONGEST_WAIT)
                self._remember((capacity, self.used, self.stamp + wait))
                self.used = rule.capacity
        elif self.former:
            former_capacity, former_used, full_at = self.former
            left = min(former_used, (full_at - self.now) * rule.count // rule.period)
            if rule.capacity < former_capacity:
                left = min(left, rule.capacity)
            self.used = max(self.used, left)
        self.credit = self.credit * rule.period // period
        self.stale = self.used > 0 or self.remembers > 0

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
        state = _STATE.pack(
            label,
            self.stamp,
            self.since,
            self.used,
            self.credit,
            rule.count,
            rule.period,
            rule.capacity,
        )
        return state + _FORMER.pack(*self.former) if self.former else state

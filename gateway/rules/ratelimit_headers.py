"""The fields that report a verdict, in each style that the file asks for."""

import time
from collections.abc import Collection

from gateway.config.responses import FieldStyle
from policies.model import SECOND, Plan, Rule, Verdict


def _policy(rule: Rule) -> str:
    if rule.algorithm == "slots":
        return f'"{rule.limit}";q={rule.capacity};qu="concurrent-requests"'
    time_to_fill = -(-rule.capacity * rule.period // (rule.count * SECOND))
    return f'"{rule.limit}";q={rule.capacity};w={time_to_fill}'


def _remaining(verdict: Verdict, index: int) -> bytes:
    return b"%d" % max(0, verdict.balance(index))


def _until_more(verdict: Verdict, index: int) -> int:
    return verdict.wait(index) or verdict.reset(index)


def _seconds(microseconds: int) -> bytes:
    return b"%d" % ((microseconds + SECOND - 1) // SECOND)


class RateLimitHeaders:
    def __init__(self, plan: Plan, styles: Collection[FieldStyle]) -> None:
        self._rules = [rule for rule, _ in plan.charges]
        self._shown: list[tuple[int, int]] = [
            (index, cost or 1)
            for index, (rule, cost) in enumerate(plan.charges)
            if not (rule.shadow or rule.unlimited)
        ]
        self._silent = not (styles and self._shown)
        self._three = "ratelimit" in styles
        self._lists = "ietf" in styles
        self.prefixed = "x-ratelimit" in styles
        self._names = [rule.limit.encode() for rule in self._rules]
        self._policies: dict[int, bytes] = {}  # by the limit that comes first

    def tightest(self, verdict: Verdict) -> int:
        """The limit with the longest wait, and then with the fewest such requests left."""
        tightest, longest, fewest = 0, -1, 0
        for index, cost in self._shown:
            wait, left = verdict.wait(index), verdict.balance(index) // cost
            if wait > longest or (wait == longest and left < fewest):
                tightest, longest, fewest = index, wait, left
        return tightest

    def render(self, verdict: Verdict, first: int | None = None) -> bytes:
        """`first` is the tightest limit, if that is known already."""
        if self._silent or not verdict.numbers:
            return b""
        if first is None:
            first = self.tightest(verdict)
        remaining, reset = _remaining(verdict, first), _until_more(verdict, first)
        seconds, fields = _seconds(reset), b""
        if self._three:
            fields = self._three_fields(b"RateLimit", first, remaining, seconds)
        if self._lists:
            members = [self._member(first, remaining, seconds)]
            for index, _ in self._shown:
                if index != first:
                    seconds = _seconds(_until_more(verdict, index))
                    members.append(self._member(index, _remaining(verdict, index), seconds))
            policy = self._policies.get(first) or self._policy_field(first)
            fields = b"%bRateLimit: %b\r\n%b" % (fields, b", ".join(members), policy)
        if self.prefixed:
            reset_at = _seconds(time.time_ns() // 1000 + reset)
            fields += self._three_fields(b"X-RateLimit", first, remaining, reset_at)
        return fields

    def _three_fields(self, name: bytes, index: int, remaining: bytes, reset: bytes) -> bytes:
        return b"%b-Limit: %d\r\n%b-Remaining: %b\r\n%b-Reset: %b\r\n" % (
            name,
            self._rules[index].capacity,
            name,
            remaining,
            name,
            reset,
        )

    def _member(self, index: int, remaining: bytes, seconds: bytes) -> bytes:
        # Draft 12 renamed `r` to `a`. Clients of each draft ignore the other's.
        return b'"%b";r=%b;t=%b;a=%b' % (self._names[index], remaining, seconds, remaining)

    def _policy_field(self, first: int) -> bytes:
        listed = [first, *(index for index, _ in self._shown if index != first)]
        members = ", ".join(_policy(self._rules[index]) for index in listed)
        self._policies[first] = field = f"RateLimit-Policy: {members}\r\n".encode()
        return field


class BatchHeaders(RateLimitHeaders):
    """Lists each limit once, for its tightest subject: a hundred overflow a proxy's buffer."""

    def render(self, verdict: Verdict, first: int | None = None) -> bytes:
        if verdict.numbers:
            loosest_first = sorted(
                self._shown,
                key=lambda s: (verdict.wait(s[0]), -(verdict.balance(s[0]) // s[1]), -s[0]),
            )
            self._shown = sorted({self._rules[each[0]]: each for each in loosest_first}.values())
        return super().render(verdict, first)

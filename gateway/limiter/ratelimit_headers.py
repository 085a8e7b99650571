"""The fields that report a verdict, in each style that the file asks for."""

import time
from collections.abc import Collection

from gateway.config.responses import FieldStyle
from policies.model import SECOND, Plan, Rule, Verdict

_ROUND_UP = SECOND - 1


def _policy(rule: Rule) -> str:
    if rule.algorithm == "slots":
        return f'"{rule.limit}";q={rule.capacity};qu="concurrent-requests"'
    time_to_fill = -(-rule.capacity * rule.period // (rule.count * SECOND))
    return f'"{rule.limit}";q={rule.capacity};w={time_to_fill}'


class RateLimitHeaders:
    def __init__(self, plan: Plan, styles: Collection[FieldStyle]) -> None:
        self._rules = [rule for rule, _ in plan.charges]
        self._shown = [
            (index, cost or 1)
            for index, (rule, cost) in enumerate(plan.charges)
            if not (rule.shadow or rule.unlimited)
        ]
        self._silent = not (styles and self._shown)
        self._three = "ratelimit" in styles
        self._lists = "ietf" in styles
        self._prefixed = "x-ratelimit" in styles
        # By the limit that comes first: the lists' order, and the templates of the header lines.
        self._templates: dict[int, tuple[list[int], bytes]] = {}

    def tightest(self, verdict: Verdict) -> int:
        """The limit with the longest wait, and then with the fewest such requests left."""
        waits, remaining = verdict.waits, verdict.remaining
        tightest, longest, fewest = 0, -1, 0
        for index, cost in self._shown:
            wait, left = waits[index], remaining[index] // cost
            if wait > longest or (wait == longest and left < fewest):
                tightest, longest, fewest = index, wait, left
        return tightest

    def render(self, verdict: Verdict, first: int | None = None) -> bytes:
        """`first` is the tightest limit, if that is known already."""
        waits, remaining, resets = verdict.waits, verdict.remaining, verdict.resets
        if self._silent or not waits:
            return b""
        if first is None:
            first = self.tightest(verdict)
        listed, template = self._templates.get(first) or self._make_template(first)
        reset = waits[first] or resets[first]
        numbers: tuple[int, ...] = ()
        if self._three:
            numbers = remaining[first], (reset + _ROUND_UP) // SECOND
        for index in listed:
            left = remaining[index]
            numbers += (left, ((waits[index] or resets[index]) + _ROUND_UP) // SECOND, left)
        if self._prefixed:
            numbers += remaining[first], (time.time_ns() // 1000 + reset + _ROUND_UP) // SECOND
        return template % numbers

    def _make_template(self, first: int) -> tuple[list[int], bytes]:
        three = "{0}-Limit: {1}\r\n{0}-Remaining: %d\r\n{0}-Reset: %d\r\n"
        capacity, listed = self._rules[first].capacity, []
        lines = three.format("RateLimit", capacity) * self._three
        if self._lists:
            listed = [first, *(index for index, _ in self._shown if index != first)]
            rules = [self._rules[index] for index in listed]
            # Draft 12 renamed `r` to `a`. Clients of each draft ignore the other's.
            members = ", ".join(f'"{rule.limit}";r=%d;t=%d;a=%d' for rule in rules)
            lines += f"RateLimit: {members}\r\n"
            lines += f"RateLimit-Policy: {', '.join(map(_policy, rules))}\r\n"
        lines += three.format("X-RateLimit", capacity) * self._prefixed
        self._templates[first] = listed, lines.encode()
        return self._templates[first]

"""The fields that report a verdict, in each style that the file asks for."""

import time
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Final

from gateway.config.responses import FieldStyle
from policies.cache import BoundedCache
from policies.model import SECOND, Plan, Rule, Verdict

_ROUND_UP: Final = SECOND - 1


def _policy(rule: Rule) -> str:
    if rule.algorithm == "slots":
        return f'"{rule.limit}";q={rule.capacity};qu="concurrent-requests"'
    time_to_fill = -(-rule.capacity * rule.period // (rule.count * SECOND))
    return f'"{rule.limit}";q={rule.capacity};w={time_to_fill}'


class _Template:
    def __init__(
        self, listed: list[int], lines: bytes, pick: Callable[[Sequence[int]], tuple[int, ...]]
    ) -> None:
        self.listed = listed  # the limits' indexes
        self.lines = lines
        self.pick = pick  # the values for the lines, in their order
        self.refusals = BoundedCache[tuple[int, ...], bytes](64, self.fill)  # a flood's are alike

    def fill(self, values: Sequence[int]) -> bytes:
        return self.lines % self.pick(values)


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
        self._templates: dict[int, _Template] = {}  # by the limit that comes first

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
        template = self._templates.get(first) or self._make_template(first)
        values = []  # for each limit, what remains and the seconds until there is more
        for index in template.listed:
            values.append(max(0, verdict.balance(index)))
            values.append(((verdict.wait(index) or verdict.reset(index)) + _ROUND_UP) // SECOND)
        if self.prefixed:
            reset = verdict.wait(first) or verdict.reset(first)
            values.append((time.time_ns() // 1000 + reset + _ROUND_UP) // SECOND)
        return template.fill(values) if verdict.allowed else template.refusals[tuple(values)]

    def _make_template(self, first: int) -> _Template:
        three = "{0}-Limit: {1}\r\n{0}-Remaining: %d\r\n{0}-Reset: %d\r\n"
        capacity, listed = self._rules[first].capacity, [first]
        lines, picks = "", []
        if self._three:
            lines += three.format("RateLimit", capacity)
            picks += [0, 1]
        if self._lists:
            listed += [index for index, _ in self._shown if index != first]
            rules = [self._rules[index] for index in listed]
            # Draft 12 renamed `r` to `a`. Clients of each draft ignore the other's.
            members = ", ".join(f'"{rule.limit}";r=%d;t=%d;a=%d' for rule in rules)
            lines += f"RateLimit: {members}\r\n"
            lines += f"RateLimit-Policy: {', '.join(map(_policy, rules))}\r\n"
            picks += [2 * number + offset for number in range(len(rules)) for offset in (0, 1, 0)]
        if self.prefixed:
            lines += three.format("X-RateLimit", capacity)
            picks += [0, -1]
        self._templates[first] = _Template(listed, lines.encode(), itemgetter(*picks))
        return self._templates[first]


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

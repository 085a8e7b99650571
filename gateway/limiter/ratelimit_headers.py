"""The RateLimit fields that report a verdict, in both the older form and the IETF lists."""

from policies.model import SECOND, Plan, Rule, Verdict

_ROUND_UP = SECOND - 1


def _policy(rule: Rule) -> str:
    if rule.algorithm == "slots":
        return f'"{rule.limit}";q={rule.capacity};qu="concurrent-requests"'
    time_to_fill = -(-rule.capacity * rule.period // (rule.count * SECOND))
    return f'"{rule.limit}";q={rule.capacity};w={time_to_fill}'


class RateLimitHeaders:
    def __init__(self, plan: Plan) -> None:
        self._rules = [rule for rule, _ in plan.charges]
        self._shown = [
            (index, cost or 1) for index, (rule, cost) in enumerate(plan.charges) if not rule.shadow
        ]
        # By the limit that comes first: the order of all, and the lines with places for numbers.
        self._templates: dict[int, tuple[list[int], bytes]] = {}

    def longest_wait(self, verdict: Verdict) -> tuple[Rule, int]:
        first = self._tightest(verdict)
        return self._rules[first], verdict.waits[first]

    def _tightest(self, verdict: Verdict) -> int:
        """The limit with the longest wait, and then with the fewest such requests left."""
        waits, remaining = verdict.waits, verdict.remaining
        tightest, longest, fewest = 0, -1, 0
        for index, cost in self._shown:
            wait, left = waits[index], remaining[index] // cost
            if wait > longest or (wait == longest and left < fewest):
                tightest, longest, fewest = index, wait, left
        return tightest

    def render(self, verdict: Verdict) -> bytes:
        waits, remaining, resets = verdict.waits, verdict.remaining, verdict.resets
        if not (waits and self._shown):
            return b""
        first = self._tightest(verdict)
        order, template = self._templates.get(first) or self._make_template(first)
        numbers: tuple[int, ...] = ()
        for index in order:
            left = remaining[index]
            numbers += (left, ((waits[index] or resets[index]) + _ROUND_UP) // SECOND, left)
        return template % (numbers[:2] + numbers)

    def _make_template(self, first: int) -> tuple[list[int], bytes]:
        order = [first, *(index for index, _ in self._shown if index != first)]
        rules = [self._rules[index] for index in order]
        # Draft 12 renamed `r` to `a`. Each generation of client takes the other's for a comment.
        members = ", ".join(f'"{rule.limit}";r=%d;t=%d;a=%d' for rule in rules)
        lines = (
            f"RateLimit-Limit: {rules[0].capacity}\r\n"
            "RateLimit-Remaining: %d\r\n"
            "RateLimit-Reset: %d\r\n"
            f"RateLimit: {members}\r\n"
            f"RateLimit-Policy: {', '.join(map(_policy, rules))}\r\n"
        )
        self._templates[first] = order, lines.encode()
        return self._templates[first]

"""The RateLimit fields that report a verdict, in both the older form and the IETF lists."""

from gateway.memo import Memo
from policies.model import SECOND, Plan, Rule, Verdict

_ROUND_UP = SECOND - 1


def _policy(rule: Rule) -> str:
    if rule.algorithm == "slots":
        return f'"{rule.limit}";q={rule.capacity};qu="concurrent-requests"'
    time_to_fill = -(-rule.capacity * rule.period // (rule.count * SECOND))
    return f'"{rule.limit}";q={rule.capacity};w={time_to_fill}'


class Fields:
    def __init__(self, plan: Plan) -> None:
        self._rules = [rule for rule, _ in plan.charges]
        self._shown = [
            (index, cost or 1) for index, (rule, cost) in enumerate(plan.charges) if not rule.shadow
        ]
        self._templates = Memo(self._template, 256)

    def _ranked(self, verdict: Verdict) -> list[tuple[int, int, int]]:
        """Tightest first: the longest wait, then the fewest requests left."""
        waits, remaining = verdict.waits, verdict.remaining
        return sorted([(-waits[i], remaining[i] // cost, i) for i, cost in self._shown])

    def render(self, verdict: Verdict) -> bytes:
        if not verdict.waits or not self._shown:
            return b""
        order: tuple[int, ...] = ()
        numbers: tuple[int, ...] = ()
        for wait, _, index in self._ranked(verdict):
            remaining, reset = verdict.remaining[index], -wait or verdict.resets[index]
            order += (index,)
            numbers += (remaining, (reset + _ROUND_UP) // SECOND, remaining)
        return self._templates[order] % (numbers[:2] + numbers)

    def refuser(self, verdict: Verdict) -> tuple[Rule, int]:
        """The limit with the longest wait, and that wait."""
        wait, _, index = self._ranked(verdict)[0]
        return self._rules[index], -wait

    def _template(self, order: tuple[int, ...]) -> bytes:
        rules = [self._rules[index] for index in order]
        # Draft 12 renamed `r` to `a`. Each generation of client takes the other's for a comment.
        members = ", ".join(f'"{rule.limit}";r=%d;t=%d;a=%d' for rule in rules)
        return (
            f"RateLimit-Limit: {rules[0].capacity}\r\n"
            "RateLimit-Remaining: %d\r\n"
            "RateLimit-Reset: %d\r\n"
            f"RateLimit: {members}\r\n"
            f"RateLimit-Policy: {', '.join(map(_policy, rules))}\r\n"
        ).encode()

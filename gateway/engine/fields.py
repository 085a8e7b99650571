"""The RateLimit fields that report a verdict, in both the older form and the IETF lists."""

from operator import floordiv

from gateway.memo import Memo
from policies.model import SECOND, Plan, Rule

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
            (3 * index, cost or 1)
            for index, (rule, cost) in enumerate(plan.charges)
            if not rule.shadow
        ]
        self._units = (-SECOND, 1, -SECOND) * len(plan.charges)  # negative, to round up
        self._templates = Memo(self._template, 256)

    def render(self, figures: list[int]) -> bytes:
        """Five lines, tightest limit first: the longest wait, then the fewest requests left."""
        if not figures or not self._shown:
            return b""
        ranked = []
        for at, cost in self._shown:
            ranked.append((-figures[at], figures[at + 1] // cost, at))
        ranked.sort()
        order: tuple[int, ...] = ()
        numbers: tuple[int, ...] = ()
        for wait, _, at in ranked:
            remaining = figures[at + 1]
            order += (at,)
            numbers += (remaining, ((-wait or figures[at + 2]) + _ROUND_UP) // SECOND, remaining)
        return self._templates[order] % (numbers[:2] + numbers)

    def refuser(self, figures: list[int]) -> tuple[Rule, int]:
        """The limit with the longest wait, and that wait."""
        wait, _, at = min([(-figures[at], figures[at + 1] // cost, at) for at, cost in self._shown])
        return self._rules[at // 3], -wait

    def gist(self, figures: list[int]) -> tuple[int, object]:
        """The longest wait, and a value that is equal for all figures that render the same."""
        wait = refuser = 0
        for at, _ in self._shown:
            if figures[at] > wait:
                wait, refuser = figures[at], at
        return wait, (self, refuser, *map(floordiv, figures, self._units))

    def _template(self, order: tuple[int, ...]) -> bytes:
        rules = [self._rules[at // 3] for at in order]
        # Draft 12 renamed `r` to `a`. Each generation of client takes the other's for a comment.
        members = ", ".join(f'"{rule.limit}";r=%d;t=%d;a=%d' for rule in rules)
        return (
            f"RateLimit-Limit: {rules[0].capacity}\r\n"
            "RateLimit-Remaining: %d\r\n"
            "RateLimit-Reset: %d\r\n"
            f"RateLimit: {members}\r\n"
            f"RateLimit-Policy: {', '.join(map(_policy, rules))}\r\n"
        ).encode()

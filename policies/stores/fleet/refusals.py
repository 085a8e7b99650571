"""Remembers Redis's refusals for a moment, so that a flood costs it almost nothing."""

from time import monotonic
from typing import Final

from policies.model import SECOND, Plan, Rule, Verdict

# Another process's refund or reset goes unseen for at most this long.
_LIFETIME: Final = SECOND
MAX_REFUSALS: Final = 20_000


class Refusals:
    """Times here are this process's own, and never step back."""

    def __init__(self) -> None:
        self.verdicts: dict[tuple[Plan, tuple[str, ...]], tuple[Verdict, float, float]] = {}
        self._refusers: set[tuple[str, str]] = set()  # the buckets that those rest on

    def clear(self) -> None:
        self.verdicts.clear()
        self._refusers.clear()

    def remember(self, verdict: Verdict, asked: float) -> None:
        if verdict.plan.base:  # no other request has this plan
            return
        if max(len(self.verdicts), len(self._refusers)) >= MAX_REFUSALS:
            self.clear()
        longest = 0
        for index, (rule, _) in enumerate(verdict.plan.charges):
            if (wait := verdict.wait(index)) and not rule.shadow:
                if rule.settles:
                    return
                longest = max(longest, wait)
                self._refusers.add((rule.family, verdict.subjects[index]))
        # Redis decided between `asked` and now. The cache's expiry counts from the earlier and
        # the wait from the later, so that neither errs against the client.
        forget_at = asked + min(longest, _LIFETIME) / SECOND
        self.verdicts[verdict.plan, verdict.subjects] = verdict, monotonic(), forget_at

    def recall(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict | None:
        entry = self.verdicts.get((plan, subjects))
        if not entry or (now := monotonic()) >= entry[2]:
            return None
        verdict, age = entry[0], int((now - entry[1]) * SECOND)
        return Verdict(plan, subjects, False, verdict.numbers, verdict.at, "", True, age)

    def note_refund(self, rule: Rule, subject: str) -> None:
        if (rule.family, subject) in self._refusers:
            self.clear()

    def sweep(self) -> None:
        now = monotonic()
        self.verdicts = {key: entry for key, entry in self.verdicts.items() if now < entry[2]}
        if not self.verdicts:
            self._refusers.clear()

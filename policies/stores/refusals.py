"""Remembers Redis's refusals for a moment, so that a flood costs it almost nothing."""

from policies.model import SECOND, Plan, Verdict

# Another process's refund or reset goes unseen for at most this long.
_LIFETIME = SECOND
MAX_REFUSALS = 20_000


class Refusals(dict[tuple[Plan, tuple[str, ...]], tuple[Verdict, int, int]]):
    """Times here are this process's own, and never step back."""

    def remember(self, verdict: Verdict, asked: int, answered: int) -> None:
        wait = 0
        for (rule, _), own_wait in zip(verdict.plan.charges, verdict.figures[::3], strict=True):
            if own_wait and not rule.shadow:
                if rule.settles:
                    return
                wait = max(wait, own_wait)
        if len(self) >= MAX_REFUSALS:
            self.clear()
        # Redis decided somewhere between the two times. Forgetting counts from the earlier and
        # the wait from the later, so that neither errs against the client.
        self[verdict.plan, verdict.subjects] = verdict, answered, asked + min(wait, _LIFETIME)

    def recall(self, plan: Plan, subjects: tuple[str, ...], now: int) -> Verdict | None:
        entry = self.get((plan, subjects))
        if not entry:
            return None
        verdict, answered, forget_at = entry
        if now >= forget_at:
            del self[plan, subjects]
            return None
        passed = now - answered
        figures = verdict.figures.copy()
        for i in range(0, len(figures), 3):
            wait, reset = figures[i], figures[i + 2]
            figures[i] = wait - passed if wait > passed else 0
            figures[i + 2] = reset - passed if reset > passed else 0
        return Verdict(plan, subjects, False, figures, verdict.at, "", True)

    def sweep(self, now: int) -> None:
        for key in [key for key, entry in self.items() if now >= entry[2]]:
            del self[key]

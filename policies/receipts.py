"""What becomes of a verdict's charges once the request's fate is known."""

from collections.abc import Mapping

from policies.model import Verdict
from policies.stores import Store


def settle(store: Store, verdict: Verdict, true_costs: Mapping[int, int]) -> None:
    """Correct the charges at these indexes to what they really cost."""
    corrections = [0] * len(verdict.subjects)
    for index, true_cost in true_costs.items():
        rule, reserved = verdict.plan.charges[index]
        if verdict.charged(index) and rule.algorithm != "slots":
            corrections[index] = true_cost - reserved
    if any(corrections):
        store.settle(verdict, corrections)


def refund_unsent(store: Store, verdict: Verdict) -> None:
    """The upstream never saw the request. Limits per address count attempts, so they keep theirs.

    The verdict's figures are corrected too, for the response that reports them.
    """
    charges = verdict.plan.charges
    refunded = [index for index, (rule, _) in enumerate(charges) if rule.per != "ip"]
    settle(store, verdict, dict.fromkeys(refunded, 0))
    for index in refunded if verdict.figures else ():
        rule, cost = charges[index]
        if verdict.charged(index):
            verdict.figures[3 * index + 1] += cost
            if verdict.figures[3 * index + 1] >= rule.capacity:
                verdict.figures[3 * index + 2] = 0

"""Refunds or corrects a verdict's charges once the request's outcome is known."""

from collections.abc import Mapping

from policies.model import Verdict
from policies.stores import LimitStore


def settle(store: LimitStore, verdict: Verdict, true_costs: Mapping[int, int]) -> None:
    """Correct the charges at these indexes to what they really cost. It ends any lease."""
    if lease := verdict.plan.lease:
        store.end_lease(lease.id)
    corrections = [0] * len(verdict.subjects)
    for index, true_cost in true_costs.items():
        rule = verdict.plan.charges[index].rule
        if verdict.charged(index) and rule.algorithm != "slots":
            corrections[index] = true_cost - verdict.plan.lasting_cost(index)
    if any(corrections):
        store.settle(verdict, corrections)


def cancel(store: LimitStore, verdict: Verdict) -> None:
    """Undo all of an allowed verdict."""
    store.release(verdict)
    settle(store, verdict, dict.fromkeys(range(len(verdict.subjects)), 0))


def refund_unsent(store: LimitStore, verdict: Verdict) -> Verdict:
    """The upstream never saw the request. Limits per address count attempts, so they keep theirs.

    Returns the verdict as it stands afterwards, for the response to report.
    """
    charges = verdict.plan.charges
    refunded = [index for index, (rule, _) in enumerate(charges) if not rule.per_address]
    settle(store, verdict, dict.fromkeys(refunded, 0))
    statuses = verdict.statuses
    for index in refunded if statuses else ():
        if verdict.charged(index):
            status, used = statuses[index], verdict.used(index) - charges[index].cost
            statuses[index] = status._replace(used=used, reset=status.reset if used > 0 else 0)
    return verdict.reporting(statuses)


def charge_after(store: LimitStore, verdict: Verdict, costs: Mapping[int, int]) -> None:
    """Charge `count_status` limits, even if another limit refused. Skip one that refused."""
    corrections = [0] * len(verdict.subjects)
    for index, cost in costs.items():
        if not verdict.wait(index):
            corrections[index] = cost
    if any(corrections):
        store.settle(verdict, corrections)

"""What becomes of a request's charges once it has ended."""

from gateway.limiter.decision import Decision, Outcome
from gateway.limiter.reservations import Settled
from gateway.metering.meter import Meter
from policies import receipts
from policies.stores import LimitStore


def settle(store: LimitStore, outcome: Outcome, sent: bool, meter: Meter | None) -> Outcome:
    """Returns the outcome with its true costs, or with its refund."""
    decision, status = outcome.decision, outcome.status
    verdict, limits, reservation = decision.verdict, decision.limits, decision.reservation
    if limits.counts_statuses and verdict.subjects:
        counting = enumerate(limits.met)
        after = {index: each.cost for index, each in counting if status in each.limit.count_status}
        receipts.charge_after(store, verdict, after)
    if not (verdict.allowed and verdict.subjects):
        return outcome
    costs: tuple[Settled, ...] = ()
    if not sent:
        decision = Decision(
            decision.caller,
            decision.route,
            limits,
            receipts.refund_unsent(store, verdict),
            decision.error,
            reservation,
            decision.request_id,
            decision.parts,
            True,
        )
    elif reservation or status in limits.refund_statuses:
        costs = tuple(reservation.true_costs(status, meter)) if reservation else ()
        refunded = {
            at: 0 for at, limit in enumerate(limits.limits) if status in limit.refund_status
        }
        receipts.settle(store, verdict, refunded | {each.place: each.units for each in costs})
    else:
        return outcome
    if reservation:
        reservation.close(store)
    return Outcome(decision, status, outcome.error, outcome.upstream, costs)


def final_cost(outcome: Outcome, place: int) -> int:
    """What a settled request has cost a limit that is not per address."""
    decision = outcome.decision
    verdict, met = decision.verdict, decision.limits.met[place]
    if met.rule.charged_after:
        counts = outcome.status in met.limit.count_status and not verdict.wait(place)
        return met.cost if counts else 0
    if decision.refunded or not verdict.charged(place) or outcome.status in met.limit.refund_status:
        return 0
    for each in outcome.costs:
        if each.place == place:
            return each.units
    return met.cost

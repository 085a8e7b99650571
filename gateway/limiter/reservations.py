"""What a request reserves of the limits with `cost_from`, and what that is settled to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gateway.config.values import LLM
from gateway.identity.caller import Caller
from gateway.limiter.prices import PricedCall, PriceList
from gateway.metering.meter import Meter
from gateway.rules.metered import MeteredLimit, MeteredLimits
from policies import receipts
from policies.model import MAX_UNITS, SECOND, Plan, Rule, Verdict
from policies.rates import DOLLAR
from policies.stores import LimitStore

SHORT_WAIT = SECOND


class Settled(NamedTuple):
    """What a request cost one limit in the end."""

    place: int
    limit: str
    units: int
    reported: bool  # if not, it is the reservation or an estimate


class Reservation:
    """What one request is charged up front, until its true cost is known."""

    __slots__ = ("_metered", "_receipt", "crowded", "llm", "plan")

    def __init__(self, metered: MeteredLimits, caller: Caller, prices: PriceList) -> None:
        """Raises HttpError for a request that cannot be metered."""
        self._metered = metered
        self._receipt: Verdict | None = None  # the store's, with the companion buckets too
        self.crowded: list[Rule] = []  # those that refused only because of open reservations
        self.llm: PricedCall | None = None
        self.plan = metered.plan
        if metered.llm:
            if caller.request.method == "POST":
                self.llm = PricedCall(caller, prices, metered.strict, metered.needs_price)
            self.plan = self.plan.with_costs({m.place: self._to_reserve(m) for m in metered.llm})

    def _to_reserve(self, limit: MeteredLimit) -> int:
        if not self.llm:
            return 0
        if limit.stated_cost is not None:
            return limit.stated_cost
        most = self.llm.cost(self.llm.call.most, limit.in_dollars) or 0
        return min(most, limit.rule.ceiling, MAX_UNITS)

    def with_companions(self, subjects: tuple[str, ...]) -> tuple[Plan, tuple[str, ...]]:
        """The plan and subjects to check, so that the companions are charged in the same step."""
        refusing, costs = self._metered.refusing, [cost for _, cost in self.plan.charges]
        costs += [costs[place] for place in refusing]
        plan = self._metered.with_companions.with_costs(dict(enumerate(costs)))
        return plan, (*subjects, *[subjects[place] for place in refusing])

    def without_companions(self, full: Verdict) -> Verdict:
        self._receipt, self.crowded, count = full, [], len(self.plan.charges)
        verdict = full.for_plan(self.plan)
        if full.allowed:
            return verdict
        statuses = verdict.statuses
        for companion, place in enumerate(self._metered.refusing, count):
            rule, cost = self.plan.charges[place]
            if full.wait(place) and full.used(place) - full.used(companion) <= rule.room(cost):
                statuses[place] = statuses[place]._replace(wait=min(full.wait(place), SHORT_WAIT))
                self.crowded.append(rule)
        return verdict.reporting(statuses)

    def true_costs(self, status: int, meter: Meter | None) -> Iterator[Settled]:
        """`meter` has followed the response, if it came through the gateway."""
        for limit in self._metered.limits:
            units, reported = self._true_cost(limit, status, meter)
            yield Settled(limit.place, limit.rule.limit, min(units, MAX_UNITS), reported)

    def _true_cost(self, limit: MeteredLimit, status: int, meter: Meter | None) -> tuple[int, bool]:
        reserved = self.plan.charges[limit.place].cost
        if status in limit.refund_status:
            return 0, True
        if limit.source != LLM:
            if (figure := meter.figure(limit.source) if meter else None) is None:
                return reserved, False
            return math.ceil(figure * DOLLAR if limit.in_dollars else figure), True
        if not (self.llm and 200 <= status < 300):
            return 0, True
        if not meter:
            return reserved, False
        cost = self.llm.cost(meter.tokens(self.llm.call.most.input), limit.in_dollars)
        if cost is not None and meter.tokens_are_final:
            return cost, True
        return max(cost or 0, reserved), False

    def close(self, store: LimitStore) -> None:
        """Call it once the limits themselves are settled."""
        if receipt := self._receipt:
            companions = range(len(self.plan.charges), len(receipt.subjects))
            receipts.settle(store, receipt, dict.fromkeys(companions, 0))

"""What a request reserves of the limits with `cost_from`, and what that is settled to."""

import math
from typing import NamedTuple

from gateway.config.sources import LLM
from gateway.http.errors import ErrorReply, HttpError
from gateway.identity.caller import Caller
from gateway.limiter.prices import CacheUse, PricedCall, PriceList
from gateway.metering.meter import Meter
from gateway.rules.metered import MeteredLimit, MeteredLimits
from policies import receipts
from policies.model import MAX_UNITS, SECOND, Lease, Plan, Rule, Verdict
from policies.rates import DOLLAR, Dollars
from policies.stores import LimitStore
from policies.tickets import new_ticket

SHORT_WAIT = SECOND
NO_USAGE = "usage"

NO_WEBSOCKET = ErrorReply(
    426, "use_http", "a WebSocket's tokens cannot be metered here; make the call over HTTP"
)


class Settled(NamedTuple):
    """What a request cost one limit in the end."""

    place: int
    limit: str
    units: int
    missing: tuple[str, ...]  # the parts with no price, and NO_USAGE if it should have had some
    ended_early: bool  # a call to an LLM, whose cost is therefore an estimate


class Reservation:
    """What one request is charged up front, until its true cost is known."""

    def __init__(
        self, metered: MeteredLimits, caller: Caller, prices: PriceList, cache_use: CacheUse
    ) -> None:
        """Raises HttpError for a request that cannot be metered."""
        self._metered = metered
        self._receipt: Verdict | None = None  # the store's, with the companion buckets too
        self.crowded: list[Rule] = []  # those that refused only because of open reservations
        self.explanations: dict[Rule, str] = {}  # of quotas that refused, though some remains
        self._free: tuple[int, ...] = ()  # the places at which it can cost nothing
        self._reserved: dict[int, int] = {}  # by place, where that depends on the call
        self.llm: PricedCall | None = None
        self.plan = metered.plan
        if metered.llm:
            if caller.request.wants_websocket and metered.strict:
                raise HttpError(NO_WEBSOCKET)
            if caller.request.method == "POST":
                self.llm = PricedCall(caller, prices, cache_use, metered)
            llm = self.llm
            self._free = tuple([m.place for m in metered.llm if not llm or llm.is_free(m)])
            self._reserved = {m.place: self._to_reserve(m) for m in metered.llm}
            self.plan = self.plan.with_costs(self._reserved)

    def _to_reserve(self, limit: MeteredLimit) -> int:
        if not self.llm or limit.place in self._free:
            return 0
        if limit.stated_cost is not None:
            return limit.stated_cost
        return min(self.llm.to_reserve(limit), limit.rule.ceiling, MAX_UNITS)

    def with_companions(self, subjects: tuple[str, ...]) -> tuple[Plan, tuple[str, ...]]:
        """The plan and subjects to check, so that the companions are charged in the same step."""
        refusing, costs = self._metered.refusing, self._reserved.copy()
        for companion, place in enumerate(refusing, len(subjects)):
            costs[companion] = self.plan.charges[place].cost
        plan = self._metered.with_companions(self._free).with_costs(costs)
        if lease := self._lease(costs):  # then both plans are this request's own
            plan.lease = self.plan.lease = lease
        return plan, (*subjects, *[subjects[place] for place in refusing])

    def _lease(self, costs: dict[int, int]) -> Lease | None:
        """A quota holds all but the prompt's estimate on lease. A rate recovers by itself."""
        llm, units = self.llm, {}
        if not llm:
            return None
        for limit in self._metered.llm:
            if limit.rule.calendar and (cost := costs[limit.place]):
                units[limit.place] = max(0, cost - llm.prompt_cost(limit))
        for companion, place in enumerate(self._metered.refusing, len(self.plan.charges)):
            if place in units:
                units[companion] = costs[companion]
        return Lease(new_ticket(), units) if units else None

    def without_companions(self, full: Verdict) -> Verdict:
        self._receipt, self.crowded, count = full, [], len(self.plan.charges)
        verdict = full.for_plan(self.plan)
        if full.allowed:
            return verdict
        statuses = verdict.statuses
        for companion, place in enumerate(self._metered.refusing, count):
            if not full.wait(place):
                continue
            rule, cost = self.plan.charges[place]
            spent = full.used(place) - full.used(companion)
            if spent <= rule.room(cost):
                statuses[place] = statuses[place]._replace(wait=min(full.wait(place), SHORT_WAIT))
                self.crowded.append(rule)
            elif rule.calendar and spent < rule.ceiling and self._reserves_by_call(place):
                self.explanations[rule] = _too_large(rule, cost, rule.ceiling - spent)
        return verdict.reporting(statuses)

    def _reserves_by_call(self, place: int) -> bool:
        return any(m.place == place and m.stated_cost is None for m in self._metered.llm)

    def true_costs(self, status: int, meter: Meter | None) -> list[Settled]:
        """`meter` has followed the response, if it came through the gateway."""
        if self.llm and meter:
            self.llm.settle(status, meter)
        costs = []
        for limit in self._metered.limits:
            units, missing, ended_early = self._true_cost(limit, status, meter)
            units = min(units, MAX_UNITS)
            costs.append(Settled(limit.place, limit.rule.limit, units, missing, ended_early))
        return costs

    def _true_cost(
        self, limit: MeteredLimit, status: int, meter: Meter | None
    ) -> tuple[int, tuple[str, ...], bool]:
        reserved = self.plan.charges[limit.place].cost
        if status in limit.refund_status:
            return 0, (), False
        if limit.source != LLM:
            if (figure := meter.figure(limit.source) if meter else None) is None:
                return reserved, (NO_USAGE,), False
            return math.ceil(figure * DOLLAR if limit.in_dollars else figure), (), False
        if status == 101:  # only a shadow limit lets one through
            return 0, ("websocket",), False
        if self.llm and (usage := self.llm.usage) is not None:
            units, missing = self.llm.cost(usage, limit)
            if usage.estimated and not usage.ended_early:
                missing = (*missing, NO_USAGE)
            return units, missing, usage.ended_early
        if self.llm and 200 <= status < 300:
            return reserved, (NO_USAGE,), False
        return 0, (), False

    def close(self, store: LimitStore) -> None:
        """Call it once the limits themselves are settled."""
        if receipt := self._receipt:
            companions = range(len(self.plan.charges), len(receipt.subjects))
            receipts.settle(store, receipt, dict.fromkeys(companions, 0))


def _too_large(rule: Rule, cost: int, remaining: int) -> str:
    def amount(units: int) -> str:
        return str(Dollars(units)) if rule.in_dollars else f"{units:,} tokens"

    return (
        f"this call reserves {amount(cost)}, and quota {rule.limit} has {amount(remaining)} left;"
        " lower max_tokens, or shorten the prompt"
    )

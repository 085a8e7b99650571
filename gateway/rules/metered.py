"""The limits with `cost_from`.

Each such limit has a companion bucket in the store, which holds just the reservations that are
still open, across the fleet. It is charged in the same step as the limit, and never refuses. So a
refusal can tell a spent budget from one that will have room when other calls end.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gateway.config.limits import Limit
from gateway.config.sources import LLM, Source
from policies.model import MAX_UNITS, SECOND, UNLIMITED, Charge, Plan, Rule

# A reservation counts as open for at least this long, and a crashed gateway's for little longer.
_LONGEST_OPEN = 900 * SECOND
_SLICES = 3


class MeteredLimit(NamedTuple):
    place: int  # in the plan
    rule: Rule
    source: Source
    in_dollars: bool
    refund_status: frozenset[int]
    stated_cost: int | None  # None if the reservation comes from the request
    tokens: str  # which kinds of a call's tokens are counted


def companion_rule(rule: Rule) -> Rule:
    return Rule(
        limit=f"{rule.limit}!open",  # no limit in a file can have this name
        per=rule.per,
        own_subjects=rule.own_subjects,
        algorithm="sliding_window",
        count=MAX_UNITS,
        period=_LONGEST_OPEN,
        capacity=MAX_UNITS,
        slices=_SLICES,
        shadow=True,
        settles=True,
    )


class MeteredLimits:
    """Those of a set of limits that have `cost_from`."""

    def __init__(self, limits: Sequence[Limit], plan: Plan) -> None:
        self.plan = plan
        self.limits = [
            MeteredLimit(
                place,
                rule,
                limit.cost_from,
                limit.in_dollars,
                limit.refund_status,
                cost if limit.given("cost") or cost != limit.cost else None,
                limit.tokens,
            )
            for place, (limit, (rule, cost)) in enumerate(zip(limits, plan.charges, strict=True))
            if limit.cost_from
        ]
        self.llm = [each for each in self.limits if each.source == LLM]
        self.strict = any(not each.rule.shadow for each in self.llm)
        self.needs_price = any(each.in_dollars and not each.rule.shadow for each in self.llm)
        self.refusing = [m.place for m in self.limits if not (m.rule.shadow or m.rule.unlimited)]
        companions = [
            Charge(companion_rule(plan.charges[place].rule), 0) for place in self.refusing
        ]
        self._plans: dict[tuple[int, ...], Plan] = {(): Plan([*plan.charges, *companions])}

    def with_companions(self, free: tuple[int, ...]) -> Plan:
        """At the places that are `free`, even a bucket in debt admits the request."""
        if free not in self._plans:
            charges = list(self._plans[()].charges)
            for place in free:
                charges[place] = Charge(replace(charges[place].rule, overage=UNLIMITED), 0)
            self._plans[free] = Plan(charges)
        return self._plans[free]

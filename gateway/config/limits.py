"""The shape of [limits.*], and of the conditions that limits and routes share."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from gateway.config import values
from gateway.config.section import Conflict, Key, Section
from gateway.config.values import CLIENT, GLOBAL, Many, Source
from policies import rates
from policies.model import Algorithm, Rule
from policies.periods import Calendar

ANONYMOUS = "anonymous"
DEFAULT_TIER = "default"

_KINDS = ("rate", "quota", "in_flight")
_LONGEST_FILL = 10 * rates.MAX_PERIOD
NO_CLIENTS = (
    "nothing here says who a client is: add [clients.NAME], or set keys.file, keys.jwt or"
    ' keys.lookup, or set keys.unlisted to "accept" or "anonymous"'
)


class Condition(Section):
    methods: Many[values.Method] | None = None
    host: Many[values.HostPattern] | None = None
    path: Many[values.PathPattern] | None = None
    ip: values.SomeNetworks | None = None
    headers: dict[values.ConditionHeader, Many[str]] = Field(default_factory=dict)

    @property
    def holds_always(self) -> bool:
        return not (self.methods or self.host or self.path or self.ip or self.headers)

    def __str__(self) -> str:
        """Without the headers' values, which may be secret."""
        parts = [",".join(given) for given in (self.methods, self.host, self.path) if given]
        if self.ip:
            parts.append(f"from {self.ip}")
        if self.headers:
            parts.append("with " + ",".join(self.headers))
        return " ".join(parts) or "all"


class CostEntry(Condition):
    cost: values.Cost


class Numbers(Section):
    rate: values.Rate | None = None
    burst: values.Count | None = None
    quota: values.Quota | None = None
    in_flight: values.Count | None = None

    @property
    def capacity(self) -> int:
        counted = self.rate or self.quota
        return (self.burst or counted.units) if counted else self.in_flight or 0

    def __str__(self) -> str:
        if self.rate:
            return rates.format_rate(*self.rate) + (f", burst {self.burst}" if self.burst else "")
        if self.quota:
            return f"{self.quota.units}/{self.quota.unit}"
        return f"{self.in_flight} in flight"


def _tier(value: object, info: ValidationInfo) -> object:
    """A tier is a table of numbers, "unlimited", or just the limit's one number."""
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return None
    if isinstance(value, dict):
        return value
    # A kind that failed its own check is missing here, and one that was not given is None.
    return {next((kind for kind in _KINDS if (info.data or {}).get(kind, True)), "rate"): value}


class Limit(Numbers):
    per: Many[values.Per]
    algorithm: Literal["token_bucket", "sliding_window", "sliding_log", "fixed_window"] = (
        "token_bucket"
    )
    slices: Annotated[values.Whole, Field(ge=1, le=120)] = 1
    timezone: values.Timezone = "UTC"
    tiers: dict[values.Label, Annotated[Numbers | None, BeforeValidator(_tier)]] = Field(
        default_factory=dict
    )
    match: Many[Condition] | None = None
    unless: values.ManyOrNone[Condition] = Field(default_factory=list)
    cost: values.Cost = 1
    costs: values.ManyOrNone[CostEntry] = Field(default_factory=list)
    cost_from: values.CostSource | None = None
    refund_status: values.ManyOrNone[Annotated[values.Whole, Field(ge=100, le=599)]] = Field(
        default_factory=list
    )
    shadow: bool = False

    @field_validator("per")
    @classmethod
    def _check_per(cls, per: list[Source], info: ValidationInfo) -> list[Source]:
        if CLIENT in per and not values.surroundings(info).knows_clients:
            raise ValueError(NO_CLIENTS)
        if GLOBAL in per and len(set(per)) > 1:
            raise ValueError('"global" is one bucket for everyone, so it stands alone')
        return sorted(set(per), key=str)

    def numbers(self, tier: str) -> Numbers | None:
        """None if the tier is unlimited."""
        return self.tiers.get(tier, self)

    def rule(self, name: str, numbers: Numbers, billing_day: int = 1) -> Rule:
        algorithm: Algorithm = "slots"
        count, period, calendar = numbers.capacity, 0, None
        if numbers.rate:
            algorithm, (count, period) = self.algorithm, numbers.rate
        elif numbers.quota:
            algorithm, period = "fixed_window", rates.LENGTHS[numbers.quota.unit]
            # A bucket that several clients share cannot follow any one's billing day.
            day = billing_day if CLIENT in self.per else 1
            calendar = Calendar(numbers.quota.unit, self.timezone, day)
        return Rule(
            limit=name,
            per=",".join(map(str, self.per)),  # no header's name holds a comma
            algorithm=algorithm,
            count=count,
            period=period,
            capacity=numbers.capacity,
            slices=self.slices,
            calendar=calendar,
            shadow=self.shadow,
            settles=bool(self.cost_from or self.refund_status or self.in_flight),
        )

    def conflicts(self) -> Iterator[Conflict]:
        kinds = self.given(*_KINDS)
        if len(kinds) != 1:
            yield (), 'give exactly one of rate, quota and in_flight, such as rate = "100/min"'
            return
        (kind,) = kinds
        if kind != "rate":
            for name in self.given("algorithm", "slices"):
                yield (name,), f"only a rate has this, and here is a {kind}; remove it"
        elif self.given("slices") and self.algorithm != "sliding_window":
            yield ("slices",), 'it needs algorithm = "sliding_window"'
        if kind != "quota" and self.given("timezone"):
            yield ("timezone",), "only a quota follows the calendar; remove it"
        if kind == "in_flight":
            for name in self.given("cost", "costs", "cost_from", "refund_status"):
                yield (name,), "each request takes one slot until it ends; remove it"
        for index, condition in enumerate(self.unless):
            if condition.holds_always:
                yield ("unless", index), "an empty condition always holds; fill it or remove it"
        yield from self._number_conflicts((), self, kind)
        for tier, numbers in self.tiers.items():
            if numbers and CLIENT not in self.per:
                yield (
                    ("tiers", tier),
                    'several clients share this bucket, so a tier can only be "unlimited";'
                    ' for other numbers use per = "client"',
                )
            elif numbers:
                yield from self._number_conflicts(("tiers", tier), numbers, kind)

    def _number_conflicts(self, key: Key, numbers: Numbers, kind: str) -> Iterator[Conflict]:
        if numbers.given(*_KINDS) != [kind]:
            yield key, f"a tier replaces all the limit's numbers, so give its own {kind} here"
            return
        if numbers.burst and (kind != "rate" or self.algorithm != "token_bucket"):
            yield (*key, "burst"), "only a token_bucket rate has a burst; remove it"
        elif (rate := numbers.rate) and numbers.capacity * rate.period > _LONGEST_FILL * rate.units:
            yield (*key, "burst"), "this would take over ten years to fill; lower it"
        costs: dict[Any, int] = {("cost",): self.cost}
        costs |= {("costs", index, "cost"): entry.cost for index, entry in enumerate(self.costs)}
        whose = f"tier {key[1]}" if key else "the limit"
        for where, cost in costs.items():
            if cost > numbers.capacity:
                yield (
                    where,
                    f"{whose} holds only {numbers.capacity}, so this could never pass;"
                    " lower the cost or raise the limit",
                )

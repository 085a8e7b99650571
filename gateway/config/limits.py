"""The shape of [limits.*]."""

from collections.abc import Iterator
from math import inf
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from gateway.config import sources, values
from gateway.config.conditions import Condition, empty_conditions
from gateway.config.section import Conflict, Key, Section
from gateway.config.sources import CLIENT, GLOBAL, KEY, LLM, VISITOR, Source
from gateway.config.values import Many
from gateway.config.visitors import needs_visitors
from policies import rates
from policies.model import UNLIMITED, Algorithm, Rule
from policies.periods import Calendar

ANONYMOUS = "anonymous"
DEFAULT_TIER = "default"

_KINDS = ("rate", "quota", "in_flight")
_ONLY_A_QUOTA = "only a quota has this, and here is a {}; remove it"
_LONGEST_FILL = 10 * rates.MAX_PERIOD
NO_CLAIMS = "a claim comes from a token or a lookup; set keys.jwt or keys.lookup"
NO_CLIENTS = (
    "nothing here says who a client is: add [clients.NAME], or set keys.file, keys.jwt or"
    ' keys.lookup, or set keys.unlisted to "accept" or "anonymous"'
)


_MAY_BE_BANNED = ("ip", "client", "key")


class CostEntry(Condition):
    cost: values.Cost


class Numbers(Section):
    rate: values.Rate | None = None
    burst: values.Burst | None = None
    quota: values.Quota | None = None
    in_flight: values.Count | None = None
    overage: values.Overage | None = None

    @property
    def capacity(self) -> int:
        counted = self.rate or self.quota
        return int(self.burst or counted.units) if counted else self.in_flight or 0

    @property
    def in_dollars(self) -> bool:
        """If so, its units are millionths of a dollar."""
        counted = self.rate or self.quota
        return bool(counted and isinstance(counted.units, rates.Dollars))

    def __str__(self) -> str:
        if self.rate:
            return rates.format_rate(*self.rate) + (f", burst {self.burst}" if self.burst else "")
        if self.quota:
            return f"{self.quota.units}/{self.quota.unit}"
        return f"{self.in_flight} in flight"


def _as_numbers(value: object, kind: str) -> object:
    """A tier's or a client's numbers are a table, "unlimited", or just the limit's one number."""
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return None
    return value if isinstance(value, dict) else {kind: value}


def _tier(value: object, info: ValidationInfo) -> object:
    # pydantic leaves out a field that failed its check, and gives None for one that is unset.
    return _as_numbers(value, next((k for k in _KINDS if (info.data or {}).get(k, True)), "rate"))


OwnNumbers = tuple[tuple[str, Numbers | None], ...]  # one client's, by the limit's name


class Limit(Numbers):
    per: Many[sources.Per]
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
    cost_from: sources.CostSource | None = None
    tokens: Literal["all", "uncached", "input", "output"] = "all"
    refund_status: values.Statuses = frozenset()
    count_status: values.Statuses = frozenset()
    max_wait: values.Delay = 0
    ban: values.ManyOrNone[values.Timeout] = Field(default_factory=list)
    notify_at: values.ManyOrNone[values.Percent] = Field(default_factory=list)
    challenge: bool = False
    breakdown: values.ManyOrNone[sources.Part] = Field(default_factory=list)
    shadow: bool = False

    @field_validator("per")
    @classmethod
    def _check_per(cls, per: list[Source], info: ValidationInfo) -> list[Source]:
        surroundings = values.surroundings(info)
        if any(source.kind == "claim" for source in per) and not surroundings.has_claims:
            raise ValueError(NO_CLAIMS)
        if (CLIENT in per or KEY in per) and not surroundings.knows_clients:
            raise ValueError(NO_CLIENTS)
        if GLOBAL in per and len(set(per)) > 1:
            raise ValueError('"global" is one bucket for everyone, so list nothing beside it')
        return sorted(set(per), key=str)

    @field_validator("challenge")
    @classmethod
    def _check_challenge(cls, challenge: bool, info: ValidationInfo) -> bool:
        return challenge and needs_visitors(challenge, info)

    @field_validator("breakdown")
    @classmethod
    def _check_parts(cls, parts: list[Source], info: ValidationInfo) -> list[Source]:
        for part in parts:
            cls._check_per([part], info)
        return list(dict.fromkeys(parts))

    @property
    def kind(self) -> str:
        return self.given(*_KINDS)[0]

    @property
    def per_client(self) -> bool:
        """Whether each bucket belongs to one client, so that its tier can set the numbers."""
        return CLIENT in self.per or KEY in self.per

    @property
    def per_claim(self) -> bool:
        """Whether each bucket belongs to a claim's value, such as an organisation."""
        return self.per[0].kind == "claim" and not self.per_client

    @property
    def is_indexed(self) -> bool:
        """Whether a customer may have buckets here that its name alone does not give."""
        return self.has_many_subjects and (self.per_client or self.per_claim)

    @property
    def per_address(self) -> bool:
        return len(self.per) == 1 and self.per[0].kind == "ip"

    @property
    def conditions(self) -> list[Condition]:
        return [*(self.match or ()), *self.exceptions, *self.costs]

    @property
    def exceptions(self) -> list[Condition]:
        """`unless`, with the one that `challenge` or `per = "visitor"` implies."""
        if self.challenge or VISITOR in self.per:
            return [*self.unless, Condition.model_construct(visitor=self.challenge)]
        return self.unless

    @property
    def reads_body(self) -> bool:
        return self.cost_from == LLM or any(each.kind in sources.BODY_KINDS for each in self.per)

    @property
    def reports_body(self) -> bool:
        return any(each.kind in sources.BODY_KINDS for each in self.breakdown)

    @property
    def has_many_subjects(self) -> bool:
        """For one client or address: its keys, or compound subjects."""
        return len(self.per) > 1 or KEY in self.per

    def numbers(self, tier: str) -> Numbers | None:
        """None if the tier is unlimited."""
        return self.tiers.get(tier, self)

    @property
    def billable(self) -> bool:
        """Whether it is a quota whose use by a verified client goes on record."""
        return bool(self.quota and (self.per_client or any(s.kind == "claim" for s in self.per)))

    def rule(
        self,
        name: str,
        numbers: Numbers | None,
        billing_day: int = 1,
        tier: str = "",
        verified: bool = False,
    ) -> Rule:
        """Without `numbers` it is unlimited, and only counts."""
        unlimited, numbers = not numbers, numbers or self
        stating = numbers, self.tiers.get(tier), self
        percent = next((each.overage for each in stating if each and each.overage is not None), 0)
        overage = UNLIMITED if percent == inf else int(numbers.capacity * percent // 100)
        algorithm: Algorithm = "slots"
        count, period, calendar = numbers.capacity, 0, None
        if numbers.rate:
            algorithm, (count, period) = self.algorithm, numbers.rate
        elif numbers.quota:
            algorithm, period = "fixed_window", rates.LENGTHS[numbers.quota.unit]
            # A bucket that several clients share cannot follow any one's billing day.
            day = billing_day if self.per_client else 1
            calendar = Calendar(numbers.quota.unit, self.timezone, day)
        return Rule(
            limit=name,
            per=",".join(_stored_name(source, name) for source in self.per),
            algorithm=algorithm,
            count=int(count),
            period=period,
            capacity=numbers.capacity,
            slices=self.slices,
            calendar=calendar,
            shadow=self.shadow,
            settles=bool(self.cost_from or self.refund_status or self.in_flight),
            overage=overage,
            unlimited=unlimited,
            charged_after=bool(self.count_status),
            recorded=verified and self.billable,
            tier=tier if self.quota else "",
            in_dollars=self.in_dollars,
            per_address=self.per_address,
            own_subjects=any(each.kind in sources.BODY_KINDS for each in self.per),  # in a batch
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
            for name in self.given("cost", "costs", "cost_from", "refund_status", "count_status"):
                yield (name,), "each request takes one slot until it ends; remove it"
        if kind == "quota" and self.max_wait:
            yield ("max_wait",), "a request cannot wait for a quota to restart; remove it"
        elif kind != "quota":
            for name in self.given("notify_at", "breakdown"):
                yield (name,), _ONLY_A_QUOTA.format(kind)
        if self.breakdown and self.quota and not self.billable:
            yield (
                ("breakdown",),
                'it is kept for verified clients, so per needs "client", "key" or a claim',
            )
        if self.count_status:
            for name in self.given("refund_status", "cost_from"):
                yield (name,), "count_status already says what is charged; remove one of the two"
        if self.ban and (len(self.per) > 1 or self.per[0].kind not in _MAY_BE_BANNED):
            yield (
                ("ban",),
                'it needs per to be "ip", "ip/N", "client" or "key", since a stranger could send'
                " any other value and get its owner banned",
            )
        if self.challenge and VISITOR in self.per:
            yield (
                ("challenge",),
                "a challenge skips visitors, so it cannot count by them; remove it",
            )
        if self.challenge and self.ban:
            yield ("ban",), "a challenge refuses people once too, and would ban them; remove it"
        if self.given("tokens") and (self.cost_from != LLM or self.in_dollars):
            yield ("tokens",), 'it needs cost_from = "llm", and a limit that is not in dollars'
        yield from self._path_conflicts()
        yield from empty_conditions("unless", self.unless)
        yield from self._number_conflicts((), self, kind)
        for tier, numbers in self.tiers.items():
            yield from self._replacement_conflicts(("tiers", tier), numbers)

    def _path_conflicts(self) -> Iterator[Conflict]:
        patterns = [path for each in self.match or [Condition()] for path in each.path or [""]]
        for key in "per", "breakdown":
            for source in getattr(self, key):
                if fix := unnamed_segment(source, patterns, "this limit's match.path"):
                    yield (key,), fix

    def own_numbers(self, value: object) -> Numbers | None:
        """One client's, written as a tier's are. None is unlimited. Raises ValueError."""
        if (table := _as_numbers(value, self.kind)) is None:
            return None
        try:
            numbers = Numbers.model_validate(table)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error")
            raise ValueError(cause or f"{first['loc'][0]}: {first['msg'].lower()}") from None
        for _, fix in self._replacement_conflicts((), numbers):
            raise ValueError(fix)
        return numbers

    def _replacement_conflicts(self, key: Key, numbers: Numbers | None) -> Iterator[Conflict]:
        """For the numbers that a tier or a client has in place of the limit's own."""
        if numbers and not self.per_client:
            yield (
                key,
                'several clients share this bucket, so a tier or client can only be "unlimited";'
                ' for other numbers use per = "client"',
            )
        elif numbers:
            yield from self._number_conflicts(key, numbers, self.kind)

    def _number_conflicts(self, key: Key, numbers: Numbers, kind: str) -> Iterator[Conflict]:
        if numbers.given(*_KINDS) != [kind]:
            yield key, f"a tier replaces all the limit's numbers, so give its own {kind} here"
            return
        if kind != "quota" and numbers.given("overage"):
            yield (*key, "overage"), _ONLY_A_QUOTA.format(kind)
        if numbers.burst and (kind != "rate" or self.algorithm != "token_bucket"):
            yield (*key, "burst"), "only a token_bucket rate has a burst; remove it"
        elif (rate := numbers.rate) and numbers.capacity * rate.period > _LONGEST_FILL * rate.units:
            yield (*key, "burst"), "this would take over ten years to fill; lower it"
        costs: dict[Any, int] = {("cost",): self.cost}
        costs |= {("costs", index, "cost"): entry.cost for index, entry in enumerate(self.costs)}
        amounts = {key: (numbers.rate or numbers.quota or [0])[0], (*key, "burst"): numbers.burst}
        amounts |= {
            where: cost for where, cost in costs.items() if numbers is self and self.given(where[0])
        }
        for where, amount in amounts.items():
            if amount and isinstance(amount, rates.Dollars) != self.in_dollars:
                yield where, 'write all of a limit\'s amounts in dollars, as in "$0.50", or none'
        whose = f"tier {key[1]}" if key[:1] == ("tiers",) else "the limit"
        for where, cost in costs.items():
            if cost > numbers.capacity:
                yield (
                    where,
                    f"{whose} holds only {numbers.capacity}, so this could never pass;"
                    " lower the cost or raise the limit",
                )


def unnamed_segment(source: Source, patterns: list[str], place: str) -> str:
    """What to do about a `path:NAME` that none of the patterns names; otherwise nothing."""
    mark = f"{{{source.name}}}"
    if source.kind != "path" or any(mark in pattern for pattern in patterns):
        return ""
    return (
        f"{source} is the segment that {mark} stands for; put that in {place},"
        f' as in "/repos/{mark}/**"'
    )


def _stored_name(source: Source, limit: str) -> str:
    """For a store's keys. Limits whose sources have the same names must have the same subjects."""
    if source.kind == "path":  # each limit has its own patterns
        return f"path:{source.name}.{limit}"
    return str(source if source.kind == "header" else source._replace(name=quote(source.name)))

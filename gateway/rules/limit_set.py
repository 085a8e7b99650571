"""The limits that a kind of request meets, with everything about them worked out ahead."""

from collections.abc import Callable, Collection
from copy import copy
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from gateway.config.limits import ANONYMOUS, Limit, Numbers
from gateway.config.responses import FieldStyle
from gateway.identity.caller import Caller
from gateway.rules.metered import MeteredLimits
from gateway.rules.ratelimit_headers import RateLimitHeaders
from gateway.rules.sources import Extractor, all_subjects
from policies.cache import BoundedCache
from policies.model import Charge, Plan, Rule

_ALWAYS_READABLE = ("ip", "client", "key")


class MetLimit(NamedTuple):
    limit: Limit
    numbers: Numbers | None  # those of this tier or client; None for a quota that only counts
    extractor: Extractor
    rule: Rule
    cost: int


class LimitSet:
    def __init__(self, met: list[MetLimit], tier: str, styles: Collection[FieldStyle]) -> None:
        self.met = met
        self.tier = tier
        self.limits = limits = [each.limit for each in met]
        self.plan = Plan([Charge(m.rule, 0 if m.rule.charged_after else m.cost) for m in met])
        self.headers = RateLimitHeaders(self.plan, styles)
        self.cost_sources = [limit.cost_from for limit in limits if limit.cost_from]
        self.reads_response_body = any(source.kind != "header" for source in self.cost_sources)
        self.metered = MeteredLimits(limits, self.plan) if self.cost_sources else None
        self.refund_statuses = {status for limit in limits for status in limit.refund_status}
        self.counts_statuses = any(limit.count_status for limit in limits)
        self.bans = any(limit.ban for limit in limits)
        self.holding = [i for i, limit in enumerate(limits) if limit.max_wait and not limit.shadow]
        self._styles = styles
        self._extractors = [each.extractor.subject for each in met]

    def subjects(self, caller: Caller) -> tuple[str, ...]:
        """Raises HttpError if the request does not say plainly whose it is, or SeveralSubjects."""
        subjects: tuple[str, ...] = ()
        for extract in self._extractors:
            subjects += (extract(caller),)
        return subjects

    def for_each_subject(self, caller: Caller) -> tuple["LimitSet", tuple[str, ...]]:
        """These limits, each met once for every subject that it finds, and those subjects."""
        found = [all_subjects(each.extractor, caller) for each in self.met]
        return self._repeated[tuple(map(len, found))], tuple(chain(*found))

    @cached_property
    def _repeated(self) -> BoundedCache[tuple[int, ...], "LimitSet"]:
        return BoundedCache(64, self._repeat)

    def _repeat(self, counts: tuple[int, ...]) -> "LimitSet":
        met = [each for each, count in zip(self.met, counts, strict=True) for _ in range(count)]
        return LimitSet(met, self.tier, self._styles)

    def with_plan(self, plan: Plan) -> "LimitSet":
        """For one request, which has costs of its own."""
        limits = copy(self)
        limits.plan = plan
        return limits

    def _only(self, wanted: Callable[[MetLimit], object]) -> "LimitSet":
        return LimitSet(list(filter(wanted, self.met)), self.tier, self._styles)

    @cached_property
    def per_address(self) -> "LimitSet":
        """Only the limits that are per `ip` or `ip/N` alone."""
        return self._only(lambda each: each.limit.per_address)

    @cached_property
    def on_error(self) -> "LimitSet":
        """Those that a request still meets if the gateway answers it with an error."""
        return self._only(
            lambda each: (
                each.limit.per_address
                or (
                    each.limit.count_status
                    and all(s.kind in _ALWAYS_READABLE for s in each.limit.per)
                )
            )
        )

    @cached_property
    def singly(self) -> list["LimitSet"]:
        return [LimitSet([each], self.tier, self._styles) for each in self.met]


NO_LIMITS = LimitSet([], ANONYMOUS, ())

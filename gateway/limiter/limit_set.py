"""The limits that a kind of request meets, with everything about them worked out ahead."""

from functools import cached_property
from typing import NamedTuple

from gateway.config.limits import ANONYMOUS, Limit
from gateway.identity.caller import Caller
from gateway.limiter.ratelimit_headers import RateLimitHeaders
from gateway.limiter.sources import Extractor
from policies.model import Charge, Plan


class MetLimit(NamedTuple):
    limit: Limit
    extractor: Extractor
    charge: Charge


class LimitSet:
    def __init__(self, met: list[MetLimit], tier: str) -> None:
        self.tier = tier
        self.limits = [each.limit for each in met]
        self.plan = Plan([each.charge for each in met])
        self.headers = RateLimitHeaders(self.plan)
        self.cost_sources = [limit.cost_from for limit in self.limits if limit.cost_from]
        self.reads_response_body = any(source.kind == "json" for source in self.cost_sources)
        self.settles = any(limit.cost_from or limit.refund_status for limit in self.limits)
        self.subject_headers = {
            source.name for limit in self.limits for source in limit.per if source.kind == "header"
        }
        self._met = met
        self._extractors = [each.extractor.subject for each in met]

    def subjects(self, caller: Caller) -> tuple[str, ...]:
        subjects: tuple[str, ...] = ()
        for extract in self._extractors:
            subjects += (extract(caller),)
        return subjects

    @cached_property
    def per_address(self) -> "LimitSet":
        """Only the limits that are per `ip` alone."""
        return LimitSet([each for each in self._met if each.charge.rule.per == "ip"], self.tier)


NO_LIMITS = LimitSet([], ANONYMOUS)

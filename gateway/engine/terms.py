"""The limits that a kind of request meets, with everything about them worked out ahead."""

from collections.abc import Callable
from functools import cached_property
from operator import itemgetter

from gateway.config.limits import Limit
from gateway.engine.fields import Fields
from gateway.engine.matching import host_name
from gateway.engine.subjects import GLOBAL, header_subject, holds_secret
from gateway.engine.visit import Visit
from policies.model import Charge, Plan

_SIMPLE = ("ip", "client", "global")
_HOST_HEADERS = ("host", "x-forwarded-host")


def subject_of_header(name: str, value: str, secret: bool) -> str:
    """Every spelling of a host is one subject, as it is one site to the origin."""
    return header_subject(host_name(value) if name in _HOST_HEADERS else value, secret)


class Terms:
    def __init__(self, met: list[tuple[Limit, Charge]], tier: str, key_places: list[str]) -> None:
        self.tier = tier
        self.limits = [limit for limit, _ in met]
        self.plan = Plan([charge for _, charge in met])
        self.fields = Fields(self.plan)
        self.cost_sources = [limit.cost_from for limit in self.limits if limit.cost_from]
        self.reads_body = any(source.startswith("json:") for source in self.cost_sources)
        self.settles = any(limit.cost_from or limit.refund_status for limit in self.limits)
        self.shadows = [index for index, limit in enumerate(self.limits) if limit.shadow]
        self._met = met
        self._key_places = key_places
        self._pick: Callable[[tuple[str, str, str]], tuple[str, ...]] | None = None
        pers = [rule.per for rule, _ in self.plan.charges]
        if pers and all(per in _SIMPLE for per in pers):
            first, *others = map(_SIMPLE.index, pers)
            self._pick = (
                itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
            )

    def subjects(self, visit: Visit) -> tuple[str, ...]:
        address = visit.address.subject
        simple = (address, visit.client.subject if visit.client else address, GLOBAL)
        if self._pick:
            return self._pick(simple)
        return tuple(
            "|".join([self._part(per, simple, visit) for per in limit.per]) for limit in self.limits
        )

    def _part(self, per: str, simple: tuple[str, str, str], visit: Visit) -> str:
        if per in _SIMPLE:
            return simple[_SIMPLE.index(per)]
        name = per.removeprefix("header:")
        # A target in absolute form overrides the Host header.
        value = visit.host if name == "host" else visit.headers.get(name)
        if not value:
            return simple[0]
        return subject_of_header(name, value, holds_secret(name, self._key_places))

    @cached_property
    def subject_headers(self) -> list[str]:
        pers = {per for limit in self.limits for per in limit.per}
        return [per.removeprefix("header:") for per in pers - set(_SIMPLE)]

    @cached_property
    def per_address(self) -> "Terms":
        """Only the limits that are per `ip` alone."""
        met = [(limit, charge) for limit, charge in self._met if charge.rule.per == "ip"]
        return Terms(met, self.tier, self._key_places)

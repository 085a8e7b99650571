"""Lays a client's overrides and grants over its numbers in the file."""

import contextlib
from collections.abc import Mapping

from gateway.config.limits import Limit, Numbers
from gateway.identity.caller import Terms
from policies.cache import BoundedCache
from policies.changes.copy import Changes
from policies.changes.model import Change
from policies.model import MAX_UNITS
from policies.rates import Dollars, Quota, unambiguous


def parse_numbers(limit: Limit, number: str, burst: object = None) -> Numbers | None:
    """None is unlimited. Raises ValueError."""
    return limit.own_numbers({limit.kind: number, "burst": burst} if burst else number)


def numbers_of(override: Change, limit: Limit) -> Numbers | None:
    """Raises ValueError if the limit has been edited so that the override no longer fits."""
    burst = Dollars(override.amount) if limit.in_dollars else override.amount
    return parse_numbers(limit, unambiguous(override.number), burst)


class Overrides:
    def __init__(self, limits: Mapping[str, Limit], changes: Changes) -> None:
        self._limits = limits
        self._changes = changes
        self._merged = BoundedCache(16_384, self._merge)

    def terms(self, subject: str, tier: str, listed: Terms) -> Terms:
        """`listed` are the client's terms in the file."""
        now, stored = self._changes.now(), self._changes.by_client[subject]
        return self._merged[tuple([each for each in stored if each.end > now]), tier, listed]

    def terms_at(self, subject: str, tier: str, listed: Terms, time: int) -> Terms:
        changes = self._changes.in_force(subject, time)
        return self._merged[changes, tier, listed] if changes else listed

    def _merge(self, key: tuple[tuple[Change, ...], str, Terms]) -> Terms:
        changes, tier, terms = key
        listed, granted = terms.own_numbers, []
        own = dict(listed)
        for change in sorted(changes, key=lambda each: each.kind == "grant"):
            if not (limit := self._limits.get(change.limit)):
                continue
            if change.kind == "override":
                with contextlib.suppress(ValueError):
                    own[change.limit] = numbers_of(change, limit)
                continue
            numbers = own.get(change.limit, limit.numbers(tier))
            if numbers and numbers.quota and limit.per_client:
                own[change.limit] = _with_grant(numbers.quota, change.amount)
                granted.append((change.limit, change.amount))
        for name, in_file in listed:  # a change leaves a client's own overage as it is
            if in_file and (numbers := own[name]):
                own[name] = numbers.model_copy(update={"overage": in_file.overage})
        return terms._replace(own_numbers=tuple(own.items()), granted=tuple(granted))


def _with_grant(quota: Quota, granted: int) -> Numbers:
    units = type(quota.units)(min(quota.units + granted, MAX_UNITS))  # dollars stay dollars
    return Numbers.model_construct(quota=quota._replace(units=units))

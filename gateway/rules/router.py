"""The file's routes and limits, compiled: where a request goes, and which limits it meets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gateway.config.advice import named_tiers
from gateway.config.limits import ANONYMOUS, DEFAULT_TIER, Condition, Limit, Numbers
from gateway.config.loading import Config
from gateway.config.schema import Route
from gateway.config.sources import BODY_KINDS
from gateway.config.values import Source
from gateway.identity.caller import Caller, Client, Terms
from gateway.rules.conditions import Matcher, Passed
from gateway.rules.limit_set import LimitSet, MetLimit
from gateway.rules.overrides import Overrides
from gateway.rules.routes import FORBIDDEN, NO_ROUTE, RouteMatch
from gateway.rules.sources import extractor, sticky_extractor
from policies.cache import BoundedCache
from policies.changes.copy import Changes
from policies.model import Rule

_Costs = tuple[tuple[str, int], ...]  # each limit's name, and what the request costs there
_STRANGER = Terms()


class _LimitConditions(NamedTuple):
    """A limit, with its conditions' numbers."""

    name: str
    limit: Limit
    match: frozenset[int]
    unless: frozenset[int]
    costs: list[tuple[frozenset[int], int]]


class Router:
    def __init__(self, config: Config, changes: Changes) -> None:
        self._changed_clients = changes.by_client
        self._overrides = Overrides(config.settings.limits, changes)
        self._settings = settings = config.settings
        self._matcher = matcher = Matcher()
        # Routes come first, so that a route's index is its condition's number.
        matcher.add(settings.routes)
        usage_path = settings.server.usage_path
        self._usage = matcher.add(
            [Condition(methods=["GET"], path=[usage_path])] if usage_path else []
        )
        self._limits = {
            name: _LimitConditions(
                name,
                limit,
                matcher.add(limit.match or [Condition()]),
                matcher.add(limit.unless),
                [(matcher.add([entry]), entry.cost) for entry in limit.costs],
            )
            for name, limit in settings.limits.items()
        }
        self._limit_at = {number: each for each in self._limits.values() for number in each.match}
        self.extractors = {
            name: extractor(limit.per, settings.keys.places, _paths(limit.match), limit.shadow)
            for name, limit in settings.limits.items()
        }
        # Tiers from tokens and lookups are outside text: those that we do not know share one name.
        self._tiers = {tier: tier for tier in (*named_tiers(config), *config.tiers)}
        size = 4096 + 8 * len(matcher.conditions)
        self._matches = BoundedCache(size, self._compile)
        self._limit_sets = BoundedCache(size, self._bundle)
        self._rules = BoundedCache(size, self._rule)

    def route(self, caller: Caller) -> tuple[RouteMatch, LimitSet | None]:
        """Sets the caller's error, if there is one. The limits are those that it really meets.

        If there are none, the caller must read the body and ask again.
        """
        request = caller.request
        match = self._match(caller, request.method)
        if match.plain and request.method != "OPTIONS" and not caller.error:
            return match, match.limits
        limits, preflight = match.limits, request.is_preflight
        if preflight:
            # It goes where the request that it asks about would, unless it has a route of its own.
            asked = self._match(caller, request.headers["Access-Control-Request-Method"])
            if match.index is None or asked.reads_usage:
                match = asked
        if match.reads_usage:
            return match, limits.per_address
        caller.error = caller.error or next(match.errors(caller), None)
        if preflight:
            return match, limits.per_address
        if caller.error:
            return match, limits.on_error
        return match, None if match.reads_body and caller.body is None else limits

    def _match(self, caller: Caller, method: str) -> RouteMatch:
        tier, terms = self._standing(caller.client)
        match = self._matches[self._matcher.passed(caller, method, tier), tier, terms]
        while match.untested and (caller.body is not None or match.untested[0].kind != "json"):
            passed = self._matcher.with_deferred(match.passed, caller, *match.untested)
            match = self._matches[passed, tier, terms]
        return match

    def _standing(self, client: Client | None) -> tuple[str, Terms]:
        if not client:
            return ANONYMOUS, _STRANGER
        tier, terms = self._tiers.get(client.tier, DEFAULT_TIER), client.terms
        if client.subject in self._changed_clients:
            own = self._overrides.own_numbers(client.subject, tier, terms.own_numbers)
            return tier, terms._replace(own_numbers=own)
        return tier, terms

    def address_limits(self, caller: Caller) -> LimitSet:
        """The limits per address that a stranger would meet here, were no route exempt."""
        costs = self._costs(*self._holding(caller), ANONYMOUS, _STRANGER)
        return self._limit_sets[costs, ANONYMOUS, _STRANGER].per_address

    def allowances(self, client: Client | None, names: list[str]) -> LimitSet:
        """The named limits as they apply to a client, whatever the request."""
        tier, terms = self._standing(client)
        limits = self._settings.limits
        costs = tuple((n, limits[n].cost) for n in names if self._counts(n, tier, terms))
        return self._limit_sets[costs, tier, terms]

    def reasons(self, caller: Caller) -> dict[str, str]:
        """For each limit, the part of its settings that keeps it off this request, if any does."""
        holding, standing = self._holding(caller), self._standing(caller.client)
        return {name: self._why_not(name, *holding, *standing) for name in self._limits}

    def why_not(self, caller: Caller, name: str) -> str:
        """Why one limit does not apply. An exemption is reported before a failed "match"."""
        match, each = self._match(caller, caller.request.method), self._limits[name]
        holding, standing = self._matcher.holding(match.passed), self._standing(caller.client)
        if match.exempt:
            return "exempt"
        if all(each.unless & reading for reading in holding):
            return "unless"
        return (
            self._why_not(name, *holding, *standing) if self.numbers(name, *standing) else "tiers"
        )

    def numbers(self, name: str, tier: str, terms: Terms) -> Numbers | None:
        """A client's own, or else its tier's. None is unlimited."""
        return dict(terms.own_numbers).get(name, self._settings.limits[name].numbers(tier))

    def _counts(self, name: str, tier: str, terms: Terms) -> bool:
        billed = terms.verified and self._settings.limits[name].billable
        return billed or bool(self.numbers(name, tier, terms))

    def _holding(self, caller: Caller) -> tuple[set[int], set[int]]:
        return self._matcher.holding(self._match(caller, caller.request.method).passed)

    def _compile(self, key: tuple[Passed, str, Terms]) -> RouteMatch:
        passed, tier, terms = key
        as_sent, normalised = self._matcher.holding(passed)
        undecided = self._matcher.undecided(passed)
        all_routes, count = self._settings.routes, len(self._settings.routes)
        indexes = [min({count, *reading}) for reading in (normalised, as_sent)]
        routes = [all_routes[index] for index in indexes if index < count]
        rivals = [number for number in undecided if number < max(indexes)]
        exempt = len(routes) == 2 and not rivals and all(each.exempt for each in routes)
        costs = () if exempt else self._costs(as_sent, normalised, tier, terms)
        match = self._routed(indexes[0], routes, self._limit_sets[costs, tier, terms])
        if rivals:
            match = _common_ground(match, [all_routes[number] for number in rivals])

        needs = [(source, True) for number in rivals for source in undecided[number]]
        if not exempt:
            needs += self._untested(undecided, as_sent, normalised, tier, terms)
        readers = [strict for source, strict in needs if source.kind == "json"]
        readers += [not limit.shadow for limit in match.limits.limits if limit.reads_body]
        sticky = match.sticky and self._settings.upstreams[match.upstream].sticky
        readers += [True] if sticky and sticky.kind in BODY_KINDS else []
        reads_usage = bool(self._usage & normalised)
        return replace(
            match,
            passed=passed,
            exempt=exempt,
            reads_usage=reads_usage,
            # The query comes first, since it may settle the matter with the body unread.
            untested=max(needs, key=lambda need: (need[0].kind == "query", need[1]), default=None),
            reads_body=bool(readers),
            shadows_only=not any(readers),
            plain=match.max_body is None
            and not (match.error or reads_usage or match.confined or needs or readers)
            and not (match.requires_key and tier == ANONYMOUS),
        )

    def _routed(self, index: int, routes: list[Route], limits: LimitSet) -> RouteMatch:
        """`index` is the normalised path's route. `routes` has the other reading's too."""
        settings = self._settings
        denied = any(each.deny for each in routes)
        if denied or index == len(settings.routes):
            found = index if index < len(settings.routes) else None
            return RouteMatch(limits, index=found, error=FORBIDDEN if denied else NO_ROUTE)
        route = settings.routes[index]
        upstream = settings.upstreams.get(route.upstream or "")
        strip_prefix = (route.strip_prefix or "").rstrip("/")
        sticky = upstream and upstream.sticky
        return RouteMatch(
            limits,
            index=index,
            upstream=route.upstream or "",
            requires_key=any(each.require_key for each in routes),
            strip_prefix=strip_prefix,
            restore_prefix=route.restore_prefix,
            confined=bool(strip_prefix or (upstream and any(u.base_path for u in upstream.url))),
            sticky=sticky_extractor(sticky, settings.keys.places, _paths([route]))
            if sticky
            else None,
            max_body=min((r.max_body for r in routes if r.max_body is not None), default=None),
        )

    def _untested(
        self,
        undecided: dict[int, list[Source]],
        as_sent: set[int],
        normalised: set[int],
        tier: str,
        terms: Terms,
    ) -> Iterator[tuple[Source, bool]]:
        """The sources on which it depends whether a limit applies, or at what cost."""
        holding = as_sent | normalised
        for number in self._limit_at.keys() & (holding | undecided.keys()) if undecided else ():
            each = self._limit_at[number]
            if self._why_not(each.name, {number, *as_sent}, normalised, tier, terms):
                continue
            open_questions = each.match
            if each.match & holding:
                open_questions = each.unless.union(*(numbers for numbers, _ in each.costs))
            for question in open_questions & undecided.keys():
                yield from ((source, not each.limit.shadow) for source in undecided[question])

    def _why_not(
        self, name: str, as_sent: set[int], normalised: set[int], tier: str, terms: Terms
    ) -> str:
        """What restricts needs either reading of the path; what exempts needs both."""
        each = self._limits[name]
        if not (each.match & as_sent or each.match & normalised):
            return "match"
        if each.unless & as_sent and each.unless & normalised:
            return "unless"
        return "" if self._counts(name, tier, terms) else "tiers"

    def _costs(self, as_sent: set[int], normalised: set[int], tier: str, terms: Terms) -> _Costs:
        # Numbers follow the order of the file.
        numbers = sorted(self._limit_at.keys() & (as_sent | normalised))
        matched = {self._limit_at[number].name: self._limit_at[number] for number in numbers}
        return tuple(
            (name, max(_cost(each, as_sent), _cost(each, normalised)))
            for name, each in matched.items()
            if not self._why_not(name, as_sent, normalised, tier, terms)
        )

    def _bundle(self, key: tuple[_Costs, str, Terms]) -> LimitSet:
        costs, tier, terms = key
        met = [
            MetLimit(
                self._settings.limits[name],
                self.numbers(name, tier, terms),
                self.extractors[name],
                self._rules[name, tier, terms],
                int(cost),
            )
            for name, cost in costs
        ]
        return LimitSet(met, tier, self._settings.responses.fields)

    def _rule(self, key: tuple[str, str, Terms]) -> Rule:
        name, tier, terms = key
        numbers = self.numbers(name, tier, terms)
        limit = self._settings.limits[name]
        return limit.rule(name, numbers, terms.billing_day, tier, terms.verified)


def _common_ground(match: RouteMatch, rivals: list[Route]) -> RouteMatch:
    """While the body may yet choose a rival route, refuse only what each of them would."""
    serving = [route for route in rivals if not route.deny]
    keys = [route.require_key for route in serving] + [match.requires_key] * (not match.error)
    sizes = [route.max_body for route in serving] + [match.max_body] * (not match.error)
    return RouteMatch(
        match.limits,
        error=None if serving else match.error,
        requires_key=all(keys),
        max_body=None if None in sizes else max(filter(None, sizes), default=0),
    )


def _paths(conditions: list[Condition] | None) -> list[str]:
    return [path for condition in conditions or () for path in condition.path or ()]


def _cost(each: _LimitConditions, holding: set[int]) -> int:
    return max((cost for numbers, cost in each.costs if numbers & holding), default=each.limit.cost)

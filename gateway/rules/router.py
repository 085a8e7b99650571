"""The file's routes and limits, compiled: where a request goes, and which limits it meets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gateway.config.advice import named_tiers
from gateway.config.conditions import Condition
from gateway.config.limits import ANONYMOUS, DEFAULT_TIER, Limit, Numbers
from gateway.config.loading import Config
from gateway.config.schema import Route
from gateway.config.sources import BODY_KINDS, Source
from gateway.http.batch import NO_ITEM, Batch, Item
from gateway.http.errors import ErrorReply, HttpError
from gateway.identity.caller import Caller, Client, Terms
from gateway.rules import batches
from gateway.rules.conditions import Holding, Matcher, Passed
from gateway.rules.limit_set import LimitSet, MetLimit
from gateway.rules.overrides import Overrides
from gateway.rules.parts import Parts
from gateway.rules.paths import NONE, Tests
from gateway.rules.patterns import ODD_HEADERS, ODD_PATH
from gateway.rules.routes import (
    FORBIDDEN,
    NO_ROUTE,
    UNCLEAR_HEADERS,
    UNCLEAR_PATH,
    BodyReader,
    Match,
    RouteMatch,
)
from gateway.rules.sources import extractor, sticky_extractor
from policies.cache import BoundedCache
from policies.changes.copy import Changes
from policies.model import Rule

_Costs = tuple[tuple[str, int], ...]  # each limit's name, and what the request costs there
_STRANGER = Terms()
# In place of a test: this is one item of a batch, which is exempt only if all its items are.
_IN_BATCH = frozenset([-3])
_Undecided = dict[int, list[Source]]
# By source and item: the tests that are passed, those that may be, and why that is unclear.
_Results = dict[tuple[Source, object], tuple[tuple[Tests, Tests], ErrorReply | None]]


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
        self._matcher = matcher = Matcher(settings.server.client_ip_header, settings.geo)
        # Routes come first, so that a route's index is its condition's number.
        matcher.add(settings.routes)
        for index, route in enumerate(settings.routes):
            matcher.add_exceptions(index, route.unless)
        usage_path = settings.server.usage_path
        self._usage = matcher.add(
            [Condition(methods=["GET"], path=[usage_path])] if usage_path else []
        )
        self._limits = {
            name: _LimitConditions(
                name,
                limit,
                matcher.add(limit.match or [Condition()]),
                matcher.add(limit.exceptions),
                [(matcher.add([entry]), entry.cost) for entry in limit.costs],
            )
            for name, limit in settings.limits.items()
        }
        # For `usage_path`: who may meet each limit, and who never does.
        self._callers = {
            name: (
                matcher.add([each.on_caller for each in limit.match or [Condition()]]),
                matcher.add([each for each in limit.unless if not each.tests_request]),
            )
            for name, limit in (settings.limits.items() if usage_path else ())
        }
        # Each entry of a `priority` is a tier, or a condition's number.
        self._priorities: dict[str, list[str | int]] = {
            name: [
                each if isinstance(each, str) else min(matcher.add([each]))
                for each in upstream.queue.priority
            ]
            for name, upstream in settings.upstreams.items()
            if upstream.queue
        }
        self._batch_text = batches.most_text(matcher.deferred.values())
        self._limit_at = {number: each for each in self._limits.values() for number in each.match}
        self.extractors = {
            name: extractor(
                limit.per,
                settings.keys.places,
                _paths(limit.match),
                limit.shadow,
                bool(limit.quota),
                settings.geo,
            )
            for name, limit in settings.limits.items()
        }
        self._parts = {
            name: Parts(limit.breakdown, settings.keys.places, _paths(limit.match), settings.geo)
            for name, limit in settings.limits.items()
            if limit.breakdown
        }
        # Tiers from tokens and lookups are outside text: those that we do not know share one name.
        self._tiers = {tier: tier for tier in (*named_tiers(config), *config.tiers)}
        size = 4096 + 8 * len(matcher.conditions)
        self._matches = BoundedCache(size, self._compile)
        self._limit_sets = BoundedCache(size, self._bundle)
        self._rules = BoundedCache(size, self._rule)

    def route(self, caller: Caller) -> Match:
        """If the match has no limits, read the body and ask again."""
        request, error = caller.request, caller.error
        match = self._match(caller, request.method)
        if match.plain and request.method != "OPTIONS" and not error:
            return Match(match, match.limits)
        limits, preflight = match.limits, request.is_preflight
        if preflight:
            # It goes where the request that it asks about would, unless it has a route of its own.
            asked = self._match(caller, request.headers["Access-Control-Request-Method"])
            if match.index is None or asked.reads_usage:
                match = asked
        if match.reads_usage:
            return Match(match, limits.per_address, error)
        error = error or next(match.errors(caller), None)
        if preflight:
            return Match(match, limits.per_address, error)
        if error:
            return Match(match, limits.on_error, error)
        return Match(match, None if match.reads_body and caller.body is None else limits)

    def _match(self, caller: Caller, method: str) -> RouteMatch:
        tier, terms = self._standing(caller.client)
        match = self._matches[self._matcher.passed(caller, method, tier), tier, terms]
        if not match.untested:
            return match
        body = caller.body
        if body and body.may_be_array and (batch := body.batch(_sources(match.readers.values()))):
            return self._match_batch(match, caller, batch, tier, terms)
        return self._tested(match, caller, NO_ITEM, {}, tier, terms)

    def _tested(
        self,
        match: RouteMatch,
        caller: Caller,
        item: Item,
        results: _Results,
        tier: str,
        terms: Terms,
    ) -> RouteMatch:
        """After the deferred tests that can be made now. `results` spares making any twice."""
        unclear = None
        while match.next_test and (caller.body is not None or match.next_test[0].kind == "query"):
            source, strict = match.next_test
            patterns, key = self._matcher.deferred[source], (source, item.get(source))
            if key not in results:
                try:
                    results[key] = patterns.passed_by(caller, item), None
                except HttpError as error:
                    results[key] = (NONE, NONE), error.reply
            (tests, possible), reply = results[key]
            unclear = unclear or (reply if strict else None)
            match = self._matches[_with(match.passed, tests | patterns.made, possible), tier, terms]
        return replace(match, error=unclear, plain=False) if unclear else match

    def _match_batch(
        self, match: RouteMatch, caller: Caller, batch: Batch, tier: str, terms: Terms
    ) -> RouteMatch:
        readers = match.readers
        items = batch.items(_sources(readers.values()), self._batch_text)
        if items is None:  # a shadow limit refuses nothing, so it sees one request instead
            readers = {name: each for name, each in readers.items() if not each.shadow}
            items = batch.items(_sources(readers.values()), self._batch_text)
        results: _Results = {}
        if not items:
            match = self._tested(match, caller, NO_ITEM, results, tier, terms)
            return replace(match, error=batches.TOO_VARIED, plain=False) if items is None else match
        start = self._matches[_with(match.passed, _IN_BATCH), tier, terms]
        matched = [
            (item, count, self._tested(start, caller, item, results, tier, terms))
            for item, count in items
        ]
        highest = batches.highest_costs(matched)
        costs = tuple((name, highest[name]) for name in self._limits if name in highest)
        return batches.combine(matched, self._limit_sets[costs, tier, terms], readers)

    def _standing(self, client: Client | None) -> tuple[str, Terms]:
        if not client:
            return ANONYMOUS, _STRANGER
        tier, terms = self._tiers.get(client.tier, DEFAULT_TIER), client.terms
        if client.subject in self._changed_clients:
            return tier, self._overrides.terms(client.subject, tier, terms)
        return tier, terms

    def address_limits(self, caller: Caller) -> LimitSet:
        """The limits per address that a stranger would meet here, were no route exempt."""
        costs = self._costs(self._holding(caller), ANONYMOUS, _STRANGER)
        return self._limit_sets[costs, ANONYMOUS, _STRANGER].per_address

    def allowances(self, client: Client | None, names: list[str]) -> LimitSet:
        """The named limits as they apply to a client, whatever the request."""
        tier, terms = self._standing(client)
        limits = self._settings.limits
        costs = tuple((n, limits[n].cost) for n in names if self._counts(n, tier, terms))
        return self._limit_sets[costs, tier, terms]

    def rule_at(self, client: Client, name: str, time: int) -> Rule:
        """With the overrides and grants that were in force at a recent time."""
        tier = self._tiers.get(client.tier, DEFAULT_TIER)
        terms = self._overrides.terms_at(client.subject, tier, client.terms, time)
        return self._rules[name, tier, terms]

    def reasons(self, caller: Caller) -> dict[str, str]:
        """For each limit, the part of its settings that keeps it off this request, if any does."""
        holding, standing = self._holding(caller), self._standing(caller.client)
        return {name: self._why_not(name, holding, *standing) for name in self._limits}

    def limits_of(self, caller: Caller) -> list[str]:
        """Those that some request of this caller may meet. It needs a `usage_path`."""
        holding = self._holding(caller)[0]
        return [
            name
            for name, (match, unless) in self._callers.items()
            if match & holding and not unless & holding
        ]

    def why_not(self, caller: Caller, name: str) -> str:
        """Why one limit does not apply. An exemption is reported before a failed "match"."""
        match, each = self._match(caller, caller.request.method), self._limits[name]
        holding, standing = self._matcher.evaluate(match.passed)[0], self._standing(caller.client)
        if match.exempt:
            return "exempt"
        if all(each.unless & reading for reading in holding):
            return "unless"
        return self._why_not(name, holding, *standing) if self.numbers(name, *standing) else "tiers"

    def numbers(self, name: str, tier: str, terms: Terms) -> Numbers | None:
        """A client's own, or else its tier's. None is unlimited."""
        return dict(terms.own_numbers).get(name, self._settings.limits[name].numbers(tier))

    def _counts(self, name: str, tier: str, terms: Terms) -> bool:
        limit = self._settings.limits[name]
        if terms.verified and limit.challenge:
            return False
        return (terms.verified and limit.billable) or bool(self.numbers(name, tier, terms))

    def _holding(self, caller: Caller) -> Holding:
        return self._matcher.evaluate(self._match(caller, caller.request.method).passed)[0]

    def _compile(self, key: tuple[Passed, str, Terms]) -> RouteMatch:
        passed, tier, terms = key
        holding, undecided = self._matcher.evaluate(passed)
        marks = passed[0] | passed[2]
        unclear = marks >= ODD_PATH or marks >= ODD_HEADERS
        all_routes, count = self._settings.routes, len(self._settings.routes)
        indexes = [min({count, *reading}) for reading in holding]
        routes = [all_routes[index] for index in indexes if index < count]
        rivals = [number for number in undecided if number < max(indexes)]
        exempt = max(indexes) < count and not (rivals or unclear) and all(r.exempt for r in routes)
        unlimited = exempt and not marks >= _IN_BATCH
        costs = () if unlimited else self._costs(holding, tier, terms)
        if any(route.is_blocklist for route in routes):
            # Counting its 403s could bring a ban that outlasts the address's place on the list.
            costs = tuple(each for each in costs if not self._settings.limits[each[0]].count_status)
        limits = self._limit_sets[costs, tier, terms]
        if unclear:
            error = UNCLEAR_PATH if marks >= ODD_PATH else UNCLEAR_HEADERS
            return RouteMatch(limits, passed, error=error)
        match = self._routed(indexes[0], routes, limits)
        diverges = len(routes) < len(indexes) or len({each.upstream for each in routes}) > 1
        if rivals:
            match = _common_ground(match, [all_routes[number] for number in rivals])

        needs = [(source, True) for number in rivals for source in undecided[number]]
        readers = {"": self._route_reader([indexes[0], *rivals], [source for source, _ in needs])}
        for each, now, later in () if unlimited else self._open(holding, undecided, tier, terms):
            needs += [(source, not each.limit.shadow) for source in now]
            readers[each.name] = _reader([*now, *later, *each.limit.per], each.limit.shadow)
        readers = {name: reader for name, reader in readers.items() if reader.sources}
        priority = self._priorities.get(match.upstream, [])
        met = {tier, *set.intersection(*holding)}  # a priority grants, so it needs every reading
        rank = next((at for at, each in enumerate(priority) if each in met), len(priority))
        better = frozenset(each for each in priority[:rank] if isinstance(each, int))
        needs += [(source, True) for source in _waited_for(better, undecided)]
        reading = [strict for source, strict in needs if source.kind in BODY_KINDS]
        reading += [not limit.shadow for limit in limits.limits if limit.reads_body]
        # A report refuses nothing, so it waits for a body only as a shadow limit does.
        reading += [False for at, _ in limits.breakdowns if limits.limits[at].reports_body]
        sticky = match.sticky and self._settings.upstreams[match.upstream].sticky
        reading += [True] if sticky and sticky.kind in BODY_KINDS else []
        reads_usage = bool(self._usage & holding[0])
        return replace(
            match,
            passed=passed,
            exempt=exempt,
            diverges=diverges and not rivals,
            rank=rank,
            has_priority=rank < len(priority),
            reads_usage=reads_usage,
            # The query comes first, since it may settle the matter with the body unread.
            next_test=max(needs, key=lambda need: (need[0].kind == "query", need[1]), default=None),
            readers=readers,
            untested=bool(needs or readers),
            reads_body=bool(reading),
            shadows_only=not any(reading),
            plain=match.max_body is None
            and not (match.error or reads_usage or match.confined or diverges or needs or reading)
            and not (match.requires_key and tier == ANONYMOUS),
        )

    def _route_reader(self, indexes: list[int], tested: list[Source]) -> BodyReader:
        routes, upstreams = self._settings.routes, self._settings.upstreams
        chosen = (upstreams.get(routes[i].upstream or "") for i in indexes if i < len(routes))
        return _reader([*tested, *(each.sticky for each in chosen if each and each.sticky)])

    def _routed(self, index: int, routes: list[Route], limits: LimitSet) -> RouteMatch:
        """`index` is the usual reading's route. `routes` has the other readings' too."""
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
            sticky=sticky_extractor(sticky, settings.keys.places, _paths([route]), settings.geo)
            if sticky
            else None,
            max_body=min((r.max_body for r in routes if r.max_body is not None), default=None),
        )

    def _open(
        self, holding: Holding, undecided: _Undecided, tier: str, terms: Terms
    ) -> Iterator[tuple[_LimitConditions, list[Source], list[Source]]]:
        """The limits that apply or may, each with the sources to test now, and perhaps later."""
        held = set().union(*holding)
        for each in self._limits_at(held | undecided.keys()):
            if self._why_not(each.name, [{*holding[0], *each.match}, *holding[1:]], tier, terms):
                continue
            details = each.unless.union(*(numbers for numbers, _ in each.costs))
            now, later = (details, NONE) if each.match & held else (each.match, details)
            yield each, _waited_for(now, undecided), _waited_for(later, undecided)

    def _limits_at(self, conditions: set[int]) -> Iterable[_LimitConditions]:
        """Those that these conditions match, in the order of the file."""
        found = (self._limit_at[number] for number in sorted(self._limit_at.keys() & conditions))
        return {each.name: each for each in found}.values()

    def _why_not(self, name: str, holding: Holding, tier: str, terms: Terms) -> str:
        """What restricts needs any reading of the request; what exempts needs them all."""
        each = self._limits[name]
        if not any(each.match & reading for reading in holding):
            return "match"
        if all(each.unless & reading for reading in holding):
            return "unless"
        return "" if self._counts(name, tier, terms) else "tiers"

    def _costs(self, holding: Holding, tier: str, terms: Terms) -> _Costs:
        return tuple(
            (each.name, max(_cost(each, reading) for reading in holding))
            for each in self._limits_at(set().union(*holding))
            if not self._why_not(each.name, holding, tier, terms)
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
                self._parts.get(name),
            )
            for name, cost in costs
        ]
        return LimitSet(met, tier, self._settings.responses.fields)

    def _rule(self, key: tuple[str, str, Terms]) -> Rule:
        name, tier, terms = key
        numbers = self.numbers(name, tier, terms)
        limit = self._settings.limits[name]
        rule = limit.rule(name, numbers, terms.billing_day, tier, terms.verified)
        return replace(rule, granted=dict(terms.granted).get(name, 0)) if terms.granted else rule


def _with(passed: Passed, tests: Tests, possible: Tests = NONE) -> Passed:
    usual, others, common = passed
    if possible:
        others = others.union([reading | possible for reading in (usual, *others)])
    return usual, others, common | tests


def _waited_for(conditions: frozenset[int], undecided: _Undecided) -> list[Source]:
    return [source for number in undecided.keys() & conditions for source in undecided[number]]


def _reader(sources: list[Source], shadow: bool = False) -> BodyReader:
    return BodyReader(frozenset(each for each in sources if each.kind in BODY_KINDS), shadow)


def _sources(readers: Iterable[BodyReader]) -> set[Source]:
    return {source for each in readers for source in each.sources}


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

"""The file's routes and limits, compiled: where a request goes, and which limits it meets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gateway.config.advice import named_tiers
from gateway.config.limits import ANONYMOUS, DEFAULT_TIER, Condition, Limit
from gateway.config.loading import Config
from gateway.http.errors import BODY_TOO_LARGE, ErrorReply
from gateway.identity.caller import Caller, Client
from gateway.limiter.conditions import Matcher, Passed
from gateway.limiter.limit_set import NO_LIMITS, LimitSet, MetLimit
from gateway.limiter.paths import has_dot_segment
from gateway.limiter.sources import extractor
from policies.cache import BoundedCache
from policies.model import SECOND, Charge, Rule

FORBIDDEN = ErrorReply(403, "forbidden", "requests to this path are not allowed")
NO_ROUTE = ErrorReply(404, "no_route", "no route matches this request")
KEY_REQUIRED = ErrorReply(401, "key_required", "this path needs a valid key")
KEY_UNCHECKED = ErrorReply(503, "store_unavailable", "the key cannot be checked just now", SECOND)
BAD_PREFIX = ErrorReply(
    400, "bad_request", "send the path plainly, without escapes or dot segments"
)
REPEATED_HEADER = ErrorReply(400, "bad_request", "a header that a limit counts by is repeated")

_Costs = tuple[tuple[str, int], ...]  # each limit's name, and what the request costs there


class _LimitConditions(NamedTuple):
    """A limit, with its conditions' numbers."""

    name: str
    limit: Limit
    match: frozenset[int]
    unless: frozenset[int]
    costs: list[tuple[frozenset[int], int]]


@dataclass(frozen=True, slots=True)
class RouteMatch:
    """All that follows from which conditions hold, and from the client's tier."""

    limits: LimitSet
    index: int | None = None
    upstream: str = ""
    error: ErrorReply | None = None
    exempt: bool = False
    reads_usage: bool = False
    requires_key: bool = False
    strip_prefix: str = ""
    max_body: int | None = None
    plain: bool = False  # nothing more about the request needs looking at


NO_MATCH = RouteMatch(NO_LIMITS)


class Router:
    def __init__(self, config: Config) -> None:
        self._settings = settings = config.settings
        self._matcher = matcher = Matcher()
        # Routes come first, so that a route's index is its condition's number.
        matcher.add(settings.routes)
        usage_path = settings.server.usage_path
        self._usage = matcher.add(
            [Condition(methods=["GET"], path=[usage_path])] if usage_path else []
        )
        self._limits = [
            _LimitConditions(
                name,
                limit,
                matcher.add(limit.match or [Condition()]),
                matcher.add(limit.unless),
                [(matcher.add([entry]), entry.cost) for entry in limit.costs],
            )
            for name, limit in settings.limits.items()
        ]
        self._limit_at = {number: each for each in self._limits for number in each.match}
        self.extractors = {
            name: extractor(limit.per, settings.keys.places)
            for name, limit in settings.limits.items()
        }
        # Tiers from tokens and lookups are outside text: those that we do not know share one name.
        self._tiers = {tier: tier for tier in (*named_tiers(config), *config.tiers)}
        size = 4096 + 8 * len(matcher.conditions)
        self._matches = BoundedCache(size, self._compile)
        self._limit_sets = BoundedCache(size, self._bundle)
        self._rules = BoundedCache(size, self._rule)

    def route(self, caller: Caller) -> tuple[RouteMatch, LimitSet]:
        """Sets the caller's error, if there is one. The limits are those that it really meets."""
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
        if not match.reads_usage:
            caller.error = caller.error or match.error or next(_errors(caller, match), None)
        if caller.error or preflight or match.reads_usage:
            return match, limits.per_address
        return match, limits

    def _match(self, caller: Caller, method: str) -> RouteMatch:
        passed = self._matcher.passed(caller, method)
        if client := caller.client:
            tier = self._tiers.get(client.tier, DEFAULT_TIER)
            return self._matches[passed, tier, client.billing_day]
        return self._matches[passed, ANONYMOUS, 1]

    def address_limits(self, caller: Caller) -> LimitSet:
        """The limits per `ip` alone that a stranger would meet here, were no route exempt."""
        costs = self._costs(*self._holding(caller), ANONYMOUS)
        return self._limit_sets[costs, ANONYMOUS, 1].per_address

    def allowances(self, client: Client | None, names: list[str]) -> LimitSet:
        """The named limits as they apply to a client, whatever the request."""
        tier = self._tiers.get(client.tier, DEFAULT_TIER) if client else ANONYMOUS
        limits = self._settings.limits
        costs = tuple((name, limits[name].cost) for name in names if limits[name].numbers(tier))
        return self._limit_sets[costs, tier, client.billing_day if client else 1]

    def reasons(self, caller: Caller) -> dict[str, str]:
        """For each limit, the part of its settings that keeps it off this request, if any does."""
        tier = self._match(caller, caller.request.method).limits.tier
        holding = self._holding(caller)
        return {each.name: _why_not(each, *holding, tier) for each in self._limits}

    def _holding(self, caller: Caller) -> tuple[set[int], set[int]]:
        return self._matcher.holding(self._matcher.passed(caller, caller.request.method))

    def _compile(self, key: tuple[Passed, str, int]) -> RouteMatch:
        passed, tier, billing_day = key
        as_sent, normalised = self._matcher.holding(passed)
        all_routes = self._settings.routes
        indexes = [
            min((number for number in reading if number < len(all_routes)), default=None)
            for reading in (normalised, as_sent)
        ]
        routes = [all_routes[index] for index in indexes if index is not None]
        route = routes[0] if indexes[0] is not None else None
        exempt = len(routes) == 2 and all(each.exempt for each in routes)
        costs = () if exempt else self._costs(as_sent, normalised, tier)
        limits = self._limit_sets[costs, tier, billing_day]
        error = FORBIDDEN if any(each.deny for each in routes) else None if route else NO_ROUTE
        reads_usage = bool(self._usage & normalised)
        requires_key = any(each.require_key for each in routes)
        strip_prefix = (route.strip_prefix or "").rstrip("/") if route else ""
        max_body = min((r.max_body for r in routes if r.max_body is not None), default=None)
        return RouteMatch(
            limits=limits,
            index=indexes[0],
            upstream=route.upstream or "" if route else "",
            error=error,
            exempt=exempt,
            reads_usage=reads_usage,
            requires_key=requires_key,
            strip_prefix=strip_prefix,
            max_body=max_body,
            plain=max_body is None
            and not (error or reads_usage or strip_prefix or limits.subject_headers)
            and not (requires_key and tier == ANONYMOUS),
        )

    def _costs(self, as_sent: set[int], normalised: set[int], tier: str) -> _Costs:
        # Numbers follow the order of the file.
        numbers = sorted(self._limit_at.keys() & (as_sent | normalised))
        matched = {self._limit_at[number].name: self._limit_at[number] for number in numbers}
        return tuple(
            (name, max(_cost(each, as_sent), _cost(each, normalised)))
            for name, each in matched.items()
            if not _why_not(each, as_sent, normalised, tier)
        )

    def _bundle(self, key: tuple[_Costs, str, int]) -> LimitSet:
        costs, tier, billing_day = key
        met = [
            MetLimit(
                self._settings.limits[name],
                self.extractors[name],
                Charge(self._rules[name, tier, billing_day], cost),
            )
            for name, cost in costs
        ]
        return LimitSet(met, tier)

    def _rule(self, key: tuple[str, str, int]) -> Rule:
        name, tier, billing_day = key
        limit = self._settings.limits[name]
        numbers = limit.numbers(tier)
        assert numbers
        return limit.rule(name, numbers, billing_day)


def _errors(caller: Caller, match: RouteMatch) -> Iterator[ErrorReply]:
    request = caller.request
    if match.requires_key and not caller.client and not request.is_preflight:
        yield KEY_UNCHECKED if caller.key_unchecked else KEY_REQUIRED
    if prefix := match.strip_prefix:
        path = request.path
        inside = path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/")
        if not inside or (("." in path or "%" in path) and has_dot_segment(path)):
            yield BAD_PREFIX
    if match.max_body is not None and (request.body_length or 0) > match.max_body:
        yield BODY_TOO_LARGE
    # The origin might believe another line than the one that we count.
    if any(len(request.headers.getall(name, ())) > 1 for name in match.limits.subject_headers):
        yield REPEATED_HEADER


def _why_not(each: _LimitConditions, as_sent: set[int], normalised: set[int], tier: str) -> str:
    """What restricts needs either reading of the path; what exempts needs both."""
    if not (each.match & as_sent or each.match & normalised):
        return "match"
    if each.unless & as_sent and each.unless & normalised:
        return "unless"
    return "" if each.limit.numbers(tier) else "tiers"


def _cost(each: _LimitConditions, holding: set[int]) -> int:
    return max((cost for numbers, cost in each.costs if numbers & holding), default=each.limit.cost)

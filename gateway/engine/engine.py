"""The file, compiled: who a request is from, where it goes, and which limits it meets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gateway.config.advice import named_tiers
from gateway.config.limits import ANONYMOUS, DEFAULT_TIER, Condition, Limit
from gateway.config.loading import Config
from gateway.engine.addresses import Networks, behind_proxies, without_port
from gateway.engine.keyring import Keyring
from gateway.engine.matching import Matcher
from gateway.engine.paths import has_dot_segment
from gateway.engine.proxy_warning import ProxyWarning
from gateway.engine.terms import Terms
from gateway.engine.visit import Client, Objection, Visit
from gateway.memo import Memo
from policies.model import SECOND, Charge, Rule

FORBIDDEN = Objection(403, "forbidden", "this path is closed")
NO_ROUTE = Objection(404, "no_route", "no route matches this request")
KEY_REQUIRED = Objection(401, "key_required", "this path needs a valid key")
KEY_UNCHECKED = Objection(503, "store_unavailable", "the key cannot be checked just now", SECOND)
TOO_LARGE = Objection(413, "body_too_large", "the body is larger than this path takes")
BAD_PREFIX = Objection(400, "bad_request", "send the path plainly, without escapes or dot segments")
REPEATED_HEADER = Objection(400, "bad_request", "a header that a limit counts by is repeated")


class _Matched(NamedTuple):
    """A limit, with its conditions' bits."""

    name: str
    limit: Limit
    match: int
    unless: int
    costs: list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Policy:
    """All that follows from which conditions hold, and from the client's tier."""

    terms: Terms
    route: int | None
    upstream: str
    objection: Objection | None
    exempt: bool
    reads_usage: bool
    requires_key: bool
    strip_prefix: str
    max_body: int | None
    plain: bool  # nothing more about the request needs looking at


class Engine:
    def __init__(self, config: Config, previous: "Engine | None" = None) -> None:
        self.config = config
        self.settings = settings = config.settings
        self.keyring: Keyring = Keyring(config, previous.keyring if previous else None)
        self.trusted = Networks(settings.server.trusted_proxies)
        self._address_header = settings.server.client_ip_header
        self._rfc7239 = self._address_header.lower() == "forwarded"
        self._always_has_port = self._address_header.lower() == "cloudfront-viewer-address"
        self._proxy_warning: ProxyWarning = previous._proxy_warning if previous else ProxyWarning()

        self.matcher = matcher = Matcher()
        self._routes = [matcher.add([route]) for route in settings.routes]
        usage_path = settings.server.usage_path
        self._usage = matcher.add(
            [Condition(methods=["GET"], path=[usage_path])] if usage_path else []
        )
        self._limits = [
            _Matched(
                name,
                limit,
                matcher.add(limit.match or [Condition()]),
                matcher.add(limit.unless),
                [(matcher.add([entry]), entry.cost) for entry in limit.costs],
            )
            for name, limit in settings.limits.items()
        ]
        # Tiers from tokens and lookups are outside text: those that we do not know share one name.
        self._tiers = {tier: tier for tier in (*named_tiers(config), *config.tiers)}
        self._policies = Memo(self._compile)
        self._rules = Memo(self._rule)
        self._terms = Memo(self._bundle)

    def identify(self, visit: Visit, trusted: bool) -> None:
        """Set the visit's address and client. `trusted` says if its peer is our proxy."""
        if self._address_header in visit.headers:
            if trusted:
                lines = visit.headers.getall(self._address_header)
                if self._always_has_port:
                    lines = [without_port(line) for line in lines]
                visit.address = behind_proxies(visit.address, lines, self._rfc7239, self.trusted)
                is_first = visit.address.text in lines[0].partition(",")[0]
                if not is_first and visit.address not in self.trusted:  # it may be a further proxy
                    self._proxy_warning.header_ignored(visit.address)
            else:
                self._proxy_warning.header_ignored(visit.address)
        self.keyring.identify(visit)

    def policy(self, visit: Visit, method: str) -> Policy:
        as_sent, normalised = self.matcher.match(visit, method)
        if client := visit.client:
            tier = self._tiers.get(client.tier, DEFAULT_TIER)
            return self._policies[as_sent, normalised, tier, client.billing_day]
        return self._policies[as_sent, normalised, ANONYMOUS, 1]

    def route(self, visit: Visit) -> tuple[Policy, Terms]:
        """Sets the visit's objection, if there is one. The terms are those that it really meets."""
        policy = self.policy(visit, visit.method)
        if policy.plain and visit.method != "OPTIONS" and not visit.objection:
            return policy, policy.terms
        terms, preflight = policy.terms, visit.is_preflight
        if preflight:
            # It goes where the request that it asks about would, unless it has a route of its own.
            asked = self.policy(visit, visit.headers["Access-Control-Request-Method"])
            if policy.route is None or asked.reads_usage:
                policy = asked
        if not policy.reads_usage:
            visit.objection = visit.objection or policy.objection
            visit.objection = visit.objection or next(self._object(visit, policy, preflight), None)
        if visit.objection or preflight or policy.reads_usage:
            return policy, terms.per_address
        return policy, terms

    def _object(self, visit: Visit, policy: Policy, preflight: bool) -> Iterator[Objection]:
        if policy.requires_key and not visit.client and not preflight:
            yield KEY_UNCHECKED if visit.key_unchecked else KEY_REQUIRED
        if prefix := policy.strip_prefix:
            path = visit.path
            inside = path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/")
            if not inside or (("." in path or "%" in path) and has_dot_segment(path)):
                yield BAD_PREFIX
        if policy.max_body is not None:
            declared = visit.headers.get("Content-Length", "").lstrip("0")[:20]
            if declared.isdecimal() and int(declared) > policy.max_body:
                yield TOO_LARGE
        # The origin might believe another line than the one that we count.
        if any(len(visit.headers.getall(name, ())) > 1 for name in policy.terms.subject_headers):
            yield REPEATED_HEADER

    def address_terms(self, visit: Visit) -> Terms:
        """The limits per `ip` alone that a stranger would meet here, were no route exempt."""
        costs = self._costs(*self.matcher.match(visit, visit.method), ANONYMOUS)
        return self._terms[costs, ANONYMOUS, 1].per_address

    def allowances(self, client: Client | None, names: list[str]) -> Terms:
        """The named limits as they apply to a client, whatever the request."""
        tier = self._tiers.get(client.tier, DEFAULT_TIER) if client else ANONYMOUS
        limits = self.settings.limits
        costs = tuple((name, limits[name].cost) for name in names if limits[name].numbers(tier))
        return self._terms[costs, tier, client.billing_day if client else 1]

    def reasons(self, visit: Visit) -> dict[str, str]:
        """For each limit, the part of its settings that keeps it off this visit, if any does."""
        readings = self.matcher.match(visit, visit.method)
        tier = self.policy(visit, visit.method).terms.tier
        return {each.name: _escape(each, *readings, tier) for each in self._limits}

    def _compile(self, key: tuple[int, int, str, int]) -> Policy:
        as_sent, normalised, tier, billing_day = key
        indexes = [
            next((index for index, bit in enumerate(self._routes) if bit & reading), None)
            for reading in (normalised, as_sent)
        ]
        routes = [self.settings.routes[index] for index in indexes if index is not None]
        route = routes[0] if indexes[0] is not None else None
        exempt = len(routes) == 2 and all(each.exempt for each in routes)
        costs = () if exempt else self._costs(as_sent, normalised, tier)
        terms = self._terms[costs, tier, billing_day]
        objection = FORBIDDEN if any(each.deny for each in routes) else None if route else NO_ROUTE
        reads_usage = bool(self._usage & normalised)
        requires_key = any(each.require_key for each in routes)
        strip_prefix = (route.strip_prefix or "").rstrip("/") if route else ""
        max_body = min((r.max_body for r in routes if r.max_body is not None), default=None)
        return Policy(
            terms=terms,
            route=indexes[0],
            upstream=route.upstream or "" if route else "",
            objection=objection,
            exempt=exempt,
            reads_usage=reads_usage,
            requires_key=requires_key,
            strip_prefix=strip_prefix,
            max_body=max_body,
            plain=max_body is None
            and not (objection or reads_usage or strip_prefix or terms.subject_headers)
            and not (requires_key and tier == ANONYMOUS),
        )

    def _costs(self, as_sent: int, normalised: int, tier: str) -> tuple[tuple[str, int], ...]:
        return tuple(
            (each.name, max(_cost(each, as_sent), _cost(each, normalised)))
            for each in self._limits
            if not _escape(each, as_sent, normalised, tier)
        )

    def _bundle(self, key: tuple[tuple[tuple[str, int], ...], str, int]) -> Terms:
        costs, tier, billing_day = key
        met = [
            (self.settings.limits[name], Charge(self._rules[name, tier, billing_day], cost))
            for name, cost in costs
        ]
        return Terms(met, tier, self.settings.keys.places)

    def _rule(self, key: tuple[str, str, int]) -> Rule:
        name, tier, billing_day = key
        limit = self.settings.limits[name]
        numbers = limit.numbers(tier)
        assert numbers
        return limit.rule(name, numbers, billing_day)


def _escape(matched: _Matched, as_sent: int, normalised: int, tier: str) -> str:
    """What restricts needs either reading of the path; what exempts needs both."""
    if not matched.match & (as_sent | normalised):
        return "match"
    if matched.unless & as_sent and matched.unless & normalised:
        return "unless"
    return "" if matched.limit.numbers(tier) else "tiers"


def _cost(matched: _Matched, reading: int) -> int:
    return max((cost for bit, cost in matched.costs if bit & reading), default=matched.limit.cost)

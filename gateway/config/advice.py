"""Things that are valid, and probably not what was meant."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from gateway.config.conditions import Condition
from gateway.config.keys import Keys
from gateway.config.limits import ANONYMOUS, DEFAULT_TIER, Limit
from gateway.config.loading import Config
from gateway.config.prices import shadowed
from gateway.config.schema import Route
from gateway.config.sources import CLIENT, IP, LLM, Source
from gateway.config.upstreams import Upstream
from gateway.config.values import is_gateway_header, suggest

_NOT_PATH = Condition.model_fields.keys() - {"path"}
_LONG_LOG = 20_000


def named_tiers(config: Config) -> set[str]:
    settings = config.settings
    queues = [upstream.queue for upstream in settings.upstreams.values() if upstream.queue]
    return set().union(
        *(limit.tiers for limit in settings.limits.values()),
        *(condition.tier or () for condition in settings.conditions),
        *(queue.tiers for queue in queues),
    )


def warnings(config: Config) -> Iterator[str]:
    settings = config.settings
    named = named_tiers(config)
    for tier in sorted(config.tiers - named - {DEFAULT_TIER, ANONYMOUS}):
        yield f'no limit names tier "{tier}"; {suggest(tier, named)}its clients get the defaults'
    for tier in sorted((named | {DEFAULT_TIER}) - {ANONYMOUS}):
        yield from _capped_by_address(settings.limits, tier)
        yield from _named_only_once(settings.limits, tier)
    for name, limit in settings.limits.items():
        most = max(numbers.capacity for numbers in (limit, *limit.tiers.values()) if numbers)
        if limit.algorithm == "sliding_log" and most // (limit.cost or 1) > _LONG_LOG:
            yield (
                f"limit {name} may log over {_LONG_LOG:,} requests for one subject, and each takes"
                ' memory; use "sliding_window" with slices'
            )
        if limit.cost_from == LLM and limit.in_dollars and not settings.prices:
            yield f'limit {name} is in dollars, and no model has a price; add [prices."MODEL"]'
    for tier in sorted(named - config.tiers - {ANONYMOUS, DEFAULT_TIER}):
        if hint := suggest(tier, {ANONYMOUS} - named):
            yield f'no listed client has tier "{tier}"; {hint}'.strip()
    yield from _unknown_names(config)
    if not settings.events:
        for name in (name for name, limit in settings.limits.items() if limit.notify_at):
            yield f"limit {name} has notify_at, which without [events] only writes to the log"
    yield from shadowed(settings.prices)
    yield from _unused_routes(settings.routes)
    has_proxies = settings.server.trusted_proxies or settings.decide
    if settings.server.given("client_ip_header") and not has_proxies:
        yield "client_ip_header is read only from trusted_proxies, and there are none"
    if Source("header", "authorization") in settings.keys.places and config.by_key:
        yield 'header:Authorization takes "Bearer " as part of the key; did you mean "bearer"?'
    for name in sorted(filter(is_gateway_header, settings.counted_headers)):
        yield (
            f"header:{name} is whatever the caller sends, since the gateway adds its own only"
            ' when it forwards; did you mean per = "client"?'
        )
    if config.by_name and not (config.by_key or _names_unlisted_keys(settings.keys)):
        yield "no listed client has keys, and neither keys.jwt nor keys.lookup could name one"
    for name, upstream in settings.upstreams.items():
        if _may_reject_clients_host(upstream):
            yield (
                f"upstream {name} is https and gets the client's Host, which a hosted service"
                " refuses; set preserve_host = false, or to true if it expects that Host"
            )
    for name in sorted(settings.upstreams.keys() - {route.upstream for route in settings.routes}):
        yield f"no route leads to upstream {name}"


def _may_reject_clients_host(upstream: Upstream) -> bool:
    secure = (upstream.for_server(url) for url in upstream.url if url.tls)
    unset = any("host" not in map(str.lower, each.set_headers) for each in secure)
    return unset and not upstream.given("preserve_host")


def _unknown_names(config: Config) -> Iterator[str]:
    """Tiers and clients that a condition or a queue names, but that no request can have."""
    settings, keys = config.settings, config.settings.keys
    tiers = {tier for each in settings.conditions for tier in each.tier or ()}
    tiers.update(*(each.queue.tiers for each in settings.upstreams.values() if each.queue))
    known = {*config.tiers, ANONYMOUS, DEFAULT_TIER}
    if not (keys.lookup or (keys.jwt and keys.jwt.tier_claim)):
        for tier in sorted(tier for tier in tiers - known if "*" not in tier):
            hint = suggest(tier, known)
            yield f'no client can have tier "{tier}"; {hint}give it to one under [clients]'
    clients = {name for each in settings.conditions for name in each.client or ()}
    if not _names_unlisted_keys(keys):
        for name in sorted(n for n in clients if "*" not in n and not config.listed(n)):
            yield f'a condition names client "{name}", which is not listed under [clients]'


def _names_unlisted_keys(keys: Keys) -> bool:
    return bool(keys.jwt or keys.lookup or keys.unlisted == "accept")


def _unused_routes(routes: list[Route]) -> Iterator[str]:
    for index, later in enumerate(routes):
        for place, earlier in enumerate(routes[:index]):
            if _covers(earlier, later):
                yield f"routes[{index}] is never used: routes[{place}] matches first"
                break
    if all(route.deny or (route.exempt and not route.holds_always) for route in routes):
        yield "every other request gets a 404; to forward them, end with an empty [[routes]]"


def _covers(earlier: Route, later: Route) -> bool:
    if earlier.unless not in ([], later.unless):
        return False
    if any(getattr(earlier, name) not in (None, {}, getattr(later, name)) for name in _NOT_PATH):
        return False
    patterns = earlier.path or ["/**"]
    prefixes = tuple(pattern[:-2] for pattern in patterns if pattern.endswith("/**"))
    return all(
        path in patterns or f"{path}/".startswith(prefixes) for path in later.path or ["/**"]
    )


def _capped_by_address(limits: dict[str, Limit], tier: str) -> Iterator[str]:
    def requests_a_second(limit: Limit) -> float | None:
        numbers = limit.numbers(tier)
        varies = limit.cost_from or limit.count_status or limit.in_dollars
        if not numbers or not numbers.rate or limit.shadow or varies or not limit.cost:
            return None
        return numbers.rate.units / limit.cost / numbers.rate.period

    for cap_name, cap in limits.items():
        if cap.per != [IP] or cap.match or not (ceiling := requests_a_second(cap)):
            continue
        for name, limit in limits.items():
            if limit.per == [CLIENT] and (requests_a_second(limit) or 0) > ceiling:
                yield (
                    f"limit {name} gives tier {tier} {limit.numbers(tier)}, but {cap_name} allows"
                    f' one address only {cap}; raise it, or add tiers.{tier} = "unlimited" to it'
                )


def _named_only_once(limits: dict[str, Limit], tier: str) -> Iterator[str]:
    """A limit that names no plan at all is taken to be meant for every client alike."""
    naming = [name for name, limit in limits.items() if tier in limit.tiers]
    if len(naming) != 1 or tier == DEFAULT_TIER or not limits[naming[0]].per_client:
        return
    for name, limit in limits.items():
        has_plans = limit.tiers.keys() - {ANONYMOUS}
        if limit.per_client and has_plans and tier not in limit.tiers and may_meet(limit, tier):
            yield (
                f'only limit {naming[0]} names tier "{tier}", so under {name} its clients get the'
                f" default, {limit}; add tiers.{tier} to {name}, even if that is what you want"
            )


def may_meet(limit: Limit, tier: str) -> bool:
    """Whether the limit's conditions let it apply to any request of this tier."""

    def allows(condition: Condition) -> bool:
        return any(fnmatchcase(tier, pattern) for pattern in condition.tier or ["*"])

    excepted = any(allows(each) for each in limit.unless if each.model_fields_set == {"tier"})
    return any(map(allows, limit.match or [Condition()])) and not excepted

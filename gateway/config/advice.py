"""Things that are valid, and probably not what was meant."""

from collections.abc import Iterator

from gateway.config.limits import ANONYMOUS, DEFAULT_TIER, Limit
from gateway.config.loading import Config
from gateway.config.values import suggest


def named_tiers(config: Config) -> set[str]:
    return {tier for limit in config.settings.limits.values() for tier in limit.tiers}


def warnings(config: Config) -> Iterator[str]:
    settings = config.settings
    named = named_tiers(config)
    for tier in sorted(config.tiers - named - {DEFAULT_TIER, ANONYMOUS}):
        yield f'no limit names tier "{tier}"; {suggest(tier, named)}its clients get the defaults'
    for tier in sorted((named | {DEFAULT_TIER}) - {ANONYMOUS}):
        yield from _capped_by_address(settings.limits, tier)
    for index, route in enumerate(settings.routes[:-1]):
        if not route.given("methods", "host", "path", "ip", "headers"):
            yield f"routes[{index}] matches every request, so the routes after it are never used"
    for name in sorted(settings.upstreams.keys() - {route.upstream for route in settings.routes}):
        yield f"no route leads to upstream {name}"


def _capped_by_address(limits: dict[str, Limit], tier: str) -> Iterator[str]:
    def requests_a_second(limit: Limit) -> float | None:
        numbers = limit.numbers(tier)
        if not numbers or not numbers.rate or limit.shadow or limit.cost_from or not limit.cost:
            return None
        return numbers.rate.units / limit.cost / numbers.rate.period

    for cap_name, cap in limits.items():
        if cap.per != ["ip"] or cap.match or not (ceiling := requests_a_second(cap)):
            continue
        for name, limit in limits.items():
            if limit.per == ["client"] and (requests_a_second(limit) or 0) > ceiling:
                yield (
                    f"limit {name} gives tier {tier} {limit.numbers(tier)}, but {cap_name} allows"
                    f' one address only {cap}; raise it, or add tiers.{tier} = "unlimited" to it'
                )

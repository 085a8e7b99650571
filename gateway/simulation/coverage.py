"""Compares what the limits need to know of a request with what the logs record."""

from collections.abc import Iterable

from gateway.config.conditions import Condition
from gateway.config.limits import Limit
from gateway.config.schema import Route, Settings
from gateway.config.sources import KEY, Source
from gateway.simulation.formats import Entry


def headers_needed(settings: Settings) -> set[str]:
    needed = _tested_headers(settings.conditions) | _counted_headers(settings.sources)
    if settings.server.given("client_ip_header"):
        needed.add(settings.server.client_ip_header.lower())
    return needed


def _tested_headers(conditions: Iterable[Condition]) -> set[str]:
    return {name for condition in conditions for name in condition.tested_headers}


def _counted_headers(sources: Iterable[Source]) -> set[str]:
    in_headers = (source for source in sources if source.kind in ("header", "cookie"))
    return {source.name if source.kind == "header" else "cookie" for source in in_headers}


class Logged:
    """What the logs turn out to record."""

    def __init__(self) -> None:
        self._clients = self._hosts = self._queries = False
        self._headers: set[str] = set()

    def note(self, entry: Entry) -> None:
        if entry.client is None:  # the gateway's own log, which alone has clients, has no queries
            self._queries = True
        else:
            self._clients = True
        if entry.host:
            self._hosts = True
        if entry.headers:
            self._headers.update(entry.headers)

    def blind_spots(self, limit: Limit) -> list[str]:
        spots = {
            "in_flight is not replayed, so it refused nothing": limit.in_flight,
            "a log has no true costs, so each request was charged `cost` or 1": limit.cost_from,
        }
        own = [spot for spot, applies in spots.items() if applies]
        return own + self._lacking(limit.per, limit.conditions, bool(limit.tiers))

    def route_blind_spots(self, route: Route) -> list[str]:
        """Only of a route that changes who is refused."""
        return (
            self._lacking([], [route, *route.unless], False) if route.deny or route.exempt else []
        )

    def _lacking(self, per: list[Source], conditions: list[Condition], tiers: bool) -> list[str]:
        kinds = {source.kind for source in per}

        def tests(*fields: str) -> bool:
            return any(getattr(each, field) for each in conditions for field in fields)

        missing = ", ".join(
            sorted((_counted_headers(per) | _tested_headers(conditions)) - self._headers)
        )
        spots = {
            "the log names no clients, so all counted as anonymous addresses": (
                not self._clients
                and (kinds & {"client", "key"} or tiers or tests("tier", "client"))
            ),
            "a log has no keys or claims, so they counted as absent": (
                KEY in per or "claim" in kinds
            ),
            "a log has no cookies, so nobody counted as a visitor": any(
                each.visitor is not None for each in conditions
            ),
            "a log has no bodies, so their values counted as absent": (
                kinds & {"form", "json", "model"} or tests("body_tests")
            ),
            "the log has no queries, so their values counted as absent": (
                not self._queries and ("query" in kinds or tests("query"))
            ),
            "the log has no hosts, so the host counted as absent": (
                not self._hosts and ("host" in kinds or tests("host"))
            ),
            f"the log lacks the header {missing}, so it counted as absent": missing,
        }
        return [spot for spot, applies in spots.items() if applies]

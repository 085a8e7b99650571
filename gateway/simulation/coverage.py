"""Compares what the limits need to know of a request with what the logs record."""

from collections.abc import Iterable

from gateway.config.limits import Condition, Limit
from gateway.config.schema import Settings
from gateway.config.values import KEY
from gateway.simulation.formats import Entry


def headers_needed(settings: Settings) -> set[str]:
    needed = _tested_headers(settings.conditions).union(*map(_headers_of, settings.limits.values()))
    if settings.server.given("client_ip_header"):
        needed.add(settings.server.client_ip_header.lower())
    return needed


def _tested_headers(conditions: Iterable[Condition]) -> set[str]:
    return {name for condition in conditions for name in condition.tested_headers}


def _headers_of(limit: Limit) -> set[str]:
    counted = {source.name for source in limit.per if source.kind == "header"}
    counted |= {"cookie" for source in limit.per if source.kind == "cookie"}
    return counted | _tested_headers(limit.conditions)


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
        kinds = {source.kind for source in limit.per}

        def tests(*fields: str) -> bool:
            return any(getattr(each, field) for each in limit.conditions for field in fields)

        missing = ", ".join(sorted(_headers_of(limit) - self._headers))
        spots = {
            "in_flight is not replayed, so it refused nothing": limit.in_flight,
            "a log has no true costs, so each request was charged `cost` or 1": limit.cost_from,
            "the log names no clients, so all counted as anonymous addresses": (
                not self._clients and (limit.per_client or limit.tiers or tests("tier", "client"))
            ),
            "a log has no keys or claims, so they counted as absent": (
                KEY in limit.per or "claim" in kinds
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

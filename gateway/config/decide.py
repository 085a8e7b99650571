"""The shape of [decide], and what cannot work where only a request's head is seen."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from gateway.config.conditions import Condition
from gateway.config.endpoints import Listen
from gateway.config.limits import Limit
from gateway.config.section import Conflict, Section
from gateway.config.sources import BODY_KINDS

_UNSEEN = "[decide] never sees the {}, so this needs an upstream; add one, or remove this"
_NOT_FORWARDED = "[decide] forwards nothing, so this needs an upstream; add one, or remove this"


class Decide(Section):
    listen: Listen
    proxy: Literal["nginx", "caddy", "traefik", "envoy"]


def beyond_head(limit: Limit) -> dict[str, str]:
    """The limit's keys that need more than a head, each with what: "body" or "response"."""
    needs = {
        key: "response"
        for key in ("in_flight", "cost_from", "refund_status", "count_status")
        if getattr(limit, key)
    }
    if any(source.kind in BODY_KINDS for source in limit.per):
        needs["per"] = "body"
    for key in ("match", "unless", "costs"):
        if any(condition.body_tests for condition in getattr(limit, key) or ()):
            needs[key] = "body"
    return needs


def for_heads(limits: Mapping[str, Limit]) -> dict[str, Limit]:
    """The limits that [decide] applies, as it applies them."""
    return {name: _unrefunded(limit) for name, limit in limits.items() if _applies(limit)}


def _applies(limit: Limit) -> bool:
    return beyond_head(limit).keys() <= {"refund_status"}


def _unrefunded(limit: Limit) -> Limit:
    """[decide] records an allowed request as a 200, which must not earn it a refund."""
    if 200 not in limit.refund_status:
        return limit
    return limit.model_copy(update={"refund_status": limit.refund_status - {200}})


def conflicts_without_upstream(
    server: Section, routes: Sequence[Condition], limits: Mapping[str, Limit]
) -> Iterator[Conflict]:
    for key in server.given("tls", "usage_path", "proxy_protocol"):
        if getattr(server, key):
            yield ("server", key), _NOT_FORWARDED
    for index, route in enumerate(routes):
        if route.body_tests:
            key = "json" if route.json_body else "form" if route.form else "model"
            yield ("routes", index, key), _UNSEEN.format("body")
        elif route.tests_body:
            yield ("routes", index, "unless"), _UNSEEN.format("body")
        for key in route.given("max_body", "upstream", "strip_prefix"):
            if getattr(route, key) is not None:
                fix = _UNSEEN.format("body") if key == "max_body" else _NOT_FORWARDED
                yield ("routes", index, key), fix
    for name, limit in limits.items():
        for key, part in beyond_head(limit).items():
            yield ("limits", name, key), _UNSEEN.format(part)


def proxied_only(routes: Sequence[Condition], limits: Mapping[str, Limit]) -> Iterator[str]:
    """What `check` says of a file with both [decide] and an upstream."""
    reason = "applies only to proxied requests, since [decide] never sees the"
    for name, limit in limits.items():
        if not _applies(limit):
            parts = sorted(set(beyond_head(limit).values()))
            yield f"limit {name} {reason} {' or the '.join(parts)}"
        elif limit.refund_status:
            yield f"limit {name} is charged without refunds by [decide], which sees no response"
    for index, route in enumerate(routes):
        if route.tests_body:
            yield f"routes[{index}] {reason} body"
        elif route.given("max_body"):
            yield f"routes[{index}].max_body {reason} body"

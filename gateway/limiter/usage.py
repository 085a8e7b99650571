"""Reads and resets allowances, for a client itself or for the operator."""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.config import values
from gateway.config.limits import DEFAULT_TIER
from gateway.identity.caller import Caller, Client
from gateway.limiter.limit_set import LimitSet
from gateway.limiter.limiter import Limiter
from gateway.limiter.sources import address_subjects
from gateway.subjects import GLOBAL
from policies.model import SECOND, Charge, Plan
from policies.stores import LimitStore

Usage = dict[str, Any]


async def own_usage(limiter: Limiter, caller: Caller) -> Usage:
    reasons, limits, client = limiter.router.reasons(caller), limiter.settings.limits, caller.client
    names = [name for name in limits if not limits[name].shadow and reasons[name] != "unless"]
    met = limiter.router.allowances(client, names)
    return {
        "client": client.name if client else None,
        "tier": client.tier if client else met.tier,
        "limits": await _read(limiter.store, met, met.subjects(caller)),
    }


def find_client(limiter: Limiter, who: str) -> Client | None:
    """Lately seen by this process, or listed."""
    authenticator = limiter.authenticator
    for name in (who, *who.split("|")):
        listing = limiter.config.listed(name)
        if not (listing and listing[1]):  # a token or the lookup may have given its tier
            for provider in authenticator.providers:
                if seen := next((c for c in provider.known_clients() if c.name == name), None):
                    return authenticator.client(name, seen.tier)
        if listing:
            return authenticator.client(name)
    return None


async def usage_of(limiter: Limiter, who: str, client: Client | None) -> Usage:
    subjects = _subjects(limiter, who, client)
    is_address = not client and address_subjects(who)
    met = limiter.router.allowances(
        None if is_address else client or Client(who, DEFAULT_TIER), [*subjects]
    )
    limits = await _read_most_used(limiter.store, met, subjects)
    if who == GLOBAL and not client:  # it is rarely a header's value too
        counted_by = {name: limiter.settings.limits[name].per for name in limits}
        limits = {n: u for n, u in limits.items() if u["used"] or counted_by[n] == [values.GLOBAL]}
    used = any(limit["used"] for limit in limits.values())
    known = bool(client or is_address or who == GLOBAL or used)
    return {
        "who": who if known else None,  # a name that we do not know may be a key
        "known": known,
        "tier": client.tier if client else met.tier,
        "limits": limits,
    }


async def reset(limiter: Limiter, who: str, client: Client | None) -> None:
    """Under every tier's numbers, since a window's length may differ among them."""
    for name, subjects in _subjects(limiter, who, client).items():
        limit = limiter.settings.limits[name]
        rules = [limit.rule(name, numbers) for numbers in (limit, *limit.tiers.values()) if numbers]
        charges = list({rule.family: Charge(rule, 0) for rule in rules}.values())
        if not limit.in_flight:  # those requests are still in flight
            for subject in subjects:
                await limiter.store.reset(Plan(charges), (subject,) * len(charges))


def _subjects(limiter: Limiter, who: str, client: Client | None) -> dict[str, list[str]]:
    """For each limit that counts by what `who` could be, its subjects there."""
    extractors = limiter.router.extractors.items()
    return {name: found for name, each in extractors if (found := each.named(who, client))}


async def _read_most_used(
    store: LimitStore, met: LimitSet, subjects: dict[str, list[str]]
) -> dict[str, Usage]:
    """For each limit, the usage of whichever of its subjects has used the most."""
    choices = [subjects[rule.limit] for rule, _ in met.plan.charges]
    readings = [
        await _read(store, met, tuple(each[turn % len(each)] for each in choices))
        for turn in range(max(map(len, choices), default=1))
    ]
    return {
        name: max((reading[name] for reading in readings), key=lambda usage: usage["used"])
        for name in readings[0]
    }


async def _read(store: LimitStore, met: LimitSet, subjects: tuple[str, ...]) -> dict[str, Usage]:
    now = datetime.now(UTC)
    report = {}
    statuses = await store.peek(met.plan, subjects) if subjects else []
    for limit, (rule, _), status in zip(met.limits, met.plan.charges, statuses, strict=True):
        reset = status.reset
        if rule.calendar and not reset:  # an untouched quota still has a date
            epoch = int(now.timestamp() * SECOND)
            reset = rule.window_end(epoch) - epoch
        resets_at = now + timedelta(microseconds=reset + SECOND // 2)
        report[rule.limit] = {
            "policy": str(limit.numbers(met.tier)),
            "limit": rule.capacity,
            "used": rule.capacity - status.remaining,
            "remaining": status.remaining,
            "reset_seconds": math.ceil(reset / SECOND),
            "resets_at": resets_at.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "retry_after_seconds": math.ceil(status.wait / SECOND),
        } | ({"shadow": True} if rule.shadow else {})
    return report

"""Reads and resets allowances, for a client itself or for the operator."""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.config.limits import DEFAULT_TIER, Limit
from gateway.engine.addresses import parse_address
from gateway.engine.engine import Engine
from gateway.engine.subjects import GLOBAL, client_subject, header_subject
from gateway.engine.terms import Terms
from gateway.engine.visit import Client, Visit
from policies.model import SECOND, Charge, Plan
from policies.stores import Store

Usage = dict[str, Any]


async def own_usage(engine: Engine, store: Store, visit: Visit) -> Usage:
    reasons = engine.reasons(visit)
    limits = engine.settings.limits
    names = [name for name in limits if not limits[name].shadow and reasons[name] != "unless"]
    terms = engine.allowances(visit.client, names)
    return {
        "client": visit.client.name if visit.client else None,
        "tier": visit.client.tier if visit.client else terms.tier,
        "limits": await _read(store, terms, terms.subjects(visit)),
    }


def find_client(engine: Engine, who: str) -> Client | None:
    """Listed, or lately seen by this process."""
    for name in (who, *who.split("|")):
        if listing := engine.config.listed(name):
            return Client(*listing)
        for directory in engine.keyring.directories:
            if client := next((c for c in directory.known_clients() if c.name == name), None):
                return client
    return None


async def usage_of(engine: Engine, store: Store, who: str, client: Client | None) -> Usage:
    subjects = _subjects(engine, who, client)
    is_address = not client and _address_subject(who)
    terms = engine.allowances(
        None if is_address else client or Client(who, DEFAULT_TIER), [*subjects]
    )
    in_order = tuple(subjects[rule.limit] for rule, _ in terms.plan.charges)
    limits = await _read(store, terms, in_order)
    used = any(limit["used"] for limit in limits.values())
    known = bool(client or is_address or who == GLOBAL or used)
    return {
        "who": who if known else None,  # a name that we do not know may be a key
        "known": known,
        "tier": client.tier if client else terms.tier,
        "limits": limits,
    }


async def reset(engine: Engine, store: Store, who: str, client: Client | None) -> None:
    """Under every tier's numbers, since a window's length may differ among them."""
    for name, subject in _subjects(engine, who, client).items():
        limit = engine.settings.limits[name]
        rules = [limit.rule(name, numbers) for numbers in (limit, *limit.tiers.values()) if numbers]
        charges = list({rule.family: Charge(rule, 0) for rule in rules}.values())
        if not limit.in_flight:  # those requests are still in flight
            await store.reset(Plan(charges), (subject,) * len(charges))


def _address_subject(text: str) -> str | None:
    address = parse_address(text.removesuffix("/64"))
    return address.subject if address else None


def _subjects(engine: Engine, who: str, client: Client | None) -> dict[str, str]:
    """For each limit that counts by what `who` is, its subject there."""

    def part(per: str, text: str) -> str | None:
        if per == "global" or (text == GLOBAL and not client):
            return GLOBAL if per == text else None
        if per == "client" and client and text == client.name:
            return client.subject
        if (address := _address_subject(text)) or per == "ip":
            return address
        return client_subject(text) if per == "client" else header_subject(text)

    def subject(limit: Limit) -> str | None:
        texts = who.split("|") if len(limit.per) > 1 else [who]
        parts = [
            found for per, text in zip(limit.per, texts, strict=False) if (found := part(per, text))
        ]
        return "|".join(parts) if len(parts) == len(texts) == len(limit.per) else None

    limits = engine.settings.limits
    return {name: found for name, limit in limits.items() if (found := subject(limit))}


async def _read(store: Store, terms: Terms, subjects: tuple[str, ...]) -> dict[str, Usage]:
    now = datetime.now(UTC)
    report = {}
    standings = await store.peek(terms.plan, subjects) if subjects else []
    for limit, (rule, _), standing in zip(terms.limits, terms.plan.charges, standings, strict=True):
        reset = standing.reset
        if rule.calendar and not reset:  # an untouched quota still has a date
            epoch = int(now.timestamp() * SECOND)
            reset = rule.window_end(epoch) - epoch
        resets_at = now + timedelta(microseconds=reset + SECOND // 2)
        report[rule.limit] = {
            "policy": str(limit.numbers(terms.tier)),
            "limit": rule.capacity,
            "used": rule.capacity - standing.remaining,
            "remaining": standing.remaining,
            "reset_seconds": math.ceil(reset / SECOND),
            "resets_at": resets_at.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "retry_after_seconds": math.ceil(standing.wait / SECOND),
        } | ({"shadow": True} if rule.shadow else {})
    return report

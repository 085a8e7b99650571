"""Reads and resets allowances, for a client itself or for the operator."""

import math
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import Any

from gateway.config.limits import DEFAULT_TIER, Limit
from gateway.engine.addresses import parse_address
from gateway.engine.engine import Engine
from gateway.engine.subjects import GLOBAL, HASHED, client_subject, holds_secret
from gateway.engine.terms import Terms, subject_of_header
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
    """Lately seen by this process, or listed."""
    keyring = engine.keyring
    for name in (who, *who.split("|")):
        listing = engine.config.listed(name)
        if not (listing and listing[1]):  # a token or the lookup may have given its tier
            for directory in keyring.directories:
                if seen := next((c for c in directory.known_clients() if c.name == name), None):
                    return keyring.client(name, seen.tier)
        if listing:
            return keyring.client(name)
    return None


async def usage_of(engine: Engine, store: Store, who: str, client: Client | None) -> Usage:
    subjects = _subjects(engine, who, client)
    is_address = not client and _address_subject(who)
    terms = engine.allowances(
        None if is_address else client or Client(who, DEFAULT_TIER), [*subjects]
    )
    limits = await _read_most_used(store, terms, subjects)
    if who == GLOBAL and not client:  # it is rarely a header's value too
        counted_by = {name: engine.settings.limits[name].per for name in limits}
        limits = {n: u for n, u in limits.items() if u["used"] or counted_by[n] == [GLOBAL]}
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
    for name, subjects in _subjects(engine, who, client).items():
        limit = engine.settings.limits[name]
        rules = [limit.rule(name, numbers) for numbers in (limit, *limit.tiers.values()) if numbers]
        charges = list({rule.family: Charge(rule, 0) for rule in rules}.values())
        if not limit.in_flight:  # those requests are still in flight
            for subject in subjects:
                await store.reset(Plan(charges), (subject,) * len(charges))


def _address_subject(text: str) -> str | None:
    address = parse_address(text.removesuffix("/64"))
    return address.subject if address else None


def _subjects(engine: Engine, who: str, client: Client | None) -> dict[str, list[str]]:
    """For each limit, every subject that `top` would show as `who`.

    There may be several: a header's value or a client's name can look like an address.
    """
    key_places = engine.settings.keys.places

    def parts(per: str, text: str) -> list[str]:
        if per == GLOBAL:
            return [GLOBAL] if text == GLOBAL else []
        if per == "client" and client and text == client.name:
            return [client.subject]
        found = [address] if (address := _address_subject(text)) else []
        if per == "client":
            found.append(client_subject(text))
        elif per != "ip":
            header = per.removeprefix("header:")
            # A secret is named only by its hash, since a `who` that has usage is logged.
            if text.startswith(HASHED) or not holds_secret(header, key_places):
                found.append(subject_of_header(header, text, secret=False))
        return found

    def subjects(limit: Limit) -> list[str]:
        texts = who.split("|") if len(limit.per) > 1 else [who]
        if len(texts) != len(limit.per):
            return []
        return ["|".join(each) for each in product(*map(parts, limit.per, texts))]

    limits = engine.settings.limits
    return {name: found for name, limit in limits.items() if (found := subjects(limit))}


async def _read_most_used(
    store: Store, terms: Terms, subjects: dict[str, list[str]]
) -> dict[str, Usage]:
    """For each limit, the usage of whichever of its subjects has used the most."""
    choices = [subjects[rule.limit] for rule, _ in terms.plan.charges]
    readings = [
        await _read(store, terms, tuple(each[turn % len(each)] for each in choices))
        for turn in range(max(map(len, choices), default=1))
    ]
    return {
        name: max((reading[name] for reading in readings), key=lambda usage: usage["used"])
        for name in readings[0]
    }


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

"""Reads and resets the allowances of whoever an operator names, alike on every gateway."""

from typing import NamedTuple

from gateway.config import sources
from gateway.config.limits import DEFAULT_TIER
from gateway.identity.caller import Client
from gateway.limiter.limiter import Limiter
from gateway.limiter.usage import Usage, describe_most_used
from gateway.rules.extractor import address_subjects
from gateway.rules.limit_set import MetLimit
from gateway.rules.sources import parts_named
from gateway.subjects import GLOBAL, client_subject
from policies.model import Charge, LimitStatus, Plan
from policies.stores.ledger import Cursor

_AT_ONCE = 200


class Who(NamedTuple):
    name: str
    # Its keys and compound subjects. They cannot be worked out, so they are found in the store.
    found: frozenset[str] = frozenset()


async def find_client(limiter: Limiter, who: str) -> Client | None:
    """Listed, given a plan, or lately named by a token or the lookup on any gateway."""
    for name in dict.fromkeys((who, *who.split("|"), who.rpartition("/")[0] or who)):
        listing = limiter.config.listed(name)
        if not (listing and listing[1]) and (tier := await _given_tier(limiter, name)):
            return limiter.authenticator.client(name, tier)
        stored = limiter.changes.by_client.get(client_subject(name), ())
        if listing or any(change.kind == "plan" for change in stored):
            return limiter.authenticator.client(name)
    return None


async def client_named(limiter: Limiter, name: str) -> Client | None:
    """As `find_client`, but only by the client's own name, not a key's or a compound subject."""
    client = await find_client(limiter, name)
    return client if client and client.name == name else None


async def is_client(limiter: Limiter, name: str) -> bool:
    return await client_named(limiter, name) is not None


async def _given_tier(limiter: Limiter, name: str) -> str | None:
    providers, ledger = limiter.authenticator.providers, limiter.store.ledger
    if providers and ledger and (tier := (await ledger.accounts([client_subject(name)]))[0].tier):
        return tier
    seen = (client for provider in providers for client in provider.known_clients())
    return next((client.tier for client in seen if client.name == name), None)


async def _own_parts(limiter: Limiter, name: str) -> list[str]:
    """How the name may appear within a longer subject."""
    if await find_client(limiter, name):
        return [client_subject(name)]
    extractors = limiter.router.extractors.values()
    parts = {part for each in extractors for part in parts_named(each, name)}
    return sorted(parts.union(address_subjects(name) or [client_subject(name)]))


async def find_subjects(limiter: Limiter, name: str, cursor: Cursor) -> tuple[set[str], Cursor]:
    if not any(limit.has_many_subjects for limit in limiter.settings.limits.values()):
        return set(), None
    (own, *later), place = cursor or (await _own_parts(limiter, name), None)
    subjects, place = await limiter.store.find_subjects(own, place)
    remaining = later if place is None else [own, *later]

    def is_its(subject: str) -> bool:
        return any(part == own or part.startswith(f"{own}/") for part in subject.split("|"))

    return set(filter(is_its, subjects)) - {own}, (remaining, place) if remaining else None


def _subjects(limiter: Limiter, who: Who, client: Client | None) -> dict[str, list[str]]:
    """For each limit that counts by what `who` could be, its subjects there."""
    subjects = {}
    for name, limit in limiter.settings.limits.items():
        named = limiter.router.extractors[name].named(who.name, client)
        if limit.has_many_subjects:
            named += sorted(each for each in who.found if each.count("|") == len(limit.per) - 1)
            if client and client.name == who.name and limit.per_client and not named:
                named = [client.subject]  # which has no bucket here, and so reads as unused
        if named:
            subjects[name] = list(dict.fromkeys(named))
    return subjects


async def usage_of(limiter: Limiter, who: Who, not_covered: list[str] | None = None) -> Usage:
    """`not_covered` is an earlier answer's, to report on the same limits again."""
    client, limits = await find_client(limiter, who.name), limiter.settings.limits
    subjects = _subjects(limiter, who, client)
    is_address = not client and address_subjects(who.name)
    met = limiter.router.allowances(
        None if is_address else client or Client(who.name, DEFAULT_TIER, verified=False),
        [*subjects],
    )
    report = {m.rule.limit: await _read(limiter, m, subjects[m.rule.limit]) for m in met.met}
    used = any(each["used"] for each in report.values())
    known = bool(client or is_address or who.name == GLOBAL or used)

    def is_coincidence(name: str) -> bool:
        """A client's name, or "global", could be a header's value too, but rarely is."""
        if name in report and report[name]["used"]:
            return False
        if client:
            is_part = client.name != who.name  # one key, or a compound subject
            return not limits[name].per_client or (is_part and not limits[name].has_many_subjects)
        return who.name == GLOBAL and limits[name].per != [sources.GLOBAL]

    if not_covered is None:
        not_covered = [name for name in limits if name not in subjects or is_coincidence(name)]
    return {
        "who": who.name if known else None,  # a name that we do not know may be a key
        "known": known,
        "kind": "client" if client else "address" if is_address else "other",
        "client": client.name if client else None,
        "tier": client.tier if client else met.tier,
        "limits": {name: each for name, each in report.items() if name not in not_covered},
        "not_covered": not_covered,
    }


async def _read(limiter: Limiter, met: MetLimit, subjects: list[str]) -> Usage:
    """The usage of whichever of these subjects has used the most."""
    statuses: list[LimitStatus] = []
    for start in range(0, len(subjects), _AT_ONCE):
        some = tuple(subjects[start : start + _AT_ONCE])
        statuses += await limiter.store.peek(Plan([Charge(met.rule, met.cost)] * len(some)), some)
    return describe_most_used(met, subjects, statuses, met.limit.has_many_subjects)


async def reset(limiter: Limiter, who: Who, names: list[str]) -> None:
    """Under every tier's numbers and its own, since a window's length may differ among them."""
    client = await find_client(limiter, who.name)
    for name, subjects in _subjects(limiter, who, client).items():
        if name not in names:
            continue
        limit = limiter.settings.limits[name]
        rules = [limit.rule(name, numbers) for numbers in (limit, *limit.tiers.values())]
        rules += [met.rule for met in limiter.router.allowances(client, [name]).met]
        for rule in {rule.family: rule for rule in rules}.values():
            for start in range(0, len(subjects), _AT_ONCE):
                some = tuple(subjects[start : start + _AT_ONCE])
                await limiter.store.reset(Plan([Charge(rule, 0)] * len(some)), some)

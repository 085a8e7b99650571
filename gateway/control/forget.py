"""The steps that delete what is stored for one customer. Each is safe to repeat.

An `owner` is the subject of a client, or of a claim's value; see `owner_of`.
"""

import json
import re
from collections.abc import Collection
from typing import Literal
from urllib.parse import unquote

from gateway.config.keys import Keys
from gateway.config.limits import Limit
from gateway.control import breakdown, record
from gateway.control.actor import Actor
from gateway.control.change_list import BadChange, Shown
from gateway.control.names import named_client
from gateway.control.subject_usage import is_client
from gateway.events.sender import MAX_BACKLOG, open_outbox
from gateway.limiter.limiter import Limiter
from gateway.subjects import claim_subject, client_subject, display, value_subject
from policies.accounts import owner_of
from policies.changes.follower import Follower
from policies.forgotten import FileForgotten, Forgotten, RedisForgotten, name_hash
from policies.stores.fleet.store import FleetStore
from policies.stores.ledger import FOREVER, Cursor
from policies.stores.memory import MemoryStore
from policies.stores.subject_index import erase_buckets

Meaning = Literal["client", "claim", "both"]  # of the name that an operator gives

_FIRST_CLAIM = re.compile(r"[^:]+:claim:([^:,]+)")  # in a family


def _forgotten(limiter: Limiter) -> Forgotten:
    if isinstance(store := limiter.store, FleetStore):
        return RedisForgotten(store.client)
    return FileForgotten(limiter.settings.store.file)


async def owners_named(limiter: Limiter, who: str, meaning: Meaning | None) -> list[str]:
    """The subjects to erase: the client's, the same text as a claim's value, or both.

    User 42 and organisation 42 are different customers. So if a claim that does not name clients
    has usage under this value, the operator must give the `meaning`.
    """
    client = named_client(limiter, who)
    claims = {each.name for each in limiter.settings.sources if each.kind == "claim"}
    values = {value_subject(who), *(claim_subject(claim, who) for claim in claims)}
    if meaning:
        return {"client": [client], "claim": [*values], "both": [client, *values]}[meaning]
    naming, recorded = _claims_naming_clients(limiter.settings.keys), set[str]()
    for value in values:
        recorded |= await _claims_with_usage(limiter, value)
    if others := sorted(recorded - naming):
        raise BadChange(
            f"claim:{others[0]} has usage under this name, which may be another customer's; say"
            " what to erase with --as client, --as claim or --as both"
        )
    return [client, *{claim_subject(claim, who) for claim in naming & (claims | recorded)}]


def _claims_naming_clients(keys: Keys) -> set[str]:
    of_tokens = {keys.jwt.client_claim} if keys.jwt else set()
    return of_tokens | {"client"} if keys.lookup else of_tokens


async def _claims_with_usage(limiter: Limiter, value: str) -> set[str]:
    ledger = limiter.store.ledger
    entries = await ledger.entries_of(value, 0, FOREVER) if ledger else []
    found = (_FIRST_CLAIM.match(entry.family) for entry in entries)
    return {unquote(each[1]) for each in found if each}


async def preview(limiter: Limiter, who: str, meaning: Meaning | None) -> Shown:
    owners, rows = await owners_named(limiter, who, meaning), []
    for owner in owners:
        rows += await record.rows_not_final(limiter, owner)
    as_client = meaning != "claim"
    return {
        "client": display(client_subject(who)),
        "known": bool(rows) or (as_client and await is_client(limiter, who)),
        "listed": as_client and bool(limiter.config.listed(who)),
        "usage": [row.as_object() for row in rows],
    }


async def begin(limiter: Limiter, follower: Follower, actor: Actor, owner: str) -> None:
    """From here on, the store drops any of the owner's usage that has yet to reach it."""
    await _forgotten(limiter).add({name_hash(owner): limiter.changes.now()})
    await follower.catch_up()
    if own := limiter.changes.by_client.get(owner):
        await follower.edit({change.id: lambda _: None for change in own})
    actor.log("client_forgotten", {"hash": name_hash(owner)})


async def erase_history(limiter: Limiter, follower: Follower, owner: str) -> None:
    await follower.store.erase_history(owner)


async def erase_buckets_of(limiter: Limiter, owner: str, cursor: Cursor) -> tuple[None, Cursor]:
    store = limiter.store
    if isinstance(store, MemoryStore):
        limiter.state.subjects.drop(owner)
        return None, await store.erase(owner, cursor)
    assert isinstance(store, FleetStore)
    families = {
        limit.rule(name, numbers).family
        for name, limit in limiter.settings.limits.items()
        for numbers in (limit, *limit.tiers.values())
    }
    return None, await erase_buckets(store.client, owner, families) or None


async def erase_record(limiter: Limiter, owner: str) -> None:
    if ledger := limiter.store.ledger:
        await ledger.erase(owner)
    await breakdown.store_of(limiter).forget(owner)


async def erase_events(limiter: Limiter, owner: str, cursor: Cursor) -> tuple[None, Cursor]:
    """The outbox is searched, since it is nearly always empty."""
    limits = limiter.settings.limits
    outbox = open_outbox(limiter.store, limiter.settings.store.file)
    (topic, *later), place = cursor or (list(MAX_BACKLOG), None)
    bodies, place = await outbox.read(topic, place)
    events = {id: json.loads(body) for id, body in bodies.items()}
    ids = [id for id, e in events.items() if _is_own(e["subject"], owner, limits.get(e["limit"]))]
    if ids:
        await outbox.exchange(topic, ids, {}, 0)
    return None, ([topic, *later], place) if place else (later, None) if later else None


def _is_own(shown: str, owner: str, limit: Limit | None) -> bool:
    """An event has its subject as people know it, so only its limit says which part is a name."""
    name = display(owner)
    if not limit:
        return shown == name
    if owner.startswith("="):
        return limit.per_claim and shown.partition("|")[0] == name
    own = {"client": re.escape(name), "key": f"{re.escape(name)}/.*"}
    pattern = r"\|".join(own.get(source.kind, "[^|]*") for source in limit.per)
    return limit.per_client and bool(re.fullmatch(pattern, shown))


# For backups


async def read_hashes(limiter: Limiter, cursor: Cursor) -> tuple[dict[str, int], Cursor]:
    return await _forgotten(limiter).read(cursor)


async def add_hashes(limiter: Limiter, times: dict[str, int]) -> None:
    await _forgotten(limiter).add(times)


async def forgotten_since(limiter: Limiter, subjects: Collection[str], time: int) -> set[str]:
    """Those of the subjects whose owners were forgotten at that time or later."""
    clients = await _forgotten(limiter).since(set(map(owner_of, subjects)), time)
    return {subject for subject in subjects if owner_of(subject) in clients}


async def store_time(limiter: Limiter) -> int:
    return limiter.changes.now()

"""The steps that delete what is stored under a client's name. Each is safe to repeat."""

import json
import re
from collections.abc import Collection

from gateway.config.limits import Limit
from gateway.control import breakdown, record
from gateway.control.actor import Actor
from gateway.control.ban_actions import named_client
from gateway.control.change_list import Shown
from gateway.control.subject_usage import find_client
from gateway.events.sender import MAX_BACKLOG
from gateway.limiter.limiter import Limiter
from gateway.subjects import display
from policies.accounts import owner_of
from policies.changes.follower import Follower
from policies.forgotten import FileForgotten, Forgotten, RedisForgotten, name_hash
from policies.outbox.file import FileOutbox
from policies.outbox.redis import RedisOutbox
from policies.stores.fleet.store import FleetStore
from policies.stores.ledger import Cursor
from policies.stores.memory import MemoryStore
from policies.stores.subject_index import erase_buckets


def _forgotten(limiter: Limiter) -> Forgotten:
    if isinstance(store := limiter.store, FleetStore):
        return RedisForgotten(store.client)
    return FileForgotten(limiter.settings.store.file)


async def preview(limiter: Limiter, who: str) -> Shown:
    subject = named_client(limiter, who)
    name, rows = display(subject), await record.rows_not_final(limiter, subject)
    client = await find_client(limiter, name)
    return {
        "client": name,
        "known": bool(rows or (client and client.name == name)),
        "listed": bool(limiter.config.listed(name)),
        "usage": [row.as_object() for row in rows],
    }


async def begin(limiter: Limiter, follower: Follower, actor: Actor, who: str) -> str:
    """Returns its subject. From here on, the store turns away what was on its way there."""
    subject = named_client(limiter, who)
    await _forgotten(limiter).add({name_hash(subject): limiter.changes.now()})
    await follower.catch_up()
    if own := limiter.changes.by_client.get(subject):
        await follower.edit({change.id: lambda _: None for change in own})
    actor.log("client_forgotten", {"hash": name_hash(subject)})
    return subject


async def erase_history(limiter: Limiter, follower: Follower, client: str) -> None:
    await follower.store.erase_history(client)


async def erase_buckets_of(limiter: Limiter, client: str, cursor: Cursor) -> tuple[None, Cursor]:
    store = limiter.store
    if isinstance(store, MemoryStore):
        limiter.state.subjects.drop(client)
        return None, await store.erase(client, cursor)
    assert isinstance(store, FleetStore)
    families = {
        limit.rule(name, numbers).family
        for name, limit in limiter.settings.limits.items()
        for numbers in (limit, *limit.tiers.values())
    }
    return None, await erase_buckets(store.client, client, families) or None


async def erase_record(limiter: Limiter, client: str) -> None:
    if ledger := limiter.store.ledger:
        await ledger.erase(client)
    await breakdown.store_of(limiter).forget(client)


async def erase_events(limiter: Limiter, client: str, cursor: Cursor) -> tuple[None, Cursor]:
    """The outbox is searched, since it is nearly always empty."""
    store, name, limits = limiter.store, display(client), limiter.settings.limits
    file = limiter.settings.store.file
    outbox = RedisOutbox(store.client) if isinstance(store, FleetStore) else FileOutbox(file)
    (topic, *later), place = cursor or (list(MAX_BACKLOG), None)
    bodies, place = await outbox.read(topic, place)
    events = {id: json.loads(body) for id, body in bodies.items()}
    ids = [id for id, e in events.items() if _is_own(e["subject"], name, limits.get(e["limit"]))]
    if ids:
        await outbox.exchange(topic, ids, {}, 0)
    return None, ([topic, *later], place) if place else (later, None) if later else None


def _is_own(shown: str, name: str, limit: Limit | None) -> bool:
    """An event has its subject as people know it, so only its limit says which part is a name."""
    if not limit:
        return shown == name
    own = {"client": re.escape(name), "key": f"{re.escape(name)}/.*"}
    pattern = r"\|".join(own.get(source.kind, "[^|]*") for source in limit.per)
    return limit.per_client and bool(re.fullmatch(pattern, shown))


# For backups


async def read_hashes(limiter: Limiter, cursor: Cursor) -> tuple[dict[str, int], Cursor]:
    return await _forgotten(limiter).read(cursor)


async def add_hashes(limiter: Limiter, times: dict[str, int]) -> None:
    await _forgotten(limiter).add(times)


async def forgotten_since(limiter: Limiter, subjects: Collection[str], time: int) -> set[str]:
    """Those of the subjects whose clients have been."""
    clients = await _forgotten(limiter).since(set(map(owner_of, subjects)), time)
    return {subject for subject in subjects if owner_of(subject) in clients}


async def store_time(limiter: Limiter) -> int:
    return limiter.changes.now()

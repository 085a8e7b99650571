"""The clients that have been forgotten: a hash of each one's subject, and when that was.

Their usage from before that time is dropped, whether it arrives late or comes from a backup.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from sqlite3 import Connection
from typing import Protocol

from policies.stores.ledger import PAGE_SIZE, Cursor
from policies.stores.redis.client import RedisClient, Script
from policies.stores.sqlite import Tables, table_names

_SCHEMA = {
    "forgotten": "CREATE TABLE forgotten (hash TEXT PRIMARY KEY, at_us INTEGER) WITHOUT ROWID"
}
_ADD = Script("""
    for hash, time in pairs(cjson.decode(ARGV[1])) do
      if tonumber(time) > tonumber(redis.call('HGET', KEYS[1], hash) or 0) then
        redis.call('HSET', KEYS[1], hash, time)
      end
    end
""")


def name_hash(client: str) -> str:
    """Of the client's subject. SHA-1 is the only hash that Redis's scripts have."""
    return hashlib.sha1(client.encode(), usedforsecurity=False).hexdigest()


class Forgotten(Protocol):
    """Times by hash. Its calls raise StoreUnavailable."""

    async def add(self, times: Mapping[str, int]) -> None:
        """The later time stands."""

    async def read(self, cursor: Cursor) -> tuple[dict[str, int], Cursor]: ...

    async def since(self, clients: Collection[str], time: int) -> set[str]:
        """Those of these subjects that were forgotten at that time or later."""


def redis_key(client: RedisClient) -> str:
    return f"{client.namespace}forgotten:v1"


class RedisForgotten:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._key = redis_key(client)

    async def add(self, times: Mapping[str, int]) -> None:
        texts = {hash: str(time) for hash, time in times.items()}
        await self._client.run(_ADD, [self._key], json.dumps(texts))

    async def read(self, cursor: Cursor) -> tuple[dict[str, int], Cursor]:
        place, found = await self._client.command(
            "HSCAN", self._key, cursor or 0, "COUNT", PAGE_SIZE
        )
        pairs = zip(found[::2], found[1::2], strict=True)
        return {hash.decode(): int(time) for hash, time in pairs}, int(place) or None

    async def since(self, clients: Collection[str], time: int) -> set[str]:
        if not (asked := list(clients)):
            return set()
        times = await self._client.command("HMGET", self._key, *map(name_hash, asked))
        return {client for client, at in zip(asked, times, strict=True) if at and int(at) >= time}


class FileForgotten:
    def __init__(self, path: Path) -> None:
        self._tables = Tables(path, _SCHEMA)

    async def add(self, times: Mapping[str, int]) -> None:
        statement = """INSERT INTO forgotten SELECT key, value FROM json_each(?) WHERE true
            ON CONFLICT (hash) DO UPDATE SET at_us = max(at_us, excluded.at_us)"""
        await self._tables.write(lambda file: file.execute(statement, [json.dumps(times)]).rowcount)

    async def read(self, cursor: Cursor) -> tuple[dict[str, int], Cursor]:
        query = f"SELECT * FROM forgotten WHERE hash > ? ORDER BY hash LIMIT {PAGE_SIZE}"
        rows = await self._tables.if_present(
            lambda file: file.execute(query, [cursor or ""]).fetchall()
        )
        return dict(rows or ()), rows[-1][0] if rows and len(rows) == PAGE_SIZE else None

    async def since(self, clients: Collection[str], time: int) -> set[str]:
        return await self._tables.if_present(in_file, clients, time) or set()


def in_file(database: Connection, clients: Collection[str], time: int) -> set[str]:
    """`since`, within a transaction that has begun."""
    if "forgotten" not in table_names(database):
        return set()
    hashes = json.dumps({name_hash(client): client for client in clients})
    query = "SELECT value FROM json_each(?) CROSS JOIN forgotten ON hash = key WHERE at_us >= ?"
    return {client for (client,) in database.execute(query, [hashes, time])}

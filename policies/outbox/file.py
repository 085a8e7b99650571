"""An outbox in the SQLite file, for a gateway without Redis.

Rows travel as one JSON value, since SQLite gives up the interpreter's lock for each row.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from sqlite3 import Connection

from policies.clock import Clock, wall_clock
from policies.outbox.model import LEASE, REMEMBERED_FOR, Full, Message, Taken
from policies.stores.ledger import PAGE_SIZE, Cursor
from policies.stores.sqlite import Tables, select_dict

_SCHEMA = {
    "outbox": """
        CREATE TABLE outbox (
            topic TEXT, id TEXT, body TEXT, added_us INTEGER, due_us INTEGER, UNIQUE (topic, id)
        );
        CREATE INDEX outbox_by_due ON outbox (topic, due_us)
    """,
    "outbox_finished": """
        CREATE TABLE outbox_finished (topic TEXT, id TEXT, at_us INTEGER, UNIQUE (topic, id));
        CREATE INDEX outbox_finished_by_time ON outbox_finished (at_us)
    """,
    # Counting a million rows at each call would keep the quotas from being saved.
    "outbox_sizes": "CREATE TABLE outbox_sizes (topic TEXT PRIMARY KEY, size INTEGER)",
}


class FileOutbox:
    def __init__(self, path: Path, clock: Clock = wall_clock) -> None:
        self._tables = Tables(path, _SCHEMA)
        self._clock = clock

    async def add(self, topic: str, bodies: Mapping[str, str], capacity: int) -> None:
        await self._tables.write(_add, topic, json.dumps(bodies), capacity, self._clock())

    async def exchange(
        self, topic: str, finished: Collection[str], delays: Mapping[str, int], wanted: int
    ) -> Taken:
        arguments = topic, list(finished), dict(delays), wanted, self._clock()
        return await self._tables.if_present(_exchange, *arguments) or Taken([], 0, None)

    async def read(self, topic: str, cursor: Cursor) -> tuple[dict[str, str], Cursor]:
        """Some of the bodies, by id. It takes none of them."""
        bodies = await self._tables.if_present(_read, topic, cursor or "") or {}
        return bodies, max(bodies) if len(bodies) == PAGE_SIZE else None


def _read(database: Connection, topic: str, after: str) -> dict[str, str]:
    page = f"SELECT * FROM outbox WHERE topic = ? AND id > ? ORDER BY id LIMIT {PAGE_SIZE}"
    return select_dict(database, "id, body", page, topic, after)


def _size(database: Connection, topic: str) -> int:
    query = "SELECT total(size) FROM outbox_sizes WHERE topic = ?"
    return int(database.execute(query, [topic]).fetchone()[0])


def _resize(database: Connection, topic: str, change: int) -> None:
    size = _size(database, topic) + change
    database.execute("REPLACE INTO outbox_sizes VALUES (?, ?)", [topic, size])


def _add(database: Connection, topic: str, bodies: str, capacity: int, now: int) -> None:
    if _size(database, topic) >= capacity:
        raise Full(topic, capacity)
    added = database.execute(
        """INSERT OR IGNORE INTO outbox SELECT :topic, key, value, :now, :now FROM json_each(:new)
        WHERE NOT EXISTS (
            SELECT 1 FROM outbox_finished WHERE topic = :topic AND id = key AND at_us > :since
        )""",
        {"topic": topic, "new": bodies, "now": now, "since": now - REMEMBERED_FOR},
    )
    _resize(database, topic, added.rowcount)


def _finish(database: Connection, topic: str, ids: list[str], now: int) -> None:
    listed = json.dumps(ids)
    removed = database.execute(
        "DELETE FROM outbox WHERE topic = ? AND id IN (SELECT value FROM json_each(?))",
        [topic, listed],
    )
    _resize(database, topic, -removed.rowcount)
    database.execute("DELETE FROM outbox_finished WHERE at_us <= ?", [now - REMEMBERED_FOR])
    database.execute(
        "REPLACE INTO outbox_finished SELECT ?, value, ? FROM json_each(?)", [topic, now, listed]
    )


def _put_off(database: Connection, topic: str, delays: dict[str, int], now: int) -> None:
    if delays:
        database.execute(
            """UPDATE outbox
            SET due_us = :now + (SELECT value FROM json_each(:delays) WHERE key = outbox.id)
            WHERE topic = :topic AND id IN (SELECT key FROM json_each(:delays))""",
            {"topic": topic, "delays": json.dumps(delays), "now": now},
        )


def _exchange(
    database: Connection,
    topic: str,
    finished: list[str],
    delays: dict[str, int],
    wanted: int,
    now: int,
) -> Taken:
    if finished:
        _finish(database, topic, finished, now)
    _put_off(database, topic, delays, now)
    (rows,) = database.execute(
        """SELECT json_group_array(json_array(id, body, :now - added_us)) FROM (
            SELECT * FROM outbox WHERE topic = :topic AND due_us <= :now ORDER BY due_us LIMIT :most
        )""",
        {"topic": topic, "now": now, "most": wanted},
    ).fetchone()
    messages = [Message(*row) for row in json.loads(rows)]
    _put_off(database, topic, {message.id: LEASE for message in messages}, now)
    query = "SELECT min(due_us) FROM outbox WHERE topic = ?"
    (due,) = database.execute(query, [topic]).fetchone()
    return Taken(messages, _size(database, topic), None if due is None else due - now)

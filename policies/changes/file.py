"""Changes in a table of the SQLite file, for a gateway without Redis.

Rows travel as one JSON value. SQLite gives up the interpreter's lock for each row and each
statement, and winning it back from a busy event loop is slow.
"""

import asyncio
import json
import sqlite3
from pathlib import Path
from typing import Any

from policies.changes.model import (
    LIFTED_KEPT_FOR,
    MAX_CHANGES,
    PAGE,
    Change,
    Entry,
    Full,
    News,
    Swap,
)
from policies.clock import Clock, wall_clock
from policies.stores.sqlite import Tables, select_dict

_SCHEMA = {
    "changes": """
        CREATE TABLE changes (
            id TEXT PRIMARY KEY, record TEXT, automatic INTEGER, kept_until_us INTEGER
        ) WITHOUT ROWID;
        CREATE INDEX changes_by_end ON changes (automatic, kept_until_us)
    """,
    "lifted": "CREATE TABLE lifted (version TEXT PRIMARY KEY, lifted_us INTEGER) WITHOUT ROWID",
}


class FileChanges:
    """The file is made by the first change, so a gateway that has none needs no disk."""

    def __init__(self, path: Path, clock: Clock = wall_clock, capacity: int = MAX_CHANGES) -> None:
        self._tables = Tables(path, _SCHEMA)
        self._clock = clock
        self._capacity = capacity
        self._unread: list[Entry] = []  # our own writes: no other process makes any

    async def since(self, cursor: str | None) -> News:
        entries, self._unread = self._unread[:PAGE], self._unread[PAGE:]
        return News("", None if cursor is None else entries, self._clock())

    async def scan(self, position: str) -> tuple[list[Entry], str]:
        page = await self._tables.if_present(_page_after, position) or []
        return page, max(page)[0] if page else ""

    async def swap(self, swaps: list[Swap]) -> list[str]:
        # A thread cannot be cancelled, and what it writes must reach the copy.
        return await asyncio.shield(self._write(swaps))

    async def _write(self, swaps: list[Swap]) -> list[str]:
        found, written = await self._tables.write(_swap, swaps, self._capacity, self._clock())
        self._unread += written
        return found

    async def lifted(self, versions: list[str]) -> set[str]:
        return await self._tables.write(_lifted, versions)

    async def erase_history(self, subject: str) -> None:
        await self._tables.if_present(_erase_lifted, subject)

    async def sweep(self) -> int:
        removed = await self._tables.if_present(_sweep, self._clock()) or []
        self._unread += removed
        return len(removed)

    async def close(self) -> None:
        """No connection is kept."""


def _select(database: sqlite3.Connection, rest: str, *parameters: object) -> list[Entry]:
    query = f"SELECT * FROM changes {rest}"
    return list(select_dict(database, "id, record", query, *parameters).items())


def _page_after(database: sqlite3.Connection, last: str) -> list[Entry]:
    return _select(database, "WHERE id > ? ORDER BY id LIMIT ?", last, PAGE)


def _remove(database: sqlite3.Connection, entries: list[Entry]) -> list[Entry]:
    ids = [id for id, _ in entries]
    database.execute(
        "DELETE FROM changes WHERE id IN (SELECT value FROM json_each(?))", [json.dumps(ids)]
    )
    return [(id, "") for id in ids]


def _insert(database: sqlite3.Connection, changes: list[Change]) -> list[Entry]:
    rows: list[Any] = [(c.id, c.encode(), c.automatic, c.kept_until) for c in changes]
    columns = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(4))
    database.execute(f"REPLACE INTO changes SELECT {columns} FROM json_each(?)", [json.dumps(rows)])
    return [row[:2] for row in rows]


def _sweep(database: sqlite3.Connection, now: int) -> list[Entry]:
    due = "WHERE automatic IN (0, 1) AND kept_until_us <= ? LIMIT ?"  # so that the index serves
    return _remove(database, _select(database, due, now, PAGE))


def _lifted(database: sqlite3.Connection, versions: list[str]) -> set[str]:
    query = "SELECT json_group_array(value) FROM json_each(?) JOIN lifted ON version = value"
    return set(json.loads(database.execute(query, [json.dumps(versions)]).fetchone()[0]))


def _erase_lifted(database: sqlite3.Connection, subject: str) -> None:
    """A version reads "START KIND LIMIT SUBJECT"."""
    is_its = "substr(version, -length(?1)) = ?1 AND version NOT GLOB '* ban * *'"
    database.execute(f"DELETE FROM lifted WHERE {is_its}", [f" {subject}"])


def _note_lifted(database: sqlite3.Connection, versions: list[str], now: int) -> None:
    database.execute("DELETE FROM lifted WHERE lifted_us <= ?", [now - LIFTED_KEPT_FOR])
    database.execute(
        "REPLACE INTO lifted SELECT value, ? FROM json_each(?)", [now, json.dumps(versions)]
    )


def _swap(
    database: sqlite3.Connection, swaps: list[Swap], capacity: int, now: int
) -> tuple[list[str], list[Entry]]:
    ids = json.dumps([swap.id for swap in swaps])
    found = dict(_select(database, "WHERE id IN (SELECT value FROM json_each(?))", ids))
    valid = [swap for swap in swaps if found.get(swap.id, "") == swap.expected]
    written = _remove(database, [(id, old) for id, old, new in valid if old and not new])
    written += _insert(database, [new for _, old, new in valid if new and new.encode() != old])
    if versions := [swap.lifts for swap in valid if swap.lifts]:
        _note_lifted(database, versions, now)
    (size,) = database.execute("SELECT count(*) FROM changes").fetchone()
    if (excess := size - capacity) > 0:
        first = _select(database, "WHERE automatic = 1 ORDER BY kept_until_us LIMIT ?", excess)
        if len(first) < excess:
            raise Full
        written += _remove(database, first)
    return [found.get(swap.id, "") for swap in swaps], written

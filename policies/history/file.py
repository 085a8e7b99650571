"""The history in a table of the SQLite file, for a gateway without Redis."""

import secrets
import sqlite3
import time
from pathlib import Path

from policies.history.model import Record, Slot
from policies.stores.sqlite import Tables

_SCHEMA = {
    "history": """
        CREATE TABLE history (
            step INTEGER, start INTEGER, run TEXT, version TEXT, expires INTEGER, data BLOB,
            PRIMARY KEY (step, start, run)
        );
        CREATE INDEX history_by_expiry ON history (expires)
    """
}


class FileHistory:
    def __init__(self, path: Path) -> None:
        self._tables = Tables(path, _SCHEMA)

    async def write(self, records: list[Record]) -> None:
        await self._tables.write(_write, records)

    async def versions(self, step: int, first: int, last: int) -> dict[Slot, str]:
        return await self._tables.if_present(_versions, step, first, last) or {}

    async def read(self, slots: list[Slot]) -> list[dict[str, bytes]]:
        return await self._tables.if_present(_read, slots) or [{} for _ in slots]

    async def announce_forgotten(self, hashed: str, kept_for: int) -> None:
        """There is no other gateway to tell."""

    async def forgotten(self, after: int) -> list[tuple[str, int]]:
        return []


def _write(database: sqlite3.Connection, records: list[Record]) -> None:
    now, version = int(time.time()), secrets.token_hex(4)
    database.execute("DELETE FROM history WHERE expires < ?", [now])
    rows = [(*slot, run, version, now + kept_for, data) for slot, run, data, kept_for in records]
    database.executemany("REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?)", rows)


def _versions(database: sqlite3.Connection, step: int, first: int, last: int) -> dict[Slot, str]:
    query = """SELECT start, group_concat(version) FROM history
        WHERE step = ? AND start BETWEEN ? AND ? GROUP BY start"""
    return {Slot(step, start): tag for start, tag in database.execute(query, [step, first, last])}


def _read(database: sqlite3.Connection, slots: list[Slot]) -> list[dict[str, bytes]]:
    query = "SELECT run, data FROM history WHERE step = ? AND start = ?"
    return [dict(database.execute(query, slot)) for slot in slots]

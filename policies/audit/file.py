"""The audit trail in tables of the SQLite file, for a gateway without Redis."""

import json
import sqlite3
from pathlib import Path

from policies.audit.model import (
    CLAIM_KEPT_FOR,
    ENTRY_KEPT_FOR,
    MAX_ENTRIES,
    PAGE,
    Claim,
    Entry,
    Written,
    id_at,
)
from policies.clock import Clock, wall_clock
from policies.stores.ledger import Cursor
from policies.stores.sqlite import Tables, select_dict

_SCHEMA = {
    "audit": "CREATE TABLE audit (id TEXT PRIMARY KEY, record TEXT)",
    "calls": """
        CREATE TABLE calls (key TEXT PRIMARY KEY, state TEXT, written_us INTEGER);
        CREATE INDEX calls_by_age ON calls (written_us)
    """,
}
# As one JSON value, since SQLite gives up the interpreter's lock for each row.
_GIVEN = "SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(?)"


class FileAudit:
    def __init__(self, path: Path, clock: Clock = wall_clock, capacity: int = MAX_ENTRIES) -> None:
        self._tables = Tables(path, _SCHEMA)
        self._clock = clock
        self._capacity = capacity

    async def write(self, entries: list[Entry], claim: Claim | None = None) -> Written:
        return await self._tables.write(self._write, entries, claim, "REPLACE")

    async def add(self, entries: list[Entry]) -> Written:
        return await self._tables.write(self._write, entries, None, "IGNORE")

    async def read(self, after: str) -> list[Entry]:
        return await self._tables.if_present(_read, after) or []

    async def read_claims(self, cursor: Cursor) -> tuple[dict[str, str], Cursor]:
        states = await self._tables.if_present(_read_claims, cursor or "") or {}
        return states, max(states) if len(states) == PAGE else None

    def _write(
        self, database: sqlite3.Connection, entries: list[Entry], claim: Claim | None, if_known: str
    ) -> Written:
        now, execute = self._clock(), database.execute
        execute("DELETE FROM calls WHERE written_us <= ?", [now - CLAIM_KEPT_FOR])
        if claim:
            row = execute("SELECT state FROM calls WHERE key = ?", [claim.key]).fetchone()
            if claim.expected not in (None, found := row[0] if row else ""):
                return Written(found, 0)
            execute("REPLACE INTO calls VALUES (?, ?, ?)", [claim.key, claim.new, now])
        execute("DELETE FROM audit WHERE id < ?", [id_at(now - ENTRY_KEPT_FOR)])
        kept = [entry for entry in entries if entry[1]]
        execute(f"INSERT OR {if_known} INTO audit {_GIVEN}", [json.dumps(kept)])
        database.executemany("DELETE FROM audit WHERE id = ?", [e[:1] for e in entries if not e[1]])
        excess = max(execute("SELECT count(*) FROM audit").fetchone()[0] - self._capacity, 0)
        execute("DELETE FROM audit WHERE id IN (SELECT id FROM audit ORDER BY 1 LIMIT ?)", [excess])
        return Written(None, excess)


def _read(database: sqlite3.Connection, after: str) -> list[Entry]:
    page = "SELECT * FROM audit WHERE id > ? ORDER BY id LIMIT ?"
    return sorted(select_dict(database, "id, record", page, after, PAGE).items())


def _read_claims(database: sqlite3.Connection, after: str) -> dict[str, str]:
    page = "SELECT * FROM calls WHERE key > ? AND state != '' ORDER BY key LIMIT ?"
    return select_dict(database, "key, state", page, after, PAGE)

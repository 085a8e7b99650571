"""Keeps a memory store's quotas in a SQLite file, written off the request path."""

import asyncio
import contextlib
import sqlite3
from pathlib import Path
from time import monotonic

from policies.algorithms.bucket import State
from policies.algorithms.fixed_window import STATE
from policies.stores.memory import MemoryStore
from policies.stores.table import PINNED, label

FORMAT_VERSION = 1
_APPLICATION_ID = 0x47545759  # "GTWY", so that another program's database is never written to
_SAVE_EVERY = 0.25
# Saves go to SQLite's write-ahead log. People back up the main file alone, so it follows closely.
_CHECKPOINT_EVERY = 2.0

Changes = dict[tuple[str, str], State | None]


class QuotaFileError(Exception):
    """The file cannot be used. It has been left as it was."""


class QuotaFile:
    def __init__(self, path: Path, store: MemoryStore) -> None:
        """Open and lock the file, and load its quotas into the store."""
        self._path = path
        self._store = store
        self._closing = asyncio.Event()
        self._checkpoint_due: float | None = None
        try:
            self._database = sqlite3.connect(path, timeout=0, check_same_thread=False)
        except sqlite3.Error as error:
            raise self._explain(error) from None
        try:
            self._prepare()
            self._load()
        except (sqlite3.Error, ValueError) as error:
            self._database.close()
            raise self._explain(error) from None
        store.journal = {}
        self._saver = asyncio.create_task(self._save_until_closed())

    def _prepare(self) -> None:
        execute = self._database.execute
        execute("PRAGMA locking_mode = EXCLUSIVE")
        if execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it fails SQLite's integrity check")
        if execute("SELECT 1 FROM sqlite_master").fetchone():
            if execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise ValueError("is another program's database; set [store] file to another path")
            (version,) = execute("PRAGMA user_version").fetchone()
            if version != FORMAT_VERSION:
                raise ValueError(f"has format {version}, from a newer gateway; upgrade this one")
        execute("PRAGMA journal_mode = WAL")
        self._database.executescript(f"""
            BEGIN EXCLUSIVE;
            PRAGMA application_id = {_APPLICATION_ID};
            PRAGMA user_version = {FORMAT_VERSION};
            CREATE TABLE IF NOT EXISTS quotas (
                family TEXT, subject TEXT, updated_us INTEGER, ends_us INTEGER, used INTEGER,
                PRIMARY KEY (family, subject)
            ) WITHOUT ROWID;
            CREATE INDEX IF NOT EXISTS quotas_by_end ON quotas (ends_us);
            COMMIT;
            PRAGMA wal_checkpoint;
        """)

    def _load(self) -> None:
        table = self._store.quotas
        rows = self._database.execute(
            "SELECT * FROM quotas WHERE ends_us > ?", (self._store.clock(),)
        )
        for family, subject, stamp, end, used in rows:
            table.states(family, subject)[subject] = STATE.pack(
                label(end, PINNED), stamp, end, used
            )
            table.size += 1

    def _explain(self, error: Exception) -> QuotaFileError:
        code = getattr(error, "sqlite_errorname", "")
        if isinstance(error, ValueError):
            problem = str(error)
        elif code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            problem = "is in use by another process; give each gateway its own, or use Redis"
        elif code.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_FULL")):
            problem = f"cannot be written ({error}); it and its folder must be writable"
        else:
            problem = f"is damaged ({error}); restore it, or move it away to restart all quotas"
        return QuotaFileError(f"the quota file {self._path} {problem}")

    async def close(self) -> None:
        self._closing.set()
        await self._saver
        self._database.close()
        if unsaved := self._store.journal:
            counts = [
                (family.partition(":")[0], subject, STATE.unpack(state)[3] if state else 0)
                for (family, subject), state in unsaved.items()
            ]
            self._store.faults.report_lost("used", counts, f"{self._path} could not be written")

    async def _save_until_closed(self) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _SAVE_EVERY)
            await self._save()
        await self._save()  # what was charged during the last write

    async def _save(self) -> None:
        store = self._store
        changes, store.journal = store.journal or {}, {}
        try:
            if changes:
                await asyncio.to_thread(self._write, changes)
                changes = {}
                self._checkpoint_due = self._checkpoint_due or monotonic() + _CHECKPOINT_EVERY
            if self._checkpoint_due and monotonic() >= self._checkpoint_due:
                await asyncio.to_thread(self._database.execute, "PRAGMA wal_checkpoint")
                self._checkpoint_due = None
        except sqlite3.Error as error:
            store.journal = changes | store.journal
            store.available = False
            store.faults.report("quota_file_unwritable", file=str(self._path), cause=str(error))
        else:
            store.available = True

    def _write(self, changes: Changes) -> None:
        # An emptied bucket is written as already ended, and so deleted with those that have.
        rows = [
            (*bucket, *(STATE.unpack(state)[1:] if state else (0, 0, 0)))
            for bucket, state in changes.items()
        ]
        with self._database:
            # Many rows to a statement: SQLite gives up the interpreter's lock at each one, and
            # winning it back from a busy event loop is slow.
            for start in range(0, len(rows), 2000):
                some = rows[start : start + 2000]
                self._database.execute(
                    "REPLACE INTO quotas VALUES " + ",".join(["(?,?,?,?,?)"] * len(some)),
                    [value for row in some for value in row],
                )
            self._database.execute("DELETE FROM quotas WHERE ends_us <= ?", (self._store.clock(),))

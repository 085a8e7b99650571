"""The one way to open the SQLite file, which has one writer at a time.

SQLite's own locks let one connection write while another checkpoints, and before 3.51.3 that can
corrupt the file. So every use holds the write lock below, whichever thread or process it is in.
"""

import asyncio
import fcntl
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from policies.model import StoreUnavailable

Result = TypeVar("Result")

APPLICATION_ID = 0x47545759  # "GTWY", so that another program's database is never written to
_LONGEST_WAIT = 5.0  # for the write lock
_TRY_EVERY = 0.002
_BUSY_TIMEOUT = 2.0  # for other programs, which know only SQLite's locks


class ForeignFile(sqlite3.DatabaseError):
    def __init__(self) -> None:
        super().__init__("it is another program's database; set [store] file to another path")


def connect(path: Path, *, read_only: bool = False) -> sqlite3.Connection:
    """Unless it is read-only, use it and close it only under `write_lock`."""
    uri = f"{path.resolve().as_uri()}?mode={'ro' if read_only else 'rwc'}"
    database = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT, check_same_thread=False, uri=True)
    # What is deleted, as by `forget`, must not linger in free pages or at the end of the log.
    database.executescript("PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 0")
    return database


@contextmanager
def write_lock(path: Path) -> Iterator[None]:
    """Raises OSError. The lock is on a file of its own, which SQLite never opens."""
    lock = os.open(f"{path.resolve()}-writer", os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not try_lock(lock):
            if time.monotonic() > deadline:
                raise TimeoutError("another writer has not finished")
            time.sleep(_TRY_EVERY)
        yield
    finally:
        os.close(lock)


def try_lock(descriptor: int) -> bool:
    """The lock lasts until the descriptor is closed, or the process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def table_names(database: sqlite3.Connection) -> set[str]:
    """Raises ForeignFile."""
    names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if names and database.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
        raise ForeignFile
    return names


def select(
    database: sqlite3.Connection, columns: str, query: str, *parameters: object
) -> list[list[Any]]:
    """Fetches one JSON value, since SQLite gives up the interpreter's lock for each row."""
    gathered = f"SELECT json_group_array(json_array({columns})) FROM ({query})"
    rows: list[list[Any]] = json.loads(database.execute(gathered, parameters).fetchone()[0])
    return rows


def select_dict(
    database: sqlite3.Connection, columns: str, query: str, *parameters: object
) -> dict[str, str]:
    """As `select`, for two columns: a key and its value."""
    gathered = f"SELECT json_group_object({columns}) FROM ({query})"
    return dict(json.loads(database.execute(gathered, parameters).fetchone()[0]))


class Tables:
    """Some tables of the file. The first write makes them, so a gateway with none needs no disk.

    Each use is one transaction in a thread, and raises StoreUnavailable if the file fails. Any
    number of processes may share the file. No connection is kept, so there is nothing to close.
    """

    def __init__(self, path: Path, schema: Mapping[str, str]) -> None:
        """`schema` has the statements that make each table, by its name."""
        self.path = path
        self._schema = schema

    async def write(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Calls `work` with a connection and the arguments. A cancel does not stop it."""

        def transact() -> Result:
            with self._opened() as database:
                self._create_missing(database)
                return _in_transaction(database, work, arguments)

        return await asyncio.to_thread(transact)

    async def if_present(self, work: Callable[..., Result], *arguments: object) -> Result | None:
        """Like `write`, but gives None and makes no file if nothing was ever written."""

        def transact() -> Result | None:
            if not os.access(self.path, os.F_OK):
                return None
            with self._opened() as database:
                if table_names(database).isdisjoint(self._schema):
                    return None
                self._create_missing(database)
                return _in_transaction(database, work, arguments)

        return await asyncio.to_thread(transact)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with write_lock(self.path), closing(connect(self.path)) as database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"{self.path} cannot be used: {error}") from None

    def _create_missing(self, database: sqlite3.Connection) -> None:
        present = table_names(database)
        if missing := [make for name, make in self._schema.items() if name not in present]:
            database.executescript(f"""
                PRAGMA journal_mode = WAL;
                BEGIN IMMEDIATE;
                PRAGMA application_id = {APPLICATION_ID};
                {";".join(missing)};
                COMMIT;
            """)


def _in_transaction(
    database: sqlite3.Connection, work: Callable[..., Result], arguments: tuple[object, ...]
) -> Result:
    with database:
        database.execute("BEGIN IMMEDIATE")
        result = work(database, *arguments)
    if database.total_changes:  # people back up the main file alone
        database.execute("PRAGMA wal_checkpoint")
    return result

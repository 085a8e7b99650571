"""The changes last read from Redis, kept on disk for a gateway that starts while Redis is down."""

import asyncio
import json
import sqlite3
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from pathlib import Path

import structlog

from policies.changes.copy import Changes
from policies.changes.model import PAGE, Change, Entry
from policies.model import StoreUnavailable
from policies.stores.sqlite import Tables, select_dict

# Apart from the table of a gateway without Redis, whose changes are its own.
_SCHEMA = {
    "saved_changes": """
        CREATE TABLE saved_changes (
            store TEXT, id TEXT, record TEXT, PRIMARY KEY (store, id)
        ) WITHOUT ROWID
    """
}
_RETRY_AFTER = 30.0

log = structlog.get_logger()


class SavedChanges:
    def __init__(self, path: Path, store: str, changes: Changes, writes: bool = True) -> None:
        """`store` tells fleets apart. All of a gateway's workers read, and one of them `writes`."""
        self._tables = Tables(path, _SCHEMA)
        self._store = store
        self._changes = changes
        self._writes = writes
        self._unsaved: dict[str, str] | None = {}  # records by id; None if all must be saved
        self._saving: asyncio.Task[None] | None = None
        self._failing = False

    async def pages(self) -> AsyncIterator[list[Entry]]:
        """Raises StoreUnavailable."""
        last = ""
        while page := await self._tables.if_present(_page_after, self._store, last):
            yield page
            last = max(page)[0]

    def save(self, entries: list[Entry]) -> None:
        """Call it after each reading, with entries or none: that is when a failure is retried."""
        if self._writes and self._unsaved is not None:
            self._unsaved.update(entries)
        self._begin()

    def save_all(self) -> None:
        if self._writes:
            self._unsaved = None
            self._begin()

    async def close(self) -> None:
        if self._saving and self._failing:
            self._saving.cancel()
        elif self._saving:
            await self._saving

    def _begin(self) -> None:
        if self._unsaved != {} and (not self._saving or self._saving.done()):
            self._saving = asyncio.create_task(self._keep_saving())

    async def _keep_saving(self) -> None:
        if self._failing:
            await asyncio.sleep(_RETRY_AFTER)
        try:
            while self._unsaved != {}:
                unsaved, self._unsaved = self._unsaved, {}
                if unsaved:
                    await self._tables.write(_update, self._store, unsaved.items())
                elif changes := list(self._changes):
                    await self._tables.write(_replace, self._store, changes)
                else:  # a fleet that has no changes makes no file
                    await self._tables.if_present(_replace, self._store, [])
        except StoreUnavailable as error:
            if not self._failing:
                effect = "a start while Redis is down would lack the latest bans and overrides"
                log.warning("changes_not_saved", cause=str(error), effect=effect)
            self._failing, self._unsaved = True, None
        else:
            self._failing = False


def _page_after(database: sqlite3.Connection, store: str, last: str) -> list[Entry]:
    page = "SELECT * FROM saved_changes WHERE store = ? AND id > ? ORDER BY id LIMIT ?"
    return list(select_dict(database, "id, record", page, store, last, PAGE).items())


def _update(database: sqlite3.Connection, store: str, entries: Iterable[Entry]) -> None:
    """A page to a statement, since each gives up the interpreter's lock to a busy event loop."""
    rest = iter(entries)
    while page := dict(islice(rest, PAGE)):
        arguments = store, json.dumps(page)
        database.execute(
            "REPLACE INTO saved_changes SELECT ?, key, value FROM json_each(?) WHERE value != ''",
            arguments,
        )
        database.execute(
            "DELETE FROM saved_changes WHERE store = ?"
            " AND id IN (SELECT key FROM json_each(?) WHERE value = '')",
            arguments,
        )


def _replace(database: sqlite3.Connection, store: str, changes: list[Change]) -> None:
    database.execute("DELETE FROM saved_changes WHERE store = ?", [store])
    _update(database, store, ((change.id, change.encode()) for change in changes))

"""Keeps a memory store's quotas and their record in a SQLite file, off the request path."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from time import monotonic

from policies.model import StoreUnavailable
from policies.stores.database import Database, period_of
from policies.stores.database import QuotaFileError as QuotaFileError
from policies.stores.journal import Journal, Period
from policies.stores.ledger import PAGE_SIZE, Cursor, Entry, Origins, merged
from policies.stores.memory import MemoryStore
from policies.stores.sqlite import Result

_SAVE_EVERY = 0.25
# Saves go to SQLite's write-ahead log. People copy only the main file, so it is updated often.
_CHECKPOINT_EVERY = 2.0
_SWEEP_EVERY = 60.0


class QuotaFile:
    """It is the store's ledger too. Ended periods are only in the file, and take no memory."""

    def __init__(self, path: Path, store: MemoryStore) -> None:
        """Open and lock the file, and load its quotas into the store."""
        self._path = path
        self._store = store
        self._database = Database(path)
        self._in_use = asyncio.Lock()
        self._closing = asyncio.Event()
        self._checkpoint_due: float | None = None
        self._sweep_due = 0.0
        self.is_behind = self._database.upgraded
        for end, family, subject, stamp, used in self._database.live(store.clock()):
            store.set_quota(family, subject, stamp, end, used)
        store.journal = self._journal = Journal()
        store.ledger = self
        self._saver = asyncio.create_task(self._save_until_closed())

    async def close(self) -> None:
        self._closing.set()
        await self._saver
        async with self._in_use:
            with contextlib.suppress(sqlite3.Error):  # whatever is unsaved is reported below
                await self._as_writer(self._database.close)
        if unsaved := self._journal.counts:
            counts = [
                (family.partition(":")[0], subject, used)
                for (_, family, subject), (_, used, _) in unsaved.items()
            ]
            self._store.faults.report_lost("used", counts, f"{self._path} could not be written")

    # Saving

    async def _as_writer(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.to_thread(self._database.locked, work, *arguments)

    async def _save_until_closed(self) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _SAVE_EVERY)
            await self._save()
        await self._save()  # what was charged during the last write

    async def _save(self) -> None:
        store = self._store
        try:
            async with self._in_use:
                await self._write()
                if monotonic() >= self._sweep_due:
                    swept = await self._as_writer(self._database.sweep, store.clock())
                    self._sweep_due = 0 if swept else monotonic() + _SWEEP_EVERY
                if self._checkpoint_due and monotonic() >= self._checkpoint_due:
                    await self._as_writer(self._database.checkpoint)
                    self._checkpoint_due = None
        except sqlite3.Error as error:
            store.available = False
            store.faults.report("quota_file_unwritable", file=str(self._path), cause=str(error))
        else:
            store.available = True

    async def _write(self) -> None:
        if not (changes := self._journal):
            return
        self._store.journal = self._journal = Journal()
        try:
            await self._as_writer(self._database.write, changes, self._store.clock())
        except sqlite3.Error:
            changes.extend(self._journal)
            self._store.journal = self._journal = changes
            raise
        self._checkpoint_due = self._checkpoint_due or monotonic() + _CHECKPOINT_EVERY

    # The ledger

    @contextlib.asynccontextmanager
    async def _up_to_date(self) -> AsyncIterator[Database]:
        try:
            async with self._in_use:
                await self._write()
                yield self._database
        except sqlite3.Error as error:
            raise StoreUnavailable(f"the quota file {self._path} failed: {error}") from None

    async def count(self, after: int, until: int) -> int:
        async with self._up_to_date() as database:
            return await asyncio.to_thread(database.count, after, until)

    async def read(self, after: int, until: int, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        async with self._up_to_date() as database:
            entries = await asyncio.to_thread(database.read, cursor or (after + 1, "", ""), until)
        now = self._store.clock()
        kept = [entry for entry in entries if entry.terms or entry.end > now]
        return kept, period_of(entries[-1]) if len(entries) == PAGE_SIZE else None

    async def merge(self, entries: list[Entry], origin: str = "") -> None:
        async with self._up_to_date() as database:
            periods = list(map(self._period_here, entries))
            stored = await asyncio.to_thread(database.entries, periods)
            restored = await asyncio.to_thread(
                database.restored, [*map(period_of, entries)], origin
            )
            for theirs, period in zip(entries, periods, strict=True):
                source = period_of(theirs)
                if unseen := max(0, theirs.total - restored.get(source, 0)) if origin else 0:
                    restored[source] = self._journal.restored[*source, origin] = theirs.total
                ours = stored.get(period) or Entry(*theirs[:2], period[0], 0, 0, "")
                self._merge_entry(ours, theirs, unseen)
            await self._write()

    def _period_here(self, entry: Entry) -> Period:
        """An open period's units go to the period that is open here, wherever that ends."""
        open_end, _ = self._store.quota(entry.family, entry.subject)
        is_open = entry.end > self._store.clock()
        return open_end if open_end and is_open else entry.end, entry.family, entry.subject

    def _merge_entry(self, ours: Entry, theirs: Entry, unseen: int) -> None:
        store, period, now = self._store, period_of(ours), self._store.clock()
        if is_open := ours.end > now:  # requests have gone on meanwhile
            extra = ours.extra + self._journal.extras[period]
            ours = ours._replace(used=store.quota(ours.family, ours.subject)[1], extra=extra)
        used, extra = merged(ours, theirs, unseen)
        self._journal.counts[period] = now, used, ours.terms or theirs.terms
        if extra != ours.extra:
            self._journal.extras[period] += extra - ours.extra
        if is_open and used:
            store.set_quota(ours.family, ours.subject, now, ours.end, used)

    async def origins(self, more: Origins) -> Origins:
        async with self._up_to_date() as database:
            return await self._as_writer(database.origins, more)

    def note_tier(self, subject: str, tier: str) -> None:
        self._journal.tiers[subject] = tier.encode(errors="replace").decode()

    async def tier_of(self, subject: str) -> str | None:
        if tier := self._journal.tiers.get(subject):
            return tier
        async with self._in_use:
            with contextlib.suppress(sqlite3.Error):  # the quotas themselves are in memory
                return await asyncio.to_thread(self._database.tier_of, subject)
        return None

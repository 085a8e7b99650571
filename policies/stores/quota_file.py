"""Keeps a memory store's quotas and their record in a SQLite file, off the request path."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from time import monotonic

from policies.accounts import Account, Statement, decode_account, owner_of
from policies.model import SECOND, StoreUnavailable
from policies.stores.database import Database, period_of
from policies.stores.journal import Journal, Period
from policies.stores.ledger import PAGE_SIZE, Cursor, Entry, Marks, Origins, merged
from policies.stores.memory import MemoryStore
from policies.stores.sqlite import Result

_SAVE_EVERY = 0.25
# Saves go to SQLite's write-ahead log. People copy only the main file, so it is updated often.
_CHECKPOINT_EVERY = 2.0
_SWEEP_EVERY = 60.0
_RELOAD_AGAIN_AFTER = 10 * SECOND


class QuotaFile:
    """It is the store's ledger too. Ended periods are only in the file, and take no memory."""

    def __init__(self, path: Path, store: MemoryStore) -> None:
        """Open and lock the file, and load its quotas into the store."""
        self._path = path
        self._store = store
        self._database = Database(path, store.clock())
        self._in_use = asyncio.Lock()
        self._closing = asyncio.Event()
        self._checkpoint_due: float | None = None
        self._sweep_due = 0.0
        self._settle_due = 0.0
        self._writing = Journal()  # what a thread has been given
        store.journal = self._journal = Journal()
        store.final = self._database.marks.get("final", 0)
        self._load(store.clock())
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

    # Loading

    def reload(self, now: int) -> None:
        """It blocks, as a start does: no request may be counted on another period's figures."""
        try:
            self._take_accounts()
            for journal in self._writing, self._journal:
                self._database.locked(self._database.write, journal, now)
            self._load(now)
        except sqlite3.Error as error:
            self._store.reload_at = now + _RELOAD_AGAIN_AFTER
            self._report(error)

    def _load(self, now: int) -> None:
        store, live, ahead = self._store, self._database.live(now), self._database.ahead(now)
        store.forget_quotas()
        for client, text, lapses, days in self._database.accounts():
            store.accounts.load(client, text, lapses, days, now)
        for end, family, subject, stamp, used in live:
            store.set_quota(family, subject, stamp, end, used)
        for entry in ahead:
            self._load_ahead(entry, now)

    def _load_ahead(self, entry: Entry, now: int) -> None:
        """The clock has stepped back since this quota was last used."""
        store, (family, subject, end, used, extra, terms, late) = self._store, entry
        open_end, open_used = store.quota(family, subject)
        if entry.has_begun(now) if terms else not open_end:
            if used:  # its next request moves its end, if that is wrong
                store.set_quota(family, subject, now, end, used)
            return
        account = store.accounts.get(owner_of(subject))
        present = open_end or account.period(entry.calendar, now).end, family, subject
        reached = max(self._database.settled, store.final)
        if terms and (entry.has_begun(reached) or present[0] <= store.final):
            # The clock is wrong now, or the present period is final. Leave the row where it is.
            store.reload_at = min(store.reload_at, entry.calendar.start_before(end))
        else:  # the clock had jumped ahead, and these units belong to the present period
            if late:
                self._journal.late.update({period_of(entry): -late, present: late})
            self._journal.counts[period_of(entry)] = now, 0, terms
            self._journal.counts[present] = now, open_used + used, terms
            self._journal.extras.update({period_of(entry): -extra, present: extra})
            if open_used + used:
                store.set_quota(family, subject, now, present[0], open_used + used)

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
                if monotonic() >= self._settle_due:
                    await self._as_writer(self._database.settle, store.clock())
                    self._settle_due = monotonic() + _SWEEP_EVERY
                if monotonic() >= self._sweep_due:
                    swept = await self._as_writer(self._database.sweep, store.clock())
                    self._sweep_due = 0 if swept else monotonic() + _SWEEP_EVERY
                if self._checkpoint_due and monotonic() >= self._checkpoint_due:
                    await self._as_writer(self._database.checkpoint)
                    self._checkpoint_due = None
        except sqlite3.Error as error:
            self._report(error)
        else:
            store.available = True

    def _report(self, error: sqlite3.Error) -> None:
        self._store.available = False
        self._store.faults.report("quota_file_unwritable", file=str(self._path), cause=str(error))

    def _take_accounts(self) -> None:
        self._journal.accounts |= self._store.accounts.unsaved
        self._store.accounts.unsaved.clear()

    async def _write(self) -> None:
        self._take_accounts()
        if not (changes := self._journal):
            return
        self._store.journal = self._journal = Journal()
        self._writing = changes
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

    async def is_behind(self) -> bool:
        return not self._database.migrated

    async def mark_caught_up(self) -> None:
        async with self._up_to_date() as database:
            await self._as_writer(database.mark_migrated, self._store.clock())

    async def count(self, after: int, until: int) -> int:
        async with self._up_to_date() as database:
            return await asyncio.to_thread(database.count, after, until)

    async def read(self, after: int, until: int, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        async with self._up_to_date() as database:
            entries = await asyncio.to_thread(database.read, cursor or (after + 1, "", ""), until)
            kept = await asyncio.to_thread(database.reportable, entries, self._store.clock())
        return kept, period_of(entries[-1]) if len(entries) == PAGE_SIZE else None

    async def merge(self, entries: list[Entry], origin: str = "", saved_at: int = 0) -> None:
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
        self._journal.merged.add(period)
        if extra != ours.extra:
            self._journal.extras[period] += extra - ours.extra
        if abs(theirs.late) > abs(late := ours.late + self._journal.late[period]):
            self._journal.late[period] += theirs.late - late
        if is_open and used:
            store.set_quota(ours.family, ours.subject, now, ours.end, used)

    async def origins(self, more: Origins) -> Origins:
        async with self._up_to_date() as database:
            return await self._as_writer(database.origins, more)

    def now(self) -> int:
        return self._store.clock()

    def note(self, client: str, statement: Statement) -> None:
        accounts = self._store.accounts
        accounts.put(client, accounts.get(client).told(statement), self.now())

    async def accounts(self, clients: list[str]) -> list[Account]:
        return [self._store.accounts.get(client) for client in clients]

    async def read_accounts(self, cursor: Cursor) -> tuple[dict[str, Account], Cursor]:
        async with self._up_to_date() as database:
            rows = await asyncio.to_thread(database.read_accounts, cursor or "")
        accounts = {client: decode_account(text) for client, text in rows}
        return accounts, rows[-1][0] if len(rows) == PAGE_SIZE else None

    async def merge_accounts(self, accounts: Mapping[str, Account]) -> None:
        table, now = self._store.accounts, self.now()
        for client, theirs in accounts.items():
            table.put(client, table.get(client).merged(theirs, now), now)
        async with self._up_to_date():
            pass

    async def entries_of(self, client: str, after: int, until: int) -> list[Entry]:
        async with self._up_to_date() as database:
            entries = await asyncio.to_thread(database.entries_of, client)
        return [entry for entry in entries if entry.terms and after < entry.end <= until]

    async def erase(self, client: str) -> None:
        async with self._up_to_date() as database:
            entries = await asyncio.to_thread(database.entries_of, client)
            self._store.accounts.remove(client)
            for entry in entries:
                self._store.drop_quota(entry.family, entry.subject)
            await self._as_writer(database.erase, client, list(map(period_of, entries)))

    async def marks(self) -> Marks:
        return self._database.marks

    async def lead(self, marks: Marks) -> Marks | None:
        if marks:
            self._store.final = marks.get("final", self._store.final)
            async with self._up_to_date() as database:
                await self._as_writer(database.set_marks, marks)
        return self._database.marks

    async def last_end(self, until: int) -> int:
        async with self._up_to_date() as database:
            return await asyncio.to_thread(database.last_end, until)

    async def set_terms(self, entries: list[Entry], terms: list[str]) -> list[Entry]:
        async with self._up_to_date() as database:
            standing = await self._as_writer(database.set_terms, entries, terms)
        self._checkpoint_due = self._checkpoint_due or monotonic() + _CHECKPOINT_EVERY
        return standing

"""Keeps a process's copy equal to the store, and writes changes to that."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from time import monotonic

import structlog

from policies.background import repeat
from policies.changes.copy import Changes
from policies.changes.model import PAGE, Change, ChangeStore, Entry, Full, Swap, change_id
from policies.changes.saved import SavedChanges
from policies.model import StoreError, StoreUnavailable

# An automatic ban waits one pause to be stored and one to be read, and is promised within 2 s.
_PAUSE = 0.4
_SWEEP_EVERY = 10.0
_MAX_ATTEMPTS = 10

log = structlog.get_logger()

Edit = Callable[[Change | None], Change | None]  # from what is stored to what should be


class Follower:
    def __init__(
        self,
        changes: Changes,
        store: ChangeStore,
        on_ban: Callable[[Change], None] = lambda ban: None,
        on_news: Callable[[], None] = lambda: None,
        saved: SavedChanges | None = None,
    ) -> None:
        """Each automatic ban reaches `on_ban` once in the fleet, or here if the store is down.

        `on_news` is told when a change may have made room, which outdates a remembered refusal.
        """
        self.changes = changes
        self._on_ban = on_ban
        self._on_news = on_news
        self.store = store
        self._saved = saved
        self._cursor: str | None = None
        self._failing = False
        self._sweep_due = 0.0
        self._busy = asyncio.Lock()

    async def start(self) -> None:
        """Returns with all changes in force, or with those last saved if the store is down."""
        await self._step()
        self._task = repeat(self._step, _PAUSE)

    async def close(self) -> None:
        async with self._busy:
            self._task.cancel()
        if self.changes.unstored:
            await self._step()
        if self._saved:
            await self._saved.close()
        await self.store.close()

    async def catch_up(self) -> None:
        async with self._busy:
            await self._read_news()

    async def edit(self, edits: Mapping[str, Edit]) -> list[tuple[Change | None, Change | None]]:
        """For each id, what the store held and now holds. No other gateway's write is lost."""
        async with self._busy:
            await self._read_news()
            await self._store_bans()  # first, or one could be stored after its own end
            outcomes = await self._apply(edits)
            await self._read_news()
            return outcomes

    async def _step(self) -> None:
        async with self._busy:
            try:
                await self._read_news()
                await self._store_bans()
                await self._sweep()
            except StoreError as error:
                if self._cursor is None and not self._failing:
                    await self._read_saved()
                self._report(error)
            else:
                if self._failing:
                    log.info("changes_available")
                self._failing = False

    def _report(self, error: StoreError) -> None:
        if not self._failing:
            effect = (
                "no stored ban, override or grant is in force until the store answers"
                if self._cursor is None and not any(self.changes.tables.values())
                else "the last known changes hold; new automatic bans hold only in this process"
            )
            log.warning("changes_unavailable", cause=str(error), effect=effect)
        self._failing = True
        while self.changes.unannounced:
            self._on_ban(self.changes.unannounced.popitem()[1])

    async def _read_news(self) -> None:
        while True:
            cursor, entries, now = await self.store.since(self._cursor)
            self.changes.skew = now - self.changes.clock()
            if entries is None:
                await self._read_all()
            else:
                self._take(entries)
                if self._saved:
                    self._saved.save(entries)
            self._cursor = cursor
            if entries is not None and len(entries) < PAGE:
                return

    async def _read_all(self) -> None:
        """The old copy stays in force meanwhile."""
        tables = self.changes.tables
        gone = {key: set(table) for key, table in tables.items()}
        position = None
        while position != "":
            entries, position = await self.store.scan(position or "")
            for change in self._take(entries):
                gone.get((change.kind, change.limit), set()).discard(change.subject)
        if self._cursor is not None:  # a copy from the disk may be of any age
            missing = [tables[key].get(subject) for key in gone for subject in gone[key]]
            for change in await self._put_back(missing):
                gone[change.kind, change.limit].discard(change.subject)
        ids = (change_id(*key, subject) for key, subjects in gone.items() for subject in subjects)
        while page := [(id, "") for id in islice(ids, PAGE)]:
            self._take(page)
            await asyncio.sleep(0)
        if self._saved:
            self._saved.save_all()

    async def _put_back(self, missing: list[Change | None]) -> list[Change]:
        """Store again those that are in force and that nobody lifted: the store has lost them.

        Automatic bans are left, since a full store drops those on purpose.
        """
        now, stored = self.changes.now(), []
        rest = (each for each in missing if each and each.end > now and not each.automatic)
        with contextlib.suppress(Full):
            while page := list(islice(rest, PAGE)):
                lifted = await self.store.lifted([each.version for each in page])
                if lost := [each for each in page if each.version not in lifted]:
                    await self.store.swap([Swap(each.id, "", each) for each in lost])
                    stored += lost
        if stored:
            log.warning("changes_put_back", count=len(stored))
        return stored

    async def _read_saved(self) -> None:
        if self._saved:
            with contextlib.suppress(StoreUnavailable):  # `_report` then says that none is in force
                async for entries in self._saved.pages():
                    self._take(entries)

    def _take(self, entries: list[Entry]) -> list[Change]:
        changes, taken = self.changes, []
        for id, record in entries:
            if id in changes.unstored:  # ours is newer
                continue
            if record:
                taken.append(Change.decode(record))
                changes.put(taken[-1])
            else:
                changes.remove(id)
        if len(taken) < len(entries) or any(change.kind != "ban" for change in taken):
            self._on_news()
        return taken

    async def _apply(self, edits: Mapping[str, Edit]) -> list[tuple[Change | None, Change | None]]:
        """Compare and swap. The first attempt assumes that nothing is stored."""
        expected = dict.fromkeys(edits, "")
        outcomes = {}
        for _ in range(_MAX_ATTEMPTS):
            swaps = [Swap(id, old, edits[id](_decode(old))) for id, old in expected.items()]
            for swap, found in zip(swaps, await self.store.swap(swaps), strict=True):
                if found == swap.expected:
                    outcomes[swap.id] = _decode(expected.pop(swap.id)), swap.new
                else:
                    expected[swap.id] = found
            if not expected:
                return [outcomes[id] for id in edits]
        raise StoreUnavailable("other gateways keep changing the same thing; try again")

    async def _store_bans(self) -> None:
        changes = self.changes
        for _ in range(0, len(changes.unstored), PAGE):  # not those that come meanwhile
            bans = dict(islice(changes.unstored.items(), PAGE))
            outcomes = await self._apply({id: partial(_first_of, bans[id]) for id in bans})
            for (id, ban), (_, stored) in zip(bans.items(), outcomes, strict=True):
                if changes.unstored.get(id) is ban:
                    if stored == ban and id in changes.unannounced:
                        self._on_ban(ban)
                    changes.forget_unstored(id)
                    changes.put(stored or ban)

    async def _sweep(self) -> None:
        due = monotonic() >= self._sweep_due and any(self.changes.tables.values())
        if due and await self.store.sweep() < PAGE:
            self._sweep_due = monotonic() + _SWEEP_EVERY


def _decode(record: str) -> Change | None:
    return Change.decode(record) if record else None


def _first_of(ban: Change, stored: Change | None) -> Change:
    """Several processes may ban a subject at the same moment. That is one ban."""
    return stored if stored and stored.end > ban.start else ban

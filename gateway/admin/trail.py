"""The audit trail, with the entries that this gateway could not yet store."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, cast

import structlog
from aiohttp import web

from gateway.control import audit, call_states
from gateway.runtime.worker_pool import WorkerPool
from policies.audit.model import ENTRY_KEPT_FOR, PAGE, Claim, Entry, id_at
from policies.clock import wall_clock
from policies.model import StoreUnavailable

Result = TypeVar("Result")

MAX_UNSTORED = 1000  # beyond this the oldest is dropped, and only the log has it

log = structlog.get_logger()


class Trail:
    def __init__(self, workers: WorkerPool) -> None:
        self._workers = workers
        self._unstored: dict[str, tuple[str, Claim | None]] = {}  # by an entry's id
        self._storing = asyncio.Lock()

    async def _run(self, function: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        try:
            return cast(Result, await self._workers.ask_one("run", function, *arguments))
        except ConnectionError:
            raise StoreUnavailable("no worker answered") from None

    async def without_keys(self, record: audit.Record) -> audit.Record:
        return await self._run(audit.without_keys, record)

    async def write(self, entries: list[Entry], claim: Claim | None) -> str | None:
        """Returns the claim's state if it was not as expected, and nothing was written."""
        return await self._run(audit.write, entries, claim)

    def write_later(self, entry: Entry, claim: Claim | None, cause: StoreUnavailable) -> None:
        id, record = entry
        if not self._unstored:
            effect = "entries are logged, and kept in memory until they can be stored"
            log.warning("audit_unavailable", cause=str(cause), effect=effect)
        if record:
            log.info("audit_entry", entry=audit.show(id, record))
        self._unstored[id] = record, claim
        if len(self._unstored) > MAX_UNSTORED:
            del self._unstored[next(iter(self._unstored))]

    def unstored_state(self, key: str) -> str | None:
        """The latest state of this idempotency key that is waiting to be stored."""
        claims = (claim for _, claim in reversed(self._unstored.values()) if claim)
        return next((claim.new for claim in claims if claim.key == key), None)

    async def catch_up(self) -> None:
        async with self._storing:
            with contextlib.suppress(StoreUnavailable):
                for id, waiting in list(self._unstored.items()):
                    await self.write([(id, waiting[0])], waiting[1])
                    if self._unstored.get(id) is waiting:
                        del self._unstored[id]

    async def pages(self, since: int = 0) -> AsyncIterator[list[Entry]]:
        """Oldest first. There is at least one page, which may be empty."""
        after = id_at(max(since, wall_clock() - ENTRY_KEPT_FOR))
        ours = {id: record for id, (record, _) in self._unstored.items() if id > after}
        while True:
            stored = await self._run(audit.read, after)
            more = len(stored) == PAGE
            page = dict(stored)
            for id in [id for id in ours if not more or id <= stored[-1][0]]:
                page[id] = ours.pop(id)
            yield sorted(entry for entry in page.items() if entry[1])
            if not more:
                return
            after = stored[-1][0]

    async def restore(self, entries: list[Entry]) -> None:
        """An entry that is already stored is kept, so a masked name does not come back."""
        for start in range(0, len(entries), PAGE):
            await self._run(audit.add, entries[start : start + PAGE])

    async def forget(self, name: str) -> None:
        """Masks a client's name in every entry and kept answer. It is safe to repeat."""
        async with self._storing:
            for id, (record, claim) in self._unstored.items():
                claim = claim and claim._replace(new=call_states.without_name(claim.new, name))
                self._unstored[id] = record and audit.without_name(record, name), claim
        for mask_page in audit.forget, call_states.forget:
            cursor = await self._run(mask_page, name, None)
            while cursor:
                cursor = await self._run(mask_page, name, cursor)


TRAIL = web.AppKey("trail", Trail)

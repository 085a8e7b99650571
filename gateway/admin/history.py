"""The fleet's history: this gateway records its own part, and reads the rest from the store."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import structlog
from aiohttp import web

from gateway.admin.own_history import FINEST, OwnHistory, seconds_left, slot_at, steps
from gateway.admin.sampling import Sampler
from gateway.admin.summary import Run, Summary, hashed_name
from gateway.config.digests import digest
from gateway.control import history as stored
from gateway.runtime.fleet import own_name
from gateway.runtime.supervisor import Supervisor
from policies.background import repeat
from policies.cache import BoundedCache
from policies.history.model import Record, Slot
from policies.model import StoreUnavailable

SILENT_AFTER = 3 * FINEST  # seconds without a report

_WRITTEN_AT_ONCE = 32  # records; a backlog takes two such calls a second
_READ_AT_ONCE = 16  # slots
_SLOTS_CACHED = 512  # more than a page's charts and lists need
_ROWS_CACHED = 100  # of each table
_READ_TIMEOUT = 3.0  # seconds; after that, this gateway's own history is better than none
_LAST_WRITE = 1.0  # seconds for which a stop may be held up

log = structlog.get_logger()


class Span(NamedTuple):
    step: int
    since: int
    until: float
    summaries: dict[Slot, Summary]  # oldest first
    missing: str | None  # why these are only this run's, if they are
    # A gateway that was last heard after this may have yet to report what an outage held up.
    catching_up_from: float = math.inf

    async def total(self) -> Summary:
        total = Summary()
        for summary in self.summaries.values():
            total.add(summary)
            if summary.top.tables:
                await asyncio.sleep(0)  # requests may share this loop
        return total


class History:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._sampled_at = time.time()
        self.run = Run(own_name(), digest(supervisor.place).hex()[:8], int(self._sampled_at))
        self._own = OwnHistory(self.run, secrets.token_hex(4))
        self._sampler = Sampler(self.run)
        self._sampling = asyncio.Lock()
        self._writing = asyncio.Lock()
        self._redis_down = False
        self._outage_began = self._outage_ended = 0.0
        self._write_failed = False
        self._forgotten_up_to = 0
        self._write_due = 0
        # The sum of the other runs in a slot, by slot and gateway, with the slot's version.
        self._others = BoundedCache[tuple[Slot, str], tuple[str, Summary]](_SLOTS_CACHED)

    @property
    def _length(self) -> float:
        return self._supervisor.config.settings.admin.history

    async def _store(self, method: str, *arguments: object) -> Any:
        try:
            async with asyncio.timeout(None if method == "write" else _READ_TIMEOUT):
                workers = self._supervisor.workers
                return await workers.ask_one("run", stored.call, method, *arguments)
        except (ConnectionError, TimeoutError):
            raise StoreUnavailable("no answer came in time") from None

    # Recording

    async def record(self, app: web.Application) -> AsyncIterator[None]:
        """For `cleanup_ctx`. Writes have their own task, so a slow store delays no sample."""
        listens = self._supervisor.admin_sockets
        tasks = [repeat(self._each_second, 0), repeat(self._write_if_due, 0.5)] if listens else []
        yield
        for task in tasks:
            task.cancel()

    async def _each_second(self) -> None:
        await asyncio.sleep(1.01 - time.time() % 1)  # so that no sample spans two slots
        ends_slot = slot_at(FINEST, time.time()) != slot_at(FINEST, self._sampled_at)
        await self._sample(with_subjects=ends_slot)

    async def _sample(self, with_subjects: bool) -> None:
        supervisor = self._supervisor
        async with self._sampling:
            report, tops = await asyncio.gather(
                supervisor.report(),
                supervisor.workers.ask("top") if with_subjects else asyncio.sleep(0, []),
            )
            since, self._sampled_at = self._sampled_at, time.time()
            settings = supervisor.config.settings
            stopping = supervisor.stopping.is_set()
            sample = self._sampler.sample(report, settings, since, self._sampled_at, stopping)
            for top in tops:
                sample.top.add(top)
            self._own.add(sample, since, steps(self._length))
            kinds = {event.kind for event in sample.events}
            self._redis_down = "redis_down" in kinds
            if self._redis_down:
                if since - self._outage_ended > SILENT_AFTER:
                    self._outage_began = since
                self._outage_ended = self._sampled_at
            if self._redis_down or "redis_data_lost" in kinds:  # it may come back empty
                self._own.unstored.update(self._own.summaries)

    async def _write_if_due(self) -> None:
        backlog = len(self._own.unstored) > _WRITTEN_AT_ONCE and not self._write_failed
        if self._own.unstored and (backlog or self._sampled_at >= self._write_due):
            self._write_due = slot_at(FINEST, self._sampled_at).end
            await self._write()

    async def _write(self) -> None:
        if self._redis_down or not self._length:
            return
        async with self._writing:
            records: list[Record] = []
            try:
                # First, or a name that was forgotten meanwhile would be written back.
                if forgotten := await self._store("forgotten", self._forgotten_up_to):
                    await self._sample(with_subjects=True)
                    await self._own.forget({hashed for hashed, _ in forgotten})
                    self._forgotten_up_to = forgotten[-1][1]
                kept = steps(self._length)
                records += self._own.take_unstored(kept, time.time(), _WRITTEN_AT_ONCE)
                if records:
                    await self._store("write", records)
                self._write_failed = False
            except StoreUnavailable as cause:
                self._own.unstored.update(self._own.summaries.keys() & {r.slot for r in records})
                if not self._write_failed:
                    effect = "this gateway's history is kept in memory until it can be stored"
                    log.warning("history_unavailable", cause=str(cause), effect=effect)
                self._write_failed = True

    async def save(self) -> None:
        """Call it at a stop, while the workers can still reach the store."""
        if self._supervisor.admin_sockets:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WRITE):
                    await self._sample(with_subjects=True)
                    await self._write()

    # Reading

    async def read(self, since: float, until: float, gateway: str, with_subjects: bool) -> Span:
        """In the finest steps that reach back that far. An empty `gateway` means all of them."""
        await self._sample(with_subjects)
        return await self._span(since, until, gateway, with_subjects)

    async def reporting(self) -> set[str]:
        """The gateways that have reported lately, as of the last `read`."""
        span = await self._span(self._sampled_at - SILENT_AFTER, math.inf, "", with_subjects=False)
        return {run.gateway for summary in span.summaries.values() for run in summary.runs}

    async def _span(self, since: float, until: float, gateway: str, with_subjects: bool) -> Span:
        now, kept = self._sampled_at, steps(self._length)
        usable = [step for step in kept if step > FINEST or not with_subjects]
        step = next((each for each in usable if now - since <= kept[each] + each), usable[-1])
        first, until = slot_at(step, max(since, now - kept[step])).start, min(until, now)
        others, missing = dict[Slot, Summary](), None
        if not self._length:
            missing = "admin.history is 0"
        elif self._redis_down:
            missing = "Redis is down"
        else:
            try:
                others = await self._read_others(step, first, int(until - 1e-3), gateway)
            except StoreUnavailable as cause:
                missing = f"the store cannot be read: {cause}"
        summaries = {}
        for start in range(first, int(until - 1e-3) + 1, step):
            slot = Slot(step, start)
            summaries[slot] = summary = Summary()
            own = self._own.summaries.get(slot) if gateway in ("", self.run.gateway) else None
            for part in filter(None, (own, others.get(slot))):
                summary.add(part, with_subjects)
            if summary.top.tables:
                await asyncio.sleep(0)
        end = max((slot.end for slot in summaries), default=first)
        is_catching_up = now - self._outage_ended <= SILENT_AFTER
        catching_up_from = self._outage_began - SILENT_AFTER if is_catching_up else math.inf
        return Span(step, first, min(end, now), summaries, missing, catching_up_from)

    async def _read_others(
        self, step: int, first: int, last: int, gateway: str
    ) -> dict[Slot, Summary]:
        versions: dict[Slot, str] = await self._store("versions", step, first, last)
        found = {}
        for slot, version in versions.items():
            if (cached := self._others.get((slot, gateway))) and cached[0] == version:
                found[slot] = cached[1]
        async for slot, records in self._records([each for each in versions if each not in found]):
            found[slot] = total = Summary()
            for run, data in records.items():
                summary = Summary.decode(data)
                is_wanted = not gateway or any(each.gateway == gateway for each in summary.runs)
                if is_wanted and run != self._own.id:
                    total.add(summary)
            total.top = total.top.leading(_ROWS_CACHED)
            self._others.put((slot, gateway), (versions[slot], total))
        return found

    async def _records(self, slots: list[Slot]) -> AsyncIterator[tuple[Slot, dict[str, bytes]]]:
        for start in range(0, len(slots), _READ_AT_ONCE):
            some = slots[start : start + _READ_AT_ONCE]
            for pair in zip(some, await self._store("read", some), strict=True):
                yield pair
                await asyncio.sleep(0)  # requests may share this loop

    async def forget(self, client: str) -> None:
        """Removes a client's name from the fleet's history. It is safe to repeat.

        The other gateways drop it from their memory within 5 s. Raises StoreUnavailable.
        """
        hashes, kept = {hashed := hashed_name(client)}, steps(self._length)
        await self._sample(with_subjects=True)
        await self._own.forget(hashes)
        async with self._writing:  # so that none of ours is on its way there
            for step in [each for each in kept if each > FINEST]:
                slots = await self._store("versions", step, 0, int(time.time()) + step)
                async for slot, records in self._records(list(slots)):
                    left, changed = max(1, seconds_left(slot, kept, time.time())), []
                    for run, data in records.items():
                        if (summary := Summary.decode(data)).forget(hashes):
                            changed.append(Record(slot, run, summary.encode(), left))
                    if changed:
                        await self._store("write", changed)
        # Last, so that each gateway then rewrites any newer record that we have replaced.
        await self._store("announce_forgotten", hashed, max(kept.values()))
        self._others.clear()


HISTORY = web.AppKey("history", History)

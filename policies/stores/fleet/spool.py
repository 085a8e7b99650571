"""Files that carry pending adjustments over a stop or a kill during an outage.

Each batch has a file, which its process keeps locked and up to date. A file that nobody has locked
was left behind, and whoever finds it sends it. It is added once, even if its process had sent a
part, or two gateways read it at the same time.
"""

import asyncio
import contextlib
import fcntl
import glob
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import structlog

from policies.clock import Clock
from policies.stores.fleet import batch_file
from policies.stores.fleet.adjustments import SENT_AT_ONCE, PendingAdjustments
from policies.stores.fleet.batch import Batch
from policies.stores.redis.channel import MAX_BATCH, CallId, Channel
from policies.stores.redis.store import RedisStore

SAVE_EVERY = 2.0
_LOOK_EVERY = 5.0  # for files that are left behind, as by a worker that was killed
_ABANDONED_AFTER = 3600.0  # an unfinished file this old is deleted

log = structlog.get_logger()


class _Saved(NamedTuple):
    file: IO[str]  # open, to hold the lock
    edits: int


class Spool:
    def __init__(self, beside: Path, redis: RedisStore, channel: Channel, clock: Clock) -> None:
        self._stem = f"{beside}-pending-"
        self._redis = redis
        self._channel = channel
        self._clock = clock
        self._saved: dict[str, _Saved] = {}  # by the batch's id
        self._saving = asyncio.Lock()
        self._passed_over: set[Path] = set()
        self._look_due = 0.0

    def path_of(self, id: str) -> Path:
        return Path(f"{self._stem}{id}.jsonl")

    # This process's batches

    async def save(self, adjustments: PendingAdjustments) -> None:
        """Bring the files up to date. Raises OSError."""
        if self._saved or any(adjustments.batches):
            # A thread cannot be cancelled, and the next save must not overlap it.
            await asyncio.shield(self._save(adjustments))

    async def _save(self, adjustments: PendingAdjustments) -> None:
        async with self._saving:
            batches = {batch.id: batch for batch in adjustments.batches if batch}
            for id in self._saved.keys() - batches.keys():
                await asyncio.to_thread(self._delete, id)
            for id, batch in batches.items():
                if id not in self._saved or self._saved[id].edits != batch.edits:
                    snapshot = batch_file.Snapshot(batch, self._channel.prefix)
                    await asyncio.to_thread(self._write, id, snapshot, batch.edits)

    def _write(self, id: str, snapshot: batch_file.Snapshot, edits: int) -> None:
        unfinished = self.path_of(id).with_suffix(".tmp")
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(unfinished.open("w"))
            on_failure.callback(unfinished.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            snapshot.write(file)
            file.flush()
            os.fsync(file.fileno())
            unfinished.rename(self.path_of(id))
            on_failure.pop_all()
        if id in self._saved:
            self._saved[id].file.close()
        self._saved[id] = _Saved(file, edits)

    def _delete(self, id: str) -> None:
        self.path_of(id).unlink(missing_ok=True)
        self._saved.pop(id).file.close()

    def release(self) -> None:
        """Leave the files to the next gateway."""
        while self._saved:
            self._saved.popitem()[1].file.close()

    # Files that other processes left behind

    async def replay(self, new_adjustments: Callable[[], PendingAdjustments]) -> None:
        """Add each file that is left behind to Redis, and delete it. Raises StoreUnavailable."""
        if time.monotonic() < self._look_due:
            return
        for path in await asyncio.to_thread(self._list):
            try:
                if left := await asyncio.to_thread(self._read, path):
                    await self._add(path, *left, new_adjustments())
            except (FileNotFoundError, BlockingIOError):  # deleted, or locked by a live process
                pass
            except (OSError, ValueError, LookupError, TypeError) as error:
                log.error("pending_usage_unreadable", file=str(path), cause=repr(error))
                self._passed_over.add(path)
        self._look_due = time.monotonic() + _LOOK_EVERY

    def _list(self) -> list[Path]:
        paths = sorted(map(Path, glob.glob(f"{glob.escape(self._stem)}*")))
        for path in paths:
            with contextlib.suppress(OSError):
                if path.suffix == ".tmp" and time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                    path.unlink()
        return [p for p in paths if p.suffix in (".json", ".jsonl") and p not in self._passed_over]

    def _read(self, path: Path) -> tuple[Batch, int] | None:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return None  # its process has just replaced it
            left = batch_file.read(file, self._channel.prefix)
        if not left:
            self._passed_over.add(path)
        return left

    async def _add(
        self, path: Path, batch: Batch, version: int, adjustments: PendingAdjustments
    ) -> None:
        adjustments.open = batch
        await adjustments.confirm()
        buckets = batch.size
        await (self._send_format_1(batch) if version == 1 else adjustments.flush())
        log.info("pending_usage_added", file=str(path), buckets=buckets)
        try:
            await asyncio.to_thread(path.unlink, missing_ok=True)
        except OSError:  # reading it again adds nothing
            self._passed_over.add(path)

    async def _send_format_1(self, batch: Batch) -> None:
        """In the same calls as 0.2.0, which may have sent some of them."""
        everything, calls = list(batch), []
        for start in range(0, len(everything), MAX_BATCH):
            requests = [
                self._redis.adjustment(*each)
                for each in everything[start : start + MAX_BATCH]
                if each.lapses > self._clock()
            ]
            calls.append(self._channel.call_once(CallId(batch.id, start, 1), requests))
            if len(calls) * MAX_BATCH >= SENT_AT_ONCE:
                await calls.pop(0)
        await asyncio.gather(*calls)

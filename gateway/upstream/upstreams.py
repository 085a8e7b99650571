"""All of a process's upstreams. Across a reload, connections and queues stay where they can."""

import asyncio
import ssl
from dataclasses import dataclass

from gateway.config.schema import Settings
from gateway.config.upstreams import Queue as QueueSettings
from gateway.net.watchdog import Watchdog
from gateway.summed_log import SummedLog
from gateway.upstream import health
from gateway.upstream.pool import Pool
from gateway.upstream.request_head import RequestHeads
from policies.stores import QueueStore
from policies.waiting.auto_queue import AutoQueue
from policies.waiting.queue import Queue
from policies.waiting.room import WaitingRoom


@dataclass(frozen=True, slots=True)
class Upstream:
    """An upstream as requests use it."""

    name: str
    pool: Pool
    heads: RequestHeads
    queue: Queue | None
    pause_on: frozenset[int]
    read_timeout: float
    failures: SummedLog


class Upstreams:
    def __init__(self, room: WaitingRoom, store: QueueStore, watchdog: Watchdog) -> None:
        self.by_name: dict[str, Upstream] = {}
        self._room = room
        self._store = store
        self._watchdog = watchdog
        self._watchers: dict[Pool, list[asyncio.Task[None]]] = {}
        self._retired: list[Pool] = []  # those that still had open requests

    def configure(self, settings: Settings, contexts: dict[str, ssl.SSLContext | None]) -> None:
        by_name, counted = {}, settings.counted_headers
        for name, upstream in settings.upstreams.items():
            old = self.by_name.get(name)
            if old and (old.pool.settings.url, old.pool.settings.ca) == (upstream.url, upstream.ca):
                pool = old.pool
            else:
                pool = Pool(name, upstream, self._watchdog)
                self._watchers[pool] = [
                    asyncio.create_task(health.watch(pool, backend)) for backend in pool.backends
                ]
            pool.configure(upstream, contexts[name], alone=len(settings.upstreams) == 1)
            wanted = upstream.queue
            queue = self._queue(name, wanted, old.queue if old else None) if wanted else None
            heads = RequestHeads(upstream, settings.server.client_ip_header, counted)
            failures = SummedLog("upstream_failed", "cause", "warning", upstream=name)
            pause_on = wanted.pause_on if wanted else frozenset()
            by_name[name] = Upstream(
                name, pool, heads, queue, pause_on, upstream.read_timeout, failures
            )
        self._close_queues(keeping=by_name)
        self.by_name = by_name
        self._retire(self._watchers.keys() - {upstream.pool for upstream in by_name.values()})

    def _queue(self, name: str, wanted: QueueSettings, queue: Queue | None) -> Queue:
        numbers = wanted.pace(name), wanted.size, wanted.max_wait
        if queue is None or isinstance(queue, AutoQueue) != wanted.is_auto:
            queue = (AutoQueue if wanted.is_auto else Queue)(self._room, self._store, *numbers)
        queue.configure(*numbers)
        if isinstance(queue, AutoQueue):
            queue.pauses = bool(wanted.pause_on)
        return queue

    def _close_queues(self, keeping: dict[str, Upstream]) -> None:
        for name, old in self.by_name.items():
            if old.queue is not None and (
                name not in keeping or keeping[name].queue is not old.queue
            ):
                old.queue.close()

    @property
    def open_requests(self) -> int:
        return sum(pool.open for pool in (*self._watchers, *self._retired))

    def close(self) -> None:
        self._close_queues(keeping={})
        self._retire(set(self._watchers))

    def _retire(self, pools: set[Pool]) -> None:
        self._retired = [pool for pool in (*self._retired, *pools) if pool.open]
        for pool in pools:
            pool.retire()
            for watcher in self._watchers.pop(pool):
                watcher.cancel()

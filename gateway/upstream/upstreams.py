"""All of a process's upstreams. Across a reload, connections and queues stay where they can."""

import asyncio
import ssl

from gateway.config.schema import Settings
from gateway.reporting.tally import Tally
from gateway.upstream import health
from gateway.upstream.heads.request import RequestHeads
from gateway.upstream.pool import Pool
from gateway.upstream.relay import Relay
from gateway.watchdog import Watchdog
from policies.queue.dispatcher import Queue
from policies.stores import Store


class Upstreams:
    def __init__(self, store: Store, watchdog: Watchdog, tally: Tally) -> None:
        self.relays: dict[str, Relay] = {}
        self._store = store
        self._watchdog = watchdog
        self._tally = tally
        self._watchers: dict[Pool, list[asyncio.Task[None]]] = {}

    def configure(self, settings: Settings, contexts: dict[str, ssl.SSLContext | None]) -> None:
        relays = {}
        for name, upstream in settings.upstreams.items():
            old = self.relays.get(name)
            if old and (old.pool.settings.url, old.pool.settings.ca) == (upstream.url, upstream.ca):
                pool = old.pool
            else:
                pool = Pool(name, upstream, self._watchdog)
                self._watchers[pool] = [
                    asyncio.create_task(health.watch(pool, member)) for member in pool.members
                ]
            pool.settings, pool.tls = upstream, contexts[name]
            queue = None
            if wanted := upstream.queue:
                numbers = wanted.pace(name), wanted.size, wanted.max_wait
                queue = old.queue if old and old.queue is not None else Queue(self._store, *numbers)
                queue.configure(*numbers)
            heads = RequestHeads(
                upstream, settings.server.client_ip_header, settings.counted_headers
            )
            relays[name] = Relay(pool, heads, queue, self._tally.upstreams[name])
        self.relays = relays
        self._retire(self._watchers.keys() - {relay.pool for relay in relays.values()})

    def shed_waiting(self) -> None:
        for relay in self.relays.values():
            if relay.queue is not None:
                relay.queue.shed_all("queue_timeout")

    def close(self) -> None:
        self._retire(set(self._watchers))

    def _retire(self, pools: set[Pool]) -> None:
        for pool in pools:
            pool.retire()
            for watcher in self._watchers.pop(pool):
                watcher.cancel()

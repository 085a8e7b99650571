"""One process's share of the gateway: its listeners, its store, and the pipeline between them."""

import asyncio
import gc
import resource
import socket
from collections import Counter
from ssl import SSLContext
from time import monotonic
from typing import NamedTuple

import structlog

from gateway.config.loading import Config
from gateway.config.problems import ConfigError
from gateway.config.schema import Settings
from gateway.engine import usage as allowances
from gateway.engine.engine import Engine
from gateway.engine.visit import Client
from gateway.pipeline import Pipeline
from gateway.reporting import logs
from gateway.reporting.tally import FOLD_EVERY, Series, Tally
from gateway.reporting.top import Top
from gateway.server.connection import HttpServer
from gateway.server.listeners import Listeners
from gateway.upstream.upstreams import Upstreams
from gateway.watchdog import Watchdog
from policies.background import repeat
from policies.stores import Store
from policies.stores.fleet.store import FleetStore
from policies.stores.memory import MemoryStore
from policies.stores.quota_file import QuotaFile, QuotaFileError
from policies.stores.redis.channel import Channel
from policies.stores.redis.link import Link

USAGE_LOST = 1  # the exit status of a stop that could not save all quota usage

# In a drain, those in a queue get this long for their turn; then a 503 sends them elsewhere.
_QUEUE_GRACE = 2.0
_DRAIN_POLL = 0.02
# Requests make little cyclic garbage, so collecting after every 700 objects is wasted work.
_GC_THRESHOLDS = (20_000, 5, 20)

log = structlog.get_logger()


class Report(NamedTuple):
    counters: Series
    gauges: Series


class Worker:
    def __init__(self, config: Config, sockets: list[tuple[socket.socket, bool]], place: int):
        settings = config.settings
        self._tally = Tally()
        self._tally.top = Top() if settings.admin.listen else None
        self._store = self._open_store(settings, place)
        self._store_settings = settings.store
        self._quota_file: QuotaFile | None = None
        self._watchdog = Watchdog()
        self._upstreams = Upstreams(self._store, self._watchdog, self._tally)
        self._server = HttpServer(self._watchdog)
        self._listeners = Listeners(self._server, sockets)
        self._engine: Engine
        self._tasks: list[asyncio.Task[None]] = []

    def _open_store(self, settings: Settings, place: int) -> Store:
        store = settings.store
        if not store.url:
            return MemoryStore()
        channel = Channel(Link(store.url), store.prefix, store.timeout)
        channel.on_latency = self._tally.store_latencies.append
        workers = settings.server.workers
        return FleetStore(
            channel, store.on_failure, processes=workers, index=place, spool_beside=store.file
        )

    async def start(self, config: Config) -> None:
        await self._adopt(config, None)
        await self._store.start()
        self._tasks = [self._watchdog.start(), repeat(self._tally.fold, FOLD_EVERY)]
        gc.collect()
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        self._listeners.start()

    async def apply(self, config: Config) -> None:
        """Switch to this configuration, or raise ConfigError and change nothing."""
        await self._adopt(config, self._engine)

    async def _adopt(self, config: Config, previous: Engine | None) -> None:
        settings = config.settings
        try:
            tls, contexts = await asyncio.to_thread(_contexts, settings)
            self._open_quota_file(settings)
        except (OSError, QuotaFileError) as error:
            raise ConfigError([str(error)]) from None
        self._engine = engine = Engine(config, previous)
        self._listeners.tls = tls or self._listeners.tls
        self._upstreams.configure(settings, contexts)
        self._store.forget_refusals()
        pipeline = Pipeline(engine, self._store, self._upstreams.relays, self._tally)
        self._server.configure(settings.server, pipeline.handle)
        for directory in engine.keyring.directories:
            directory.start()
        for directory in previous.keyring.directories if previous else ():
            if directory not in engine.keyring.directories:
                await directory.close()

    def _open_quota_file(self, settings: Settings) -> None:
        has_quotas = any(limit.quota for limit in settings.limits.values())
        if has_quotas and isinstance(self._store, MemoryStore) and not self._quota_file:
            self._quota_file = QuotaFile(self._store_settings.file, self._store)

    async def drain(self) -> bool:
        """Returns whether all quota usage was saved."""
        server, started = self._server, monotonic()
        timeout = server.settings.drain_timeout
        await self._listeners.stop()
        server.drain()
        while server.clients and monotonic() - started < timeout:
            await asyncio.sleep(_DRAIN_POLL)
            if monotonic() - started > min(_QUEUE_GRACE, timeout / 2):
                self._upstreams.shed_waiting()
        if unfinished := server.clients:
            log.warning("drain_timed_out", connections=len(unfinished))
            for connection in unfinished:
                connection.cancel()
                connection.abort()
            await asyncio.sleep(_DRAIN_POLL)  # for them to settle
        await self._close()
        return not self._store.faults.lost_at_stop

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._upstreams.close()
        for directory in self._engine.keyring.directories:
            await directory.close()
        if self._quota_file:
            await self._quota_file.close()
        await self._store.close()
        self._tally.fold()
        self._tally.refusal_log.flush()

    # What the supervisor asks

    async def ping(self) -> None:
        """Answering at all shows that the loop is turning."""

    async def report(self) -> Report:
        counters = self._tally.series()
        counters["log_lines_dropped",] += logs.dropped_lines()
        counters["connections_turned_away",] += self._listeners.turned_away
        counters.update({("store_faults", f): n for f, n in self._store.faults.counts.items()})
        used = resource.getrusage(resource.RUSAGE_SELF)
        counters["cpu_microseconds",] += round((used.ru_utime + used.ru_stime) * 1e6)
        gauges = Series()
        gauges["workers",] = 1
        gauges["store_up",] = int(self._store.available)
        gauges["client_connections",] = len(self._server.clients)
        if isinstance(self._store, MemoryStore):
            gauges["buckets",] = self._store.buckets.size + self._store.quotas.size
        elif isinstance(self._store, FleetStore):
            gauges["pending_adjustments",] = self._store.adjustments.size
        for name, relay in self._upstreams.relays.items():
            if relay.queue is not None:
                gauges["queue_depth", name] = len(relay.queue)
            for member in relay.pool.members:
                gauges["upstream_open_requests", name] += member.open
                gauges["upstream_up", name, member.endpoint.url] = int(member.healthy)
        return Report(counters, gauges)

    async def top(self) -> dict[tuple[str, str], Counter[str]]:
        self._tally.fold()
        return self._tally.top.report() if self._tally.top else {}

    async def find_client(self, who: str) -> Client | None:
        return allowances.find_client(self._engine, who)

    async def usage(self, who: str, client: Client | None) -> allowances.Usage:
        return await allowances.usage_of(self._engine, self._store, who, client)

    async def reset(self, who: str, client: Client | None) -> None:
        await allowances.reset(self._engine, self._store, who, client)


def _contexts(settings: Settings) -> tuple[SSLContext | None, dict[str, SSLContext | None]]:
    tls = settings.server.tls
    upstreams = {name: upstream.context() for name, upstream in settings.upstreams.items()}
    return tls.context() if tls else None, upstreams

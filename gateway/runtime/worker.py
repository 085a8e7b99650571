"""One process's share of the gateway: its listeners, its store, and the proxy between them."""

import asyncio
import contextlib
import gc
import os
import resource
import sys
from collections.abc import Awaitable, Callable
from ssl import SSLContext
from time import monotonic
from typing import Any, NamedTuple

import structlog

from gateway import summed_log
from gateway.config.loading import Config
from gateway.config.problems import ConfigError
from gateway.config.schema import Settings
from gateway.control import closing
from gateway.control.terms import are_current
from gateway.control.transfer import complete_record
from gateway.downstream.connection import HttpServer
from gateway.downstream.listeners import Listeners
from gateway.downstream.sockets import Sockets
from gateway.events.sender import EventSender, open_outbox
from gateway.events.thresholds import Thresholds
from gateway.events.webhook import Webhook
from gateway.handlers.decide import Decider
from gateway.handlers.proxy import Proxy
from gateway.handlers.recorder import Recorder
from gateway.handlers.redirect import Redirector
from gateway.limiter.limiter import Limiter, LimiterState
from gateway.net.watchdog import Watchdog
from gateway.runtime.fleet import REFRESH_EVERY, Fleet
from gateway.telemetry import logs
from gateway.telemetry.clients import ClientRecords
from gateway.telemetry.stats import FLUSH_EVERY, Series, Stats
from gateway.telemetry.top import Top
from gateway.upstream.upstreams import Upstreams
from policies.background import repeat
from policies.changes.copy import Changes
from policies.changes.file import FileChanges
from policies.changes.follower import Follower
from policies.changes.model import Change
from policies.changes.redis import RedisChanges
from policies.changes.saved import SavedChanges
from policies.model import Rule, StoreUnavailable
from policies.stores import Store
from policies.stores.fleet.store import FleetStore
from policies.stores.memory import MemoryStore
from policies.stores.quota_file import QuotaFile
from policies.stores.quota_format import QuotaFileError
from policies.stores.redis.client import RedisClient

USAGE_LOST = 1  # the exit status of a stop that could not save all quota usage

# In a drain, waiting requests get this long for their turn, and then a 503.
_QUEUE_GRACE = 2.0
_DRAIN_POLL = 0.02
# Shorter than the supervisor's wait for a call, so that the operator is told the true cause.
_CHANGE_DEADLINE = 6.0
# At a stop, for storing the last bans. Usage is saved after them, and we may be killed soon.
_LAST_CHANGES = 2.0
# Requests make little cyclic garbage, so collecting after every 700 objects is wasted work.
_GC_THRESHOLDS = (20_000, 5, 20)
# While a thread parses a body, the loop waits this long for the interpreter at each callback.
_SWITCH_INTERVAL = 0.0005

log = structlog.get_logger()


class Report(NamedTuple):
    counters: Series
    gauges: Series


class Worker:
    def __init__(self, config: Config, sockets: Sockets, index: int):
        settings = config.settings
        self._stats = Stats()
        self._stats.top = Top() if settings.admin.listen else None
        self._store = self._open_store(settings, index)
        self._quota_file: QuotaFile | None = None
        outbox = open_outbox(self._store, settings.store.file)
        self._events = EventSender(outbox, Webhook(), reports_outbox=not index)
        self._thresholds = Thresholds(
            self._store,
            self._events.send,
            are_current=lambda uses: are_current(self._limiter, uses),
        )
        self._closer = None if index else closing.Closer(lambda: self._limiter, self._events.send)
        self._follower = self._open_changes(settings, index)
        members = self._store.members if isinstance(self._store, FleetStore) else None
        self._fleet = Fleet(members, os.getppid() if settings.server.workers > 1 else os.getpid())
        self._watchdog = Watchdog()
        self._state = LimiterState(self._store, self._follower.changes)
        self._clients = ClientRecords(self._state, settings.store.file, sweeps=not index)
        self._upstreams = Upstreams(self._state.room, self._store, self._watchdog)
        self._server = HttpServer(self._watchdog)
        self._listeners = Listeners(self._server, sockets)
        self._limiter: Limiter
        self._tasks: list[asyncio.Task[None]] = []

    def _open_store(self, settings: Settings, index: int) -> Store:
        store = settings.store
        if not store.url:
            return MemoryStore(on_added=self._on_added)
        return FleetStore(
            RedisClient(store.url, store.prefix, store.timeout),
            store.on_failure,
            processes=settings.server.workers,
            index=index,
            spool_beside=store.file,
            on_added=self._on_added,
            on_latency=self._stats.store_latencies.append,
        )

    def _on_added(self, rule: Rule, subject: str, units: int, used: int, period_end: int) -> None:
        """The thresholds are made after the store, since they read it."""
        self._thresholds.on_added(rule, subject, units, used, period_end)

    def _open_changes(self, settings: Settings, index: int) -> Follower:
        changes, store, file = Changes(), self._store, settings.store.file
        if not isinstance(store, FleetStore):
            return Follower(changes, FileChanges(file), self._on_ban)
        saved = SavedChanges(file, store.client.identity, changes, writes=not index)
        source = RedisChanges(store.client)
        return Follower(changes, source, self._on_ban, store.forget_refusals, saved)

    def _on_ban(self, ban: Change) -> None:
        self._events.send_ban(ban.limit, ban.subject, ban.start)

    async def start(self, config: Config) -> None:
        gc.collect()
        gc.freeze()  # the modules, so that no later collection walks them
        await self._adopt(config, None)
        await asyncio.gather(self._store.start(), self._follower.start())
        self._tasks = [
            self._watchdog.start(),
            repeat(self._fleet.refresh, REFRESH_EVERY),
            repeat(self._stats.flush, FLUSH_EVERY),
            repeat(summed_log.flush_all, summed_log.INTERVAL),
            repeat(lambda: complete_record(self._limiter), 1.0),
        ]
        if closer := self._closer:
            self._tasks += [
                repeat(each, closing.STEP_EVERY) for each in (closer.close, closer.announce)
            ]
        gc.set_threshold(*_GC_THRESHOLDS)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._listeners.start()

    async def apply(self, config: Config) -> None:
        """Switch to this configuration, or raise ConfigError and change nothing."""
        await self._adopt(config, self._limiter)
        gc.collect()  # the old one holds cycles, and a full collection is otherwise rare

    async def _adopt(self, config: Config, previous: Limiter | None) -> None:
        settings = config.settings
        try:
            tls, contexts = await asyncio.to_thread(_contexts, settings)
            await asyncio.to_thread(settings.geo.open)
            self._open_quota_file(settings)
        except (OSError, QuotaFileError) as error:
            raise ConfigError([str(error)]) from None
        self._limiter = limiter = Limiter(config, self._state, previous)
        self._fleet.configure(config.hash)
        self._listeners.tls = tls or self._listeners.tls
        self._upstreams.configure(settings, contexts)
        self._store.forget_refusals()
        self._events.configure(settings.events)
        notifies = self._thresholds.configure(settings.limits)
        clients = self._clients if self._clients.configure(settings) else None
        recorder = Recorder(settings, self._stats, self._thresholds if notifies else None, clients)
        proxy = Proxy(limiter, self._upstreams.by_name, recorder)
        redirects = settings.server.tls and settings.server.tls.redirect
        service = Redirector(proxy, self._listeners.tls_port) if redirects else proxy
        self._server.configure(settings.server, service)
        if settings.decide:
            self._listeners.deciding.configure(settings.server, Decider(limiter, recorder))
        for provider in limiter.authenticator.providers:
            provider.start()
        for provider in previous.authenticator.providers if previous else ():
            if provider not in limiter.authenticator.providers:
                await provider.close()

    def _open_quota_file(self, settings: Settings) -> None:
        has_quotas = any(limit.quota for limit in settings.limits.values())
        if has_quotas and isinstance(self._store, MemoryStore) and not self._quota_file:
            self._quota_file = QuotaFile(settings.store.file, self._store)

    async def drain(self) -> bool:
        """Returns whether all quota usage was saved."""
        server, started = self._server, monotonic()
        timeout = server.settings.drain_timeout
        self._listeners.stop()
        server.drain()
        # A request can outlive its client, to learn its cost.
        while (server.clients or self._upstreams.open_requests) and monotonic() - started < timeout:
            await asyncio.sleep(_DRAIN_POLL)
            if monotonic() - started > min(_QUEUE_GRACE, timeout / 2):
                self._state.room.shed_all()
        if server.clients or self._upstreams.open_requests:
            log.warning("drain_timed_out", connections=len(server.clients))
            # Clients first, or a call that we cut would pass for one that its upstream dropped.
            for connection in [*server.clients, *self._watchdog.watched]:
                connection.abort()
            await asyncio.sleep(_DRAIN_POLL)  # for them to settle
        await self._close()
        return not self._store.faults.lost_at_stop

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._upstreams.close()
        await asyncio.gather(self._close_changes(), self._thresholds.close(), self._clients.close())
        await self._events.close()
        for provider in self._limiter.authenticator.providers:
            await provider.close()
        if self._quota_file:
            await self._quota_file.close()
        await self._store.close()
        self._stats.flush()
        summed_log.flush_all()

    async def _close_changes(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_CHANGES):
                await self._follower.close()

    # What the supervisor asks

    async def ping(self) -> None:
        """Answering at all shows that the loop is turning."""

    async def run(self, function: Callable[..., Awaitable[object]], *arguments: object) -> object:
        return await function(self._limiter, *arguments)

    async def run_with_follower(
        self, function: Callable[..., Awaitable[object]], *arguments: object
    ) -> object:
        try:
            async with asyncio.timeout(_CHANGE_DEADLINE):
                return await function(self._limiter, self._follower, *arguments)
        except TimeoutError:
            raise StoreUnavailable("it did not answer in time") from None

    async def fleet(self) -> dict[str, Any]:
        return self._fleet.report()

    async def report(self) -> Report:
        counters = self._stats.series()
        counters["log_lines_dropped",] += logs.dropped_lines()
        counters["connections_turned_away",] += self._listeners.turned_away
        counters.update({("store_faults", f): n for f, n in self._store.faults.counts.items()})
        counters.update({("events", *labels): n for labels, n in self._events.counts.items()})
        used = resource.getrusage(resource.RUSAGE_SELF)
        counters["cpu_microseconds",] += round((used.ru_utime + used.ru_stime) * 1e6)
        gauges = Series()
        gauges["workers",] = 1
        gauges["event_backlog",] = self._events.backlog
        gauges["bans",] = self._follower.changes.ban_count
        gauges["overrides",] = self._follower.changes.count_overrides()
        gauges["fleet_configs",] = len({g["config"] for g in self._fleet.report()["gateways"]})
        gauges["waiting_requests",] = len(self._state.room)
        gauges["store_up",] = int(self._store.available)
        gauges["client_connections",] = len(self._server.clients)
        if isinstance(self._store, MemoryStore):
            gauges["buckets",] = self._store.buckets.size + self._store.quotas.size
        elif isinstance(self._store, FleetStore):
            gauges["pending_adjustments",] = self._store.adjustments.size
            gauges["store_evicts",] = bool(self._store.eviction_policy)
        for name, upstream in self._upstreams.by_name.items():
            if upstream.queue is not None:
                gauges["queue_depth", name] = len(upstream.queue)
                if upstream.queue.limit:
                    gauges["queue_limit", name] = upstream.queue.limit
            gauges["upstream_open_requests", name] = upstream.pool.open
            for backend in upstream.pool.backends:
                gauges["upstream_up", name, backend.name] = int(backend.healthy)
        return Report(counters, gauges)

    async def top(self) -> Top:
        """What was counted since the last call."""
        self._stats.flush()
        return self._stats.top.take() if self._stats.top else Top()


def _contexts(settings: Settings) -> tuple[SSLContext | None, dict[str, SSLContext | None]]:
    tls = settings.server.tls
    upstreams = {name: upstream.context() for name, upstream in settings.upstreams.items()}
    return tls.context() if tls else None, upstreams

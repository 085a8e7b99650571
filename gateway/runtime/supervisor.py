"""The gateway as a whole: it binds, starts the workers, and acts on signals and the admin."""

import asyncio
import contextlib
import os
import signal
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from gateway.config.advice import warnings
from gateway.config.endpoints import Endpoint
from gateway.config.loading import Config, Overrides
from gateway.config.problems import ConfigError
from gateway.downstream import sockets
from gateway.runtime import reload, watch
from gateway.runtime.worker import Report
from gateway.runtime.worker_pool import OneProcess, ProcessPool, WorkerPool
from policies.background import spawn

log = structlog.get_logger()


class Supervisor:
    def __init__(self, config: Config, path: Path | None, overrides: Overrides) -> None:
        """Binds the sockets. `path` is None when the command line was the whole configuration."""
        self.config = config
        self.reloads: Counter[str] = Counter(ok=0, failed=0)
        self.stopping = asyncio.Event()
        self._path = path
        self._overrides = overrides
        self._reloading = asyncio.Lock()
        self._reload_wanted = asyncio.Event()
        server, admin = config.settings.server, config.settings.admin
        deciding = [config.settings.decide.listen] if config.settings.decide else []
        shares = sockets.bind(config.settings.client_endpoints, server.workers, deciding)
        self.endpoints = [sockets.endpoint_of(*listener) for listener in shares[0]]
        # Identifies this gateway across restarts, and among others on the same host.
        self.place = f"{socket.gethostname()} {config.settings.client_endpoints[:1]}"
        self.admin_sockets = [s for s, _ in sockets.bind([admin.listen])[0]] if admin.listen else []
        self.admin_endpoints = [sockets.endpoint_of(listener) for listener in self.admin_sockets]
        self.workers: WorkerPool = (
            OneProcess(config, shares[0]) if server.workers == 1 else ProcessPool(config, shares)
        )

    async def start(self, watch_since: int | None) -> None:
        """`watch_since` is when the file was read, in nanoseconds; None if it is not watched."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stopping.set)
        loop.add_signal_handler(signal.SIGINT, self._interrupted)
        loop.add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # blocked by the entry point
        _advise(self.config)
        await self.workers.start(self.config)
        spawn(self._reload_when_wanted())
        if watch_since:
            spawn(self._watch(watch_since))

    async def report(self) -> Report:
        report = await self.workers.report()
        report.counters.update({("reloads", outcome): n for outcome, n in self.reloads.items()})
        return report

    async def drain(self, last_use_of_workers: Callable[[], Awaitable[None]]) -> bool:
        """Returns whether all quota usage was saved."""
        log.info("draining")
        await asyncio.sleep(self.config.settings.server.drain_delay)
        await last_use_of_workers()
        # Unlink while we still listen: afterwards, the path may belong to a new gateway.
        _unlink(self.endpoints)
        saved = await self.workers.drain()
        _unlink(self.admin_endpoints)
        # Closing the loop would restore SIGHUP's default, which kills.
        asyncio.get_running_loop().remove_signal_handler(signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        log.info("stopped")
        return saved

    def _interrupted(self) -> None:
        if self.stopping.is_set():  # a second Ctrl-C will not wait
            os._exit(128 + signal.SIGINT)
        self.stopping.set()

    async def _watch(self, since: int) -> None:
        def files() -> list[Path]:
            assert self._path
            return [self._path, *self.config.settings.files]

        async for _ in watch.changes(files, since, self.stopping):
            self._reload_wanted.set()

    async def _reload_when_wanted(self) -> None:
        """However many signals and changes come during one reload, they cause one more."""
        while True:
            await self._reload_wanted.wait()
            self._reload_wanted.clear()
            try:
                await self.reload()
            except ConfigError:
                pass  # it has been logged
            except Exception:  # later reloads must still happen
                log.exception("reload_failed")

    async def reload(self) -> list[str]:
        """Returns the changes that need a restart. After a ConfigError, nothing has changed."""
        async with self._reloading:
            try:
                if not self._path:
                    raise ConfigError(["this gateway was started without a file"])
                loaded = await reload.load_aside(self._path, self._overrides)
                if self.stopping.is_set():
                    raise ConfigError(["this gateway is stopping"])
                reload.refuse_emptied(self.config, loaded)
                config, needs_restart = reload.keep_fixed(self.config, loaded)
                await self.workers.apply(config)
            except ConfigError as error:
                self.reloads["failed"] += 1
                log.error("reload_failed", errors=error.problems)
                raise
            self.config = config
            self.reloads["ok"] += 1
            _advise(config)
            if needs_restart:
                log.warning("restart_needed", settings=needs_restart)
            log.info("reloaded")
            return needs_restart


def _unlink(endpoints: list[Endpoint]) -> None:
    for endpoint in endpoints:
        if endpoint.path:
            with contextlib.suppress(OSError):  # the drain must go on
                os.unlink(endpoint.path)


def _advise(config: Config) -> None:
    for warning in warnings(config):
        log.warning("check_config", advice=warning)

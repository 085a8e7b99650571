"""The workers, as the supervisor sees them: this process itself, or several children."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any, Protocol

import structlog

from gateway.config.loading import Config
from gateway.downstream.sockets import Sockets
from gateway.runtime.calls import Caller
from gateway.runtime.worker import USAGE_LOST, Report, Worker
from gateway.telemetry import logs
from gateway.telemetry.stats import Series
from policies.background import repeat

# So that a worker that dies as it starts does not take all of a core.
_RESTART_PAUSE = 0.5
# Past drain_timeout a worker waits for bans, events and Redis, 2 s each, and then saves its usage.
_EXIT_MARGIN = 8.0
# A worker that does not answer still gets its share of new connections, so it is replaced.
_PING_EVERY = 2.0
_STUCK_AFTER = 10.0
# One that used this much CPU time meanwhile is busy. Killing it would lose its requests, and leave
# the load to the others. It gets this many such waits, since it may also be in an endless loop.
_BUSY_SECONDS = 0.1
_BUSY_WAITS = 6
# Any other call may be slow only because Redis is, and killing a worker loses its pending usage.
_MUST_ANSWER = ("ping", "apply")
# Reports leave out a worker that takes longer, so that a frozen one cannot hold up a scrape.
_PATIENCE = {"report": 1.0, "top": 1.0, "fleet": 1.0}

log = structlog.get_logger()


class WorkerPool(Protocol):
    async def start(self, config: Config) -> None: ...

    async def apply(self, config: Config) -> None: ...

    async def drain(self) -> bool:
        """Returns whether all quota usage was saved."""

    async def ask(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of every Worker that is there to answer."""

    async def ask_one(self, method: str, *arguments: object) -> Any:
        """Call a method of one Worker. Raises ConnectionError if none answers."""

    async def report(self) -> Report: ...


class OneProcess:
    def __init__(self, config: Config, sockets: Sockets) -> None:
        self._worker = worker = Worker(config, sockets, 0)
        self.start, self.apply = worker.start, worker.apply
        self.drain, self.report = worker.drain, worker.report

    async def ask(self, method: str, *arguments: object) -> list[Any]:
        return [await self.ask_one(method, *arguments)]

    async def ask_one(self, method: str, *arguments: object) -> Any:
        return await getattr(self._worker, method)(*arguments)


class ProcessPool:
    def __init__(self, config: Config, shares: list[Sockets]) -> None:
        self._config = config
        # Held open here too, so that connections wait for a worker's replacement.
        self._shares = shares
        self._processes: dict[int, asyncio.subprocess.Process] = {}
        self._callers: dict[int, Caller] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._draining = False
        # A worker's counts outlive it, or every total would dip when one is replaced.
        self._last_counters: dict[int, Series] = {}
        self._departed = Series()

    async def start(self, config: Config) -> None:
        indexes = range(len(self._shares))
        await asyncio.gather(*map(self._spawn, indexes))
        self._keepers = [asyncio.create_task(self._keep(index)) for index in indexes]
        self._pinger = repeat(self._ping, _PING_EVERY)

    async def _spawn(self, index: int) -> None:
        ours, theirs = socket.socketpair()
        listeners = [(listener.fileno(), role) for listener, role in self._shares[index]]
        with theirs:
            self._processes[index] = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "gateway.runtime.child", str(theirs.fileno())),
                pass_fds=[theirs.fileno(), *(descriptor for descriptor, _ in listeners)],
                stdin=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.PIPE,
                # Out of the terminal's reach: Ctrl-C goes to us, and we drain the workers in order.
                start_new_session=True,
            )
        caller = await Caller.over(ours)
        await caller.call("start", config := self._config, listeners, index)
        while config is not self._config:  # reloaded meanwhile
            await caller.call("apply", config := self._config)
        self._callers[index] = caller

    async def _keep(self, index: int) -> None:
        while True:
            process = self._processes[index]
            await _pass_on_logs(process)
            status = await process.wait()
            if caller := self._callers.pop(index, None):
                caller.close()
            self._departed.update(self._last_counters.pop(index, {}))
            if not self._draining:
                log.error("worker_died", pid=process.pid, status=status)
                self._departed["worker_deaths",] += 1
                await asyncio.sleep(_RESTART_PAUSE)
            if self._draining:
                return
            try:
                await self._spawn(index)
            except Exception as error:
                log.error("worker_failed_to_start", cause=str(error))
                _signal(self._processes[index], signal.SIGKILL)
            if self._draining:
                _signal(self._processes[index], signal.SIGTERM)

    async def apply(self, config: Config) -> None:
        previous, self._config = self._config, config
        try:
            await self.ask("apply", config)
        except Exception:
            self._config = previous
            await self.ask("apply", previous)
            raise

    async def _call(self, index: int, method: str, *arguments: object) -> Any:
        caller, process = self._callers.get(index), self._processes[index]
        if not caller:
            raise ConnectionResetError
        call = asyncio.ensure_future(caller.call(method, *arguments))
        try:
            if method in _MUST_ANSWER:
                await _wait_while_busy(call, process.pid)
                if not call.done():
                    _kill_stuck(process)
            else:
                await asyncio.wait([call], timeout=_STUCK_AFTER)
            if not call.done():
                raise ConnectionResetError
            return call.result()
        finally:
            call.cancel()

    async def _ping(self) -> None:
        await self._ask_each("ping")

    async def _ask_each(self, method: str, *arguments: object) -> dict[int, Any]:
        indexes = list(self._callers)
        calls = (
            asyncio.wait_for(self._call(index, method, *arguments), _PATIENCE.get(method))
            for index in indexes
        )
        answers = dict(
            zip(indexes, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        )
        for index, answer in list(answers.items()):
            if isinstance(answer, ConnectionError | TimeoutError):
                del answers[index]  # a dead or stuck worker is replaced elsewhere
            elif isinstance(answer, BaseException):
                raise answer
        return answers

    async def ask(self, method: str, *arguments: object) -> list[Any]:
        return list((await self._ask_each(method, *arguments)).values())

    async def ask_one(self, method: str, *arguments: object) -> Any:
        return await self._call(min(self._callers, default=0), method, *arguments)

    async def report(self) -> Report:
        total = Report(Series(), Series())
        for index, report in (await self._ask_each("report")).items():
            if index in self._callers:
                self._last_counters[index] = report.counters
            total.gauges.update(report.gauges)
        for counters in (self._departed, *self._last_counters.values()):
            total.counters.update(counters)
        total.counters["log_lines_dropped",] += logs.dropped_lines()
        return total

    async def drain(self) -> bool:
        self._draining = True
        self._pinger.cancel()
        for share in self._shares:
            for listener, _ in share:
                listener.close()
        for process in self._processes.values():
            _signal(process, signal.SIGTERM)
        timeout = self._config.settings.server.drain_timeout + _EXIT_MARGIN
        await asyncio.wait(self._keepers, timeout=timeout)
        stuck = [process for process in self._processes.values() if process.returncode is None]
        for process in stuck:
            _kill_stuck(process)
        return not stuck and all(each.returncode != USAGE_LOST for each in self._processes.values())


async def _wait_while_busy(call: asyncio.Future[Any], pid: int) -> None:
    for _ in range(_BUSY_WAITS):
        used = _cpu_seconds(pid)
        await asyncio.wait([call], timeout=_STUCK_AFTER)
        if call.done() or _cpu_seconds(pid) - used < _BUSY_SECONDS:
            return


def _cpu_seconds(pid: int) -> float:
    """Zero where Linux's /proc is missing, so that there no worker counts as busy."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0.0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _kill_stuck(process: asyncio.subprocess.Process) -> None:
    log.error("worker_stuck", pid=process.pid)
    _signal(process, signal.SIGKILL)


def _signal(process: asyncio.subprocess.Process, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):  # it has ended already
        process.send_signal(number)


async def _pass_on_logs(process: asyncio.subprocess.Process) -> None:
    """Through one writer, so that the workers' lines never run into each other."""
    assert process.stderr
    partial = b""
    while data := await process.stderr.read(1 << 16):
        *lines, partial = (partial + data).split(b"\n")
        for line in lines:
            logs.write_json(line.decode(errors="replace"))

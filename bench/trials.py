"""The measurements that several scenarios share."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from bench import host
from bench.load.traffic import Traffic
from bench.load.wrk import Wrk
from bench.proxies.contenders import Contender
from bench.proxies.job import Job, Proxy
from bench.rig import Rig
from bench.rounds import Trial, in_turns
from bench.table import Figures, Rows

# Enough for connections, caches and LuaJIT to settle, and for each caller to be known.
WARM_UP = 5_000
RATE = "Requests/s"
PROXY_CPU = "Proxy CPU, µs each"
REDIS_CPU = "Redis CPU, µs each"


class Meter:
    """What the work since its creation cost. A busy load core means that it set the pace."""

    def __init__(self, proxy: Proxy) -> None:
        servers = {PROXY_CPU: proxy.server, REDIS_CPU: proxy.redis}
        self._pids = {column: server.pid for column, server in servers.items() if server}
        self._spent = {column: host.cpu_seconds(pid) for column, pid in self._pids.items()}
        self._ticks = host.ticks(*host.LOAD_CORES)
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def costs(self, count: float) -> Figures:
        busy = host.ticks(*host.LOAD_CORES).busy_since(self._ticks)
        return {
            column: (host.cpu_seconds(pid) - self._spent[column]) * 1e6 / count
            for column, pid in self._pids.items()
        } | {"Load cores busy, %": 100 * busy}


def throughput(
    rig: Rig,
    proxy: Proxy,
    traffic: Traffic,
    each_second: Callable[[], object] | None = None,
    warm_up: int = 0,
) -> Trial:
    """Warms the proxy up, and returns the trial."""
    wrk = Wrk(rig, proxy.tls_port or proxy.port, traffic, tls=bool(proxy.tls_port))
    wrk.send(warm_up or max(WARM_UP, traffic.callers, traffic.urls)).result().all_allowed()

    def trial() -> Figures:
        meter, run = Meter(proxy), wrk.start(rig.options.seconds)
        if each_second:
            for _ in range(rig.options.seconds):
                time.sleep(0.5)
                each_second()
                time.sleep(0.5)
        result = run.result().all_allowed()
        figures = {RATE: result.responses / result.seconds, "p99, ms": result.p99_us / 1000}
        return figures | meter.costs(result.responses)

    return trial


def trials_of(
    rig: Rig, job: Job, contenders: Iterable[Contender], prepare: Callable[[Proxy], Trial]
) -> dict[str, Trial]:
    return {c.name: prepare(c.start(rig, job)) for c in contenders if c.chosen(rig)}


def race(rig: Rig, job: Job, contenders: Iterable[Contender], traffic: Traffic) -> Rows:
    trials = trials_of(rig, job, contenders, partial(throughput, rig, traffic=traffic))
    return in_turns(trials, rig.options.rounds)

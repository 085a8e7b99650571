"""`in_flight = "auto"` under overload, beside fixed numbers and Envoy's adaptive filter.

The upstreams mostly sleep, so many runs go on at once, each with its own proxy and upstream.
"""

import asyncio
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import uvloop

from bench import backends, charts
from bench.load.overload import PATIENCE, Callers, Workers
from bench.load.traffic import REALISTIC
from bench.proxies import envoy, gateway
from bench.proxies.job import Job, Proxy
from bench.rig import Rig, Server, free_port
from bench.rounds import Trial, in_turns
from bench.table import Rows, Table, with_ratios
from bench.trials import throughput

# Seconds into a run: the upstream changes, has had 15 s to be followed, and the run ends.
_CHANGE, _SETTLED, _END = 8, 23, 38
_AUTO = 'in_flight = "auto"'


class Case(NamedTuple):
    workers: int
    later: int  # workers
    rate: int = 220
    burst: int = 1
    mixed: bool = False
    slower: int = 1  # after the change
    overloaded: bool = True

    def request(self, chance: random.Random, elapsed: float) -> tuple[str, float]:
        path, seconds = "/page", 0.1 * (self.slower if elapsed > _CHANGE else 1)
        if self.mixed:
            path, seconds = ("/search", 0.3) if chance.random() < 0.2 else ("/page", 0.01)
        return path, seconds * chance.uniform(0.8, 1.2)


_SHRINKING, _GROWING = "16 workers, then 4", "4 workers, then 16"
_CASES = {
    "8 workers": Case(8, 8),
    _SHRINKING: Case(16, 4),
    _GROWING: Case(4, 16),
    "4 workers, mixed requests": Case(4, 4, rate=170, mixed=True),
    "Half used, in bursts": Case(8, 8, rate=40, burst=40, overloaded=False),
    "Never full; then slower": Case(1000, 1000, rate=100, slower=5, overloaded=False),
}


class Front(NamedTuple):
    proxies: list[Server]
    fails: Server | None = None  # just before the upstream changes


class Result(NamedTuple):
    share: float
    slowdown: float  # the upstream's own latency, over its unloaded figure


def _gateways(
    queue: str, rig: Rig, origin_port: int, count: int = 1, workers: int = 1, outage: bool = False
) -> Front:
    redis = backends.redis(rig) if count * workers > 1 else None
    text = f"[server]\nworkers = {workers}\n" + gateway.upstream(origin_port)
    text += f'queue = {{ {queue}, max_wait = "1s" }}\n' if queue else ""
    text += gateway.ACCEPT_ANY_KEY + (gateway.store(redis, "local") if redis else "")
    proxies = [gateway.serve(rig, rig.write("gateway.toml", text)) for _ in range(count)]
    return Front(proxies, redis if outage else None)


Start = Callable[[Rig, int], Front]
Run = tuple[str, str]  # the names of a case and a front


async def _load(case: Case, workers: Workers, front: Front) -> Result:
    loop, chance = asyncio.get_running_loop(), random.Random(0)
    callers, began, due = Callers([proxy.port for proxy in front.proxies]), loop.time(), 0.0
    loop.call_later(_CHANGE, workers.resize, case.later)
    if front.fails:
        loop.call_later(_CHANGE - 1, front.fails.process.kill)
    async with asyncio.TaskGroup() as calls:
        while due < _END:
            await asyncio.sleep(began + due - loop.time())
            for _ in range(case.burst):
                calls.create_task(callers.call(*case.request(chance, due)))
            due += case.burst / case.rate if case.burst > 1 else chance.expovariate(case.rate)
    callers.close()
    done, answered = (
        [work for work in works if _SETTLED <= work.ended - began < _END]
        for works in (workers.done, callers.answered)
    )
    slowdown = sum(work.took for work in done) / (sum(work.seconds for work in done) or 1)
    if not case.overloaded:
        return Result(len(callers.answered) / callers.sent, slowdown)
    return Result(sum(work.seconds for work in answered) / case.later / (_END - _SETTLED), slowdown)


async def _run_together(rig: Rig, fronts: dict[str, Start], runs: list[Run]) -> list[Result]:
    loads = []
    for case, front in runs:
        workers, port = Workers(_CASES[case].workers), free_port()
        rig.callback((await workers.listen(port)).close)
        started = await asyncio.to_thread(fronts[front], rig, port)
        loads.append(partial(_load, _CASES[case], workers, started))
    await asyncio.sleep(2)  # for the processes of a fleet to count each other
    return await asyncio.gather(*(load() for load in loads))


def _run(rig: Rig, cases: list[str], fronts: dict[str, Start], at_once: int) -> dict[Run, Result]:
    runs, results = [(case, front) for case in cases for front in fronts], []
    for first in range(0, len(runs), at_once):
        with Rig(rig.options) as own:
            results += uvloop.run(_run_together(own, fronts, runs[first : first + at_once]))
    return dict(zip(runs, results, strict=True))


def _faults(results: dict[Run, Result]) -> list[str]:
    faults = []
    for (name, front), (share, slowdown) in results.items():
        case = _CASES[name]
        least = 1 if not case.overloaded else 0.85 if case.mixed else 0.9
        if share < least or (case.overloaded and slowdown >= 2):
            faults.append(
                f"{name}, {front}: a share of {share:.2f} at {slowdown:.1f} times latency"
            )
    return faults


_CAPTION = (
    f"The share of the upstream's possible work that was answered within {PATIENCE:g} s, from 15 s"
    " after it changes. Where it has room, the share of all requests. One run."
)


def capacity(rig: Rig) -> Table:
    fronts: dict[str, Start] = {
        "No queue": partial(_gateways, ""),
        "in_flight = 8": partial(_gateways, "in_flight = 8"),
        "Envoy, adaptive": lambda rig, port: Front([envoy.adaptive(rig, port)]),
        _AUTO: partial(_gateways, _AUTO),
    }
    results = _run(rig, list(_CASES), fronts, at_once=12)
    rows = {case: {front: results[case, front].share for front in fronts} for case in _CASES}
    if rig.options.charts:
        charts.capacity(rows, ours=_AUTO)
    for case, row in rows.items():
        row["Its latency, times unloaded"] = results[case, _AUTO].slowdown
    return Table(_CAPTION, rows, _faults({run: r for run, r in results.items() if _AUTO in run}))


def capacity_fleet(rig: Rig) -> Table:
    fronts: dict[str, Start] = {
        "Two gateways": partial(_gateways, _AUTO, count=2),
        "Four workers": partial(_gateways, _AUTO, workers=4),
        "Two gateways, Redis down": partial(_gateways, _AUTO, count=2, outage=True),
        "Four workers, Redis down": partial(_gateways, _AUTO, workers=4, outage=True),
    }
    results = _run(rig, [_SHRINKING, _GROWING], fronts, at_once=4)
    rows: Rows = {
        f"{front}; {case}": {"Share": share, "Latency, times unloaded": slowdown}
        for (case, front), (share, slowdown) in results.items()
    }
    return Table(_CAPTION, rows, _faults(results))


def idle_auto(rig: Rig) -> Table:
    origin = backends.origin(rig)

    def prepare(queue: str, shared: bool) -> Trial:
        redis = backends.redis(rig) if shared else None
        text = '[server]\ntrusted_proxies = ["127.0.0.1"]\n' + gateway.upstream(origin.port) + queue
        text += (gateway.store(redis) if redis else "") + gateway.Gateway().policies(
            Job(origin.port)
        )
        proxy = Proxy(gateway.serve(rig, rig.write("gateway.toml", text)), redis)
        return throughput(rig, proxy, REALISTIC)

    rows: Rows = {}
    for store in ("Memory", "Redis"):
        queues = {"no queue": "", "auto": f"queue = {{ {_AUTO} }}\n"}
        trials = {f"{store}, {name}": prepare(q, store == "Redis") for name, q in queues.items()}
        rows |= with_ratios(in_turns(trials, rig.options.rounds), f"{store}, no queue")
    return Table("What a queue with auto costs an upstream that has room.", rows)


SCENARIOS = {scenario.__name__: scenario for scenario in (capacity, capacity_fleet, idle_auto)}

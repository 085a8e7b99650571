"""The leaky-bucket queue, as the origin sees it."""

import asyncio
import random
import re
import time
from bisect import bisect_left
from statistics import median

import uvloop
from aiohttp import ClientSession, TCPConnector

from bench import backends, charts
from bench.backends import Arrivals
from bench.host import Failure
from bench.load.client import Client
from bench.load.traffic import Traffic, identity
from bench.load.wrk import Wrk
from bench.proxies import gateway, nginx
from bench.proxies.contenders import LIMIT_REQ, Contender
from bench.proxies.job import Job, Proxy
from bench.rig import LOOPBACK, Rig, Server, free_port, wait_until
from bench.rounds import Trial, Worst, in_turns
from bench.table import Figures, Table, with_ratios
from bench.trials import Meter, trials_of

_TIMED = "/api/timed"
_SETTLE = 0.5
# When each burst begins, in seconds, and how many requests it has.
_BURSTS = {0.5: 170, 2.0: 90, 2.7: 220, 5.0: 60, 5.5: 160, 7.0: 100}


def _queueing(rig: Rig, origin_port: int, rate: int, size: int, more: str = "") -> Proxy:
    queue = f'queue = {{ rate = "{rate}/s", size = {size}, max_wait = "25s" }}\n'
    text = gateway.upstream(origin_port) + queue + gateway.ACCEPT_ANY_KEY + more
    return Proxy(gateway.serve(rig, rig.write("gateway.toml", text)))


def _busiest_second(times: list[int]) -> int:
    return max(bisect_left(times, start + 1000) - index for index, start in enumerate(times))


def pace(rig: Rig) -> Table:
    origin = backends.origin(rig)
    arrivals = Arrivals(rig, origin)

    def prepare(rate: int, gateways: int) -> Trial:
        store = gateway.store(backends.redis(rig)) if gateways > 1 else ""
        traffic = Traffic(folder=_TIMED, connections=max(4, rate // 10))
        proxies = [_queueing(rig, origin.port, rate, 1_000, store) for _ in range(gateways)]
        loads = [Wrk(rig, proxy.port, traffic) for proxy in proxies]

        def trial() -> Figures:
            arrivals.take()
            runs = [wrk.start() for wrk in loads]
            time.sleep(_SETTLE)
            opening = arrivals.take()
            time.sleep(rig.options.seconds + 1)
            times = arrivals.take()
            for run in runs:
                run.stop().all_allowed()
            delivered = (len(times) - 1) * 1000 / (times[-1] - times[0])
            return {
                "Delivered, % of the setting": 100 * delivered / rate,
                "Busiest second": Worst(_busiest_second(opening + times)),
            }

        return trial

    trials = {
        f"{rate:,}/s, {name}": prepare(rate, gateways)
        for rate in (20, 200, 2_000)
        for gateways, name in ((1, "one gateway"), (2, "two sharing Redis"))
    }
    caption = "Queues that never empty. The busiest second is any 1,000 ms of any round."
    return Table(caption, in_turns(trials, rig.options.rounds))


def fairness(rig: Rig) -> Table:
    rate, size = 50, 50
    contenders = [
        Contender("gateway", lambda rig, job: _queueing(rig, job.origin_port, rate, size)),
        LIMIT_REQ._replace(start=lambda rig, job: nginx.delaying(rig, job, rate)),
    ]

    def prepare(proxy: Proxy) -> Trial:
        # One place stays free: with none, nginx would refuse the second client outright.
        wrk = Wrk(rig, proxy.port, Traffic(callers=1, connections=size - 1))
        second = Client(rig, proxy.port)

        def trial() -> Figures:
            run, turns = wrk.start(), []
            time.sleep(_SETTLE)
            deadline = time.monotonic() + rig.options.seconds
            while time.monotonic() < deadline:
                time.sleep(random.uniform(0, 2 / rate))  # or it would arrive in step with the turns
                turns.append(second.time("/api/items/", identity(1)) * rate)
            run.stop().all_allowed()
            time.sleep(size / rate)  # nginx keeps the places of those who left
            return {"Median wait, turns": median(turns), "Longest wait, turns": Worst(max(turns))}

        return trial

    trials = trials_of(rig, Job(backends.origin(rig).port, burst=size), contenders, prepare)
    caption = f"A second client's wait while the first fills a queue of {size}, at {rate} a second."
    return Table(caption, in_turns(trials, rig.options.rounds))


def depth(rig: Rig) -> Table:
    origin = backends.origin(rig)
    arrivals = Arrivals(rig, origin)

    def prepare(waiting: int) -> Trial:
        admin_port = free_port()
        proxy = _queueing(rig, origin.port, 2_000, waiting, gateway.admin(admin_port))
        wrk = Wrk(rig, proxy.port, Traffic(folder=_TIMED, connections=waiting))
        admin = Client(rig, admin_port)

        def queued() -> float:
            metrics = admin.ask("/metrics", {}).decode()
            return sum(map(float, re.findall(r"^gateway_queue_depth\S* (\S+)", metrics, re.M)))

        def trial() -> Figures:
            run = wrk.start()
            wait_until(lambda: queued() >= 0.95 * waiting, "the queue to fill")
            time.sleep(_SETTLE)
            arrivals.take()
            meter = Meter(proxy)
            time.sleep(rig.options.seconds)
            turns = len(arrivals.take())
            figures = meter.costs(turns) | {"Turns/s": turns / meter.seconds}
            run.stop().all_allowed()
            wait_until(lambda: not queued(), "the queue to empty")
            return figures

        return trial

    trials = {f"{waiting:,} waiting": prepare(waiting) for waiting in (100, 10_000)}
    rows = with_ratios(in_turns(trials, rig.options.rounds), next(iter(trials)))
    return Table("The cost of a turn, its request included, at 2,000 a second.", rows)


async def _send_bursts(server: Server) -> list[int]:
    """When each request was sent, in milliseconds since the epoch."""
    sent, chance = [], random.Random(0)

    async def send(session: ClientSession, delay: float) -> None:
        await asyncio.sleep(delay)
        sent.append(round(time.time() * 1000))
        async with session.get(f"http://{LOOPBACK}:{server.port}{_TIMED}/") as response:
            await response.read()
        if response.status != 200:
            raise Failure(f"a request in a burst got status {response.status}")

    delays = [at + chance.uniform(0, 0.3) for at, count in _BURSTS.items() for _ in range(count)]
    async with ClientSession(connector=TCPConnector(limit=0)) as session:
        await asyncio.gather(*(send(session, delay) for delay in delays))
    return sent


def bursts(rig: Rig) -> Table:
    origin, rate = backends.origin(rig), 100
    arrivals = Arrivals(rig, origin)
    sent = uvloop.run(_send_bursts(_queueing(rig, origin.port, rate, 1_000).server))
    arrived = arrivals.take()
    if rig.options.charts:
        charts.queue(sent, arrived, rate)
    rows: dict[str, Figures] = {
        name: {"Requests": len(times), "Busiest second": _busiest_second(times)}
        for name, times in (("sent to the gateway", sent), ("seen by the origin", arrived))
    }
    return Table(f"Bursts into a queue set to {rate} a second.", rows)


SCENARIOS = {scenario.__name__: scenario for scenario in (pace, fairness, depth, bursts)}

"""What the fleet's history costs: Redis's memory for a week of it, and throughput."""

import asyncio
import random
import re
import time
from collections import Counter
from functools import partial

import uvloop

from bench import backends
from bench.load.client import Client
from bench.load.traffic import Traffic
from bench.proxies import gateway
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job
from bench.rig import LOOPBACK, Rig, free_port
from bench.rounds import in_turns
from bench.table import Table, with_ratios
from bench.trials import throughput
from gateway.admin.own_history import FINEST, seconds_left, slot_at, steps
from gateway.admin.summary import Run, Summary
from gateway.telemetry.top import SAMPLED
from policies.history.model import Record
from policies.history.redis import RedisHistory
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location

_GATEWAYS = 20
_WEEK = 7 * 86_400
_MOST_MIB = 20


def _flooded(rng: random.Random, run: Run, with_subjects: bool) -> bytes:
    """Of a gateway with five limits and two upstreams, all of whose tables are full."""
    summary, limits = Summary(), ("edge", "plan", "monthly", "logins", "exports")
    summary.runs[run] = int(time.time()), False
    series = [("limits", name, outcome) for name in limits for outcome in ("allowed", "refused")]
    series += [("requests", "all", outcome) for outcome in ("served", "refused", "failed")]
    for name in "api", "site":
        series += [("upstreams", name, outcome) for outcome in ("answered", "500", "queue_full")]
        sums = "latency_us latency_count wait_us wait_count depth_ms limit_ms queue_ms"
        series += [("sums", name, each) for each in sums.split()]
    summary.counts.update({key: rng.randrange(10**6) for key in series})
    tables = [(name, measure) for name in limits for measure in ("requests", "refused")]
    for key in [*tables, *(("", each) for each in SAMPLED)] if with_subjects else ():
        addresses = (".".join(map(str, rng.randbytes(4))) for _ in range(150))
        summary.top.tables[key] = Counter({each: rng.randrange(10**4) for each in addresses})
    return summary.encode()


async def _store_a_week(port: int) -> tuple[int, float]:
    """Returns the number of records, and the MiB by which Redis grew."""
    client = RedisClient(parse_location(f"redis://{LOOPBACK}:{port}"), "gateway", 5)

    async def used() -> int:
        return int(re.search(rb"used_memory:(\d+)", await client.command("INFO", "memory"))[1])

    before, now, kept, rng, count = await used(), time.time(), steps(_WEEK), random.Random(1), 0
    for number in range(_GATEWAYS):
        run = Run(f"gateway-{number}.example.internal:{1000 + number}", f"{number:08}", 0)
        for step, length in kept.items():
            data = _flooded(rng, run, step > FINEST)
            slots = [slot_at(step, now - ago) for ago in range(length, -1, -step)]
            records = [Record(s, run.place, data, seconds_left(s, kept, now)) for s in slots]
            await RedisHistory(client).write(records)
            count += len(records)
    grown = await used() - before
    await client.close()
    return count, grown / 2**20


def history_size(rig: Rig) -> Table:
    redis, admin_port = backends.redis(rig), free_port()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        records, mib = runner.run(_store_a_week(redis.port))
    Gateway(more=gateway.admin(admin_port)).start(rig, Job(backends.origin(rig).port), redis)
    read = partial(Client(rig, admin_port).time, "/api/top?since=7d", gateway.AS_ADMIN)
    figures = {"Records": records, "Redis's memory, MiB": mib}
    figures |= {"First read, s": read(), "Next read, s": read()}
    faults = [f"a week takes over {_MOST_MIB} MiB"] * (mib > _MOST_MIB)
    caption = "A week of history, with every list full. The reads are of `gateway top --since 7d`."
    return Table(caption, {f"{_GATEWAYS} gateways": figures}, faults)


def history_cost(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port)
    files = {"no admin listener": "", "history": gateway.admin(free_port())}
    trials = {
        name: throughput(rig, Gateway(redis=True, more=more)(rig, job), Traffic())
        for name, more in files.items()
    }
    rows = with_ratios(in_turns(trials, rig.options.rounds), "no admin listener")
    return Table("Counting the leaders, and storing the history in Redis.", rows)


SCENARIOS = {scenario.__name__: scenario for scenario in (history_size, history_cost)}

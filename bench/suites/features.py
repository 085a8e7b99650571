"""What each feature costs: the gateway beside itself."""

import asyncio
import json
import random
import re
import subprocess
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import jwt
import uvloop

from bench import backends, host
from bench.load.client import Client, large_file
from bench.load.traffic import CALLERS, Traffic, address, identity
from bench.load.wrk import Wrk
from bench.proxies import gateway
from bench.proxies.contenders import Contender
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job
from bench.rig import LOOPBACK, Rig, free_port
from bench.rounds import in_turns
from bench.table import Figures, Table, with_ratios
from bench.trials import race, throughput
from policies.clock import wall_clock
from policies.model import SECOND, Charge, Plan, Rule
from policies.stores.memory import MemoryStore

_JWT_SECRET = "a secret that only the benchmark uses"
_PROBE_PAUSE = 0.002
_LONGEST_EXPIRY = 120
_LINES_A_RUN = 200_000


def keys(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port)
    expiry = int(time.time()) + 86_400

    def token_holder(caller: int) -> dict[str, str]:
        token = jwt.encode({"sub": f"client-{caller}", "exp": expiry}, _JWT_SECRET)
        return {"X-Forwarded-For": address(caller), "Authorization": f"Bearer {token}"}

    verifying = Gateway(clients=0, more=f'[keys.jwt]\nsecret = "{_JWT_SECRET}"\n')
    service = f"http://{LOOPBACK}:{job.origin_port}/lookup"
    asking = Gateway(clients=0, more=f'[keys]\nlookup = "{service}"\n')
    trials = {
        "listed key": throughput(rig, Gateway()(rig, job), Traffic()),
        "cached JWT": throughput(rig, verifying(rig, job), Traffic(identity=token_holder)),
        "looked-up key": throughput(rig, asking(rig, job), Traffic()),
    }
    rows = with_ratios(in_turns(trials, rig.options.rounds), "listed key")
    return Table("1,000 clients, known in three ways.", rows)


def clients(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port)
    proxies = {f"{n:,} clients": Gateway(clients=n)(rig, job) for n in (CALLERS, 100_000)}
    trials = {name: throughput(rig, proxy, Traffic()) for name, proxy in proxies.items()}
    rows = with_ratios(in_turns(trials, rig.options.rounds), next(iter(trials)))
    for name, proxy in proxies.items():
        rows[name]["Start to first answer, s"] = proxy.server.startup_seconds
    return Table("Clients listed in the file, of which 1,000 are calling.", rows)


def metering(rig: Rig) -> Table:
    tokens = '[limits.tokens]\nper = "client"\nrate = "1000000/hour"\ncost = 10\n'
    metered = tokens + 'cost_from = "json:/usage/total_tokens"\n'
    contenders = [
        Contender("fixed cost", Gateway(more=tokens)),
        Contender("metered", Gateway(more=metered)),
    ]
    rows = race(rig, Job(backends.origin(rig).port), contenders, Traffic(folder="/api/events"))
    caption = f"Streams of {backends.EVENTS_A_STREAM} server-sent events, sent without a pause."
    return Table(caption, with_ratios(rows, "fixed cost"))


def reporting(rig: Rig) -> Table:
    job, admin_port = Job(backends.origin(rig).port), free_port()
    admin = Client(rig, admin_port)

    def scrape() -> None:
        for path in ("/metrics", "/api/top"):
            admin.ask(path, gateway.AS_ADMIN)

    watched = Gateway(more=gateway.admin(admin_port))
    logged = Gateway(more="[log]\naccess = true\n")
    trials = {
        "neither": throughput(rig, Gateway()(rig, job), Traffic()),
        "admin listener": throughput(rig, watched(rig, job), Traffic(), each_second=scrape),
        "access log": throughput(rig, logged(rig, job), Traffic()),
    }
    rows = with_ratios(in_turns(trials, rig.options.rounds), "neither")
    return Table("Metrics and top are read each second. The access log goes to a file.", rows)


def _starter_file(rig: Rig) -> Path:
    path = rig.path("gateway.toml")
    subprocess.run([*gateway.COMMAND, "init", "-c", path], check=True, capture_output=True)
    return path


def addresses(rig: Rig) -> Table:
    origin, count = backends.origin(rig), rig.options.subjects
    text = _starter_file(rig).read_text()
    text = re.sub(r'(rate = "\d+)/\w+', r"\1/day", text)
    text = re.sub(r"\$\{GATEWAY_UPSTREAM.*\}", f"http://{LOOPBACK}:{origin.port}", text)
    text = text.replace("# trusted_proxies", "trusted_proxies")
    server = gateway.serve(rig, rig.write("gateway.toml", text))

    def anonymous(caller: int) -> dict[str, str]:
        return {"X-Forwarded-For": address(caller)}

    # Few connections, so that the probe's latency is the gateway's pauses and not its backlog.
    wrk = Wrk(rig, server.port, Traffic(count, anonymous, connections=16))
    probe = Client(rig, server.port)
    probe.ask("/", anonymous(0))
    before, run, waits = host.resident_mib(server.pid), wrk.send(count), []
    while run.going:
        waits.append(probe.time("/", anonymous(len(waits) % count)))
        time.sleep(_PROBE_PAUSE)
    run.result().all_allowed()
    figures = {
        "Memory added, MiB": host.resident_mib(server.pid) - before,
        "Probe's worst latency, ms": max(waits) * 1000,
    }
    caption = (
        "The starter file, its periods a day long so that nothing expires."
        " As the table fills, a probe meets every pause from growth or garbage collection."
    )
    return Table(caption, {f"{count:,} addresses": figures})


def expiry(rig: Rig) -> Table:
    """In this process, where the clock can jump: from outside, it would take the period itself."""
    count, now = rig.options.subjects, wall_clock()
    store = MemoryStore(lambda: now)
    rules = (
        Rule(name, "ip", algorithm, count=60, period=60 * SECOND, capacity=60)
        for name, algorithm in (("edge", "sliding_window"), ("plan", "token_bucket"))
    )
    plan = Plan([Charge(rule, 1) for rule in rules])
    for subject in map(address, range(count)):
        store.decide(plan, (subject, subject))
    now += 3600 * SECOND

    async def watch() -> Figures:
        await store.start()
        started, longest = time.monotonic(), 0.0
        while store.buckets.size:
            if (asleep := time.monotonic()) - started > _LONGEST_EXPIRY:
                raise host.Failure(f"{store.buckets.size:,} expired buckets were never freed")
            await asyncio.sleep(0.001)
            longest = max(longest, time.monotonic() - asleep)
        await store.close()
        return {"Longest pause, ms": longest * 1000, "All freed in, s": time.monotonic() - started}

    caption = "The memory store's event loop, when two buckets of every subject expire at once."
    return Table(caption, {f"{count:,} subjects": uvloop.run(watch())})


def transfer(rig: Rig) -> Table:
    job, file, rows = Job(backends.origin(rig).port), large_file(rig, 1024), {}
    for move in (Client.download, Client.upload):
        server = Gateway()(rig, job).server
        client = Client(rig, server.port)
        client.ask("/api/items/", identity(0))
        before = host.resident_mib(server.pid)
        move(client, file)
        added = host.resident_mib(server.pid, peak=True) - before
        rows[move.__name__] = {"Peak memory added, MiB": added}
    return Table("One transfer of 1 GiB.", rows)


def _combined_log(lines: int) -> Iterator[str]:
    """100 requests a second from up to 20,000 addresses, a few of which send most."""
    chance, start = random.Random(0), datetime(2025, 1, 1, tzinfo=UTC)
    for line in range(lines):
        who = address(int(20_000 ** chance.random()))
        when = start + timedelta(seconds=line // 100 - chance.randrange(3))
        action = "POST /exports" if chance.random() < 0.02 else "GET /items"
        yield (
            f"{who} - - [{when:%d/%b/%Y:%H:%M:%S %z}]"
            f' "{action}/{chance.randrange(5_000)} HTTP/1.1" 200 1024'
            ' "https://app.example.com/" "Mozilla/5.0 (X11; Linux x86_64) Firefox/130.0"\n'
        )


def simulate(rig: Rig) -> Table:
    log = rig.write("access.log", _combined_log(_LINES_A_RUN))
    command = [*gateway.COMMAND, "simulate", "--json", "-c", _starter_file(rig), log]

    def trial() -> Figures:
        started = time.monotonic()
        summary = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        if summary["requests"] != _LINES_A_RUN:
            raise host.Failure(f"it replayed {summary['requests']:,} of {_LINES_A_RUN:,} lines")
        return {"Lines/s": _LINES_A_RUN / (time.monotonic() - started)}

    caption = f"{_LINES_A_RUN:,} combined log lines under the starter file, start-up included."
    return Table(caption, in_turns({"gateway simulate": trial}, rig.options.rounds))


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (keys, clients, metering, reporting, addresses, expiry, transfer, simulate)
}

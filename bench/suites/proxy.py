"""The gateway beside its peers."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import quantiles

import trustme
import uvloop

from bench import backends, charts
from bench.host import Failure
from bench.load import echoes
from bench.load.client import Client, large_file
from bench.load.traffic import BROWSER_HEADERS, CALLERS, REALISTIC, Traffic, address, identity, key
from bench.load.wrk import Wrk
from bench.proxies.contenders import EVERYONE, LIMIT_REQ, LUA, LUA_ONCE, ON_MEMORY, ON_REDIS
from bench.proxies.gateway import ACCEPT_ANY_KEY, Gateway
from bench.proxies.job import Job, Proxy
from bench.rig import LOOPBACK, Rig, free_port
from bench.rounds import Trial, in_turns
from bench.table import Figures, Rows, Table, with_ratios
from bench.trials import RATE, REDIS_CPU, WARM_UP, Meter, race, throughput, trials_of

_USUAL = (ON_REDIS, LUA, LIMIT_REQ)
_STORES = {"memory": False, "Redis": True}
_PROBE_PAUSE = 0.002
_TRANSFER_MIB = 100


def _job(rig: Rig) -> Job:
    return Job(backends.origin(rig).port)


def _from_one_address(caller: int) -> dict[str, str]:
    return {"X-Forwarded-For": address(0), "X-API-Key": key(caller)}


def allowed(rig: Rig) -> Table:
    rows = race(rig, _job(rig), EVERYONE, REALISTIC)
    if rig.options.charts:
        shared = {name for name, row in rows.items() if REDIS_CPU in row}
        charts.throughput({name: row[RATE] for name, row in rows.items()}, shared)
    caption = "Three limits, 1,000 keys, 64 connections, 1 KiB responses."
    caption += " Requests have 12 fields and 40,000 URLs; responses have 11 fields."
    return Table(caption, with_ratios(rows, LUA.name))


def small_heads(rig: Rig) -> Table:
    rows = race(rig, _job(rig), EVERYONE, Traffic())
    return Table(
        "The same, with three request fields and five in a response.", with_ratios(rows, LUA.name)
    )


def one_address(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port, burst=2_000_000, refill_seconds=60)
    rows = race(rig, job, (ON_REDIS, LUA, LUA_ONCE), Traffic(identity=_from_one_address))
    return Table("The same 1,000 keys, all from one address.", with_ratios(rows, LUA.name))


def passers_by(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port, burst=100, key_burst=100, refill_seconds=0.01)
    gateway = ON_REDIS._replace(start=Gateway(redis=True, clients=0, more=ACCEPT_ANY_KEY))
    rows = race(rig, job, (gateway, LUA, LUA_ONCE), Traffic(callers=50_000))
    caption = "50,000 callers far within their limits, whose state expires between requests."
    return Table(caption, with_ratios(rows, LUA.name))


def _flood(rig: Rig, job: Job, caption: str) -> Table:
    # The gateway takes any key here, so that each of the good client's requests can be a first.
    contenders = [
        contender._replace(start=replace(contender.start, clients=0, more=ACCEPT_ANY_KEY))
        if isinstance(contender.start, Gateway)
        else contender
        for contender in EVERYONE
    ]

    def prepare(proxy: Proxy) -> Trial:
        wrk, client = Wrk(rig, proxy.port, Traffic()), Client(rig, proxy.port)
        newcomers = itertools.count(CALLERS)

        def trial() -> Figures:
            wrk.send(WARM_UP).result()  # also spends what has refilled since the last round
            meter, run = Meter(proxy), wrk.start(rig.options.seconds)
            waits, statuses = [], set()
            while run.going:
                waits.append(client.time("/api/items/", identity(next(newcomers))))
                # wrk cannot tell a 429 from a 503, so the flood's statuses are sampled here.
                statuses.add(client.status("/api/items/", identity(len(waits) % CALLERS)))
                time.sleep(_PROBE_PAUSE)
            result = run.result().all_refused()
            if statuses - {200} != {429}:
                raise Failure(f"the flood was answered with {sorted(statuses)}")
            return {
                "Refusals/s": result.error_statuses / result.seconds,
                "Good client's p99, ms": quantiles(waits, n=100, method="inclusive")[-1] * 1000,
            } | meter.costs(result.responses)

        return trial

    rows = in_turns(trials_of(rig, job, contenders, prepare), rig.options.rounds)
    return Table(f"{caption} A good client calls beside them.", with_ratios(rows, LUA.name))


def flood(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port, key_burst=2)
    return _flood(rig, job, "1,000 keys over their limit, from addresses that are within theirs.")


def flood_by_address(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port, burst=2, key_burst=2)
    return _flood(rig, job, "1,000 callers over every limit, so that a peer's first check refuses.")


def latency(rig: Rig) -> Table:
    origin = backends.origin(rig)

    def prepare(proxy: Proxy) -> Trial:
        wrk = Wrk(rig, proxy.port, Traffic(connections=1))
        wrk.send(CALLERS).result().all_allowed()

        def trial() -> Figures:
            result = wrk.start(rig.options.seconds).result().all_allowed()
            rate = result.responses / result.seconds
            return {RATE: rate, "Median, µs": result.median_us, "p99, µs": result.p99_us}

        return trial

    trials = trials_of(rig, Job(origin.port), (*_USUAL, ON_MEMORY), prepare)
    rows = in_turns(trials | {"no proxy": prepare(Proxy(origin))}, rig.options.rounds)
    for name in trials:
        rows[name]["Added, µs"] = rows[name]["Median, µs"] - rows["no proxy"]["Median, µs"]
    return Table("One connection, one request at a time.", with_ratios(rows, LUA.name))


def _variation(caption: str, traffic: Traffic) -> Callable[[Rig], Table]:
    return lambda rig: Table(caption, with_ratios(race(rig, _job(rig), _USUAL, traffic), LUA.name))


def tls(rig: Rig) -> Table:
    pem = rig.path("server.pem")
    trustme.CA().issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(pem)
    rows = race(rig, Job(backends.origin(rig).port, pem=pem), _USUAL, Traffic())
    return Table("TLS 1.3 on 64 kept-alive connections.", with_ratios(rows, LUA.name))


def _transfers(caption: str, move: Callable[[Client, Path], None]) -> Callable[[Rig], Table]:
    def scenario(rig: Rig) -> Table:
        file = large_file(rig, _TRANSFER_MIB)

        def prepare(proxy: Proxy) -> Trial:
            client = Client(rig, proxy.port)
            move(client, file)

            def trial() -> Figures:
                meter, moved = Meter(proxy), 0
                while meter.seconds < rig.options.seconds:
                    move(client, file)
                    moved += _TRANSFER_MIB
                return {"MiB/s": moved / meter.seconds} | meter.costs(moved)

            return trial

        trials = trials_of(rig, _job(rig), (ON_MEMORY, LIMIT_REQ), prepare)
        rows = with_ratios(in_turns(trials, rig.options.rounds), LIMIT_REQ.name)
        return Table(f"{caption} of {_TRANSFER_MIB} MiB, one at a time; CPU is per MiB.", rows)

    return scenario


def websocket(rig: Rig) -> Table:
    job = Job(free_port())

    def prepare(proxy: Proxy) -> Trial:
        def trial(seconds: float = rig.options.seconds) -> Figures:
            meter = Meter(proxy)
            count = uvloop.run(echoes.count(proxy.port, job.origin_port, seconds))
            return {"Echoes/s": count / meter.seconds} | meter.costs(count)

        trial(seconds=0.5)
        return trial

    rows = in_turns(trials_of(rig, job, (ON_MEMORY, LIMIT_REQ), prepare), rig.options.rounds)
    caption = (
        f"1 KiB messages echoed on {echoes.SOCKETS} WebSockets."
        " Their two ends cost more than either proxy, so compare the proxies' CPU."
    )
    return Table(caption, rows)


def _on_each_store(rig: Rig, cases: list[tuple[str, Gateway, Traffic]]) -> Rows:
    """Ratios are to the first case on the same store."""
    rows: Rows = {}
    for store, redis in _STORES.items():
        with Rig(rig.options) as own:  # so that one store's processes are gone for the next
            job = _job(own)
            trials = {
                f"{store}, {name}": throughput(
                    own, replace(gateway, redis=redis)(own, job), traffic
                )
                for name, gateway, traffic in cases
            }
            rows |= with_ratios(in_turns(trials, rig.options.rounds), next(iter(trials)))
    return rows


def algorithms(rig: Rig) -> Table:
    names = ("token_bucket", "sliding_window", "sliding_log", "fixed_window")
    cases = [(name, Gateway(algorithm=name), Traffic()) for name in names]
    return Table("The gateway, with all three limits on one algorithm.", _on_each_store(rig, cases))


def subjects(rig: Rig) -> Table:
    def shared_address(caller: int) -> dict[str, str]:
        return {"X-Forwarded-For": address(caller % CALLERS), "X-API-Key": key(caller)}

    gateway = Gateway(clients=0, more=ACCEPT_ANY_KEY)
    cases = [
        (f"{count:,} keys", gateway, Traffic(count, shared_address))
        for count in (CALLERS, rig.options.subjects)
    ]
    caption = "The gateway, once every key has its two buckets. Keys come in turn."
    return Table(caption, _on_each_store(rig, cases))


def rules(rig: Rig) -> Table:
    cases = [(f"{count} limits and routes", Gateway(rules=count), Traffic()) for count in (3, 300)]
    caption = "The gateway, where three limits and the last route match."
    return Table(caption, _on_each_store(rig, cases))


def paths(rig: Rig) -> Table:
    def limited(count: int) -> tuple[str, Gateway, Traffic]:
        limits = "".join(
            f'[limits.item{n}]\nper = "client"\nrate = "80000/day"\nmatch.path = "/api/items/{n}"\n'
            for n in range(count)
        )
        return f"{count:,} in use", Gateway(more=limits), Traffic(urls=count)

    caption = (
        "The gateway, with a fourth limit for each path. Requests go to all the paths in turn."
    )
    return Table(caption, _on_each_store(rig, [limited(1), limited(10_000)]))


SCENARIOS = {
    "allowed": allowed,
    "small-heads": small_heads,
    "one-address": one_address,
    "passers-by": passers_by,
    "flood": flood,
    "flood-by-address": flood_by_address,
    "latency": latency,
    "connections": _variation("2,000 connections.", Traffic(connections=2_000)),
    "reconnect": _variation(
        "A new connection for each request.", Traffic(headers={"Connection": "close"})
    ),
    "headers": _variation(
        "A browser's headers, with its cookies.", Traffic(headers=BROWSER_HEADERS)
    ),
    "post": _variation("POSTs of 4 KiB.", Traffic(folder="/api/upload", body="x" * 4096)),
    "download": _transfers("Downloads", Client.download),
    "upload": _transfers("Uploads", Client.upload),
    "tls": tls,
    "websocket": websocket,
    "algorithms": algorithms,
    "subjects": subjects,
    "rules": rules,
    "paths": paths,
}

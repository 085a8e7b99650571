"""Everything that can go wrong in a day, beside traffic that must not notice."""

import csv
import json
import subprocess
import time
from collections.abc import Callable
from functools import partial

from bench import backends, host
from bench.distance import Distance
from bench.load import crowd
from bench.load.client import Client, large_file
from bench.load.traffic import Traffic, identity
from bench.load.wrk import Wrk
from bench.proxies import gateway
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job
from bench.rig import Rig, free_port, wait_until
from bench.table import Figures, Table

_IDLE, _SLOW, _ABANDONING, _RELOADS = 10_000, 1_000, 20, 50
_TRAFFIC = Traffic(folder="/api/billed", connections=32)
_QUOTA = """
[limits.monthly]
per = "client"
quota = "1000000/month"
match.path = "/api/billed/**"
"""
_BANNED = "203.0.113.1"  # only ever written in a header
# Resident memory rises with the first crowds and reloads and then levels off. A leak would not.
_WARM_UPS, _WARM_UP_RELOADS = 2, 10
# The allocator keeps some of what is freed, and Redis's connections open as they are needed.
_MEMORY_SLACK = 1.1
_DESCRIPTOR_SLACK = 4
# Long enough for the gateway to close its idle connections to the origins.
_SETTLE = 6

_FAILED, _MEMORY, _DESCRIPTORS = "Failed requests", "Memory, MiB", "Descriptors"
# wrk does not count the requests that are under way as it stops: one for each connection.
_UNSERVED = "Quota recorded, less requests served"


def soak(rig: Rig) -> Table:
    staying, leaving = backends.origin(rig), backends.origin(rig)
    redis, admin_port, config = (
        backends.redis(rig, saves=True),
        free_port(),
        rig.path("gateway.toml"),
    )
    distance, file = Distance(rig, redis, 0), large_file(rig, 1024)

    def write_config(edition: int) -> None:
        config.write_text(
            '[server]\ntrusted_proxies = ["127.0.0.1"]\nidle_timeout = "10min"\n'
            + gateway.upstream(staying.port, leaving.port)
            + gateway.store(distance.server, on_failure="local")
            + gateway.admin(admin_port)
            + Gateway(more=_QUOTA).policies(Job(staying.port, Job.burst + edition))
        )

    write_config(0)
    server = gateway.serve(rig, config)
    wrk, admin = Wrk(rig, server.port, _TRAFFIC), Client(rig, admin_port)

    def footprint() -> Figures:
        return {_MEMORY: host.resident_mib(server.pid), _DESCRIPTORS: host.descriptors(server.pid)}

    def change() -> None:
        """Ban and override, see the ban hold, and end both."""
        headers = gateway.AS_ADMIN | {"Content-Type": "application/json"}
        override = "/api/overrides/monthly/client-1"
        admin.ask("/api/bans", headers, "POST", json.dumps({"who": _BANNED}))
        admin.ask(override, headers, "PUT", json.dumps({"number": "2000000/month"}))
        probe, banned = Client(rig, server.port), identity(0) | {"X-Forwarded-For": _BANNED}
        wait_until(lambda: probe.status("/api/items/", banned) == 403, "a ban to hold")
        probe.close()
        time.sleep(rig.options.seconds / 8)
        for path in (f"/api/bans/{_BANNED}", override):
            admin.ask(path, headers, "DELETE")

    def recorded() -> int:
        export = [*gateway.COMMAND, "usage", "--all", "--csv", "-c", config]
        lines = subprocess.check_output(export, text=True).splitlines()
        return sum(int(row["used"]) for row in csv.DictReader(lines))

    def endure(reloads: int, mishaps: dict[int, Callable[[], object]]) -> Figures:
        """Figures are taken once the crowd has left. A mishap follows the reload of its number."""
        recorded_before = recorded()
        with (
            crowd.idle(server.port, _IDLE) as idle,
            crowd.slow(server.port, _SLOW),
            crowd.abandoning(server.port, _ABANDONING, file),
        ):
            run = wrk.start()
            for edition in range(1, reloads + 1):
                time.sleep(rig.options.seconds / 8)
                write_config(edition)
                admin.ask("/api/reload", gateway.AS_ADMIN, "POST")
                if edition in mishaps:
                    mishaps[edition]()
            result = run.stop()
            dropped = crowd.unserved(idle)
        time.sleep(_SETTLE)
        failed = result.error_statuses + result.broken + dropped
        unserved = recorded() - recorded_before - result.responses
        return {
            "Requests": result.responses + _IDLE,
            _FAILED: failed,
            _UNSERVED: unserved,
        } | footprint()

    rows = {"before any traffic": footprint()}
    for number in range(1, _WARM_UPS + 1):
        start = rows[f"after warm-up {number}"] = endure(_WARM_UP_RELOADS, {1: change})
    delay = partial(setattr, distance, "delay")
    mishaps = {
        **dict.fromkeys((2, 6, 40, 45), change),
        10: redis.stop,
        15: lambda: backends.redis(rig, redis.port, saves=True),
        20: partial(delay, 0.05),
        24: partial(delay, 0.5),  # past the store's timeout
        28: partial(delay, 0),
        30: leaving.stop,
    }
    end = rows["after the soak"] = endure(_RELOADS, mishaps)
    promises = {
        "well-behaved requests failed": not any(row.get(_FAILED) for row in rows.values()),
        "the quota recorded is not what was served": all(
            0 <= row.get(_UNSERVED, 0) <= _TRAFFIC.connections for row in rows.values()
        ),
        "memory grew": end[_MEMORY] <= start[_MEMORY] * _MEMORY_SLACK,
        "descriptors leaked": end[_DESCRIPTORS] <= start[_DESCRIPTORS] + _DESCRIPTOR_SLACK,
        "Redis was not rejoined": b"\ngateway_store_up 1" in admin.ask("/metrics", {}),
    }
    caption = (
        f"{_IDLE:,} idle and {_SLOW:,} slow connections and a stream of abandoned transfers beside"
        f" full load, through {_RELOADS} reloads, bans and overrides, a restart of Redis, a slow"
        " Redis and the loss of one of two origins."
        f" Each warm-up has the same connections and load, and {_WARM_UP_RELOADS} reloads."
    )
    faults = [fault for fault, kept in promises.items() if not kept]
    return Table(caption, rows, faults)

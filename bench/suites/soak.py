"""Everything that can go wrong in a day, beside traffic that must not notice."""

import time
from collections.abc import Callable

from bench import backends, host
from bench.load import crowd
from bench.load.client import Client
from bench.load.traffic import Traffic
from bench.load.wrk import Wrk
from bench.proxies import gateway
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job
from bench.rig import Rig, free_port
from bench.table import Figures, Table

_IDLE, _SLOW, _RELOADS = 10_000, 1_000, 50
_TRAFFIC = Traffic(connections=32)
# Resident memory rises with the first crowds and reloads and then levels off. A leak would not.
_WARM_UPS, _WARM_UP_RELOADS = 2, 10
# The allocator keeps some of what is freed, and Redis's connections open as they are needed.
_MEMORY_SLACK = 1.1
_DESCRIPTOR_SLACK = 4
# Long enough for the gateway to close its idle connections to the origins.
_SETTLE = 6

_FAILED, _MEMORY, _DESCRIPTORS = "Failed requests", "Memory, MiB", "Descriptors"


def soak(rig: Rig) -> Table:
    staying, leaving = backends.origin(rig), backends.origin(rig)
    redis, admin_port, config = backends.redis(rig), free_port(), rig.path("gateway.toml")

    def write_config(edition: int) -> None:
        config.write_text(
            '[server]\ntrusted_proxies = ["127.0.0.1"]\nidle_timeout = "10min"\n'
            + gateway.upstream(staying.port, leaving.port)
            + gateway.store(redis, on_failure="local")
            + gateway.admin(admin_port)
            + Gateway().policies(Job(staying.port, Job.burst + edition))
        )

    write_config(0)
    server = gateway.serve(rig, config)
    wrk, admin = Wrk(rig, server.port, _TRAFFIC), Client(rig, admin_port)

    def footprint() -> Figures:
        return {_MEMORY: host.resident_mib(server.pid), _DESCRIPTORS: host.descriptors(server.pid)}

    def endure(reloads: int, mishaps: dict[int, Callable[[], object]]) -> Figures:
        """Figures are taken once the crowd has left. A mishap follows the reload of its number."""
        with crowd.idle(server.port, _IDLE) as idle, crowd.slow(server.port, _SLOW):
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
        return {"Requests": result.responses + _IDLE, _FAILED: failed} | footprint()

    rows = {"before any traffic": footprint()}
    for number in range(1, _WARM_UPS + 1):
        start = rows[f"after warm-up {number}"] = endure(_WARM_UP_RELOADS, {})
    end = rows["after the soak"] = endure(
        _RELOADS, {10: redis.stop, 15: lambda: backends.redis(rig, redis.port), 30: leaving.stop}
    )
    promises = {
        "well-behaved requests failed": not any(row.get(_FAILED) for row in rows.values()),
        "memory grew": end[_MEMORY] <= start[_MEMORY] * _MEMORY_SLACK,
        "descriptors leaked": end[_DESCRIPTORS] <= start[_DESCRIPTORS] + _DESCRIPTOR_SLACK,
        "Redis was not rejoined": b"\ngateway_store_up 1" in admin.ask("/metrics", {}),
    }
    caption = (
        f"{_IDLE:,} idle and {_SLOW:,} slow connections beside full load, through {_RELOADS}"
        " reloads, a restart of Redis and the loss of one of two origins."
        f" Each warm-up has the same connections and load, and {_WARM_UP_RELOADS} reloads."
    )
    faults = [fault for fault, kept in promises.items() if not kept]
    return Table(caption, rows, faults)


SCENARIOS = {"soak": soak}

"""Closing one period for every subject: how long it holds Redis and the loop, and takes in all."""

import socket
import time
from collections.abc import Callable

from redis import Redis

from bench import backends
from bench.host import Failure
from bench.proxies import gateway
from bench.rig import LOOPBACK, Rig, Server
from bench.table import Figures, Table
from gateway.config.loading import load

_BOUND_MS = 50
_PATIENCE = 600
_RECORD = "gateway:{gateway}:v2:"
_PROBE = b"GET /probe HTTP/1.1\r\nHost: bench\r\n\r\n"
_FILLED_AT_ONCE = 50_000
_POLICIES = f"""
[keys.jwt]
secret = "{"s" * 32}"
tier_claim = "plan"
[[routes]]
deny = true
[limits.monthly]
per = "client"
quota = "1000/month"
tiers.pro = "9000/month"
"""
# As requests would have left them.
_FILL = """
local ledger, ends = ARGV[1] .. 'ledger:monthly:client:quota-month:' .. ARGV[2], tonumber(ARGV[2])
local row = struct.pack('<ddd', ends, ends - 1, 5) .. '["pro",9000,false,"UTC",1]'
for number = tonumber(ARGV[3]), ARGV[4] - 1 do
  redis.call('HSET', ledger, '@client-' .. number, row)
  redis.call('SET', ARGV[1] .. 'account:@client-' .. number, '[1,[[1,"pro"]],0,[[0,1]],1]')
end
redis.call('ZADD', ARGV[1] .. 'ledgers', ARGV[2], ledger)
"""


def _watch(server: Server, redis: Redis, is_over: Callable[[], object]) -> Figures:
    """Another client asks again and again for a path that the gateway answers by itself."""
    redis.slowlog_reset()
    started, longest = time.monotonic(), 0.0
    with socket.create_connection((LOOPBACK, server.port), _PATIENCE) as probe:
        while not is_over():
            if time.monotonic() - started > _PATIENCE:
                raise Failure(f"the period was not closed within {_PATIENCE} s")
            for _ in range(50):
                asked_at = time.monotonic()
                probe.sendall(_PROBE)
                probe.recv(4096)
                longest = max(longest, time.monotonic() - asked_at)
                time.sleep(0.002)
    slowest = max((entry["duration"] for entry in redis.slowlog_get(-1)), default=0)
    return {
        "Time, s": time.monotonic() - started,
        "Longest wait for the gateway, ms": longest * 1000,
        "Longest command in Redis, ms": slowest / 1000,
    }


def closing(rig: Rig) -> Table:
    origin, store, count = backends.origin(rig), backends.redis(rig), rig.options.subjects
    redis = rig.enter_context(Redis(LOOPBACK, store.port, socket_timeout=_PATIENCE))
    events = f'[events]\nurl = "http://{LOOPBACK}:{origin.port}/hooks"\n'
    text = gateway.upstream(origin.port) + gateway.store(store) + events + _POLICIES
    config = rig.write("gateway.toml", text)
    # The last month that ended over a day ago, in which this file was in force.
    yesterday = time.gmtime(time.time() - 86_400)
    end = (int(time.time()) // 86_400 - yesterday.tm_mday) * 86_400 * 10**6
    for first in range(0, count, _FILLED_AT_ONCE):
        redis.eval(_FILL, 0, _RECORD, end, first, min(first + _FILLED_AT_ONCE, count))
    marks = {"since": 1, "migrated": 1, "file": int(load(config).hash, 16), "file_since": 1}
    redis.hset(f"{_RECORD}marks", mapping=marks)
    redis.config_set("slowlog-log-slower-than", 1000)
    redis.config_set("slowlog-max-len", 1_000_000)

    def has(mark: str) -> bool:
        return bool(redis.hexists(f"{_RECORD}marks", mark))

    def until(mark: str, seconds: float) -> Callable[[], bool]:
        deadline = time.monotonic() + seconds
        return lambda: has(mark) or time.monotonic() > deadline

    server = gateway.serve(rig, config)
    rows = {"Fixing terms, until a kill": _watch(server, redis, until("final", count / 200_000))}
    server.process.kill()
    server = gateway.serve(rig, config)
    rows["Another gateway, until all are final"] = _watch(server, redis, lambda: has("final"))
    rows["Sending events"] = _watch(server, redis, until("announced", rig.options.seconds))
    faults = [
        f"{name}: {column} is {figure:.0f}"
        for name, row in rows.items()
        for column, figure in row.items()
        if column.endswith("ms") and figure > _BOUND_MS
    ]
    return Table(f"Closing a month for {count:,} clients, on Redis.", rows, faults)


SCENARIOS = {"closing": closing}

"""Gateways that share Redis, in each way that Redis is run and each way that it fails."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest
import trustme

from tests.support.gateway import ADMIN
from tests.support.stores import ALGORITHMS
from tests.support.waiting import free_port, until

TEN = 'limits.ten = { per = "ip", rate = "10/day" }\n'
PLENTY = 'limits.plenty = { per = "ip", quota = "100000/month" }\n'


def on(url, timeout="5s", on_failure="local"):
    return (
        f'{ADMIN}store = {{ url = "{url}", timeout = "{timeout}", on_failure = "{on_failure}" }}\n'
    )


async def passed(gateways, count, target="/"):
    asked = (gateways[n % len(gateways)].request(target) for n in range(count))
    statuses = [response.status for response in await asyncio.gather(*asked)]
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


async def remaining(gateway):
    return int((await gateway.request()).headers["RateLimit-Remaining"])


class Traffic:
    """Steady requests, all of which must pass."""

    def __init__(self, gateway):
        self.sent, self._gateway, self._going = 0, gateway, True

    async def _send(self):
        while self._going:
            assert (await self._gateway.request()).status == 200
            self.sent += 1
            await asyncio.sleep(0.005)

    async def __aenter__(self):
        self._task = asyncio.create_task(self._send())
        await until(lambda: self.sent > 10)
        return self

    async def __aexit__(self, *_):
        self._going = False
        await self._task


async def test_two_gateways_admit_exactly_the_limit(start_gateway, redis):
    toml = on(redis.url) + "".join(
        f'limits.{a} = {{ per = "ip", rate = "10/month", algorithm = "{a}",'
        f' match.path = "/{a}" }}\n'
        for a in ALGORITHMS
    )
    toml += 'limits.slots = { per = "ip", in_flight = 99 }\n' + PLENTY
    gateways = [
        await start_gateway(toml, 'queue = { rate = "999/s", in_flight = 9 }') for _ in "ab"
    ]
    for algorithm in ALGORITHMS:
        assert await passed(gateways, 50, f"/{algorithm}") == 10
    keys = redis.call("KEYS", "*")
    assert len(keys) >= 4 and all(key.startswith(b"gateway:") for key in keys)
    assert -1 not in [redis.call("PTTL", key) for key in keys]


async def test_a_flushed_script_is_loaded_again_and_counts_once(start_gateway, redis):
    gateway = await start_gateway(on(redis.url) + TEN)
    assert await remaining(gateway) == 9
    redis.call("SCRIPT", "FLUSH")
    assert await remaining(gateway) == 8
    assert not gateway.events("store_unavailable")


@pytest.fixture
def tls(tmp_path):
    """Gives Redis's settings for TLS on a port. ca.pem and redis.pem lie beside each server."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("localhost", "127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "redis.pem")
    return lambda port: (
        f"""
        tls-port {port}
        tls-cert-file {tmp_path}/redis.pem
        tls-key-file {tmp_path}/redis.pem
        tls-ca-cert-file {tmp_path}/ca.pem
    """
    )


# Redis asks for a client's certificate unless it is told not to.
MUTUAL_TLS = "ssl_ca_certs=../ca.pem&ssl_certfile=../redis.pem&ssl_keyfile=../redis.pem"


@pytest.mark.parametrize("kind", ["password", "acl", "unix", "tls"])
async def test_ways_to_reach_redis(start_gateway, start_redis, tls, short_tmp, kind):
    tls_port = free_port()
    redis = start_redis(
        config=f"""
            requirepass p@ss
            user limiter on >pw ~gateway:* +@scripting +@read +@write +time
            unixsocket {short_tmp}/redis.sock
            {tls(tls_port)}
            tls-auth-clients no
        """
    )
    url = {
        "password": f"redis://:p%40ss@127.0.0.1:{redis.port}/3",
        "acl": f"redis://limiter:pw@127.0.0.1:{redis.port}",
        "unix": f"unix://:p%40ss@{short_tmp}/redis.sock",
        "tls": f"rediss://:p%40ss@localhost:{tls_port}?ssl_ca_certs=../ca.pem",
    }[kind]
    gateway = await start_gateway(on(url, on_failure="deny") + TEN)
    assert await passed([gateway], 12) == 10


async def test_sentinel_over_tls_with_its_own_password(start_gateway, start_redis, tls):
    port, sentinel_port = free_port(), free_port()
    start_redis(config=f"{tls(port)}\nrequirepass one")
    start_redis(
        "--sentinel",
        config=f"""
            {tls(sentinel_port)}
            tls-replication yes
            requirepass other
            sentinel monitor main 127.0.0.1 {port} 1
            sentinel auth-pass main one
        """,
    )
    url = f"rediss+sentinel://:one@127.0.0.1:{sentinel_port}/main?sentinel_password=other"
    gateway = await start_gateway(on(f"{url}&{MUTUAL_TLS}", on_failure="deny") + TEN)
    assert await passed([gateway], 12) == 10


async def test_a_cluster_over_tls_sends_us_to_our_slot(start_gateway, start_redis, tls):
    ports, bus = [free_port(), free_port()], [free_port(), free_port()]
    seed, owner = nodes = [
        start_redis(config=f"{tls(port)}\ntls-cluster yes\ncluster-enabled yes\ncluster-port {own}")
        for port, own in zip(ports, bus, strict=True)
    ]
    owner.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    seed.call("CLUSTER", "MEET", "127.0.0.1", ports[1], bus[1])
    await until(lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in nodes))
    url = f"rediss+cluster://127.0.0.1:{ports[0]}?{MUTUAL_TLS}"
    gateway = await start_gateway(on(url, on_failure="deny") + TEN)
    assert await passed([gateway], 12) == 10


FAULTS = {
    "stopped": (lambda r: r.stop(), lambda r: r.start(), "onnect"),
    "frozen": (lambda r: r.freeze(), lambda r: r.thaw(), "no answer"),
    "demoted": (
        lambda r: r.call("REPLICAOF", "127.0.0.1", free_port()),
        lambda r: r.call("REPLICAOF", "NO", "ONE"),
        "READONLY",
    ),
    "full": (
        lambda r: r.call("CONFIG", "SET", "maxmemory", "1"),
        lambda r: r.call("CONFIG", "SET", "maxmemory", "0"),
        "maxmemory",
    ),
}


@pytest.mark.outage
@pytest.mark.parametrize("fault", FAULTS)
async def test_limits_hold_through_an_outage_and_recovery_is_unaided(start_gateway, redis, fault):
    cause, mend, complaint = FAULTS[fault]
    gateway = await start_gateway(on(redis.url, "500ms") + TEN)
    assert await passed([gateway], 4) == 4
    cause(redis)
    assert await gateway.statuses(20) == [200] * 6 + [429] * 14
    assert await gateway.metric("gateway_store_up") == 0
    await asyncio.sleep(1.2)  # past a failed attempt to return
    mend(redis)
    await until(lambda: gateway.events("store_recovered"))
    (logged,) = gateway.events("store_unavailable")
    assert complaint in logged["cause"] and await gateway.metric("gateway_store_up") == 1


@pytest.mark.outage
async def test_it_starts_with_the_wrong_password_and_says_so_once(start_gateway, start_redis):
    redis = start_redis(config="requirepass right")
    gateway = await start_gateway(
        on(f"redis://:MARKER@127.0.0.1:{redis.port}", on_failure="deny") + TEN
    )
    refusal = await gateway.request()
    assert (refusal.status, refusal.json["error"]) == (503, "store_unavailable")
    assert refusal.headers["Retry-After"] == "1" and (await gateway.admin("/readyz")).status == 200
    await asyncio.sleep(1.2)
    redis.call("CONFIG", "SET", "requirepass", "MARKER", password="right")
    await until(lambda: gateway.events("store_recovered"))
    assert await remaining(gateway) == 9
    (logged,) = gateway.events("store_unavailable")
    assert "password" in logged["cause"] and "MARKER" not in gateway.log


@pytest.mark.outage
async def test_sentinel_fails_over_under_traffic(start_gateway, start_redis):
    primary = start_redis(config="repl-diskless-sync-delay 0")
    replica = start_redis(config=f"replicaof 127.0.0.1 {primary.port}")
    await until(lambda: replica.call("INFO")["master_link_status"] == "up")
    primary.call("SET", "replicated", 1)  # writes can begin to flow a second after the link is up
    await until(lambda: replica.call("EXISTS", "replicated"))
    sentinel = start_redis(
        "--sentinel",
        config=f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds main 1000",
    )
    await until(lambda: sentinel.call("SENTINEL", "REPLICAS", "main"))
    gateway = await start_gateway(
        on(f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main") + PLENTY
    )
    async with Traffic(gateway) as traffic:
        primary.stop()
        await until(lambda: gateway.events("store_recovered"), patience=40)
    assert replica.call("INFO")["role"] == "master"
    # Replication may lose the last write.
    assert await remaining(gateway) == pytest.approx(100_000 - traffic.sent - 1, abs=1)


async def test_a_cluster_moves_our_slot_under_traffic(start_gateway, start_redis):
    bus = [free_port() for _ in range(3)]
    nodes = [start_redis(config=f"cluster-enabled yes\ncluster-port {port}") for port in bus]
    shares = [(0, 5460), (5461, 10922), (10923, 16383)]
    for epoch, (node, share) in enumerate(zip(nodes, shares, strict=True), 1):
        node.call("CLUSTER", "ADDSLOTSRANGE", *share)
        node.call("CLUSTER", "SET-CONFIG-EPOCH", epoch)
    for node in nodes[1:]:
        node.call("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus[0])
    await until(lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in nodes))
    slot = nodes[0].call("CLUSTER", "KEYSLOT", "gateway")
    source = next(node for node, (_, last) in zip(nodes, shares, strict=True) if slot <= last)
    target, seed = (node for node in nodes if node is not source)
    gateway = await start_gateway(
        on(f"redis+cluster://127.0.0.1:{seed.port}", on_failure="deny")
        + PLENTY
        + 'limits.all = { per = "global", rate = "999999/month", algorithm = "sliding_log" }'
    )
    source_id, target_id = (node.call("CLUSTER", "MYID") for node in (source, target))
    async with Traffic(gateway) as traffic:
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 1):
            source.call("MIGRATE", "127.0.0.1", target.port, keys[0], 0, 5000)
            await asyncio.sleep(0.05)
        for node in target, source, seed:
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        moved_at = traffic.sent
        await until(lambda: traffic.sent > moved_at + 10)
    assert await remaining(gateway) == 100_000 - traffic.sent - 1
    moved = [key for key in target.call("KEYS", "*") if b":history:" not in key]  # on a timer
    assert len(moved) == 7 and not source.call("DBSIZE")


def workers_of(gateway):
    pid = gateway.process.pid
    return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_workers_act_as_one_gateway(start_gateway, redis, how):
    gateway = await start_gateway(on(redis.url) + "server.workers = 2\n" + TEN)
    assert await passed([gateway], 40) == 10
    assert await gateway.metric("gateway_decisions_total", outcome="refused") == 30
    top = (await gateway.admin("/api/top", token="sesame")).json["limits"]["ten"]
    assert top["refused"] == [{"subject": "127.0.0.1", "refused": 30}]

    assert (await gateway.reload("10/day", "15/day"))["event"] == "reloaded"
    gateway.file.write_text("broken, which a new worker must not mind")
    victim = min(workers_of(gateway))
    os.kill(victim, signal.SIGKILL)
    await until(lambda: gateway.events("worker_died"))
    assert await passed([gateway], 40) == 5
    await gateway.metric_reaches(2, "gateway_workers")
    assert await gateway.metric("gateway_decisions_total", outcome="allowed") == 15

    workers = workers_of(gateway)
    assert len(workers) == 2 and victim not in workers
    assert await gateway.stop(how) == (0 if how == signal.SIGTERM else -how)
    await until(lambda: not any(map(alive, workers)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_stuck_worker_is_replaced(start_gateway, redis):
    gateway = await start_gateway(on(redis.url) + "server.workers = 2\n" + TEN)
    os.kill(stuck := min(workers_of(gateway)), signal.SIGSTOP)
    await until(lambda: gateway.events("worker_stuck"))
    await gateway.metric_reaches(2, "gateway_workers")
    assert not alive(stuck) and await passed([gateway], 20) == 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_stop_that_has_to_kill_a_worker_is_a_failure(start_gateway, redis):
    gateway = await start_gateway(on(redis.url) + "server = { workers = 2, drain_timeout = 0 }")
    os.kill(stuck := min(workers_of(gateway)), signal.SIGSTOP)
    assert await gateway.stop() == 1
    assert [event["pid"] for event in gateway.events("worker_stuck")] == [stuck]

"""When a store is slow, emptied or unwritable, the counts stay true, or the operator is told."""

import asyncio
import resource
import shutil
import signal
import sqlite3
import sys
from contextlib import closing, suppress

import pytest

from tests.support.gateway import ADMIN
from tests.support.origin import always, response_bytes
from tests.support.waiting import until

MONTHLY = ADMIN + 'limits.monthly = { per = "ip", quota = "1000/month" }\n'
RUN = "run", "--listen", "127.0.0.1:0"


async def used(gateway):
    usage = await gateway.admin("/api/usage/127.0.0.1", token="sesame")
    return usage.json["limits"]["monthly"]["used"]


@pytest.mark.outage
async def test_a_slow_redis_is_charged_once(start_gateway, redis):
    network = redis.at_a_distance()
    gateway = await start_gateway(f'{MONTHLY}store.url = "{network.url}"')
    observer = await start_gateway(f'{MONTHLY}store = {{ url = "{redis.url}", timeout = "5s" }}')
    network.round_trip = 1.0  # far past the timeout, which a stalled gateway counts slowly
    assert await gateway.statuses(50) == [200] * 50
    await gateway.metric_reaches(0, "gateway_pending_adjustments")
    await asyncio.sleep(4)  # past several heartbeats
    assert await used(observer) == 50
    assert len(gateway.events("store_unavailable")) == 1 and not gateway.events("store_recovered")


async def test_an_unknown_key_on_an_exempt_route_is_no_outage(start_gateway, start_origin, store):
    service = await start_origin(always(response_bytes(status="404 No")))
    gateway = await start_gateway(f"""{store.replace(" }", ', on_failure = "allow" }')}
        keys.lookup = "{service.url}"
        routes = [{{ path = "/open", exempt = true }}, {{}}]
        limits.edge = {{ per = "ip", rate = "3/hour" }}
    """)
    assert await gateway.statuses(1, "/open", key="made-up") == [200]
    assert await gateway.statuses(4) == [200, 200, 429, 429]


async def test_a_connection_that_redis_closes_is_replaced_unnoticed(start_gateway, redis):
    gateway = await start_gateway(
        f'{MONTHLY}store = {{ url = "{redis.url}", timeout = "5s", on_failure = "deny" }}'
    )
    for _ in range(5):
        asked = asyncio.gather(*(gateway.request() for _ in range(20)))
        await asyncio.sleep(0.005)
        assert redis.call("CLIENT", "KILL", "TYPE", "normal")
        assert {response.status for response in await asked} == {200}
        assert await gateway.statuses(1) == [200]
    assert await used(gateway) == 105


@pytest.mark.outage
@pytest.mark.parametrize("workers", [1, 2])
async def test_usage_from_an_outage_outlives_a_stop(start_gateway, redis, workers):
    gateway = await start_gateway(f'{MONTHLY}store.url = "{redis.url}"\nserver.workers = {workers}')
    redis.freeze()
    assert await gateway.statuses(30) == [200] * 30
    assert await gateway.stop() == 0
    redis.thaw()
    for _ in range(2):
        await gateway.start(*RUN)
        await until(lambda: not list(gateway.folder.glob("gateway.db*")))
        await gateway.metric_reaches(1, "gateway_store_up")
        assert await used(gateway) == 30 and await gateway.stop() == 0


@pytest.mark.outage
async def test_usage_from_an_outage_outlives_a_kill(start_gateway, redis):
    gateway = await start_gateway(f'{MONTHLY}store.url = "{redis.url}"')
    redis.freeze()
    assert await gateway.statuses(30) == [200] * 30
    await until(lambda: any(": 30}" in f.read_text() for f in gateway.folder.glob("*.jsonl")))
    await gateway.stop(signal.SIGKILL)
    redis.thaw()
    await gateway.start(*RUN)
    await until(lambda: gateway.events("pending_usage_added"))
    await gateway.metric_reaches(1, "gateway_store_up")
    assert await used(gateway) == 30


@pytest.mark.outage
@pytest.mark.parametrize("workers", [1, 2])
async def test_a_stop_that_loses_usage_says_so(start_gateway, redis, workers):
    gateway = await start_gateway(
        f'{MONTHLY}store = {{ url = "{redis.url}", file = "absent/x" }}\nserver.workers = {workers}'
    )
    redis.stop()
    await gateway.statuses(5)
    assert await gateway.stop() == 1
    assert sum(lost["largest"][0]["units"] for lost in gateway.events("quota_use_unrecorded")) == 5


async def test_a_redis_that_has_lost_its_data_is_reported(start_gateway, redis):
    gateway = await start_gateway(f'{MONTHLY}store = {{ url = "{redis.url}", timeout = "5s" }}')
    assert await gateway.metric("gateway_store_faults_total", fault="store_data_lost") == 0
    redis.call("FLUSHALL")
    await gateway.metric_reaches(1, "gateway_store_faults_total", fault="store_data_lost")
    await gateway.stop()
    assert [event["level"] for event in gateway.events("store_data_lost")] == ["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize("freed", [False, True])
async def test_a_full_disk_shows_in_the_status_and_at_the_stop(start_gateway, freed):
    def limit_files_to(size):
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (size, -1))

    gateway = await start_gateway(MONTHLY)
    limit_files_to(4096)
    assert await gateway.statuses(3) == [200] * 3
    await gateway.metric_reaches(0, "gateway_store_up")
    assert (await gateway.admin("/api/status", token="sesame")).json["store"]["up"] is False
    if freed:
        limit_files_to(-1)
        await gateway.metric_reaches(1, "gateway_store_up")
    assert await gateway.stop() == (0 if freed else 1)
    assert len(gateway.events("quota_file_unwritable")) == 1
    lost = [event["largest"] for event in gateway.events("quota_use_unrecorded")]
    assert lost == ([] if freed else [[{"limit": "monthly", "subject": "127.0.0.1", "used": 3}]])


async def test_a_copy_of_the_quota_file_alone_holds_the_usage(start_gateway, tmp_path):
    def copied():
        shutil.copy(gateway.folder / "gateway.db", copy)
        # A copy that is made during a checkpoint may be torn.
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(copy)) as database:
            return database.execute("SELECT used FROM usage").fetchall() == [(7,)]

    gateway, copy = await start_gateway(MONTHLY), tmp_path / "copy.db"
    await gateway.statuses(7)
    await until(copied)
    assert await used(await start_gateway(f'{MONTHLY}store.file = "{copy}"')) == 7


@pytest.mark.outage
async def test_a_frozen_redis_does_not_keep_a_worker_from_saving_its_usage(
    start_gateway, redis, origin
):
    async def answer(request, wire):
        redis.freeze()
        await asyncio.sleep(1)  # by then the worker's poll for bans is waiting for Redis
        return response_bytes(headers={"X-Cost": 7})

    origin.answer = answer
    gateway = await start_gateway(f"""
        server = {{ workers = 2, drain_timeout = 0 }}
        store = {{ url = "{redis.url}", timeout = "15s" }}
        limits.monthly = {{ per = "ip", quota = "1000/month", cost_from = "header:X-Cost" }}
    """)
    assert await gateway.statuses(1) == [200]
    assert await gateway.stop() == 0
    assert [event["buckets"] for event in gateway.events("pending_usage_saved")] == [1]


@pytest.mark.outage
async def test_commands_that_wait_for_redis_do_not_make_a_worker_look_stuck(start_gateway, redis):
    store = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'
    gateway = await start_gateway(f"{store}{ADMIN}server.workers = 2")
    redis.freeze()
    calls = (gateway.admin("/api/bans/acme", "DELETE", token="sesame") for _ in range(3))
    errors = [answer.json["error"] for answer in await asyncio.gather(*calls)]
    redis.thaw()
    assert errors == ["store_unavailable"] * 3
    await gateway.stop()
    assert not gateway.events("worker_stuck", "worker_died")

"""`in_flight = "auto"`, through real sockets. tests/policies/test_capacity.py has its figures."""

import asyncio
import contextlib

import pytest

from tests.support.gateway import ADMIN, ANY_KEY
from tests.support.origin import response_bytes
from tests.support.waiting import until

AUTO = 'queue = { in_flight = "auto", max_wait = "20s" }'
CALLERS = 40


class Workers:
    """An origin that works on two requests at a time."""

    def __init__(self):
        self.open = 0
        self._free = asyncio.Semaphore(2)

    async def __call__(self, request, wire):
        self.open += 1
        async with self._free:
            await asyncio.sleep(0.05)
        self.open -= 1
        return response_bytes()


@contextlib.asynccontextmanager
async def crowd(*gateways):
    async def call(number):
        with await gateways[number % len(gateways)].connect() as wire:
            while True:
                assert (await wire.request("/", key=f"caller-{number}")).status == 200

    callers = [asyncio.create_task(call(number)) for number in range(CALLERS)]
    try:
        yield
        assert not any(caller.done() for caller in callers)
    finally:
        for caller in callers:
            caller.cancel()
        await asyncio.gather(*callers, return_exceptions=True)


async def queue_of(gateway):
    (upstream,) = (await gateway.admin("/api/status", token="sesame")).json["upstreams"].values()
    return upstream["queue"]


async def holds_back_the_crowd(workers, *gateways):
    """They show one small limit, and the rest wait at the gateways."""
    queues = [await queue_of(gateway) for gateway in gateways]
    limits, waiting = {queue["limit"] for queue in queues}, sum(q["depth"] for q in queues)
    return len(limits) == 1 and max(limits) <= 10 and workers.open <= 10 and waiting >= 25


async def test_it_finds_the_limit_and_keeps_it_across_a_reload(start_gateway, origin):
    origin.answer = workers = Workers()
    gateway = await start_gateway(ADMIN + ANY_KEY, AUTO)
    assert await queue_of(gateway) == {"depth": 0, "size": 1000, "limit": 4, "auto": True}
    async with crowd(gateway):
        await until(lambda: len(origin.requests) > CALLERS)
        await until(lambda: holds_back_the_crowd(workers, gateway), 60)
        await gateway.reload("20s", "30s")
        assert await gateway.metric("gateway_queue_limit") < 20
        await gateway.reload('"auto"', "3")
        await gateway.metric_reaches(3, "gateway_queue_limit")
        await until(lambda: workers.open == 3)


@pytest.mark.outage
async def test_a_fleet_has_one_limit_and_keeps_it_while_redis_is_down(start_gateway, origin, redis):
    rights = "~gateway:* +@scripting +@read +@write +time"
    redis.call("ACL", "SETUSER", "app", "on", ">pw", *rights.split())
    store = f'store.url = "{redis.url.replace("//", "//app:pw@")}"\nstore.timeout = "5s"\n'
    origin.answer = workers = Workers()
    gateways = [await start_gateway(store + ADMIN + ANY_KEY, AUTO) for _ in range(2)]
    async with crowd(*gateways):
        await until(lambda: len(origin.requests) > CALLERS)
        await until(lambda: holds_back_the_crowd(workers, *gateways), 60)
        keys = redis.call("KEYS", "*capacity*")
        assert keys and all(redis.call("PTTL", key) != -1 for key in keys)
        redis.stop()
        await until(lambda: all(gateway.events("store_unavailable") for gateway in gateways))
        served = len(origin.requests)
        while len(origin.requests) < served + CALLERS:
            assert workers.open < CALLERS / 2
            await asyncio.sleep(0.02)
    assert not any(gateway.events("queue_limit_not_shared") for gateway in gateways)


@pytest.mark.parametrize("bounds", ['max_wait = "400ms"', "size = 0"])
async def test_a_cold_burst_is_not_refused_while_there_is_room(start_gateway, store, gate, bounds):
    gateway = await start_gateway(store, f'queue = {{ in_flight = "auto", {bounds} }}')
    wires = [await gateway.begin("/hold") for _ in range(100)]
    await until(lambda: gate.held == len(wires))
    gate.opened.set()
    assert {(await wire.response()).status for wire in wires} == {200}


async def test_an_idle_queue_takes_no_slots_in_redis(start_gateway, redis):
    gateway = await start_gateway(redis.toml, AUTO)
    assert await gateway.statuses(20) == [200] * 20
    assert redis.call("KEYS", "*:queue:*") == []

"""Queues and in-flight limits, through real sockets."""

import asyncio
import signal
import sys
import time

import pytest

from tests.support.gateway import ADMIN, ANY_KEY
from tests.support.origin import CHUNKED, response_bytes
from tests.support.waiting import until

ONE_AT_A_TIME = 'limits.parallel = { per = "client", in_flight = 1 }\n'


async def first_pass(gateway, **options):
    async def passes():
        return (await gateway.request(**options)).status == 200

    await until(passes)


async def test_a_flood_is_shed_first_and_gets_its_charges_back(start_gateway, store, origin, gate):
    gateway = await start_gateway(
        store + ADMIN + ANY_KEY + 'limits.plan = { per = "client", rate = "10/day" }',
        "queue = { in_flight = 1, size = 4 }",
    )
    flood = []
    for number in range(5):
        flood.append(await gateway.begin(f"/hold/{number}", key="flood"))
        await until(lambda: gate.held)
        await gateway.metric_reaches(number, "gateway_queue_depth")
    other = await gateway.begin("/other", key="other")
    shed = await flood[-1].response()
    assert (shed.status, shed.json["error"]) == (503, "queue_full")
    assert int(shed.headers["Retry-After"]) >= 1
    gate.opened.set()
    assert {(await wire.response()).status for wire in (*flood[:-1], other)} == {200}
    order = [request.target for request in origin.requests]
    assert order == ["/hold/0", "/other", "/hold/1", "/hold/2", "/hold/3"]
    assert (await gateway.request(key="flood")).headers["RateLimit-Remaining"] == "5"


async def test_waiters_who_leave_never_reach_the_origin(start_gateway, store, origin, gate):
    gateway = await start_gateway(
        store + ADMIN + 'limits.all = { per = "global", rate = "7/day" }',
        "queue = { in_flight = 1, size = 5 }",
    )
    first = await gateway.begin("/hold")
    await until(lambda: gate.held)
    leavers = [await gateway.begin("/left") for _ in range(5)]
    await gateway.metric_reaches(5, "gateway_queue_depth")
    for wire in leavers:
        wire.close()
    await gateway.metric_reaches(0, "gateway_queue_depth")
    gate.opened.set()
    await first.response()
    assert (await gateway.request("/next")).headers["RateLimit-Remaining"] == "5"
    assert [request.target for request in origin.requests] == ["/hold", "/next"]


async def test_max_wait_is_for_waiting_and_a_body_is_invited_after_it(start_gateway, gate):
    gateway = await start_gateway(upstream='queue = { in_flight = 1, max_wait = "300ms" }')
    slow = await gateway.begin("/hold")
    await until(lambda: gate.held)
    waiting = {"Expect": "100-continue", "Content-Length": "9"}
    assert (await gateway.request("/", "PUT", headers=waiting)).json["error"] == "queue_timeout"
    gate.opened.set()
    assert (await slow.response()).status == 200


async def test_a_leaver_keeps_its_place_until_the_upstream_answers(start_gateway, store, gate):
    gateway = await start_gateway(store, 'queue = { in_flight = 1, max_wait = "500ms" }')
    with await gateway.begin("/hold"):
        await until(lambda: gate.held)
    assert await gateway.statuses(1) == [503] and not gate.hung_up
    gate.opened.set()
    await first_pass(gateway)


@pytest.mark.parametrize("redis_is", ["up", pytest.param("away", marks=pytest.mark.outage)])
async def test_a_fleet_never_exceeds_in_flight(start_gateway, redis, origin, redis_is):
    open_now, most = set(), 0

    async def answer(request, wire):
        nonlocal most
        open_now.add(wire)
        most = max(most, len(open_now))
        await asyncio.sleep(0.05)
        open_now.remove(wire)
        return response_bytes()

    origin.answer = answer
    toml = f'store = {{ url = "{redis.url}", timeout = "5s" }}'
    gateways = [await start_gateway(toml, "queue = { in_flight = 4 }") for _ in "ab"]
    if redis_is == "away":

        def leases():
            listed = redis.call("ZRANGE", "gateway:{gateway}:v1:processes", 0, -1, "WITHSCORES")
            return list(map(float, listed[1::2]))

        joined = max(leases())
        await until(lambda: min(leases()) > joined)  # a later heartbeat has shown each the other
        redis.stop()
    responses = await asyncio.gather(*(gateway.request() for gateway in gateways * 20))
    assert ({response.status for response in responses}, most) == ({200}, 4)


async def test_a_fleet_shares_one_pace(start_gateway, redis, origin):
    toml = f'store = {{ url = "{redis.url}", timeout = "5s" }}'
    queue = 'queue = { rate = "1/min", max_wait = "500ms" }'
    gateways = [await start_gateway(toml, queue) for _ in "ab"]
    assert [(await gateway.request()).status for gateway in gateways] == [200, 503]


async def test_a_slot_comes_back_on_every_exit(start_gateway, store, origin):
    async def answer(request, wire):
        if request.target == "/stream":
            wire.send(CHUNKED + b"2\r\nab\r\n")
        return response_bytes() if request.target == "/" else await wire.closed() and None

    origin.answer = answer
    gateway = await start_gateway(store + ANY_KEY + ONE_AT_A_TIME, 'read_timeout = "2s"')
    with await gateway.begin("/stream") as wire:
        await wire.head()
        refusal = await gateway.request()
        assert (refusal.json["error"], refusal.headers["Retry-After"]) == (
            "too_many_in_flight",
            "1",
        )
        assert refusal.headers["RateLimit-Policy"] == '"parallel";q=1;qu="concurrent-requests"'
        assert await gateway.statuses(1, key="another") == [200]
    await first_pass(gateway)
    assert await gateway.statuses(1, "/silent") + await gateway.statuses(1) == [504, 200]


async def test_one_request_after_another_is_never_refused_and_a_killed_gateways_slot_lapses(
    start_gateway, redis, gate
):
    toml = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n' + ANY_KEY + ONE_AT_A_TIME
    one, other = await start_gateway(toml), await start_gateway(toml)
    wires = [await one.connect(), await other.connect()]
    assert {(await wire.request(key="k")).status for wire in wires * 150} == {200}
    with await one.begin("/hold", key="k"):
        await until(lambda: gate.held)
        await one.stop(signal.SIGKILL)
    assert await other.statuses(1, key="k") == [429]
    await first_pass(other, key="k")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a close behind unread data")
async def test_a_leaver_with_a_body_never_reaches_the_origin(start_gateway, origin, gate):
    gateway = await start_gateway(ADMIN, "queue = { in_flight = 1 }")
    first = await gateway.begin("/hold")
    await until(lambda: gate.held)
    with await gateway.begin("/left", "POST", body=bytes(80_000)):
        await gateway.metric_reaches(1, "gateway_queue_depth")
    await asyncio.sleep(0.1)
    gate.opened.set()
    await first.response()
    await gateway.request("/next")
    assert [request.target for request in origin.requests] == ["/hold", "/next"]


PAYING = 'clients.paying = { keys = ["paying-key-0123456789"], tier = "pro" }\n'
PAYING_KEY = "paying-key-0123456789"


async def start_gateways(start_gateway, store, toml, queue):
    """With Redis there are two, and otherwise the one stands for both."""
    one = await start_gateway(store + ADMIN + ANY_KEY + toml, queue)
    return one, await start_gateway(store + ADMIN + ANY_KEY + toml, queue) if store else one


async def test_a_paying_client_passes_thirty_free_ones_and_is_never_shed_first(
    start_gateway, store, origin, gate
):
    queue = 'queue = { in_flight = 1, size = 30, priority = ["pro"], max_wait = "20s" }'
    one, _ = await start_gateways(start_gateway, store, PAYING, queue)
    first = await one.begin("/hold")
    await until(lambda: gate.held)
    free = [await one.begin("/free", key=f"free{number}") for number in range(30)]
    await one.metric_reaches(30, "gateway_queue_depth")
    paying = [await one.begin("/paying", key=PAYING_KEY) for _ in range(3)]
    assert [(await wire.response()).json["error"] for wire in free[-3:]] == ["queue_full"] * 3
    gate.opened.set()
    assert {(await wire.response()).status for wire in (first, *paying, *free[:-3])} == {200}
    assert [request.target for request in origin.requests[1:4]] == ["/paying"] * 3


async def test_priority_holds_between_gateways(start_gateway, redis, origin, gate):
    store = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'
    queue = 'queue = { in_flight = 1, priority = ["pro"], max_wait = "20s" }'
    one, other = await start_gateways(start_gateway, store, PAYING, queue)
    wires = [await one.begin("/hold")]
    await until(lambda: gate.held)
    wires += [await one.begin("/free", key=f"free{number}") for number in range(30)]
    await one.metric_reaches(30, "gateway_queue_depth")
    wires += [await other.begin("/paying", key=PAYING_KEY) for _ in range(5)]
    await other.metric_reaches(5, "gateway_queue_depth")
    gate.opened.set()
    assert {(await wire.response()).status for wire in wires} == {200}
    assert [request.target for request in origin.requests[1:7]].count("/paying") == 5


async def test_a_429_pauses_every_gateway_and_who_caused_it_goes_last(start_gateway, store, origin):
    arrivals = []

    async def answer(request, wire):
        arrivals.append(time.monotonic())
        if request.target == "/too-much":
            return response_bytes(status="429 Too Many Requests", headers={"Retry-After": 2})
        await asyncio.sleep(0.05)
        return response_bytes()

    origin.answer = answer
    queue = 'queue = { in_flight = 1, priority = ["pro"], pause_on = [429] }'
    one, other = await start_gateways(start_gateway, store, PAYING, queue)
    refusal = await one.request("/too-much", key=PAYING_KEY)
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "2")
    wires = [await other.begin("/again", key=PAYING_KEY) for _ in range(2)]
    wires += [await one.begin("/free", key=f"free{number}") for number in range(3)]
    assert {(await wire.response()).status for wire in wires} == {200}
    assert [request.target for request in origin.requests[1:]] == ["/free"] * 3 + ["/again"] * 2
    assert arrivals[1] - arrivals[0] > 1.99


async def test_a_reader_served_by_one_gateway_is_no_newcomer_at_another(
    start_gateway, store, origin, gate
):
    toml, queue = 'server.trusted_proxies = "127.0.0.1"\n', "queue = { in_flight = 1, size = 10 }"
    one, other = await start_gateways(start_gateway, store, toml, queue)
    assert await one.statuses(1, "/page", ip="192.0.2.1") == [200]
    crawler = [await other.begin("/hold", ip="198.51.100.200")]
    await until(lambda: gate.held)
    crawler += [await other.begin("/crawl", ip=f"198.51.100.{number}") for number in range(10)]
    await other.metric_reaches(10, "gateway_queue_depth")
    assets = [await other.begin("/asset", ip="192.0.2.1") for _ in range(4)]
    assert [(await wire.response()).status for wire in crawler[-4:]] == [503] * 4
    gate.opened.set()
    assert {(await wire.response()).status for wire in (*assets, *crawler[:-4])} == {200}
    assert [request.target for request in origin.requests[2:10]].count("/asset") == 4

"""Requests that are held rather than refused."""

import asyncio

import pytest

from tests.end_to_end.test_changes import SITE, api
from tests.end_to_end.test_identity import directory as directory
from tests.support.waiting import until
from tests.support.wire import request_bytes


async def begin_in_order(gateway, *targets, **options):
    wires = []
    for target in targets:
        wires.append(await gateway.begin(target, **options))
        await asyncio.sleep(0.02)
    return wires


async def outcomes(wires):
    responses = [await wire.response() for wire in wires]
    for wire in wires:
        wire.close()
    return responses


async def test_one_that_waits_for_redis_is_not_overtaken(start_gateway, origin, redis):
    gateway = await start_gateway(f"""
        store = {{ url = "{redis.at_a_distance(0.3).url}", timeout = "5s" }}
        limits.a = {{ per = "ip", rate = "2/s", burst = 1, max_wait = "20s" }}
    """)
    wires = await begin_in_order(gateway, "/0", "/1")
    for target in "/2", "/3":  # the line forms between these two
        await asyncio.sleep(0.18)
        wires.append(await gateway.begin(target))
    await outcomes(wires)
    assert [request.target for request in origin.requests] == ["/0", "/1", "/2", "/3"]


async def test_a_client_that_leaves_is_not_charged(start_gateway, origin, store):
    gateway = await start_gateway(f"""{store}
        limits.a = {{ per = "ip", rate = "1/2s", max_wait = "5s" }}
        limits.total = {{ per = "ip", rate = "10/day" }}
    """)
    first, leaving, last = await begin_in_order(gateway, "/first", "/leaving", "/last")
    leaving.close()
    assert '"total";r=8' in (await outcomes([first, last]))[1].headers["RateLimit"]
    assert [request.target for request in origin.requests] == ["/first", "/last"]


async def test_a_request_waits_for_a_slot(start_gateway, gate, store):
    gateway = await start_gateway(
        store + 'limits.a = { per = "ip", in_flight = 1, max_wait = "9s" }'
    )
    wires = await begin_in_order(gateway, "/hold", "/hold", "/hold")
    await until(lambda: gate.held)
    gate.opened.set()
    assert [response.status for response in await outcomes(wires)] == [200] * 3
    assert gate.most_held == 1


async def test_two_gateways_hold_against_one_allowance(start_gateway, redis, origin):
    toml = f"""
        store = {{ url = "{redis.url}", timeout = "5s" }}
        limits.a = {{ per = "ip", rate = "20/s", burst = 1, max_wait = "5s" }}
    """
    fleet = [await start_gateway(toml), await start_gateway(toml)]
    began = asyncio.get_running_loop().time()
    responses = await asyncio.gather(*(gateway.request() for gateway in fleet * 10))
    assert {response.status for response in responses} == {200}
    assert asyncio.get_running_loop().time() - began >= 19 / 20


async def test_one_that_another_limit_refuses_keeps_no_place_in_a_line(start_gateway, store):
    gateway = await start_gateway(f"""{store}
        limits.all = {{ per = "global", rate = "1/min", max_wait = "150s" }}
        limits.own = {{ per = "query:u", rate = "1/hour" }}
    """)
    first, held, *spent = await begin_in_order(gateway, "/?u=a", "/?u=b", "/?u=a")
    with held:
        responses = await outcomes([first, *spent])
        assert [response.status for response in responses] == [200, 429]
        assert responses[1].json["limit"] == "own"


async def test_pipelined_requests_with_bodies_are_held_in_turn(start_gateway, origin):
    gateway = await start_gateway(
        'limits.a = { per = "json:/u", rate = "5/s", burst = 1, max_wait = "5s" }'
    )
    bodies = [b'{"u": "a", "pad": "%b"}' % (b"x" * size) for size in (1, 200_000, 2)]
    head = b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n"
    with await gateway.begin("/", "POST", body=bodies[0]) as wire:
        wire.send(b"".join(head % len(body) + body for body in bodies[1:]))
        assert [(await wire.response()).status for _ in bodies] == [200] * 3
    assert [request.body for request in origin.requests] == bodies


async def test_held_requests_with_unknown_keys_are_charged_once(start_gateway, directory, store):
    gateway = await start_gateway(f"""{store}
        keys.lookup = "{directory.url}"
        limits.all = {{ per = "global", rate = "2/s", burst = 1, max_wait = "9s" }}
        limits.edge = {{ per = "ip", rate = "10/day" }}
    """)
    await asyncio.gather(*(gateway.request(key=f"fake{number}") for number in range(3)))
    assert '"edge";r=6' in (await gateway.request()).headers["RateLimit"]


async def test_a_drain_serves_what_is_held(start_gateway):
    gateway = await start_gateway('limits.a = { per = "ip", rate = "1/s", max_wait = "5s" }')
    with await gateway.connect() as first, await gateway.connect() as second:
        # The first is answered some turns after both are read, so by then the second is held.
        for wire in first, second:
            wire.send(request_bytes())
        answers = [asyncio.create_task(wire.response()) for wire in (first, second)]
        await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
        await gateway.stop()
        assert [(await answer).status for answer in answers] == [200, 200]


async def test_an_address_has_its_places_back_once_its_requests_have_passed(start_gateway, store):
    gateway = await start_gateway(f"""{store}
        limits.all = {{ per = "global", rate = "20/s", burst = 1, max_wait = "9s" }}
        limits.own = {{ per = "ip", rate = "12/day" }}
    """)
    for _ in range(3):
        responses = await asyncio.gather(*(gateway.request() for _ in range(4)))
        assert [response.status for response in responses] == [200] * 4


@pytest.mark.parametrize(
    ("limit", "queue"),
    [
        ('limits.a = { per = "global", in_flight = 1, max_wait = "30s" }', ""),
        ("", 'queue = { in_flight = 1, max_wait = "30s" }'),
    ],
    ids=["held", "queued"],
)
async def test_a_ban_refuses_waiting_requests_and_a_drain_sheds_the_rest(
    start_gateway, gate, origin, store, limit, queue
):
    gateway = await start_gateway(store + SITE + limit, queue)
    first = await gateway.begin("/hold", key="acme-key")
    await until(lambda: gate.held)
    banned = [await gateway.begin(key="acme-key") for _ in range(19)]
    other = await gateway.begin(key="zen-key")
    await gateway.metric_reaches(20, "gateway_waiting_requests")
    await gateway.reload()
    await api(gateway, "POST", "/api/bans", {"who": "acme"})
    assert {response.status for response in await outcomes(banned)} == {403}
    stopping = asyncio.create_task(gateway.stop())
    (shed,) = await outcomes([other])
    assert (shed.status, shed.headers["Retry-After"]) == (503, "1")
    gate.opened.set()
    assert (await outcomes([first]))[0].status == 200
    assert (await stopping, len(origin.requests)) == (0, 1)


async def test_a_busy_gateway_leaves_a_slot_to_another_now_and_then(start_gateway, redis):
    toml = f"""
        store = {{ url = "{redis.url}", timeout = "5s" }}
        limits.a = {{ per = "ip", in_flight = 1, max_wait = "15s" }}
    """
    busy, other = await start_gateway(toml), await start_gateway(toml)

    async def keep_sending():
        while not served.done():
            await busy.request()

    served = asyncio.create_task(other.statuses(3))
    await asyncio.gather(*(keep_sending() for _ in range(4)))
    assert await served == [200] * 3

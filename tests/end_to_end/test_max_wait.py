"""Requests that are held rather than refused."""

import asyncio

import pytest

from tests.end_to_end.test_changes import SITE, api
from tests.end_to_end.test_identity import directory as directory
from tests.support.waiting import until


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


async def test_requests_leave_in_order_and_those_that_would_wait_too_long_are_refused(
    start_gateway, origin, store
):
    gateway = await start_gateway(
        store + 'limits.a = { per = "ip", rate = "1/2s", max_wait = "4100ms" }'
    )
    responses = await outcomes(await begin_in_order(gateway, "/0", "/1", "/2", "/3"))
    assert [response.status for response in responses] == [200, 200, 200, 429]
    assert [request.target for request in origin.requests] == ["/0", "/1", "/2"]
    assert responses[3].json["limit"] == "a" and responses[3].json["retry_after_seconds"] in (5, 6)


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


async def test_a_cheap_request_does_not_overtake_and_another_subject_does_not_wait(
    start_gateway, origin, store
):
    gateway = await start_gateway(f"""{store}
        [limits.a]
        per = "query:u"
        rate = "10/2s"
        max_wait = "5s"
        costs = {{ path = "/dear", cost = 10 }}
    """)
    targets = ["/dear?u=a", "/dear?u=a&again", "/cheap?u=a", "/dear?u=b"]
    await outcomes(await begin_in_order(gateway, *targets))
    assert [request.target for request in origin.requests] == [targets[i] for i in (0, 3, 1, 2)]


async def test_a_client_that_leaves_is_not_charged(start_gateway, origin, store):
    gateway = await start_gateway(f"""{store}
        limits.a = {{ per = "ip", rate = "1/2s", max_wait = "5s" }}
        limits.total = {{ per = "ip", rate = "10/day" }}
    """)
    first, leaving, last = await begin_in_order(gateway, "/first", "/leaving", "/last")
    leaving.close()
    assert '"total";r=8' in (await outcomes([first, last]))[1].headers["RateLimit"]
    assert [request.target for request in origin.requests] == ["/first", "/last"]


async def test_a_ban_stops_a_request_that_is_held(start_gateway, gate, origin, store):
    gateway = await start_gateway(
        store + SITE + 'limits.a = { per = "global", in_flight = 1, max_wait = "30s" }'
    )
    wires = await begin_in_order(gateway, "/hold", "/banned", key="acme-key")
    wires += await begin_in_order(gateway, "/other", key="zen-key")
    await until(lambda: gate.held)
    await gateway.reload()
    await api(gateway, "POST", "/api/bans", {"who": "acme"})
    gate.opened.set()
    assert [response.status for response in await outcomes(wires)] == [200, 403, 200]
    assert [request.target for request in origin.requests] == ["/hold", "/other"]


async def test_another_limit_refuses_at_once(start_gateway):
    gateway = await start_gateway("""
        limits.a = { per = "ip", rate = "1/min", max_wait = "2min" }
        limits.b = { per = "ip", rate = "1/hour" }
    """)
    assert await gateway.statuses(2) == [200, 429]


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


async def test_nobody_waits_out_the_turn_of_one_who_left(start_gateway, store):
    gateway = await start_gateway(f"""{store}
        [limits.a]
        per = "ip"
        rate = "10/hour"
        max_wait = "2h"
        costs = {{ path = "/dear", cost = 10 }}
    """)
    first, leaving, last = await begin_in_order(gateway, "/", "/dear", "/")
    leaving.close()
    assert [response.status for response in await outcomes([first, last])] == [200, 200]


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


async def test_a_reload_with_higher_numbers_does_not_leave_newcomers_in_the_old_line(start_gateway):
    gateway = await start_gateway('limits.a = { per = "ip", rate = "1/min", max_wait = "90s" }')
    first, held = await begin_in_order(gateway, "/", "/")
    with held:
        await outcomes([first])
        await gateway.reload("1/min", "600/min")
        assert (await gateway.request()).status == 200


async def test_a_drain_serves_what_is_held(start_gateway):
    gateway = await start_gateway('limits.a = { per = "ip", rate = "1/s", max_wait = "5s" }')
    wires = await begin_in_order(gateway, "/", "/")
    await wires[0].response()
    wires[0].close()
    responses, _ = await asyncio.gather(outcomes(wires[1:]), gateway.stop())
    assert responses[0].status == 200


@pytest.mark.parametrize(
    ("own", "places"),
    [
        ('rate = "3/day"', 2),
        ('rate = "3/day", max_wait = "1s"', 2),
        ('quota = "2/month", overage = "50%"', 2),
        ("in_flight = 3", 3),
        ('rate = "2/min"', 7),  # which will have refilled by each one's turn
        ('rate = "1/day", shadow = true', 7),
    ],
)
async def test_an_address_takes_no_more_places_than_its_own_limit_would_pass(
    start_gateway, store, own, places
):
    gateway = await start_gateway(f"""{store}
        server.trusted_proxies = "127.0.0.1"
        limits.own = {{ per = "ip", {own} }}
        [limits.all]
        per = "global"
        rate = "1/min"
        burst = 10
        max_wait = "450s"
        costs = {{ path = "/dear", cost = 10 }}
    """)
    assert await gateway.statuses(1, "/dear", ip="192.0.2.1") == [200]
    flood = [await gateway.begin(ip="192.0.2.1") for _ in range(10)]
    answers = [asyncio.create_task(wire.response()) for wire in flood]
    await until(lambda: sum(answer.done() for answer in answers) >= 10 - places)
    assert {answer.result().json["limit"] for answer in answers if answer.done()} == {"all"}
    # A neighbour that is too dear to be held is told how long the line is.
    wait = (await gateway.request("/dear", ip="192.0.2.2")).json["retry_after_seconds"]
    assert -(-wait // 60) == places + 10
    for wire, answer in zip(flood, answers, strict=True):
        answer.cancel()
        wire.close()


@pytest.mark.parametrize(("per", "places"), [("global", 7), ("ip", 7), ("host", 3)])
async def test_a_line_loses_no_places_to_what_other_lines_hold(start_gateway, store, per, places):
    gateway = await start_gateway(f"""{store}
        server.trusted_proxies = "127.0.0.1"
        limits.busy = {{ per = "{per}", in_flight = 3 }}
        [limits.own]
        per = "ip"
        rate = "1/min"
        burst = 10
        max_wait = "450s"
        costs = {{ path = "/dear", cost = 10 }}
    """)
    wires, answers = [], []
    for ip in "192.0.2.1", "192.0.2.2":
        assert await gateway.statuses(1, "/dear", ip=ip) == [200]
        wires += [await gateway.begin(ip=ip) for _ in range(10)]
        answers.extend(asyncio.create_task(wire.response()) for wire in wires[-10:])
        await until(lambda: sum(answer.done() for answer in answers[-10:]) >= 10 - places)
        wait = (await gateway.request("/dear", ip=ip)).json["retry_after_seconds"]
        assert -(-wait // 60) == places + 10
    for wire, answer in zip(wires, answers, strict=True):
        answer.cancel()
        wire.close()


async def test_an_address_has_its_places_back_once_its_requests_have_passed(start_gateway, store):
    gateway = await start_gateway(f"""{store}
        limits.all = {{ per = "global", rate = "20/s", burst = 1, max_wait = "9s" }}
        limits.own = {{ per = "ip", rate = "12/day" }}
    """)
    for _ in range(3):
        responses = await asyncio.gather(*(gateway.request() for _ in range(4)))
        assert [response.status for response in responses] == [200] * 4

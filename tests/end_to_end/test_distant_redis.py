"""The fleet's promises, with Redis a few milliseconds to a continent away."""

import asyncio
import contextlib
import time
from bisect import bisect_left

import pytest

from tests.support.gateway import ADMIN
from tests.support.origin import response_bytes
from tests.support.stores import ALGORITHMS
from tests.support.waiting import until


@pytest.fixture(params=[5, 50, 300], ids="{}ms".format)
def network(request, redis):
    return redis.at_a_distance(request.param / 1000)


@pytest.fixture
def distant(network):
    return f'{ADMIN}store = {{ url = "{network.url}", timeout = "3s", on_failure = "deny" }}\n'


@contextlib.asynccontextmanager
async def busy(gateways, connections, target="/"):
    """Clients that each send one request after another. All must be served."""
    going = True

    async def client(gateway):
        with await gateway.connect() as wire:
            while going:
                assert (await wire.request(target)).status == 200

    clients = asyncio.gather(*(client(gateways[n % len(gateways)]) for n in range(connections)))
    yield
    going = False
    await clients


async def test_limits_and_quotas_are_exact(start_gateway, distant):
    toml = distant + "".join(
        f'limits.{a} = {{ per = "ip", rate = "10/month", algorithm = "{a}",'
        f' match.path = "/{a}" }}\n'
        for a in ALGORITHMS
    )
    toml += 'limits.monthly = { per = "ip", quota = "1000/month" }'
    gateways = [await start_gateway(toml) for _ in "ab"]
    for algorithm in ALGORITHMS:
        asked = await asyncio.gather(*(each.request(f"/{algorithm}") for each in gateways * 15))
        assert sorted(response.status for response in asked) == [200] * 10 + [429] * 20
    assert (await gateways[0].request()).headers["RateLimit-Remaining"] == "959"


async def test_a_slot_is_free_for_the_next_request_on_any_gateway(start_gateway, distant):
    gateways = [
        await start_gateway(distant + 'limits.one = { per = "ip", in_flight = 1 }') for _ in "ab"
    ]
    assert [(await gateway.request()).status for gateway in gateways * 3] == [200] * 6


async def test_a_request_does_not_wait_for_an_earlier_call(start_gateway, distant, network, redis):
    gateway = await start_gateway(distant + 'limits.all = { per = "global", quota = "9/month" }')
    network.swallowed = "replies"
    states, wires = [None], []
    for _ in range(3):
        wires.append(await gateway.begin())
        await until(lambda: redis.call("HVALS", "gateway:{gateway}:v1:global") not in [[], *states])
        states.append(redis.call("HVALS", "gateway:{gateway}:v1:global"))
    network.restore()
    left = [(await wire.response()).headers["RateLimit-Remaining"] for wire in wires]
    assert left == ["8", "7", "6"]


@pytest.mark.parametrize("count", [1, 2], ids=["one-gateway", "two-gateways"])
async def test_a_queue_delivers_its_rate_and_no_more(start_gateway, distant, origin, count):
    arrivals = []

    async def note(request, wire):
        arrivals.append(time.monotonic())
        return response_bytes()

    def some_second_was_full():
        # By the best second, at a pace that a busy machine can keep.
        seconds = (bisect_left(arrivals, at + 1) - index for index, at in enumerate(arrivals))
        return len(arrivals) > 125 and max(seconds) >= 49

    origin.answer = note
    gateways = [await start_gateway(distant, 'queue = { rate = "50/s" }') for _ in range(count)]
    began = time.monotonic()
    async with busy(gateways, 30 * count):
        await until(some_second_was_full, 60)
    assert len(arrivals) <= 50 * (time.monotonic() - began) + 1


async def test_a_queues_slots_hold_beside_busy_traffic(start_gateway, distant, network, gate):
    toml = f"""{distant}
        upstreams.api.url = "$ORIGIN"
        upstreams.slow = {{ url = "$ORIGIN", queue = {{ in_flight = 4, max_wait = "1min" }} }}
        routes = [{{ path = "/hold", upstream = "slow" }}, {{ upstream = "api" }}]
        limits.plenty = {{ per = "ip", rate = "1000000/s" }}
    """
    gateways = [await start_gateway(toml) for _ in "ab"]
    held = [await gateways[0].begin("/hold") for _ in range(4)]
    await until(lambda: gate.held == 4)
    held += [await gateways[1].begin("/hold") for _ in range(4)]
    async with busy(gateways[:1], 20 if network.round_trip < 0.1 else 400):
        await asyncio.sleep(6)  # longer than a lease lasts
    gate.opened.set()
    assert [(await wire.response()).status for wire in held] == [200] * 8 and gate.most_held == 4

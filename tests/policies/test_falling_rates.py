"""A rate whose numbers fall carries over at most its new capacity, and switching gains nothing."""

import struct

import pytest

from policies import receipts
from policies.model import SECOND
from tests.support.stores import ALGORITHMS, EPOCH, admit, passes, rate


async def wait_of(store, rule, subject="a"):
    return (await admit(store, rule, subject=subject)).waits[0]


@pytest.mark.parametrize(
    ("high", "low"),
    [
        *((rate("600/min", each), rate("10/min", each)) for each in ALGORITHMS),
        (rate("600/min", "sliding_window", slices=6), rate("10/min", "sliding_window", slices=6)),
        (rate("10/min", burst=600), rate("10/min")),
        (rate("600/s"), rate("10/min")),
    ],
)
async def test_it_goes_on_like_one_that_has_just_used_the_new_capacity(store, clock, high, low):
    await admit(store, (high, 500), subject="fell")
    await admit(store, (low, 10), subject="full")
    for _ in range(12):
        wait = await wait_of(store, low, "full")
        assert await wait_of(store, low, "fell") == wait
        clock.now += wait


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_window"])
async def test_debt_is_kept_until_the_numbers_fall(store, algorithm):
    high, low = rate("100/min", algorithm), rate("10/min", algorithm)
    receipts.settle(store, await admit(store, high), {0: 1000})
    assert await wait_of(store, high) > 110 * SECOND
    assert await wait_of(store, low) == (6 if algorithm == "token_bucket" else 66) * SECOND


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_a_request_on_a_lower_tier_refills_nothing(store, algorithm):
    high, low = rate("600/min", algorithm), rate("10/min", algorithm)
    await admit(store, (high, 597))
    assert await passes(store, 1, low) == 0
    assert await passes(store, 9, high) == 3


async def test_nor_does_waiting_until_the_lower_tier_is_full(store, clock):
    high, low = rate("1/s", burst=600), rate("1/s", burst=2)
    await admit(store, (high, 600))
    await admit(store, low)
    clock.set(5)
    assert (await admit(store, (low, 0))).status(0).remaining == 2
    assert await passes(store, 9, high) == 5


async def test_a_tier_in_between_carries_no_more_than_its_own_capacity(store):
    await admit(store, (rate("1/s", burst=600), 600))
    await admit(store, rate("1/s", burst=2))
    assert await wait_of(store, rate("1/s", burst=20)) == SECOND


async def test_a_bucket_that_0_2_0_stored_is_carried_over_too(shared, shared_redis):
    state = struct.pack("<7d", 0, EPOCH, EPOCH, 500, 0, 600, 60 * SECOND)
    shared_redis.call("HSET", "test:{test}:v1:a", "limit:client:token_bucket", state)
    assert await wait_of(shared, rate("10/min")) == 6 * SECOND


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_window"])
async def test_it_holds_in_an_outage(join, redis, clock, algorithm):
    store = await join(clock, redis_clock=clock)
    await admit(store, (rate("600/min", algorithm), 500))
    redis.stop()
    assert await passes(store, 9, low := rate("10/min", algorithm)) <= 1
    assert await wait_of(store, low) <= 66 * SECOND


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_window"])
async def test_a_global_rate_falls_in_an_outage_too(join, redis, clock, algorithm):
    store = await join(clock, redis_clock=clock)
    await admit(store, (rate("600/min", algorithm, per="global"), 500))
    redis.stop()
    assert await wait_of(store, rate("10/min", algorithm, per="global")) <= 66 * SECOND

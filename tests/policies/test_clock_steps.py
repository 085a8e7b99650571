"""A clock that jumps, and comes back, costs the record nothing. On both stores."""

from dataclasses import replace

import pytest

from policies.model import SECOND
from policies.periods import ACCOUNT_DAY
from policies.stores.memory import MemoryStore
from policies.stores.quota_file import QuotaFile
from tests.support.ledger import DAY, end, sweep, totals
from tests.support.stores import admit, admit_plan, fleet_store, passes, plan, quota, rate

MONTHLY = quota("1000/month", recorded=True)
JANUARY, FEBRUARY = end(31), end(59)


@pytest.fixture
def store(recording):
    return recording


async def step(store, clock, days):
    clock.set(days * DAY)
    await sweep(store)


async def used(store, rule, *beside, subject="a"):
    return (await admit(store, (rule, 0), *beside, subject=subject)).used(0)


@pytest.mark.parametrize("meanwhile", [0, 3])
@pytest.mark.parametrize("days", [31 + 1 / 24, 20 + 365])
@pytest.mark.parametrize("day", [1, ACCOUNT_DAY])
async def test_a_jump_ahead_and_back_leaves_all_in_the_present_month(
    store, clock, day, days, meanwhile
):
    rule = quota("1000/month", billing_day=day, recorded=True)
    await admit(store, (rule, 500))
    await step(store, clock, days)
    for subject in "a", "idle":
        assert await passes(store, meanwhile, rule, subject=subject) == meanwhile
    await step(store, clock, 20)
    assert (await admit(store, rule)).used(0) == 501 + meanwhile
    idle = {("idle", JANUARY): meanwhile} if meanwhile else {}
    assert await totals(store) == {("a", JANUARY): 501 + meanwhile, **idle}
    await step(store, clock, days)
    assert await used(store, rule) == 0


@pytest.mark.parametrize("beside", [(), (rate("100/s", name="rate"),)])
async def test_a_clock_that_is_wrongly_behind_moves_no_usage(store, clock, beside):
    clock.set(40 * DAY)
    await sweep(store, settled=clock.now)
    await admit(store, (MONTHLY, 500), *beside)
    await step(store, clock, 10)
    assert (await admit(store, MONTHLY, *beside)).used(0) == 1
    await step(store, clock, 41)
    assert (await admit(store, MONTHLY, *beside)).used(0) == 501
    assert await totals(store) == {("a", JANUARY): 1, ("a", FEBRUARY): 501}


async def test_a_strangers_quota_comes_back_with_the_clock(store, clock):
    rule = replace(MONTHLY, recorded=False)
    await step(store, clock, 365)
    await admit(store, (rule, 3))
    await step(store, clock, 20)
    verdict = await admit(store, rule)
    assert (verdict.used(0), verdict.reset(0)) == (4, 11 * DAY * SECOND)
    assert await totals(store) == {("a", JANUARY): 4}


async def test_a_strangers_count_stands_in_the_file(filed, clock):
    rule = replace(MONTHLY, recorded=False)
    await admit(filed, (rule, 500))
    await step(filed, clock, 31 + 1 / 24)
    await admit(filed, (rule, 3))
    await step(filed, clock, 30)
    assert await used(filed, rule) == 503


async def test_a_jump_ahead_deletes_no_history(store, clock):
    await admit(store, MONTHLY)
    for days in 500, 500.1, 40:
        await step(store, clock, days)
    assert await totals(store) == {("a", JANUARY): 1}


async def test_the_clock_may_be_put_right_while_the_gateway_is_stopped(tmp_path, clock):
    for days, cost, expected in (1, 500, 500), (366, 3, 3), (2, 1, 504):
        clock.set(days * DAY)
        file = QuotaFile(tmp_path / "gateway.db", memory := MemoryStore(clock))
        assert (await admit(memory, (MONTHLY, cost))).used(0) == expected
        await file.close()


@pytest.mark.parametrize("days", [31 + 1 / 24, 20 + 365])
async def test_redis_has_the_count_before_a_gateway_hears_of_the_step(
    shared, shared_redis, clock, days
):
    charges = plan(MONTHLY)  # whose encoding the gateway keeps
    await admit(shared, (MONTHLY, 500))
    await step(shared, clock, days)
    shared_redis.call("DEL", *shared_redis.call("KEYS", "*:v1:*"))  # which the jump has expired
    await admit_plan(shared, charges, ("a",))
    clock.set(20 * DAY)
    assert (await admit_plan(shared, charges, ("a",))).used(0) >= 501
    await sweep(shared)
    assert await totals(shared) == {("a", JANUARY): 502}


async def test_a_gateways_wrong_clock_does_not_choose_the_period(redis, clock):
    ahead = await fleet_store(redis.url, lambda: clock() + 365 * DAY * SECOND, clock)
    await admit(ahead, MONTHLY)
    assert await totals(ahead) == {("a", JANUARY): 1}
    await ahead.close()

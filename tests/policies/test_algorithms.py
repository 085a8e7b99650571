"""One table of cases, for the Python and for the Lua."""

from datetime import datetime

import pytest

from policies import receipts
from policies.model import MILLISECOND, SECOND
from policies.periods import ACCOUNT_DAY
from tests.support.stores import ALGORITHMS, admit, passes, plan, quota, rate, slots

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


async def test_a_burst_counts_down_then_refuses(store):
    verdicts = [await admit(store, rate("1/hour", burst=5)) for _ in range(6)]
    assert [v.allowed for v in verdicts] == [True] * 5 + [False]
    assert [v.statuses[0].remaining for v in verdicts] == [4, 3, 2, 1, 0, 0]


async def test_idling_earns_nothing_extra(store, clock):
    assert await passes(store, 6, rate("5/s")) == 5
    clock.set(2)
    assert await passes(store, 6, rate("5/s")) == 5


async def test_a_token_bucket_keeps_parts_of_a_token(store, clock):
    waits = []
    for milliseconds in (0, 1, 2, 1002, 1003, 1004):
        clock.set(milliseconds / 1000)
        waits.append((await admit(store, rate("2/s"))).statuses[0].wait // MILLISECOND)
    assert waits == [0, 0, 498, 0, 0, 498]


async def test_a_fast_rate_refills_between_milliseconds(store, clock):
    for _ in range(300):
        clock.now += 100
        assert await passes(store, 1, rate("20000/s", burst=20))


@pytest.mark.parametrize(
    ("text", "wait"),
    [("1/month", 30 * 86_400 * SECOND), ("999999937/min", 1), ("999999999989/month", 3)],
)
async def test_extreme_rates_are_exact(store, clock, text, wait):
    rule = rate(text)
    assert await passes(store, 1, (rule, rule.count))
    assert (await admit(store, rule)).statuses[0][:4] == (wait, 0, rule.period, rule.count)
    clock.now += rule.period - 1
    assert (await admit(store, (rule, rule.count))).statuses[0].wait == 1


async def test_a_sliding_window_weighs_the_previous_one(store, clock):
    rule = rate("100/min", "sliding_window")
    assert await passes(store, 40, rule) == 40
    clock.set(75)
    assert await passes(store, 100, rule) == 70
    clock.set(90)
    assert await passes(store, 100, rule) == 10


async def test_slices_forget_only_the_oldest_slice(store, clock):
    rule = rate("60/min", "sliding_window", slices=6)
    await admit(store, (rule, 20))
    clock.set(50)
    await admit(store, (rule, 40))
    clock.set(65)
    assert await passes(store, 30, rule) == 10


async def test_a_sliding_log_counts_costs_exactly(store, clock):
    rule = rate("10/2s", "sliding_log")
    await admit(store, (rule, 5))
    clock.set(1.9)
    outcomes = [await passes(store, 1, (rule, cost)) for cost in (1, 1, 1, 1, 2, 1)]
    assert outcomes == [1, 1, 1, 1, 0, 1]
    clock.set(2.1)
    assert await passes(store, 9, rule) == 5


async def test_a_fixed_window_follows_the_clock(store, clock):
    rule = rate("2/min", "fixed_window")
    clock.set(59)
    assert await passes(store, 3, rule) == 2
    clock.set(60)
    assert await passes(store, 3, rule) == 2


@each_algorithm
async def test_a_refusal_charges_no_other_limit(store, algorithm):
    key, export = rate("10/hour", algorithm), rate("3/hour", algorithm, name="export")
    assert await passes(store, 6, key, export) == 3
    assert await passes(store, 10, key) == 7


@each_algorithm
async def test_a_clock_that_steps_back_earns_nothing(store, clock, algorithm):
    rule = rate("3/min", algorithm)
    clock.set(600)
    assert await passes(store, 2, rule) == 2
    clock.set(300)
    assert await passes(store, 3, rule) == 1
    clock.set(319)
    assert await passes(store, 3, rule) == 0


@each_algorithm
async def test_a_clock_that_steps_back_costs_nothing(store, clock, algorithm):
    rule = rate("5/s", algorithm, burst=20 if algorithm == "token_bucket" else None)
    for step in range(100):
        clock.set(100 + step / 2 - 30 * (step >= 10))
        assert await passes(store, 1, rule)
    await passes(store, 20, rule)
    wait = (await admit(store, rule)).waits[0]
    clock.now -= 3600 * SECOND
    assert (await admit(store, rule)).waits[0] == wait <= 2 * SECOND


async def test_a_quota_keeps_to_the_calendar_after_a_step_back(store, clock):
    clock.set(7200)
    await admit(store, quota("1/day"))
    clock.set(3600)
    assert (await admit(store, quota("1/day"))).waits[0] == 23 * 3600 * SECOND
    clock.set(86_400)
    assert await passes(store, 2, quota("1/day")) == 1


@each_algorithm
async def test_editing_the_numbers_keeps_the_units_used(store, algorithm):
    assert await passes(store, 3, rate("2/hour", algorithm)) == 2
    assert await passes(store, 9, rate("5/hour", algorithm)) == 3


async def test_an_upgrade_does_not_lock_a_client_out(store):
    await admit(store, (rate("1/s", burst=15), 15))
    assert (await admit(store, rate("50/s", burst=200))).statuses[0].remaining == 184


async def test_changing_the_algorithm_or_the_window_starts_afresh(store):
    for rule in (*(rate("1/hour", a) for a in ALGORITHMS), rate("1/min", "fixed_window")):
        assert await passes(store, 2, rule) == 1


async def test_a_shadow_limit_never_vetoes_and_is_charged_only_when_all_pass(store):
    shadow, real = rate("2/hour", name="shadow", shadow=True), rate("1/hour")
    assert await passes(store, 3, shadow, real) == 1
    assert (await store.peek(plan(shadow), ("a",)))[0].remaining == 1
    verdicts = [await admit(store, shadow) for _ in range(3)]
    assert [(v.allowed, v.charged(0)) for v in verdicts] == [(True, True), *[(True, False)] * 2]


@each_algorithm
async def test_settling_refunds_and_makes_debt(store, algorithm):
    rule = rate("100/hour", algorithm)
    receipts.settle(store, await admit(store, (rule, 60)), {0: 10})
    assert (await store.peek(plan(rule), ("a",)))[0].remaining == 90
    receipts.settle(store, await admit(store, (rule, 60)), {0: 150})
    assert await passes(store, 1, (rule, 0)) == 0


@each_algorithm
async def test_a_refund_never_lands_in_a_later_window(store, clock, algorithm):
    rule = rate("10/min", algorithm)
    early = await admit(store, (rule, 5))
    clock.set(180)
    await admit(store, (rule, 10))
    receipts.settle(store, early, {0: 0})
    assert await passes(store, 1, rule) == 0


async def test_a_refund_never_lifts_a_bucket_above_full(store, clock):
    verdict = await admit(store, (rate("10/10s"), 5))
    clock.set(4)
    receipts.settle(store, verdict, {0: 0})
    assert await passes(store, 20, rate("10/10s")) == 10


async def test_slots_are_part_of_the_decision_and_come_back_on_release(store):
    two, hourly = slots(2), rate("3/hour")
    first, _, third = [await admit(store, two, hourly) for _ in range(3)]
    assert (third.allowed, third.statuses[0].wait) == (False, SECOND)
    store.release(third)
    assert await passes(store, 1, two) == 0
    store.release(first)
    assert await passes(store, 2, two, hourly) == 1


@each_algorithm
async def test_peeking_spends_nothing_and_a_reset_restores_all(store, algorithm):
    rule = rate("2/hour", algorithm)
    await admit(store, rule)
    assert [(await store.peek(plan(rule), ("a",)))[0].remaining for _ in range(2)] == [1, 1]
    await store.reset(plan(rule), ("a",))
    assert await passes(store, 3, rule) == 2


@pytest.mark.parametrize(
    ("text", "zone", "day", "now", "ends"),
    [
        ("1/month", "UTC", 1, "2100-01-31T23:00Z", "2100-02-01T00:00Z"),
        ("1/month", "UTC", 31, "2100-01-31T00:00Z", "2100-02-28T00:00Z"),
        ("1/month", "UTC", 31, "2104-02-10T00:00Z", "2104-02-29T00:00Z"),
        ("1/month", "UTC", 31, "2100-02-28T12:00Z", "2100-03-31T00:00Z"),
        ("1/month", "UTC", 15, "2100-12-20T00:00Z", "2101-01-15T00:00Z"),
        ("1/month", "Europe/Berlin", 1, "2100-03-02T00:00Z", "2100-04-01T00:00+02:00"),
        ("1/day", "America/New_York", 1, "2100-11-07T00:30-04:00", "2100-11-08T00:00-05:00"),
        ("1/day", "Asia/Kathmandu", 1, "2100-05-05T18:14Z", "2100-05-05T18:15Z"),
        ("1/week", "UTC", 1, "2100-01-03T23:00Z", "2100-01-04T00:00Z"),
    ],
)
async def test_a_quota_ends_at_the_true_boundary(store, clock, text, zone, day, now, ends):
    clock.now, end = (int(datetime.fromisoformat(t).timestamp()) * SECOND for t in (now, ends))
    rule = quota(text, zone, day)
    assert await passes(store, 2, rule) == 1
    assert (await admit(store, rule)).statuses[0].wait == end - clock.now
    clock.now = end - 1
    assert await passes(store, 1, rule) == 0
    clock.now = end
    assert await passes(store, 2, rule) == 1


async def test_a_process_that_does_not_know_the_billing_day_follows_the_account(store, clock):
    known, unknown = (quota("2/month", billing_day=d, recorded=True) for d in (15, ACCOUNT_DAY))
    await admit(store, known)
    assert (await admit(store, unknown)).reset(0) == 14 * 86_400 * SECOND
    clock.set(14 * 86_400)
    assert await passes(store, 3, unknown) == 2
    assert (await admit(store, unknown)).reset(0) == 31 * 86_400 * SECOND

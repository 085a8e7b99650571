"""The record of quotas, on both stores."""

import asyncio
import random
from dataclasses import replace

import pytest

from policies import receipts
from policies.accounts import Statement
from policies.model import SECOND
from policies.periods import ACCOUNT_DAY
from policies.stores.ledger import PAGE_SIZE, Entry
from policies.stores.row_bound import MAX_ROWS
from tests.support.ledger import DAY, end, entries, stored_rows, sweep, totals
from tests.support.stores import EPOCH, admit, fleet_store, passes, plan, quota, rate

DAILY = quota("10/day", recorded=True, tier="pro")
STRANGERS = quota("10/day")


@pytest.fixture
def store(recording):
    return recording


async def move(store, clock, seconds):
    clock.set(seconds)
    if hasattr(store, "heartbeat"):
        await store.heartbeat()


@pytest.mark.parametrize("beside", [(), (rate("100/s", name="rate"),)])
async def test_only_recorded_periods_outlast_their_end(store, clock, beside):
    await passes(store, 3, DAILY, *beside)
    await passes(store, 2, STRANGERS, *beside, subject="b")
    assert await totals(store) == {("a", end(1)): 3, ("b", end(1)): 2}
    await move(store, clock, DAY)
    assert await passes(store, 11, DAILY, *beside) == 10
    assert await totals(store) == {("a", end(1)): 3, ("a", end(2)): 10}
    assert await totals(store, end(1), end(2)) == {("a", end(2)): 10}
    assert {entry.terms for entry in await entries(store)} == {'["pro",10,false,"UTC",1]'}


@pytest.mark.parametrize("rule", [DAILY, STRANGERS])
async def test_a_reset_gives_the_allowance_back_and_keeps_the_record(store, rule):
    for total in 10, 20:
        assert await passes(store, 11, rule) == 10
        await store.reset(plan(STRANGERS), ("a",))
        assert await totals(store) == {("a", end(1)): total}


async def test_a_refund_reaches_the_record_after_a_reset_or_the_period(store, clock):
    first, second = await admit(store, (DAILY, 4)), await admit(store, (DAILY, 5))
    await store.reset(plan(DAILY), ("a",))
    receipts.settle(store, first, {0: 1})
    await move(store, clock, DAY)
    await admit(store, DAILY)
    receipts.settle(store, second, {0: 2})
    assert await totals(store) == {("a", end(1)): 3, ("a", end(2)): 1}


async def test_a_period_whose_end_moves_is_recorded_once(store):
    await passes(store, 3, DAILY)
    await admit(store, quota("10/day", "Asia/Tokyo", recorded=True))
    assert await totals(store) == {("a", end(1) - 9 * 3600 * SECOND): 4}


async def test_closed_periods_are_swept_after_13_months(store, clock):
    await admit(store, DAILY)
    for days, kept in (1 + 396, 1), (1 + 398, 0):
        clock.set(days * DAY)
        await sweep(store, settled=clock.now - 60 * SECOND)
        assert len(await entries(store)) == kept


async def test_many_entries_come_in_pages_each_once(store):
    count = 2 * PAGE_SIZE + 7
    rules = [DAILY, STRANGERS]
    await asyncio.gather(*(admit(store, rules[n % 2], subject=str(n)) for n in range(2 * count)))
    assert sorted(int(entry.subject) for entry in await entries(store)) == [*range(2 * count)]


@pytest.mark.parametrize("rule", [DAILY, STRANGERS])
async def test_a_merge_adds_what_is_new_and_otherwise_the_higher_count_stands(store, rule):
    async def merge(used, origin):
        entry = Entry(rule.family, "a", end(1), used, 1, rule.recorded_terms)
        await store.ledger.merge([entry], origin)
        return (await store.peek(plan(rule), ("a",)))[0].used, (await totals(store))["a", end(1)]

    await passes(store, 2, rule)
    assert await merge(3, "other") == await merge(3, "other") == (5, 6)
    assert await merge(4, "other") == await merge(1, "") == (6, 7)
    assert await merge(9, "") == (9, 10)
    assert await passes(store, 2, rule) == 1


async def test_the_stores_keep_the_same_record(filed, shared, clock):
    rng, open_verdicts = random.Random(0), []
    for step in range(300):
        subject, action = rng.choice("abc"), rng.random()
        rule = replace(STRANGERS if subject == "c" else DAILY, overage=30)
        if action < 0.5:
            cost = rng.randint(0, 6)
            open_verdicts.append(
                [await admit(each, (rule, cost), subject=subject) for each in (filed, shared)]
            )
        elif action < 0.75 and open_verdicts:
            true_cost = rng.randint(0, 8)
            for each, verdict in zip((filed, shared), open_verdicts.pop(), strict=True):
                receipts.settle(each, verdict, {0: true_cost})
        elif action < 0.85:
            for each in filed, shared:
                await each.reset(plan(rule), (subject,))
        elif action < 0.95:
            day = end((clock.now - EPOCH) // (DAY * SECOND) + rng.randint(0, 1))
            entry = Entry(rule.family, subject, day, rng.randint(0, 9), 2, rule.recorded_terms)
            origin = rng.choice(["", "x", "y"])
            for each in filed, shared:
                await each.ledger.merge([entry], origin)
        else:
            await shared.peek(plan(rule), (subject,))
            await move(shared, clock, (clock.now - EPOCH) // SECOND + DAY)
            open_verdicts = [v for v in open_verdicts if clock.now - v[0].at <= DAY * SECOND]
        assert await totals(filed) == await totals(shared), step


async def test_the_newest_tier_is_remembered(store):
    for tier, issued in ("free", 5), ("pro\nplus", 9), ("free", 7):
        store.ledger.note("@a", Statement(tier, issued, 0, EPOCH // SECOND))
    await entries(store)
    accounts = await store.ledger.accounts(["@a", "@b"])
    assert [account.tier for account in accounts] == ["pro\nplus", None]


async def test_the_stores_cut_the_same_periods(filed, shared, clock):
    rng, zones = random.Random(0), ["UTC", "Pacific/Kiritimati", "America/Santiago"]
    for step in range(400):
        zone, day = rng.choice(zones), rng.choice([ACCOUNT_DAY, 1, 15, 28, 29, 30, 31])
        rule = quota("1000/month", zone, day, name=zone, recorded=True, overage=100, granted=9)
        ours, theirs = [await admit(each, (rule, 90)) for each in (filed, shared)]
        assert ours.statuses == theirs.statuses, step
        assert await filed.peek(plan(rule), ("a",)) == await shared.peek(plan(rule), ("a",))
        assert await filed.ledger.accounts(["a"]) == await shared.ledger.accounts(["a"])
        await move(shared, clock, (clock.now - EPOCH) // SECOND + rng.randrange(9 * DAY))


async def test_subjects_are_found_by_a_part(store):
    for subject, rule in ("@a/1", DAILY), ("@a|::1", rate("1/day", "sliding_log")), ("@b", DAILY):
        await admit(store, rule, subject=subject)
    found, cursor = await store.find_subjects("@a", None)
    while cursor:
        more, cursor = await store.find_subjects("@a", cursor)
        found |= more
    assert found == {"@a/1", "@a|::1"}


@pytest.mark.parametrize("beside", [(), (rate("100/s", name="rate"),)])
async def test_a_recorded_quota_survives_volatile_eviction(start_redis, clock, beside):
    redis = start_redis("--maxmemory-policy", "volatile-lru")
    store = await fleet_store(redis.url, clock, clock)
    assert await passes(store, 11, DAILY, *beside) == 10
    redis.call("CONFIG", "SET", "maxmemory", 1)
    redis.call("PING")
    assert not redis.call("EXISTS", "test:{test}:v1:a")
    redis.call("CONFIG", "SET", "maxmemory", 0)
    assert await passes(store, 1, DAILY, *beside) == 0
    assert not store.faults.counts["store_evicts"]
    await store.close()


async def test_only_a_recorded_quota_leaves_a_key_without_an_expiry(shared, shared_redis):
    await admit(shared, STRANGERS, rate("1/s", name="rate"))
    await shared.reset(plan(STRANGERS), ("a",))
    shared.ledger.note("@a", Statement("pro", 1, 15, 1))
    await shared.ledger.origins({})
    await entries(shared)
    assert all(shared_redis.call("PTTL", key) > 0 for key in shared_redis.call("KEYS", "*"))


@pytest.mark.parametrize("known_day", [True, False])
@pytest.mark.parametrize(("day", "ends", "back"), [(1, 31, 32), (1, 31, 100), (15, 14, 15)])
async def test_use_during_an_outage_reaches_a_period_that_has_ended(
    shared_redis, clock, day, ends, back, known_day
):
    shared_redis.call("FLUSHALL")
    store = await fleet_store(shared_redis.url, clock, clock)
    known, unknown = (quota("99/month", billing_day=d, recorded=True) for d in (day, ACCOUNT_DAY))
    await admit(store, known)
    await move(store, clock, ends * DAY - 60)
    store.available = False
    await passes(store, 20, known if known_day else unknown)
    clock.set(back * DAY)
    await passes(store, 2, known)
    await store.heartbeat()
    await store.catch_up()
    assert await totals(store) == {("a", end(ends)): 21, ("a", known.window_end(clock.now)): 2}
    await store.close()


async def test_a_late_refund_finds_its_period_without_the_billing_day(store, clock):
    known, unknown = (quota("99/month", billing_day=d, recorded=True) for d in (15, ACCOUNT_DAY))
    await admit(store, known)
    verdict = await admit(store, (unknown, 5))
    await move(store, clock, 14 * DAY)
    await admit(store, (known, 9))
    receipts.settle(store, verdict, {0: 1})
    assert await totals(store) == {("a", end(14)): 2, ("a", end(45)): 9}


async def test_an_emptied_redis_gets_another_id(shared, shared_redis):
    ids = set()
    for _ in range(2):
        shared_redis.call("FLUSHALL")
        await admit(shared, DAILY)
        ids |= {*await shared.ledger.origins({})}
    assert len(ids) == 2


async def test_a_row_that_is_refunded_in_full_goes(store, clock):
    verdicts = [await admit(store, DAILY, subject=f"@a|={model}") for model in "wxyz"]
    await entries(store)
    receipts.settle(store, verdicts[0], {0: 0})
    await store.reset(plan(DAILY), ("@a|=x",))
    receipts.settle(store, verdicts[1], {0: 0})
    await entries(store)
    await move(store, clock, DAY)
    receipts.settle(store, verdicts[2], {0: 0})
    assert await totals(store) == {("@a|=z", end(1)): 1}
    assert await stored_rows(store) == 1


async def test_a_clients_rows_are_bounded_and_still_add_up(store, clock):
    receipts.settle(store, await admit(store, DAILY, subject="@a|=refunded"), {0: 0})
    await entries(store)
    await asyncio.gather(*(admit(store, DAILY, subject=f"@a|={n}") for n in range(MAX_ROWS)))
    await admit(store, DAILY, subject="@b|=0")
    await entries(store)
    assert await passes(store, 11, DAILY, subject="@a|=over") == 10
    await store.reset(plan(DAILY), ("@a|=over",))
    verdicts = [await admit(store, (DAILY, 3), subject=s) for s in ("@a|=over", "=x|@a", "@a|=0")]
    receipts.settle(store, verdicts[0], {0: 0})
    before = await totals(store)
    assert len(before) == MAX_ROWS + 2 and before["@a|=0", end(1)] == 4
    assert before["@a|(other)", end(1)] == 13
    await move(store, clock, DAY)
    receipts.settle(store, verdicts[1], {0: 1})
    assert await totals(store) == before | {("@a|(other)", end(1)): 11}


async def test_a_ledger_that_cannot_be_written_fails_no_request(shared, shared_redis):
    ledger = f"test:{{test}}:v2:ledger:{DAILY.family}:{end(1)}"
    await shared.ledger.mark_caught_up()
    assert not await shared.ledger.is_behind()
    shared_redis.call("SET", ledger, "another program's")
    assert await passes(shared, 11, DAILY) == 10
    assert await shared.ledger.is_behind() and shared.faults.counts["store_operation_failed"]
    shared_redis.call("DEL", ledger)
    assert await totals(shared) == {("a", end(1)): 10}


async def test_a_clients_list_of_rows_lasts_as_long_as_they_do(shared, shared_redis, clock):
    listed = "test:{test}:v2:rows:@a"
    for days, count in (0, 1), (300, 2), (300, 2):
        clock.now += days * DAY * SECOND
        await sweep(shared, settled=clock.now)
        await admit(shared, DAILY, subject="@a|=x")
        assert shared_redis.call("ZCARD", listed) == count
        assert shared_redis.call("TTL", listed) == -1  # so no volatile-* policy evicts it
    clock.now += 400 * DAY * SECOND
    await sweep(shared, settled=clock.now)
    assert not shared_redis.call("EXISTS", listed, "test:{test}:v2:lists")

"""The record of quotas, on both stores."""

import asyncio
import random
from dataclasses import replace

import pytest

from policies import receipts
from policies.model import SECOND
from policies.stores.ledger import FOREVER, PAGE_SIZE, Entry
from policies.stores.quota_file import QuotaFile
from tests.support.stores import EPOCH, admit, fleet_store, passes, plan, quota, rate

DAY = 86_400
DAILY = quota("10/day", recorded=True, tier="pro")
STRANGERS = quota("10/day")


def end(day):
    return EPOCH + day * DAY * SECOND


@pytest.fixture
async def filed(memory, tmp_path):
    file = QuotaFile(tmp_path / "gateway.db", memory)
    yield memory
    await file.close()


@pytest.fixture(params=["file", "redis"])
def store(request, filed, shared):
    return filed if request.param == "file" else shared


async def entries(store, after=0, until=FOREVER):
    await store.peek(plan(DAILY), ("nobody",))  # which follows every adjustment sent so far
    found, cursor = await store.ledger.read(after, until, None)
    while cursor:
        more, cursor = await store.ledger.read(after, until, cursor)
        found += more
    return sorted(entry for entry in found if entry.total)


async def totals(store, *ends):
    return {(entry.subject, entry.end): entry.total for entry in await entries(store, *ends)}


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
        await move(store, clock, days * DAY)
        if hasattr(store, "keep_up"):
            await store.keep_up()
        else:
            store.ledger._sweep_due = 0
            await store.ledger._save()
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


async def test_a_tier_is_remembered(store):
    store.ledger.note_tier("@a", "pro\nplus")
    await entries(store)
    assert [await store.ledger.tier_of(who) for who in ("@a", "@b")] == ["pro\nplus", None]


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
    shared.ledger.note_tier("@a", "pro")
    await shared.ledger.origins({})
    await entries(shared)
    assert all(shared_redis.call("PTTL", key) > 0 for key in shared_redis.call("KEYS", "*"))


async def test_use_during_an_outage_reaches_a_period_that_has_ended(shared_redis, clock):
    shared_redis.call("FLUSHALL")
    store = await fleet_store(shared_redis.url, clock, clock)
    store.available = False
    await passes(store, 3, DAILY)
    await move(store, clock, DAY + 60)
    await store.catch_up()
    assert await totals(store) == {("a", end(1)): 3}
    assert await passes(store, 11, DAILY) == 10
    await store.close()


async def test_a_ledger_that_cannot_be_written_fails_no_request(shared, shared_redis):
    ledger = f"test:{{test}}:v2:ledger:{DAILY.family}:{end(1)}"
    shared.ledger.is_behind = False
    shared_redis.call("SET", ledger, "another program's")
    assert await passes(shared, 11, DAILY) == 10
    assert shared.ledger.is_behind and shared.faults.counts["store_operation_failed"]
    shared_redis.call("DEL", ledger)
    assert await totals(shared) == {("a", end(1)): 10}

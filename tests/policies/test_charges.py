"""Overage, quotas that only count, charges made afterwards, and a request's own costs."""

from dataclasses import replace

import pytest

from policies import receipts
from policies.model import UNLIMITED
from policies.stores.memory import MemoryStore
from tests.support.stores import (
    ALGORITHMS,
    EPOCH,
    admit,
    admit_plan,
    fleet_store,
    passes,
    plan,
    quota,
    rate,
)


async def used(store, rule):
    return (await store.peek(plan(rule), ("a",)))[0].used


async def test_overage_is_served_and_counted_while_nothing_remains(store):
    rule = quota("5/month", overage=2)
    verdicts = [await admit(store, rule) for _ in range(8)]
    assert [v.allowed for v in verdicts] == [True] * 7 + [False]
    assert [v.status(0).remaining for v in verdicts] == [4, 3, 2, 1, 0, 0, 0, 0]
    assert [v.used(0) for v in verdicts] == [1, 2, 3, 4, 5, 6, 7, 7]
    refunded = receipts.refund_unsent(store, verdicts[6]).status(0)
    assert (refunded.remaining, refunded.used) == (0, 6)


@pytest.mark.parametrize("more", [{"overage": UNLIMITED}, {"unlimited": True}])
async def test_use_without_a_bound_is_counted(store, more):
    rule = quota("5/month", **more)
    assert await passes(store, 3, (rule, 10**12)) == 3
    assert await used(store, rule) == 3 * 10**12


@pytest.mark.parametrize("rule", [quota("60/day"), *(rate("60/day", a) for a in ALGORITHMS)])
async def test_used_is_true_in_debt(store, rule):
    receipts.settle(store, await admit(store, rule), {0: 100})
    assert await used(store, rule) == 100


@pytest.mark.parametrize("rule", [quota("2/day"), *(rate("2/day", a) for a in ALGORITHMS)])
async def test_a_charge_made_afterwards_needs_a_unit_to_remain(store, rule):
    afterwards = replace(rule, charged_after=True)
    assert await passes(store, 5, (afterwards, 0)) == 5
    for _ in range(2):
        receipts.settle(store, await admit(store, (afterwards, 0)), {0: 1})
    refusal = await admit(store, (afterwards, 0))
    assert not refusal.allowed and refusal.waits == (await admit(store, rule)).waits
    assert (await admit(store, (rule, 0))).allowed  # a free request still passes


async def test_each_request_may_have_its_own_costs(store):
    usual = plan(rate("10/day"), quota("100/day"), rate("50/day", "sliding_log", name="log"))
    seen = []
    for costs in {1: 60, 2: 5}, {1: 41}, {1: 40}:
        verdict = await admit_plan(store, usual.with_costs(costs), ("a",) * 3)
        seen.append((verdict.allowed, *(each.remaining for each in verdict.statuses)))
    assert seen == [(True, 9, 40, 45), (False, 9, 40, 45), (True, 8, 0, 44)]


@pytest.mark.parametrize("kind", ["memory", "redis"])
async def test_units_added_to_a_quota_afterwards_are_reported(kind, shared_redis, clock):
    rule, told = quota("10/day"), []
    options = {"on_added": lambda *what: told.append(what)}
    if kind == "memory":
        store = MemoryStore(clock, **options)
    else:
        shared_redis.call("FLUSHALL")
        store = await fleet_store(shared_redis.url, clock, clock, **options)
    receipts.settle(store, await admit(store, (rule, 2)), {0: 15})
    await used(store, rule)
    await store.close()
    assert told == [(rule, "a", 13, 15, EPOCH + 86_400 * 10**6)]

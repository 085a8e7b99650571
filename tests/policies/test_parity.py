"""Random limits, costs, edits and times: both stores agree, and every stated wait is exact."""

import asyncio
import copy
import random

import pytest

from policies import receipts
from policies.model import SECOND, Pace
from policies.periods import ACCOUNT_DAY
from policies.stores.memory import MemoryStore
from policies.stores.table import Table
from tests.support.stores import ALGORITHMS, Clock, admit_plan, claim, plan, quota, rate, slots


def random_rule(rng, name):
    """A name keeps its kind, so that another draw for it is an edit of the same bucket."""
    fixed = random.Random(f"{name}")
    kind = fixed.choice([*ALGORITHMS, *ALGORITHMS, "quota", "slots"])
    scale = fixed.choice([1, 1, 1, 997, 99_999_999_977])
    count = rng.randint(1, 9) * scale
    if kind == "quota":
        zone = rng.choice(["UTC", "Asia/Tokyo", "America/Santiago"])
        return quota(
            f"{count}/{fixed.choice(['day', 'month'])}",
            zone,
            rng.choice([ACCOUNT_DAY, 1, 31]),
            name,
            recorded=fixed.random() < 0.5,
        )
    if kind == "slots":
        return slots(rng.randint(1, 3), name)
    period = (rng if kind == "token_bucket" else fixed).choice(["7ms", "s", "13s", "hour", "month"])
    return rate(
        f"{count}/{period}",
        kind,
        burst=rng.randint(1, 9) * scale if kind == "token_bucket" else None,
        name=name,
        per=fixed.choice(["ip", "client"]),
        slices=fixed.choice([1, 1, 3, 7]) if kind == "sliding_window" else 1,
        shadow=rng.random() < 0.1,
    )


def random_cost(rng, rule):
    if rule.algorithm == "slots":
        return 1
    return rng.choice([0, 1, 1, rng.randint(1, rule.capacity), rule.capacity])


def copy_of(memory, verdict, clock):
    """With the verdict's buckets, on another clock."""
    other = MemoryStore(clock, capacity=100)
    other.quotas = Table("quotas", 100)
    other._skew, other._last_reading = memory._skew, memory._last_reading
    for (rule, _), subject in zip(verdict.plan.charges, verdict.subjects, strict=True):
        if state := memory._states(rule, subject).get(subject):
            other._states(rule, subject)[subject] = copy.copy(state)
    return other


def assert_wait_is_exact(memory, clock, verdict):
    enforced = zip(verdict.plan.charges, verdict.statuses, strict=True)
    waits = {charge.rule: each.wait for charge, each in enforced if not charge.rule.shadow}
    if any(rule.algorithm == "slots" and wait for rule, wait in waits.items()):
        return
    if any(rule.follows_account for rule in waits):  # a short period may be too small for the cost
        return
    for early, allowed in (1, False), (0, True):
        trial = copy_of(memory, verdict, Clock(clock.now + max(waits.values()) - early))
        assert trial.decide(verdict.plan, verdict.subjects).allowed == allowed


def assert_keys_outlast_buckets(redis, verdict):
    for (rule, _), subject, standing in zip(
        verdict.plan.charges, verdict.subjects, verdict.statuses, strict=True
    ):
        if standing.reset and rule.algorithm != "slots":
            own = f"{rule.family}:" * (rule.algorithm == "sliding_log")
            expires = redis.call("PEXPIRETIME", f"test:{{test}}:v1:{own}{subject}")
            assert expires * 1000 >= verdict.at + standing.reset


@pytest.mark.parametrize("seed", range(40))
async def test_memory_and_redis_agree(shared, shared_redis, clock, seed):
    memory = MemoryStore(clock, capacity=100)
    memory.quotas = Table("quotas", 100)
    rng = random.Random(seed)
    names = [f"limit{seed}-{n}" for n in range(4)]
    rules = {name: random_rule(rng, name) for name in names}
    unsettled = []
    for _ in range(120):
        if rng.random() < 0.15:
            name = rng.choice(names)
            rules[name] = random_rule(rng, name)
        # Several at one instant share a call to Redis.
        requests = []
        for _ in range(rng.randint(1, 3)):
            met = rng.sample(list(rules.values()), rng.choice([0, 1, 1, 2, 2, 3, 3]))
            charges = plan(*((rule, random_cost(rng, rule)) for rule in met))
            subjects = {"ip": rng.choice("ab"), "client": rng.choice("ab")}
            requests.append((charges, tuple(subjects[rule.per] for rule in met)))
        for request, theirs in zip(
            requests, await asyncio.gather(*(admit_plan(shared, *r) for r in requests)), strict=True
        ):
            ours = memory.decide(*request)
            assert (ours.allowed, ours.statuses) == (theirs.allowed, theirs.statuses)
            if ours.allowed:
                unsettled.append((ours, theirs))
            else:
                assert_wait_is_exact(memory, clock, ours)
        assert_keys_outlast_buckets(shared_redis, theirs)
        for pair in unsettled:  # leases lapse with time in Redis, which memory has no need of
            if rng.random() < 0.5 or pair[0].plan.slots:
                costs = {
                    index: rng.choice([0, rng.randint(0, 2 * cost + 1)])
                    for index, (_, cost) in enumerate(pair[0].plan.charges)
                }
                for store, verdict in zip((memory, shared), pair, strict=True):
                    store.release(verdict)
                    receipts.settle(store, verdict, costs)
                unsettled = [other for other in unsettled if other is not pair]
        assert await shared.peek(*requests[0]) == await memory.peek(*requests[0])
        assert shared.available and not shared.faults.counts.total()
        period = rng.choice([rule.period or SECOND for rule in rules.values()])
        clock.now += rng.choice(
            [0, 1, rng.randint(0, period // 8), rng.randint(0, period), -rng.randint(0, SECOND)]
        )
        await shared.heartbeat()  # which keeps the calendars that Redis is sent up to date


async def test_queue_claims_agree(memory, shared, clock):
    rng = random.Random(0)
    held = []
    for _ in range(400):
        pace = Pace("upstream", rng.choice([0, 500, 100_000]), 5)
        asked = pace, rng.randint(1, 4), rng.choice([0, -4000, 2000])
        claims = await claim(memory, *asked), await claim(shared, *asked)
        assert len({(len(each.tickets), each.delay) for each in claims}) == 1
        used = rng.randint(0, len(claims[0].tickets))
        for store, each in zip((memory, shared), claims, strict=True):
            store.give_back(each, used)
        held += zip(*(each.tickets[:used] for each in claims), strict=True)
        while held and rng.random() < 0.6:
            for store, ticket in zip((memory, shared), held.pop(0), strict=True):
                store.vacate(pace, ticket)
        await shared.heartbeat()
        clock.now += rng.choice([0, 300, 150_000, -20_000])

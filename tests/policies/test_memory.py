"""The memory store stays within its bounds, and forgets only what it may."""

import pytest
from structlog.testing import capture_logs

from policies.model import Overloaded
from policies.stores.memory import MemoryStore
from policies.stores.table import Table
from tests.support.stores import ALGORITHMS, admit, passes, quota, rate, slots


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_state_is_freed_when_it_equals_a_fresh_bucket(memory, clock, algorithm):
    reset = (await admit(memory, rate("1/min", algorithm))).statuses[0].reset
    clock.now += reset - 1
    memory.sweep(1)
    assert memory.buckets.size == 1
    clock.now += 3000
    memory.sweep(1)
    assert memory.buckets.size == 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_a_flood_of_new_subjects_resets_no_used_bucket(clock, algorithm):
    store, rule = MemoryStore(clock, capacity=2000), rate("5/hour", algorithm)
    await admit(store, (rule, 5), subject="exhausted")
    await admit(store, (rule, 4), subject="nearly")
    await admit(store, slots(1))
    await admit(store, quota("2/month"))
    clock.set(1)
    for number in range(10_000):
        assert await passes(store, 1, rule, subject=str(number))
    assert store.buckets.size <= 2000
    assert await passes(store, 5, rule, subject="exhausted") == 0
    assert await passes(store, 5, rule, subject="nearly") == 1
    assert (await passes(store, 2, slots(1)), await passes(store, 2, quota("2/month"))) == (0, 1)


async def test_a_table_with_nothing_to_evict_refuses_only_newcomers(clock):
    store = MemoryStore(clock)
    store.quotas = Table("quotas", 3)
    for subject in "abc":
        await admit(store, quota("2/day"), subject=subject)
    with capture_logs() as lines:
        for subject in "de":
            with pytest.raises(Overloaded, match="quotas"):
                await admit(store, quota("2/day"), subject=subject)
    assert [(line["event"], line["log_level"]) for line in lines] == [("store_full", "error")]
    assert store.faults.counts["store_full"] == 2
    assert await passes(store, 2, quota("2/day"), subject="a") == 1
    clock.set(86_401)
    assert await passes(store, 1, quota("2/day"), subject="d")


async def test_a_long_lived_log_holds_only_its_window(memory, clock):
    rule = rate("10/s", "sliding_log")
    for step in range(5000):
        clock.set(step / 10)
        assert await passes(memory, 1, rule)
    assert len(memory.buckets.states(rule.family, "a")["a"]) < 500

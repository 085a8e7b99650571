"""A sliding log's work does not grow with its length. Work is counted here, never timed."""

import asyncio
import random
import struct

import pytest

from policies import receipts
from policies.algorithms import sliding_log
from policies.model import SECOND
from tests.support.stores import EPOCH, admit, rate

LONG = rate("20000/hour", "sliding_log")
KEY = "test:{test}:v1:limit:client:sliding_log-3600000-1:a"


@pytest.fixture
def work(store, shared, shared_redis, monkeypatch):
    """Entries read or deleted since the last call."""
    reads, entry = [], sliding_log._ENTRY

    class Counted:
        size, pack, pack_into = entry.size, entry.pack, entry.pack_into

        def unpack_from(self, *where):
            reads.append(1)
            return entry.unpack_from(*where)

    monkeypatch.setattr(sliding_log, "_ENTRY", Counted())

    def work():
        stats = shared_redis.call("INFO", "commandstats")
        shared_redis.call("CONFIG", "RESETSTAT")
        in_redis = sum(
            stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("hget", "hdel")
        )
        in_memory, reads[:] = len(reads), []
        return in_redis if store is shared else in_memory

    return work


async def test_a_refusal_and_a_trim_read_little_of_a_long_log(store, clock, work):
    for number in range(20_000):
        clock.set(number / 10)
        await admit(store, LONG)
    assert work() > 20_000
    for count in 20_000, 10_000, 1000:
        refusal = await admit(store, rate(f"{count}/hour", "sliding_log"))
        assert refusal.waits[0] == 3600 * SECOND - (count - 1) * SECOND // 10 and work() < 150
    clock.set(3600 + 1500)
    assert (await admit(store, LONG)).status(0).remaining == 15_000 and work() < 200


async def test_lapsed_entries_leave_redis_a_few_at_a_time(shared, shared_redis, clock):
    for step in range(400):
        clock.set(step if step < 300 else 3598 + step)
        await admit(shared, LONG)
    assert shared_redis.call("HLEN", KEY) == 100 + 1


@pytest.mark.parametrize("seed", range(3))
async def test_a_long_log_with_costs_and_refunds_is_exact(store, clock, seed):
    rng, entries, verdicts = random.Random(seed), {}, []
    for _ in range(1500):
        clock.now += rng.choice(
            [0, SECOND, SECOND, 5 * SECOND, rng.choice([1] * 60 + [400 * SECOND])]
        )
        capacity, cost = rng.choice([50, 700, 3000, 3000]), rng.randint(0, 9)
        verdict = await admit(store, (rate(f"{capacity}/10min", "sliding_log"), cost))
        live = {at: units for at, units in entries.items() if at + 600 * SECOND > clock.now}
        excess, wait = sum(live.values()) + cost - capacity, 0
        for at, units in live.items():
            if excess > 0:
                excess, wait = excess - units, at + 600 * SECOND - clock.now
        assert verdict.waits[0] == wait
        if verdict.allowed:
            entries[clock.now] = entries.get(clock.now, 0) + cost
            verdicts.append(verdict)
        while verdicts and rng.random() < 0.3:
            refunded = verdicts.pop(rng.choice([-1, rng.randrange(len(verdicts))]))
            receipts.settle(store, refunded, {0: 0})
            entries[refunded.at] -= refunded.plan.charges[0].cost


async def test_a_log_that_an_older_gateway_also_writes_stays_exact(shared, shared_redis, clock):
    """Format 1 has no sums, and its writers drop them from whatever they change."""
    for second in range(40):
        clock.set(second)
        await admit(shared, (LONG, 2))
    header = struct.pack("<4d", 1, 40, 78, EPOCH + 39 * SECOND)
    shared_redis.call("HSET", KEY, "header", header, 31, struct.pack("<2d", EPOCH + 30 * SECOND, 0))
    for second in range(40, 70):
        clock.set(second)
        await admit(shared, (LONG, 2))
    refusals = await asyncio.gather(
        *(admit(shared, rate(f"{count}/hour", "sliding_log")) for count in (11, 101))
    )
    assert [each.waits[0] // SECOND - 3600 + 69 for each in refusals] == [64, 18]


async def test_a_refusal_reads_little_of_a_log_with_no_sums(shared, shared_redis, clock):
    entries = [x for n in range(1, 2001) for x in (n, struct.pack("<2d", EPOCH + n, 1))]
    shared_redis.call(
        "HSET", KEY, "header", struct.pack("<4d", 1, 2000, 2000, EPOCH + 2000), *entries
    )
    shared_redis.call("CONFIG", "RESETSTAT")
    clock.set(1)
    refusal = await admit(shared, (rate("2000/hour", "sliding_log"), 3))
    assert refusal.waits[0] == 3599 * SECOND + 3
    assert shared_redis.call("INFO", "commandstats")["cmdstat_hget"]["calls"] < 10

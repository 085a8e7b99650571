"""Several stores on one real Redis, and what each does without it."""

import asyncio
import struct
import time

import pytest

from policies import receipts
from policies.clock import wall_clock
from policies.model import SECOND, Overloaded, Pace, StoreUnavailable
from policies.stores.fleet.store import MAX_BACKLOG
from policies.stores.redis.link import parse_location
from tests.support.stores import (
    ALGORITHMS,
    EPOCH,
    Clock,
    admit,
    admit_plan,
    claim,
    passes,
    plan,
    quota,
    rate,
    slots,
)
from tests.support.waiting import until


def script_calls(redis):
    return redis.call("INFO", "commandstats")["cmdstat_evalsha"]["calls"]


async def test_one_turns_requests_share_one_call(join, redis):
    store, charges = await join(), plan(rate("10/hour"), rate("99/hour", name="other"))
    before = script_calls(redis)
    verdicts = await asyncio.gather(*(admit_plan(store, charges, ("a", "a")) for _ in range(20)))
    assert [verdict.allowed for verdict in verdicts] == [True] * 10 + [False] * 10
    assert script_calls(redis) - before <= 2  # the other may be a beat


async def test_a_flood_of_refusals_barely_reaches_redis(join, redis):
    store, charges = await join(), plan(rate("1/hour", settles=False))
    verdicts = [await admit_plan(store, charges, ("a",)) for _ in range(2000)]
    waits = [verdict.waits[0] for verdict in verdicts[1:]]
    assert script_calls(redis) < 20 and min(waits) > 3590 * SECOND and waits[-1] < waits[0]
    await store.reset(charges, ("a",))
    assert (await admit_plan(store, charges, ("a",))).allowed


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_a_gateways_own_clock_counts_for_nothing(join, algorithm):
    rule = rate("3/day", algorithm)
    skews = (0, -10 * SECOND, 3 * 86_400 * SECOND)
    stores = [await join(lambda skew=skew: wall_clock() + skew) for skew in skews]
    assert [await passes(store, 2, rule) for store in stores] == [2, 1, 0]


async def test_format_1_opens(join, redis, clock):
    hour = 3600 * SECOND
    for shape, state in {
        "token_bucket": struct.pack("<7d", 0, EPOCH, EPOCH, 4, 0, 5, hour),
        "sliding_window-3600000-1": struct.pack("<4d", 0, EPOCH, 1, 3),
        "fixed_window-3600000-1": struct.pack("<3d", EPOCH + hour, EPOCH, 4),
        "quota-day": struct.pack("<3d", EPOCH + 24 * hour, EPOCH, 4),
    }.items():
        redis.call("HSET", "test:{test}:v1:a", f"limit:client:{shape}", state)
    log = "test:{test}:v1:limit:client:sliding_log-3600000-1:a"
    header, entry = struct.pack("<4d", 1, 1, 4, EPOCH), struct.pack("<2d", EPOCH, 4)
    redis.call("HSET", log, "header", header, "1", entry)
    store = await join(clock, redis_clock=clock)
    for rule in (*(rate("5/hour", name) for name in ALGORITHMS), quota("5/day", name="limit")):
        assert await passes(store, 5, rule) == 1


@pytest.mark.parametrize("order", [1, -1])
async def test_a_subjects_key_lasts_as_long_as_its_longest_bucket(join, redis, clock, order):
    store = await join(clock, redis_clock=clock)
    for rule in (quota("5/day"), rate("5/s"))[::order]:
        await admit(store, rule)
    assert redis.call("PEXPIRETIME", "test:{test}:v1:a") * 1000 == EPOCH + 86_400 * SECOND


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_a_call_that_outlasts_a_window_keeps_to_the_limit(join, algorithm):
    began = Clock(0)
    store, rule = await join(redis_clock=began), rate("5/10ms", algorithm)
    began.now = wall_clock() - SECOND // 20  # by Redis's own clock, the window is over
    verdicts = await asyncio.gather(*(admit(store, rule) for _ in range(20)))
    assert sum(verdict.allowed for verdict in verdicts) == 5


async def test_a_busy_subject_does_not_collect_the_buckets_of_old_limits(join, redis, clock):
    store = await join(clock, redis_clock=clock)
    await admit(store, quota("5/month"))
    for hour, algorithm in enumerate(["token_bucket", "sliding_window", "fixed_window"] * 2):
        clock.set(2 * 3600 * hour)
        await admit(store, rate("5/s", algorithm, name=f"edit{hour}"))
    kept = {field.partition(b":")[0] for field in redis.call("HKEYS", "test:{test}:v1:a")}
    assert kept == {b"quota", b"edit5"}


async def test_a_request_that_uses_nothing_leaves_no_key(join, redis):
    store, spent = await join(), rate("1/day", name="spent", per="global")
    free = [(rate("5/hour", algorithm, name=algorithm), 0) for algorithm in ALGORITHMS]
    assert (await admit(store, *free)).allowed
    await admit(store, spent, subject="all")
    refused = plan(*(rule for rule, _ in free), spent)
    assert not (await admit_plan(store, refused, ("a",) * len(free) + ("all",))).allowed
    assert redis.call("KEYS", "*:a") == []


async def busy_turn():
    time.sleep(0.0001)
    await asyncio.sleep(0)


async def test_a_lone_request_leaves_at_once_however_busy_the_loop(join, redis):
    store = await join()
    asking = asyncio.create_task(admit(store, rate("9/day")))
    await busy_turn()  # it is handed to the channel
    await busy_turn()  # and sent
    assert any(redis.call("EXISTS", "test:{test}:v1:a") for _ in range(1000))
    assert (await asking).allowed


async def test_a_loop_that_is_never_idle_still_sends_its_calls(join):
    store = await join()
    asking = asyncio.gather(*(admit(store, rate("9/s")) for _ in range(2)))
    for _ in range(50_000):
        await busy_turn()
        if asking.done():
            break
    assert all(verdict.shared for verdict in asking.result())


async def test_a_cancelled_check_leaves_the_next_its_own_verdict(join):
    store = await join()
    await admit(store, rate("1/hour"), subject="spent")
    leaving = asyncio.create_task(admit(store, rate("1/hour"), subject="spent"))
    await asyncio.sleep(0)
    leaving.cancel()
    assert (await admit(store, rate("1/hour"), subject="fresh")).allowed


async def test_a_stalled_loop_is_not_taken_for_an_outage(join):
    store = await join(timeout=0.5, on_failure="deny")
    for turns in range(4):
        asking = asyncio.create_task(admit(store, rate("9/s")))
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(0.6)
        assert (await asking).shared


async def test_a_call_that_grew_while_redis_was_busy_does_not_outgrow_its_bound(join, redis):
    store, charges, outcomes = await join(), plan(rate("9999/s")), []

    def check(costs, then=outcomes.append):
        for cost in costs:
            store.check(charges.with_costs({0: cost}), (str(cost),), then)

    before = script_calls(redis)
    # Three calls, whose replies are read together. The first two each bring more requests.
    for more in range(1, 41), range(41, 341):
        check([1], lambda _, more=more: check(more))
        check([1] * 31)
    check([1] * 256)
    assert any(script_calls(redis) >= before + 3 for _ in range(1000))
    redis.call("PING")  # by now it has written them all
    await until(lambda: len(outcomes) == 2 * 31 + 256 + 340)
    assert all(verdict.shared and verdict.allowed for verdict in outcomes)


async def test_the_backlog_is_bounded(join):
    store, charges = await join(), plan(rate("1/s"))
    asking = (admit_plan(store, charges, (str(n),)) for n in range(MAX_BACKLOG + 10))
    outcomes = await asyncio.gather(*asking, return_exceptions=True)
    assert isinstance(outcomes[-1], Overloaded) and outcomes[0].allowed and store.available


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_local_goes_on_from_the_last_state_seen(join, redis, algorithm):
    store, other, rule = await join(), await join(), rate("10/day", algorithm)
    await admit(other, (rule, 6))
    await admit(store, rule)
    redis.stop()
    assert await passes(store, 10, rule) == 3


async def test_global_limits_and_queues_take_a_share(join, redis):
    stores = [await join() for _ in range(3)]
    for store in stores:
        await store.heartbeat()
    redis.stop()
    for algorithm in ALGORITHMS:
        rule = rate("30/day", algorithm, per="global")
        assert [await passes(store, 30, rule) for store in stores] == [10, 10, 10]
    claims = [await claim(store, Pace("upstream", 100_000, 4), 99, 0) for store in stores]
    assert sorted(len(each.tickets) for each in claims) == [1, 1, 2]
    assert {each.pace.interval for each in claims} == {300_000}


async def test_allow_passes_all_and_deny_none(join, redis):
    allowing, denying = await join(on_failure="allow"), await join(on_failure="deny")
    redis.stop()
    assert await passes(allowing, 5, rate("1/hour")) == 5
    with pytest.raises(StoreUnavailable):
        await admit(denying, rate("1/hour"))
    assert await passes(denying, 2, rate("1/hour", shadow=True)) == 2


@pytest.mark.parametrize("on_failure", ["local", "allow"])
async def test_quota_used_during_an_outage_is_added_afterwards(join, redis, on_failure):
    store, monthly = await join(on_failure=on_failure), quota("100/month")
    before = await admit(store, (monthly, 10))
    redis.call("CONFIG", "SET", "maxmemory", "1")
    await admit(store, (monthly, 5))
    receipts.settle(store, await admit(store, (monthly, 20)), {0: 7})
    receipts.settle(store, before, {0: 12})
    assert not store.available
    redis.call("CONFIG", "SET", "maxmemory", "0")
    await store.heartbeat()
    assert (await store.peek(plan(monthly), ("a",)))[0].remaining == 100 - 12 - 5 - 7


async def test_slots_are_followed_into_an_outage_and_out_of_it(join, redis):
    store, other = await join(), await join()
    before = await admit(store, slots(2))
    redis.call("CONFIG", "SET", "maxmemory", "1")
    assert await passes(store, 2, slots(2)) == 1
    store.release(before)
    redis.call("CONFIG", "SET", "maxmemory", "0")
    for each in store, store, other:
        await each.heartbeat()
    assert await passes(other, 2, slots(2)) == 1


async def test_a_lease_lasts_while_it_is_renewed_and_no_longer(join, clock):
    holder, other = [await join(clock, redis_clock=clock) for _ in range(2)]
    await admit(holder, slots(1))
    for second in (3, 6, 9):
        clock.set(second)
        await holder.renew_leases()
        await holder.peek(plan(slots(1)), ("a",))
        assert await passes(other, 1, slots(1)) == 0
    clock.set(15)
    assert await passes(other, 1, slots(1)) == 1


async def test_leases_are_renewed_while_a_backlog_waits_for_its_replies(join, redis, clock):
    network, pace = redis.at_a_distance(), Pace("upstream", 0, 1)
    holder = await join(clock, url=network.url, redis_clock=clock)
    assert (await claim(holder, pace, 1)).tickets
    network.swallowed = "replies"
    for number in range(3000):
        holder.check(plan(rate("1/s")), (str(number),), lambda verdict: None)
    clock.set(4)
    await holder.renew_leases()
    key, lapses = "test:{test}:v1:upstream:queue:slots", (EPOCH + 9 * SECOND) / 1000
    await until(lambda: redis.call("ZCOUNT", key, lapses, lapses))
    network.restore()


async def test_a_busy_process_cannot_keep_a_queues_slots(join):
    busy, other, pace = await join(), await join(), Pace("upstream", 0, 1)
    (ticket,) = (await claim(busy, pace, 1, 0)).tickets
    assert not (await claim(other, pace, 1, 0)).tickets
    busy.vacate(pace, ticket)
    assert not (await claim(busy, pace, 1, 0)).tickets
    assert (await claim(other, pace, 1, 0)).tickets


@pytest.mark.parametrize(
    ("url", "nodes", "service", "options"),
    [
        ("redis://u:p%40ss@h/2", [("h", 6379)], "", {"username": "u", "password": "p@ss", "db": 2}),
        ("redis+cluster://a:1,[::1]:2", [("a", 1), ("::1", 2)], "", {}),
        ("redis+sentinel://a,b:2/main/3", [("a", 26379), ("b", 2)], "main", {"db": 3}),
    ],
)
def test_store_urls(url, nodes, service, options):
    location = parse_location(url)
    assert (location.nodes, location.service, location.options) == (nodes, service, options)


@pytest.mark.parametrize(
    "url",
    [
        "h:6379",
        "redis://:MARKER/x@h",
        "redis://a,b",
        "redis+sentinel://a",
        "redis://h?retry=3",
        "unix://x",
    ],
)
def test_a_bad_store_url_is_not_repeated(url):
    with pytest.raises(ValueError) as error:
        parse_location(url)
    assert "MARKER" not in str(error.value)


async def test_a_full_call_of_requests_with_many_limits(join):
    store, charges = await join(), plan(*(rate("1/day", name=f"limit{n}") for n in range(40)))
    for allowed in True, False:
        verdicts = await asyncio.gather(
            *(admit_plan(store, charges, (str(n),) * 40) for n in range(256))
        )
        assert {(verdict.allowed, verdict.shared) for verdict in verdicts} == {(allowed, True)}
        assert {verdict.waits[-1] > 0 for verdict in verdicts} == {not allowed}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
async def test_a_wait_promised_before_an_outage_holds_in_it(join, redis, clock, algorithm):
    store, rule = await join(clock, redis_clock=clock), rate("2/min", algorithm)
    for second in (0, 10):
        clock.set(second)
        await admit(store, rule)
    clock.set(25)
    wait = (await admit(store, rule)).waits[0]
    redis.stop()
    clock.now += wait
    assert await passes(store, 3, rule) == (2 if algorithm == "fixed_window" else 1)


async def test_an_outage_knows_of_edits_refunds_and_overruns(join, redis):
    store = await join()
    await admit(store, rate("5/day"), subject="raised")
    receipts.settle(store, await admit(store, (quota("10/month"), 6), subject="refunded"), {0: 1})
    unsettled = await admit(store, rate("10/day"), subject="overran")
    redis.call("CONFIG", "SET", "maxmemory", "1")
    assert await passes(store, 30, rate("20/day"), subject="raised") == 19
    assert await passes(store, 30, quota("10/month"), subject="refunded") == 9
    receipts.settle(store, unsettled, {0: 8})
    assert await passes(store, 30, rate("10/day"), subject="overran") == 2
    redis.call("CONFIG", "SET", "maxmemory", "0")
    await store.heartbeat()
    assert (await store.peek(plan(rate("10/day")), ("overran",)))[0].remaining == 2


async def test_each_subject_of_a_repeated_limit_enters_an_outage_with_its_own_use(join, redis):
    store, rule = await join(), rate("5/day")
    await passes(store, 3, rule, subject="b")
    await admit_plan(store, plan(rule, rule, rule), ("a", "b", "c"))
    redis.stop()
    assert [await passes(store, 5, rule, subject=subject) for subject in "abc"] == [4, 1, 4]


async def test_a_refund_ends_a_remembered_refusal(join):
    store, rule = await join(), rate("1/hour", settles=False)
    charged, other_plan = await admit(store, rule), plan(rule)
    assert not (await admit_plan(store, other_plan, ("a",))).allowed
    receipts.refund_unsent(store, charged)
    assert (await admit_plan(store, other_plan, ("a",))).allowed


async def test_processes_take_a_slow_queues_turns_in_order_and_waste_none(join, clock):
    busy, leaver, other = [await join(clock, redis_clock=clock) for _ in range(3)]
    pace = Pace("upstream", SECOND // 2, 0)
    claims = [await claim(store, pace, 1, 0) for store in (busy, leaver, other, busy)]
    assert [len(each.tickets) for each in claims] == [1, 0, 0, 0]
    leaver.give_back(claims[1], 0)
    await leaver.heartbeat()
    for second, winner in (0.5, other), (1, busy):
        clock.set(second)
        assert [s for s in (busy, other) if (await claim(s, pace, 1, 0)).tickets] == [winner]


async def test_the_first_back_after_an_outage_keeps_to_its_share(join, redis):
    first, second, pace = await join(), await join(), Pace("upstream", 0, 4)
    await first.heartbeat()
    redis.stop()
    assert [len((await claim(store, pace, 9, 0)).tickets) for store in (first, second)] == [2, 2]
    redis.start()
    await first.heartbeat()
    assert first.available and not (await claim(first, pace, 9, 0)).tickets

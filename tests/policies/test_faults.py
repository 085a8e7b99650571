"""Each unit reaches Redis exactly once, whatever happens to Redis or the way to it."""

import asyncio
import random
import shutil

import pytest
from structlog.testing import capture_logs

from policies import receipts
from policies.model import StoreUnavailable
from policies.stores.fleet import adjustments
from tests.support.stores import admit, admit_plan, passes, plan, quota, rate, slots
from tests.support.waiting import PATIENCE, until

MONTHLY = quota("1000000/month")


@pytest.fixture
def network(redis):
    return redis.at_a_distance()


@pytest.fixture
async def used(join):
    observer = await join()

    async def used(subject="a", rule=MONTHLY):
        return rule.capacity - (await observer.peek(plan(rule), (subject,)))[0].remaining

    return used


async def caught_up(store):
    async def tried():
        await store.heartbeat()
        await store.catch_up()
        return store.available and not store.adjustments.size

    await until(tried)


@pytest.mark.parametrize("lost", ["requests", "replies"])
@pytest.mark.parametrize(("on_failure", "served"), [("local", 3), ("allow", 3), ("deny", 0)])
async def test_an_unanswered_call_counts_for_those_served(
    join, network, used, lost, on_failure, served
):
    store = await join(url=network.url, timeout=0.5, on_failure=on_failure)
    network.swallowed = lost
    await asyncio.gather(*(admit(store, MONTHLY) for _ in range(3)), return_exceptions=True)
    network.restore()
    await until(lambda: not network.swallowed)
    await caught_up(store)
    assert await used() == served


async def test_an_unanswered_refusal_or_shadow_refusal_is_not_refunded(join, network, used):
    shadow, spent = quota("1/month", name="shadow", shadow=True), rate("1/day", name="spent")
    await admit(await join(), MONTHLY, shadow, spent)
    store = await join(url=network.url, timeout=0.5, on_failure="allow")
    network.swallowed = "replies"
    await asyncio.gather(admit(store, MONTHLY, spent), admit(store, shadow))
    assert [rule.limit for rule, *_ in store.adjustments] == ["quota", "shadow"]
    network.restore()
    await until(lambda: not network.swallowed)
    await store.heartbeat()
    assert [units for _, _, units, _ in store.adjustments] == [1, 1]


@pytest.mark.parametrize("lost", ["requests", "replies"])
@pytest.mark.parametrize("rule", [MONTHLY, rate("1000/month", "sliding_window")])
async def test_an_unanswered_correction_is_applied_once(join, network, used, lost, rule):
    store = await join(url=network.url, timeout=0.5)
    verdict = await admit(store, (rule, 10))
    network.swallowed = lost
    receipts.settle(store, verdict, {0: 25})
    await until(lambda: not store.available)
    network.restore()
    await until(lambda: not network.swallowed)
    await caught_up(store)
    assert await used(rule=rule) == 25


@pytest.mark.parametrize("rule", [MONTHLY, rate("1000/month")])
async def test_a_refund_whose_reply_is_lost_stands(join, network, used, rule):
    store = await join(url=network.url, timeout=0.5)
    verdict = await admit(store, (rule, 900))
    network.swallowed = "replies"
    receipts.settle(store, verdict, {0: 10})
    await until(lambda: not store.available)
    network.restore()
    await until(lambda: not network.swallowed)
    await caught_up(store)
    assert await used(rule=rule) == 10


async def test_a_heartbeat_that_fails_is_no_outage(join, redis):
    redis.call("SET", "test:{test}:v1:processes", "another program's")
    assert (await admit(await join(), MONTHLY)).shared


async def test_a_call_that_arrives_after_it_was_given_up_does_not_run(join, network, used):
    store = await join(url=network.url, timeout=0.5)
    network.round_trip = 3.0
    assert not (await admit(store, MONTHLY)).shared
    network.round_trip = 0
    await caught_up(store)
    await asyncio.sleep(1.2)  # until the first call has arrived
    assert await used() == 1


async def test_a_connection_that_closes_under_a_call_is_no_outage(join, network, used):
    store = await join(url=network.url, on_failure="deny")
    network.swallowed = "replies"
    asking = asyncio.create_task(admit(store, MONTHLY))
    await until(used)
    network.restore()
    assert (await asking).status(0).remaining == 999_999 and await used() == 1


async def test_an_operation_that_fails_fails_alone(join, redis):
    redis.call("SET", "test:{test}:v1:broken", "another program's")
    store, rule = await join(on_failure="deny"), rate("2/hour")
    with capture_logs() as lines:
        asked = (admit(store, rule, slots(9), subject=s) for s in ["a", "broken"] * 3)
        outcomes = await asyncio.gather(*asked, return_exceptions=True)
    assert [outcome.allowed for outcome in outcomes[::2]] == [True, True, False]
    assert all(isinstance(outcome, StoreUnavailable) for outcome in outcomes[1::2])
    (logged,) = lines
    assert logged["event"] == "store_operation_failed" and "WRONGTYPE" in logged["cause"]
    assert store.available


async def test_a_request_with_no_limit_needs_no_redis(join, redis):
    store = await join(on_failure="deny")
    assert (await admit(store)).allowed and store.available
    redis.stop()
    assert (await admit(store)).allowed


async def test_redis_decides_again_before_it_has_all_that_it_is_owed(join, redis, used):
    store, small = await join(), quota("3/month")
    redis.call("CONFIG", "SET", "maxmemory", "1")
    for number in range(5000):
        await admit(store, (small, 2), subject=str(number))
    redis.call("CONFIG", "SET", "maxmemory", "0")
    await store.heartbeat()
    assert store.available and store.adjustments.size > 2000
    assert await passes(store, 3, small, subject="4999") == 1
    await store.catch_up()
    assert [await used(subject, small) for subject in ("0", "2500", "4999")] == [2, 2, 3]


async def test_usage_past_the_bound_is_reported(join, redis, monkeypatch):
    monkeypatch.setattr(adjustments, "MAX_PENDING", 2)
    store = await join()
    redis.stop()
    for subject in "abca":
        await admit(store, MONTHLY, subject=subject)
    await admit(store, quota("5/month", recorded=True), subject="@billed")
    pending = {subject: units for _, subject, units, _ in store.adjustments}
    assert pending == {"a": 2, "b": 1, "@billed": 1}
    assert store.faults.counts["quota_use_unrecorded"] == 1


@pytest.fixture
async def spooled(join, network, tmp_path):
    """The file of a store that served 30 requests, one of which Redis charged without a reply."""
    store = await join(url=network.url, timeout=0.5, spool_beside=tmp_path / "gateway.db")
    network.swallowed = "replies"
    assert await passes(store, 30, MONTHLY) == 30
    await store.close()
    (path,) = tmp_path.glob("gateway.db-pending-*")
    return path


async def test_saved_usage_is_added_once_however_often_it_is_read(join, spooled, used, tmp_path):
    shutil.copy(spooled, tmp_path / "copy")
    await asyncio.gather(*(join(spool_beside=tmp_path / "gateway.db") for _ in range(2)))
    assert await used() == 30 and not spooled.exists()
    shutil.copy(tmp_path / "copy", spooled)
    await join(spool_beside=tmp_path / "gateway.db")
    assert await used() == 30


@pytest.mark.parametrize(
    ("edit", "errors"),
    [
        (lambda text: text[:50], 1),
        (lambda text: text.replace('"format": 2', '"format": 3'), 1),
        (lambda text: text.replace("{test}", "{other}"), 0),
    ],
    ids=["cut", "newer", "another-fleet"],
)
async def test_saved_usage_that_is_not_ours_to_add_is_left(join, spooled, used, edit, errors):
    spooled.write_text(edit(spooled.read_text()))
    with capture_logs() as lines:
        store = await join(spool_beside=spooled.with_name("gateway.db"))
    assert [line["event"] for line in lines] == ["pending_usage_unreadable"] * errors
    assert store.available and spooled.exists() and await used() == 1


@pytest.mark.parametrize("sent", ["", "a", "ab"])
async def test_a_kill_loses_no_saved_usage_and_doubles_none(join, network, used, tmp_path, sent):
    """The copy of the folder is what a kill would leave, however much had reached Redis by then."""
    (folder := tmp_path / "live").mkdir()
    store = await join(url=network.url, timeout=0.5, spool_beside=folder / "gateway.db")
    network.swallowed = "replies"
    for subject in "aaabb":
        await admit(store, MONTHLY, subject=subject)
    await store.save_pending()
    shutil.copytree(folder, tmp_path / "killed")
    await join(spool_beside=folder / "gateway.db")
    assert await used() == 1  # a living process's file is left to it
    network.restore()
    await until(lambda: not network.swallowed)
    await store.heartbeat()
    for subject in sent:
        await store.peek(plan(MONTHLY), (subject,))
    await join(spool_beside=tmp_path / "killed" / "gateway.db")
    assert [await used(subject) for subject in "ab"] == [3, 2]
    await caught_up(store)
    await store.save_pending()
    assert [await used(subject) for subject in "ab"] == [3, 2]
    assert not list(tmp_path.glob("*/*-pending-*"))


async def test_usage_that_cannot_be_saved_is_listed(join, redis, tmp_path):
    store = await join(spool_beside=tmp_path / "absent" / "gateway.db")
    redis.stop()
    await passes(store, 3, MONTHLY)
    with capture_logs() as lines:
        await store.close()
    assert lines[0]["largest"] == [{"limit": "quota", "subject": "a", "units": 3}]
    assert store.faults.lost_at_stop


@pytest.mark.parametrize("seed", range(6))
async def test_the_quota_recorded_is_the_quota_served(join, network, used, tmp_path, seed):
    """Random traffic and restarts, while Redis is delayed, dropped and restored."""
    rng, served, going = random.Random(seed), dict.fromkeys("abc", 0), True
    charges = plan((MONTHLY, 3), rate("200/s", burst=20, name="rate"))
    on_failure = ["local", "allow", "deny"][seed % 3]
    options = {"url": network.url, "timeout": 0.06, "spool_beside": tmp_path / "gateway.db"}

    async def request(store):
        subject = rng.choice("abc")
        verdict = await admit_plan(store, charges, (subject, subject))
        if verdict.allowed:
            await asyncio.sleep(rng.random() / 50)
            receipts.settle(store, verdict, {0: (true_cost := rng.randint(0, 6))})
            served[subject] += true_cost

    async def gateway():
        while going or min(served.values()) <= 50:
            store, requests = await join(on_failure=on_failure, **options), []
            for step in range(rng.randint(100, 400)):
                requests.append(asyncio.create_task(request(store)))
                if step % 20 == 0:  # sooner than its own, so that it meets more faults
                    requests += map(asyncio.create_task, (store.heartbeat(), store.catch_up()))
                await asyncio.sleep(rng.random() / 200)
            for outcome in await asyncio.gather(*requests, return_exceptions=True):
                assert outcome is None or isinstance(outcome, StoreUnavailable)
            await store.close()

    gateways = asyncio.gather(gateway(), gateway())
    for _ in range(12):
        await asyncio.sleep(rng.random() / 5)
        network.round_trip = rng.choice([0, 0.005, 0.05, 0.15])
        network.swallowed = rng.choice([None, None, "requests", "replies"])
        if rng.random() < 0.5:
            network.down = rng.random() < 0.5
            network.drop()
        await asyncio.sleep(rng.random() / 5)
        network.restore()
        network.round_trip = 0.002
    going = False
    await asyncio.wait_for(gateways, PATIENCE)
    await caught_up(await join(**options | {"timeout": 10}))
    assert {subject: await used(subject) for subject in served} == served
    assert not list(tmp_path.glob("*-pending-*"))

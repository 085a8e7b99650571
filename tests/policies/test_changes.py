"""Following a store of changes, on both stores."""

import asyncio
import random
import sqlite3

import pytest

from policies.changes import copy
from policies.changes.copy import Changes
from policies.changes.file import FileChanges
from policies.changes.follower import Follower
from policies.changes.model import FOREVER, MAX_CHANGES, PAGE, PROBATION, Change, Full
from policies.changes.redis import RedisChanges
from policies.clock import wall_clock
from policies.model import SECOND, StoreUnavailable
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location
from tests.support.waiting import free_port, until

HOUR = 3600 * SECOND


@pytest.fixture
async def follow(tmp_path):
    followers, clients = [], []

    async def start(redis=None, capacity=MAX_CHANGES, clock=wall_clock):
        if redis:
            clients.append(RedisClient(parse_location(redis.url), "gateway", 5))
            store = RedisChanges(clients[-1], capacity)
        else:
            store = FileChanges(tmp_path / "gateway.db", capacity=capacity)
        followers.append(Follower(Changes(clock), store))
        await followers[-1].start()
        return followers[-1]

    yield start
    for each in *followers, *clients:
        await each.close()


@pytest.fixture(params=["file", "redis"])
def either(request, start_redis):
    return start_redis() if request.param == "redis" else None


def manual(subject, end=FOREVER):
    return Change("ban", "", subject, 1, end, 'naïve "quotes" \\ and 🎈')


def automatic(subject, hours):
    return Change("ban", "guard", subject, 1, wall_clock() + hours * HOUR, amount=1)


async def put(follower, *changes):
    for start in range(0, len(changes), PAGE):
        await follower.edit({each.id: lambda _, new=each: new for each in changes[start:][:PAGE]})


async def remove(follower, *changes):
    await follower.edit({each.id: lambda _: None for each in changes})


def subjects(follower):
    return sorted(change.subject for change in follower.changes)


def test_bans_lengthen_until_a_day_passes_without_one():
    now = [1]
    changes, lengths = Changes(lambda: now[0]), []
    for pause in (0, 0, PROBATION - 1, 0, PROBATION):
        now[0] += pause
        ban = changes.ban("guard", "a", [10, 20, 30], 0, "")
        assert changes.ban("guard", "a", [10, 20, 30], 0, "") is None
        lengths.append(ban.end - ban.start)
        now[0] = ban.end
    assert lengths == [10, 20, 30, 30, 10]


def test_bans_that_cannot_be_stored_are_bounded(monkeypatch):
    monkeypatch.setattr(copy, "MAX_UNSTORED", 2)
    changes = Changes()
    changes.put(manual("m"))
    for subject in "abc":
        changes.ban("guard", subject, [HOUR], 0, "")
    assert sorted(change.subject for change in changes) == ["b", "c", "m"]
    assert changes.ban_count == 3


async def test_a_new_process_reads_every_page(follow, either):
    bans = [manual(f"@{number}") for number in range(2 * PAGE + 1)]
    await put(await follow(either), *bans)
    assert set((await follow(either)).changes) == set(bans)


async def test_automatic_bans_give_way_and_manual_ones_never(follow, either):
    follower = await follow(either, capacity=3)
    await put(follower, manual("m1"), automatic("long", 9), automatic("short", 1))
    await put(follower, manual("m2"))
    assert subjects(follower) == ["long", "m1", "m2"]
    await put(follower, manual("m3"))
    await put(follower, automatic("late", 99))
    with pytest.raises(Full):
        await put(follower, manual("m4"))
    await put(follower, manual("m1", wall_clock() + HOUR))  # takes no more room
    assert subjects(follower) == subjects(await follow(either)) == ["m1", "m2", "m3"]


async def test_what_has_ended_is_swept(follow, either):
    follower = await follow(either)
    await put(follower, manual("over", 2), automatic("recent", -23), automatic("forgotten", -25))
    await until(lambda: subjects(follower) == ["recent"])
    await remove(follower, automatic("recent", 0))
    assert not subjects(await follow(either))
    if either:
        (key,) = either.call("KEYS", "*")
        assert key.endswith(b":lifted") and either.call("TTL", key) > 0


async def test_what_was_removed_or_replaced_by_hand_is_remembered(follow, either):
    follower = await follow(either)
    first = [manual("removed"), manual("replaced"), manual("kept"), automatic("repeated", 1)]
    await put(follower, *first)
    await remove(follower, first[0], manual("absent"))
    later = [first[1]._replace(start=2), first[2], first[3]._replace(start=2)]
    await put(follower, *later)
    versions = [each.version for each in (*first, *later, manual("absent"))]
    assert await (await follow(either)).store.lifted(versions) == set(versions[:2])


async def test_a_ban_stored_and_ended_between_two_readings_goes(follow, either):
    follower = await follow(either)
    await remove(follower, follower.changes.ban("guard", "a", [HOUR], 0, ""))
    assert not subjects(follower)


async def test_one_more_ban_reads_nothing_else(follow, redis):
    writer, reader = await follow(redis), await follow(redis)
    await put(writer, manual("a"))
    await reader.catch_up()
    redis.call("CONFIG", "RESETSTAT")
    await put(writer, manual("b"))
    await remove(writer, manual("a"))
    await until(lambda: subjects(reader) == ["b"])
    assert "cmdstat_hscan" not in redis.call("INFO", "commandstats")


@pytest.mark.parametrize("loss", [("XTRIM", "MAXLEN", 1), ("DEL",)])
async def test_a_reader_that_has_missed_writes_reads_all_again(follow, redis, loss):
    writer, reader = await follow(redis), await follow(redis)
    await put(writer, manual("a"), manual("b"))
    await reader.catch_up()
    async with reader._busy:
        await remove(writer, manual("a"))
        await put(writer, manual("c"))
        redis.call(loss[0], "gateway:{gateway}:changes:v1:journal", *loss[1:])
    await reader.catch_up()
    assert subjects(reader) == ["b", "c"]


async def test_what_an_emptied_redis_has_lost_is_put_back_unless_it_is_lifted(follow, redis):
    first, late = await follow(redis), await follow(redis)
    bans = [manual(f"@{number}") for number in range(PAGE + 2)]
    await put(first, *bans, automatic("scanner", 1))
    await late.catch_up()
    async with late._busy:
        redis.call("FLUSHALL")
        await first.catch_up()
        assert set((await follow(redis)).changes) == set(bans)
        await remove(first, bans.pop())
    for each in late, first:
        await each.catch_up()
        assert set(each.changes) == set(bans)


async def test_copies_agree_after_random_writes_and_lost_connections(follow, redis):
    fleet, draw = [await follow(redis, capacity=12) for _ in range(3)], random.Random(15)

    async def act(follower):
        subject = f"@{draw.randrange(10)}"
        match draw.randrange(4):
            case 0:
                follower.changes.ban("guard", subject, [HOUR], 0, "")
            case 1:
                await put(follower, manual(subject))
            case _:
                await remove(follower, manual(subject), automatic(subject, 0))

    for _ in range(80):
        if draw.random() < 0.1:
            redis.call("CLIENT", "KILL", "TYPE", "normal")
        for error in await asyncio.gather(*map(act, fleet), return_exceptions=True):
            assert error is None or isinstance(error, StoreUnavailable)
    await until(lambda: not any(each.changes.unstored for each in fleet))
    stored = set((await follow(redis)).changes)
    assert stored
    await until(lambda: all(set(each.changes) == stored for each in fleet))


async def test_ends_follow_the_stores_clock(follow, redis):
    follower = await follow(redis, clock=lambda: wall_clock() - 5 * HOUR)
    assert abs(follower.changes.now() - wall_clock()) < 60 * SECOND


async def test_another_programs_file_is_left_alone(follow, tmp_path):
    path = tmp_path / "gateway.db"
    database = sqlite3.connect(path)
    database.execute("CREATE TABLE changes (theirs)")
    database.close()
    before = path.read_bytes()
    with pytest.raises(StoreUnavailable, match="another program's"):
        await put(await follow(), manual("a"))
    assert path.read_bytes() == before


async def test_a_cluster_sends_us_to_our_slot(follow, start_redis):
    bus = [free_port(), free_port()]
    owner, seed = (start_redis(config=f"cluster-enabled yes\ncluster-port {port}") for port in bus)
    owner.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    seed.call("CLUSTER", "MEET", "127.0.0.1", owner.port, bus[0])
    await until(lambda: all(b"state:ok" in node.call("CLUSTER", "INFO") for node in (owner, seed)))
    seed.url = f"redis+cluster://127.0.0.1:{seed.port}"
    await put(await follow(seed), manual("a"))
    assert subjects(await follow(seed)) == ["a"]


async def test_writes_follow_sentinel_while_the_old_primary_still_answers(follow, start_redis):
    old, new = start_redis(), start_redis()
    sentinel = start_redis("--sentinel", config=f"sentinel monitor main 127.0.0.1 {old.port} 1")
    sentinel.url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
    follower = await follow(sentinel)
    await put(follower, manual("not-replicated"))
    sentinel.call("SENTINEL", "REMOVE", "main")
    sentinel.call("SENTINEL", "MONITOR", "main", "127.0.0.1", new.port, 1)
    await follower.store._client.follow_primary()
    await put(follower, manual("a"))
    assert subjects(follower) == subjects(await follow(new)) == ["a", "not-replicated"]

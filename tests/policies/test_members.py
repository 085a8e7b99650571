"""The list of the fleet's members, and what a process leaves behind in Redis."""

from policies.clock import wall_clock
from policies.model import SECOND
from policies.stores.redis.members import Gateway

PROCESSES, GATEWAYS = "test:{test}:v1:processes", "test:{test}:changes:v1:gateways"


async def listed(store, name, config):
    store.members.own = Gateway(name, config)
    await store.heartbeat()
    return store


async def test_one_entry_names_a_process_and_its_gateway(join, redis):
    watcher = await listed(await join(), "a:1", "x")
    first, second = [await listed(await join(), "b:1", "x") for _ in range(2)]
    assert await watcher.members.others() == {("b:1", "x")}
    await listed(first, "b:1", "y")
    assert await watcher.members.others() == {("b:1", "x"), ("b:1", "y")}
    assert redis.call("ZCARD", PROCESSES) == 3 and not redis.call("EXISTS", GATEWAYS)
    await second.close()
    assert await watcher.members.others() == {("b:1", "y")}


async def test_gateways_of_0_2_0_and_ours_count_each_other(join, redis):
    store, lapses = await listed(await join(), "new:1", "x"), wall_clock() + 60 * SECOND
    redis.call("ZADD", PROCESSES, lapses // 1000, "0123456789ab.0/2")
    redis.call("ZADD", GATEWAYS, lapses, "old:1 x")
    await store.heartbeat()
    await listed(store, "new:1", "y")
    assert await store.members.others() == {("old:1", "x")}
    assert redis.call("ZRANGEBYSCORE", GATEWAYS, wall_clock(), "+inf") == [b"new:1 y", b"old:1 x"]
    assert [b"/" in each for each in redis.call("ZRANGE", PROCESSES, 0, -1)] == [True, True]
    await store.close()
    assert redis.call("ZRANGE", GATEWAYS, 0, -1) == [b"old:1 x"]


async def test_replies_outlast_a_months_outage_but_not_a_clean_stop(join, redis):
    store = await join()
    (key,) = redis.call("KEYS", "*:replies:*")
    assert redis.call("TTL", key) > 47 * 86_400
    await store.close()
    assert 0 < redis.call("TTL", key) <= 3600

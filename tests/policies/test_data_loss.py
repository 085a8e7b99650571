"""`store_data_lost` is reported when Redis has lost writes, and only then."""

import pytest

from tests.support.stores import admit, quota
from tests.support.waiting import until

MONTHLY = quota("100/month", recorded=True)


async def losses(store):
    async def is_back():
        await store.heartbeat()
        return store.available

    await until(is_back)
    await store.heartbeat()
    return store.faults.counts["store_data_lost"]


async def test_a_restart_from_an_old_snapshot_is_a_loss(join, redis):
    store = await join()
    redis.call("SAVE")
    await admit(store, MONTHLY)
    redis.stop()
    redis.start()
    assert await losses(store) == 1
    redis.call("CLIENT", "KILL", "TYPE", "normal")
    assert await losses(store) == 1


async def test_a_gateway_that_is_back_sooner_does_not_hide_it(join, redis):
    await join()
    redis.call("SAVE")  # which knows nothing of the next
    network = redis.at_a_distance()
    store = await join(url=network.url)
    await admit(store, MONTHLY)
    network.down = True
    redis.stop()
    redis.start()
    newcomer = await join()
    for _ in range(5):
        await admit(newcomer, MONTHLY)
    network.restore()
    assert (await losses(store), await losses(newcomer)) == (1, 0)


async def test_a_restart_that_keeps_all_is_none(join, start_redis):
    redis = start_redis(config="appendonly yes")
    stores = [await join(url=redis.url) for _ in range(2)]
    await admit(stores[0], MONTHLY)
    redis.stop()
    redis.start()
    assert [await losses(store) for store in stores] == [0, 0]


@pytest.mark.parametrize("evicted", ["fleet:clock", "*"])
async def test_an_eviction_is_none_and_hides_no_later_one(join, redis, evicted):
    store = await join()
    await admit(store, MONTHLY)
    redis.call("DEL", *redis.call("KEYS", f"test:{{test}}:v1:{evicted}"))  # all have an expiry
    assert await losses(store) == 0
    later = await join()
    redis.call("FLUSHALL")
    assert (await losses(store), await losses(later)) == (1, 1)

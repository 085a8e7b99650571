"""Restoring a backup after Redis has fallen back to an older snapshot."""

import pytest

from tests.end_to_end.test_backup import RUN, backup, on, restore
from tests.support.billing import ask, exported, used

pytestmark = pytest.mark.outage


async def fall_back(gateway, redis):
    """All go down together, so no gateway is left that could notice the loss."""
    await gateway.stop()
    redis.stop()
    redis.start()
    await gateway.start(*RUN)


async def test_a_restore_adds_what_a_snapshot_lacked(start_gateway, redis):
    clients = "".join(f'clients.{name}.keys = "{name}"\n' for name in ("idle", "new", "reset"))
    gateway = await start_gateway(clients + on(redis).replace("5/month", "50/month"))

    async def serve(**counts):
        for key, count in counts.items():
            assert await gateway.statuses(count, key=key) == [200] * count

    await serve(a=2, idle=1, reset=3)
    before_snapshot = await backup(gateway)
    await serve(a=1)
    redis.call("SAVE")
    await serve(a=4, idle=1, new=2, reset=1)
    earlier = await backup(gateway)
    await serve(a=1)
    latest = await backup(gateway)
    await fall_back(gateway, redis)
    await ask(gateway, "reset", "reset")
    await serve(a=6, new=5, reset=1)

    await restore(gateway, before_snapshot)
    assert await exported(gateway) == {"acme": 9, "idle": 1, "new": 5, "reset": 4}
    for each, acme in (earlier, 13), (latest, 14), (earlier, 14), (latest, 14):
        await restore(gateway, each)
        assert await exported(gateway) == {"acme": acme, "idle": 2, "new": 7, "reset": 5}
    assert await used(gateway, "acme") == 14

    await ask(gateway, "forget", "acme", "--yes")
    bases = redis.call("KEYS", "*:base:*")
    assert bases and not any(redis.call("HEXISTS", key, "@acme") for key in bases)


async def test_a_restart_that_loses_nothing_adds_nothing(start_gateway, redis):
    gateway = await start_gateway(on(redis))
    await gateway.statuses(4, key="b")
    saved = await backup(gateway)
    redis.call("SAVE")
    for total in 6, 8:
        await fall_back(gateway, redis)
        await gateway.statuses(2, key="b")
        await restore(gateway, saved)
        assert await exported(gateway) == {"bigco": total}
        redis.call("SAVE")

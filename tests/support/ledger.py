"""Reads and sweeps the ledger of either store."""

from policies.model import SECOND
from policies.stores.ledger import FOREVER
from policies.stores.memory import MemoryStore
from tests.support.stores import EPOCH, plan, quota

DAY = 86_400


def end(day):
    return EPOCH + day * DAY * SECOND


async def entries(store, after=0, until=FOREVER):
    await store.peek(plan(quota("1/day")), ("nobody",))  # which follows every adjustment so far
    found, cursor = await store.ledger.read(after, until, None)
    while cursor:
        more, cursor = await store.ledger.read(after, until, cursor)
        found += more
    return sorted(entry for entry in found if entry.total)


async def totals(store, *ends):
    return {(entry.subject, entry.end): entry.total for entry in await entries(store, *ends)}


async def stored_rows(store):
    return await store.ledger.count(0, FOREVER)


async def sweep(store, settled=None):
    """What a store does each minute. With `settled`, it has been running until that time."""
    if isinstance(store, MemoryStore):
        file = store.ledger
        file._database.settled = settled or file._database.settled
        file._sweep_due = file._settle_due = 0
        store.sweep(1)
        await file._save()
    else:
        if settled:
            await store.ledger.command("HSET", "test:{test}:v2:marks", "settled", settled)
        await store.heartbeat()
        await store.ledger.sweep()

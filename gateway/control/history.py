"""The store of history, which the admin listener reaches through a worker."""

from gateway.limiter.limiter import Limiter
from policies.history.file import FileHistory
from policies.history.model import HistoryStore
from policies.history.redis import RedisHistory
from policies.stores.fleet.store import FleetStore


async def call(limiter: Limiter, method: str, *arguments: object) -> object:
    """Calls a method of HistoryStore."""
    store: HistoryStore
    if isinstance(limiter.store, FleetStore):
        store = RedisHistory(limiter.store.client)
    else:
        store = FileHistory(limiter.settings.store.file)
    return await getattr(store, method)(*arguments)

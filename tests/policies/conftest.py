import pytest

from policies.clock import wall_clock
from policies.stores.memory import MemoryStore
from policies.stores.quota_file import QuotaFile
from tests.support.redis import RedisServer
from tests.support.stores import Clock, fleet_store


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis")).start()
    yield server
    server.stop()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def memory(clock):
    return MemoryStore(clock)


@pytest.fixture
async def shared(shared_redis, clock):
    shared_redis.call("FLUSHALL")
    store = await fleet_store(shared_redis.url, clock, clock, on_failure="deny")
    yield store
    await store.close()


@pytest.fixture(params=["memory", "redis"])
def store(request, memory, shared):
    return memory if request.param == "memory" else shared


@pytest.fixture
async def filed(memory, tmp_path):
    file = QuotaFile(tmp_path / "gateway.db", memory)
    yield memory
    await file.close()


@pytest.fixture(params=["file", "redis"])
def recording(request, filed, shared):
    """A store with a ledger."""
    return filed if request.param == "file" else shared


@pytest.fixture
async def join(redis):
    """Starts another store on the `redis` fixture."""
    stores = []

    async def join(clock=wall_clock, url=redis.url, **options):
        stores.append(await fleet_store(url, clock, **options))
        return stores[-1]

    yield join
    for store in stores:
        await store.close()

"""A process that starts while Redis is down has the changes that it last knew."""

import pytest
from structlog.testing import capture_logs

from policies.changes import saved
from policies.changes.copy import Changes
from policies.changes.file import FileChanges
from policies.changes.follower import Follower
from policies.changes.model import PAGE
from policies.changes.redis import RedisChanges
from policies.changes.saved import SavedChanges
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location
from tests.policies.test_changes import manual, put, remove, subjects
from tests.support.waiting import until


@pytest.fixture
def network(redis):
    return redis.at_a_distance()


@pytest.fixture
async def start(network, tmp_path):
    started = []

    async def start(prefix="gateway", file="gateway.db", writes=True):
        client, changes = RedisClient(parse_location(network.url), prefix, 5), Changes()
        disk = SavedChanges(tmp_path / file, client.identity, changes, writes)
        started.extend([follower := Follower(changes, RedisChanges(client), saved=disk), client])
        await follower.start()
        return follower

    yield start
    for each in started:
        await each.close()


async def test_they_hold_until_redis_answers(start, network):
    first, other = await start(), await start(writes=False)
    await put(other, *(manual(f"@{number}") for number in range(PAGE + 2)))
    await remove(first, manual("@0"))
    await first.close()
    known = set(first.changes)
    await remove(other, manual("@1"))
    network.down = True
    later = await start()
    assert set(later.changes) == known and len(known) == PAGE + 1
    assert not subjects(await start("another-fleet"))

    network.restore()
    await until(lambda: "@1" not in subjects(later))
    await later.close()
    network.down = True
    assert set((await start(writes=False)).changes) == known - {manual("@1")}


async def test_a_fleet_with_no_changes_makes_no_file(start, tmp_path):
    await (await start()).close()
    assert not list(tmp_path.glob("gateway.db*"))


async def test_the_files_own_changes_stay_apart(start, tmp_path):
    alone = Follower(Changes(), FileChanges(tmp_path / "gateway.db"))
    await put(alone, manual("@own"))
    await put(shared := await start(), manual("@shared"))
    await shared.close()
    assert await alone.store.scan("") == (
        [(manual("@own").id, manual("@own").encode())],
        "ban  @own",
    )


async def test_a_missing_disk_is_logged_once_and_caught_up_with(
    start, network, tmp_path, monkeypatch
):
    monkeypatch.setattr(saved, "_RETRY_AFTER", 0)
    with capture_logs() as lines:
        follower = await start(file="disk/gateway.db")
        await put(follower, manual("@a"))
        await until(lambda: lines)
        await put(follower, manual("@b"))
        (tmp_path / "disk").mkdir()
        await until(lambda: not follower._saved._failing)
    assert [line["event"] for line in lines] == ["changes_not_saved"]
    await follower.close()
    network.down = True
    assert subjects(await start(file="disk/gateway.db")) == ["@a", "@b"]

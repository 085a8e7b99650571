"""The three outboxes, on a clock that the test moves."""

import pytest

from policies.model import SECOND, StoreUnavailable
from policies.outbox.file import FileOutbox
from policies.outbox.memory import MemoryOutbox
from policies.outbox.model import LEASE, REMEMBERED_FOR, Full, Message, Taken
from policies.outbox.redis import RedisOutbox
from tests.policies.test_redis_client import documented_acl

durable = pytest.mark.parametrize("outbox", ["file", "redis"], indirect=True)


@pytest.fixture(params=["memory", "file", "redis"])
def outbox(request, clock, tmp_path, shared):
    return {
        "memory": MemoryOutbox(clock),
        "file": FileOutbox(tmp_path / "gateway.db", clock),
        "redis": RedisOutbox(shared.client, clock),
    }[request.param]


async def take(outbox, wanted=9, finished=(), **delays):
    return [each.id for each in (await outbox.exchange("t", finished, delays, wanted)).messages]


async def test_a_message_is_due_until_it_is_finished(outbox, clock):
    body = '{"subject": "é\\u0000 \\"\n"}'
    await outbox.add("t", {"a": body}, 9)
    await outbox.add("other", {"a": "{}"}, 9)
    clock.now += SECOND
    await outbox.add("t", {"a": "again", "b": "{}"}, 9)
    assert await outbox.exchange("t", [], {}, 1) == Taken([Message("a", body, SECOND)], 2, 0)
    assert await take(outbox, 0) == []
    assert await take(outbox) == ["b"]
    assert await outbox.exchange("t", [], {}, 9) == Taken([], 2, LEASE)
    clock.now += LEASE
    assert await take(outbox, a=SECOND, unknown=0) == ["b"]
    clock.now += SECOND
    assert await take(outbox, finished=["b", "unknown"]) == ["a"]
    assert await outbox.exchange("t", ["a", "b"], {}, 9) == Taken([], 0, None)
    assert (await outbox.exchange("other", [], {}, 0)).size == 1


async def test_a_full_topic_refuses_until_it_has_room(outbox):
    await outbox.add("t", {"a": "", "b": ""}, 2)
    with pytest.raises(Full, match="2 t events"):
        await outbox.add("t", {"c": ""}, 2)
    assert await take(outbox, finished=["a"]) == ["b"]
    await outbox.add("t", {"c": ""}, 2)
    assert await take(outbox) == ["c"]


@durable
async def test_a_finished_id_is_not_added_again_for_a_while(outbox, clock):
    await outbox.add("t", {"a": ""}, 9)
    await take(outbox, finished=["a"])
    for step, expected in (REMEMBERED_FOR - 1, []), (1, ["a"]):
        clock.now += step
        await outbox.add("t", {"a": ""}, 9)
        assert await take(outbox) == expected


async def test_an_empty_outbox_makes_no_file(tmp_path):
    assert await take(FileOutbox(tmp_path / "gateway.db")) == [] and not list(tmp_path.iterdir())


async def test_every_key_expires_and_a_redis_out_of_memory_still_delivers(join, redis):
    outbox = RedisOutbox((await join()).client)
    await outbox.add("t", {"a": "", "b": "", "c": ""}, 9)
    await take(outbox, 0, finished=["a"])
    keys = redis.call("KEYS", "*outbox*")
    assert len(keys) == 3 and all(redis.call("TTL", key) > 0 for key in keys)
    redis.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreUnavailable):
        await outbox.add("t", {"d": ""}, 9)
    assert await take(outbox) == ["b", "c"]
    redis.call("CONFIG", "SET", "maxmemory", 0)


async def test_the_documented_acl_is_enough(join, redis):
    redis.call(*documented_acl(), "~test:*", ">word")
    outbox = RedisOutbox((await join(url=redis.url.replace("//", "//gateway:word@"))).client)
    await outbox.add("t", {"a": ""}, 9)
    assert await take(outbox, a=0) == ["a"]
    assert await outbox.exchange("t", ["a"], {}, 9) == Taken([], 0, None)

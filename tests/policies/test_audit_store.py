"""Both stores of the audit trail."""

import pytest

from policies.audit.file import FileAudit
from policies.audit.model import ENTRY_KEPT_FOR, PAGE, Claim, new_id
from policies.audit.redis import RedisAudit
from policies.clock import wall_clock
from policies.rates import DAY
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location

CAPACITY = PAGE + 10


@pytest.fixture(params=["file", "redis"])
async def trail(request, tmp_path, start_redis):
    if request.param == "file":
        yield FileAudit(tmp_path / "gateway.db", capacity=CAPACITY)
    else:
        client = RedisClient(parse_location(start_redis().url), "gateway", 5)
        yield RedisAudit(client, CAPACITY)
        await client.close()


def entries(count):
    start = wall_clock()
    return [(new_id(start + number), f"record {number} é") for number in range(count)]


async def test_entries_are_replaced_removed_and_added(trail):
    first, second, third = entries(3)
    await trail.write([second, first])
    await trail.write([(first[0], "edited"), (second[0], "")])
    await trail.add([first, third])
    assert await trail.read("") == [(first[0], "edited"), third]


async def test_the_oldest_make_room_and_the_rest_are_read_in_pages(trail):
    written = entries(CAPACITY + 3)
    assert (await trail.write(written)).dropped == 3
    page = await trail.read("")
    assert len(page) == PAGE
    assert page + await trail.read(page[-1][0]) == written[3:]


async def test_entries_are_kept_for_13_months(trail):
    edge = wall_clock() - ENTRY_KEPT_FOR
    old, kept = (new_id(edge - DAY), "old"), (new_id(edge + DAY), "kept")
    await trail.write([old, kept])
    await trail.write(new := entries(1))
    assert await trail.read("") == [kept, *new]


async def test_an_entry_is_written_only_with_its_claim(trail):
    first, second = entries(2)
    assert (await trail.write([first], Claim("key", "", "ours"))).conflict is None
    assert (await trail.write([second], Claim("key", "", "theirs"))).conflict == "ours"
    assert await trail.read("") == [first]
    assert (await trail.write([], Claim("key", None, ""))).conflict is None
    assert (await trail.write([], Claim("key", "ours", "later"))).conflict == ""


async def test_claims_are_read_in_pages(trail):
    written = {f"key{number}": f"state {number}" for number in range(PAGE + 1)}
    for key, state in [*written.items(), ("removed", "state"), ("removed", "")]:
        await trail.write([], Claim(key, None, state))
    found, cursor = await trail.read_claims(None)
    while cursor:
        page, cursor = await trail.read_claims(cursor)
        found |= page
    assert found == written

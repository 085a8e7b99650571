"""Who gives way when the bodies that are held for limits fill their bound."""

from types import SimpleNamespace

import pytest

from gateway.addresses import parse_address
from gateway.handlers import bodies
from gateway.handlers.bodies import BodyMemory, BodyReader
from gateway.http.errors import ClientError, HttpError
from tests.support.connections import client_side, settle
from tests.support.wire import request_bytes

UNIT = 100_000


@pytest.fixture(autouse=True)
def room_for_eight(monkeypatch):
    monkeypatch.setattr(bodies, "MEMORY", BodyMemory(8 * UNIT))


async def upload(host, units=1, whole=True):
    client, outcomes = client_side(), []
    client.service.open = False
    length = units * UNIT + (not whole)
    await client.wire.receive(request_bytes("/", "POST", {"Content-Length": length}))
    handler, address = client.service.handlers[0], parse_address(f"192.0.2.{host}")
    reader = BodyReader(client.connection, handler.request, address, length, outcomes.append)
    handler.on_request_body = reader.read
    reader.start(60)
    await client.wire.receive(b" " * (units * UNIT - 2) + b"{}")
    return SimpleNamespace(reader=reader, outcomes=outcomes, **vars(client))


def status(sent):
    """0 while it is arriving."""
    if sent.wire.written:
        return int(sent.wire.written[1:-1])
    try:
        return 200 if sent.outcomes and sent.outcomes[0].json == {} else 0
    except HttpError as error:
        return error.reply.status


async def test_the_address_that_holds_most_gives_way_though_its_bodies_are_whole():
    sent = [await upload(host) for host in (1, 2, 2, 2, 2, 2, 2, 3, 4)]
    assert list(map(status, sent)) == [200, 503, *[200] * 7]
    with pytest.raises(ClientError):  # so nothing of it can be forwarded
        sent[1].connection.take_body()
    await settle()
    assert sent[1].service.handlers[0].disconnects == 1


async def test_many_small_bodies_of_one_address_give_way_to_a_larger_one():
    small = [await upload(1, whole=False) for _ in range(6)]
    assert status(await upload(2, units=3)) == 200
    assert sorted(map(status, small)) == [0, 0, 0, 0, 0, 503]


async def test_forwarded_bodies_are_never_cut_and_one_address_cannot_fill_the_bound():
    sent = []
    for host in (1, 1, 1, 1, 1, 1, 1, 2, 3, 4):
        sent.append(await upload(host))
        if host == 1 and status(sent[-1]) == 200:
            assert len(sent[-1].reader.take()) == UNIT
    assert list(map(status, sent)) == [*[200] * 6, 503, 200, 200, 503]
    sent[0].reader.release()
    assert status(await upload(1)) == 200

"""No client and no upstream can take what is another's: a login, descriptors or memory."""

import asyncio
import resource
import sys

import pytest

from tests.support.gateway import ADMIN, resident_mib
from tests.support.origin import CHUNKED, response_bytes
from tests.support.waiting import until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and 127.0.0.2")
OTHER_ADDRESS = ("127.0.0.2", 0)


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))


@pytest.mark.parametrize("scheme", ["NTLM", "Negotiate", "ntlm"])
async def test_a_connection_that_is_signed_in_serves_only_its_client(start_gateway, origin, scheme):
    users = {}

    async def answer(request, wire):
        if "Authorization" in request.headers:
            users[wire] = b"alice"
        return response_bytes(users[wire]) if wire in users else response_bytes(b"", "401 Who")

    origin.answer = answer
    gateway = await start_gateway()
    with await gateway.connect() as alice:
        await alice.request(headers={"Authorization": f"{scheme} TlRMTVNTUAAD"})
        assert await gateway.statuses(2) == [401, 401]
        assert (await alice.request()).body == b"alice"
    await until(lambda: all(wire.ended for wire in users))
    assert await gateway.statuses(2) == [401, 401]


@linux_only
async def test_abandoned_downloads_leave_no_memory_behind(start_gateway, origin):
    piece = b"40000\r\n" + bytes(0x40000) + b"\r\n"

    async def endless(request, wire):
        wire.send(CHUNKED)
        while True:
            wire.send(piece)
            await wire.writer.drain()

    async def abandon():
        with await gateway.begin() as wire:
            await wire.head()
            await asyncio.sleep(0.1)
            wire.writer.transport.abort()

    async def memory_after(rounds):
        for _ in range(rounds):
            await asyncio.gather(*(abandon() for _ in range(20)))
        await gateway.metric_reaches(0, "gateway_upstream_open_requests")
        return resident_mib(gateway.process.pid)

    origin.answer = endless
    gateway = await start_gateway(ADMIN)
    before = await memory_after(2)
    assert await memory_after(10) - before < 30


@linux_only
@pytest.mark.parametrize("trusted", [False, True])
async def test_the_address_that_holds_most_gives_way_unless_trusted(start_gateway, trusted):
    toml = 'server.trusted_proxies = ["127.0.0.2"]' if trusted else ""
    gateway = await start_gateway(toml, preexec_fn=few_descriptors)
    with await gateway.connect() as early:
        hoard = [await gateway.connect(local_addr=OTHER_ADDRESS) for _ in range(100)]
        assert (await hoard[-1].response()).status == 503
        if trusted:
            assert (await hoard[0].request()).status == 200
        else:
            assert await gateway.statuses(5) == [200] * 5
            assert await hoard[0].closed()
            assert (await early.request()).status == 200
    for wire in hoard:
        wire.close()


async def test_a_silent_upstream_leaves_room_for_a_healthy_one(start_gateway, start_origin, gate):
    healthy = await start_origin()
    gateway = await start_gateway(
        f"""
        server.trusted_proxies = ["127.0.0.1"]
        upstreams.silent.url = "$ORIGIN"
        upstreams.healthy.url = "{healthy.url}"
        routes = [{{ path = "/hold", upstream = "silent" }}, {{ upstream = "healthy" }}]
        """,
        preexec_fn=few_descriptors,
    )
    waiting = []

    async def wait_for_silence():
        """Whether the request reached the silent upstream."""
        held, wire = gate.held, await gateway.begin("/hold")
        answer = asyncio.create_task(wire.response())
        await until(lambda: answer.done() or gate.held > held)
        if answer.done():
            assert answer.result().json["error"] == "overloaded"
            wire.close()
            return False
        answer.cancel()
        waiting.append(wire)
        return True

    while await wait_for_silence():
        pass
    assert len(waiting) > 20
    responses = await asyncio.gather(*(gateway.request() for _ in range(5)))
    assert [response.status for response in responses] == [200] * 5
    for wire in waiting:
        wire.close()

"""Uploads, large bodies, and exchanges that go wrong halfway."""

import asyncio
import sys

import pytest

from tests.support.gateway import resident_mib
from tests.support.origin import CHUNKED, always, response_bytes
from tests.support.waiting import free_port, until
from tests.support.wire import request_bytes

MIB = 1 << 20
EXPECT = {"Expect": "100-continue", "Content-Length": "5"}
IN_CHUNKS = {"Transfer-Encoding": "chunked"}


async def test_a_body_is_invited_only_once_the_request_is_admitted(start_gateway, origin):
    gateway = await start_gateway('limits.one = { per = "ip", rate = "1/hour" }')
    with await gateway.begin("/", "PUT", headers=EXPECT) as wire:
        assert (await wire.response()).status == 100
        wire.send(b"hello")
        assert (await wire.response()).status == 200
    assert origin.requests[0].body == b"hello" and "Expect" not in origin.requests[0].headers
    refusal = await gateway.request("/", "PUT", headers=EXPECT)
    assert (refusal.status, refusal.headers["Connection"]) == (429, "close")


async def test_a_refused_requests_small_body_is_not_read_as_a_request(start_gateway, origin):
    gateway = await start_gateway('limits.one = { per = "ip", rate = "1/hour", match.path = "/a" }')
    await gateway.request("/a")
    smuggled = request_bytes("/smuggled")
    with await gateway.begin("/a", "POST", headers={"Content-Length": str(len(smuggled))}) as wire:
        assert (await wire.response()).status == 429
        wire.send(smuggled)
        assert (await wire.request("/b")).status == 200
    assert [request.target for request in origin.requests] == ["/a", "/b"]


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_an_early_answer_to_an_upload_is_relayed(start_gateway, origin, hangs_up):
    async def refuse(request, wire):
        wire.send(response_bytes(b"too big", "413 No"))
        if hangs_up:
            wire.writer.transport.abort()
        await asyncio.Event().wait()

    origin.answer, origin.reads_body = refuse, False
    gateway = await start_gateway()
    for _ in range(5):
        with await gateway.begin("/", "POST", body=bytes(20 * MIB)) as wire:
            await wire.writer.drain()  # as clients do that read only once they have sent it all
            response = await wire.response()
        assert (response.status, response.body) == (413, b"too big")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_large_bodies_stream_with_back_pressure(start_gateway, origin):
    size, block = 200 * MIB, bytes(MIB)

    async def send_all(wire):
        for _ in range(size // MIB):
            wire.send(block)
            await wire.writer.drain()

    async def read_all_late(wire):
        await asyncio.sleep(0.5)
        for _ in range(size // MIB):
            assert await wire.read_exactly(MIB) == block

    async def answer(request, wire):
        await read_all_late(wire)
        wire.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
        await send_all(wire)

    origin.answer, origin.reads_body = answer, False
    gateway = await start_gateway()
    before = resident_mib(gateway.process.pid)
    with await gateway.begin("/", "PUT", headers={"Content-Length": str(size)}) as wire:
        await send_all(wire)
        await wire.head()
        await read_all_late(wire)
    assert resident_mib(gateway.process.pid, "VmHWM") - before < 30


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_queued_requests_body_stays_in_the_network(start_gateway, origin, gate):
    gateway = await start_gateway(upstream="queue = { in_flight = 1 }")
    before = resident_mib(gateway.process.pid)
    with await gateway.begin("/hold"):
        await until(lambda: gate.held)
        with await gateway.begin("/", "PUT", body=bytes(64 * MIB)) as waiting:
            await asyncio.sleep(0.5)
            assert resident_mib(gateway.process.pid, "VmHWM") - before < 16
            gate.opened.set()
            assert (await waiting.response()).status == 200
    assert len(origin.requests[1].body) == 64 * MIB


async def test_a_chunked_upload_of_many_small_pieces_arrives_whole(start_gateway, origin):
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        for _ in range(2):
            body = b"3\r\nabc\r\n" * 200_000 + b"0\r\n\r\n"
            assert (await wire.request("/", "POST", headers=IN_CHUNKS, body=body)).status == 200
    assert [request.body for request in origin.requests] == [b"abc" * 200_000] * 2


@pytest.mark.parametrize("ending", [b"", b"zz\r\n"], ids=["closes", "bad-chunk"])
async def test_a_response_that_breaks_off_never_ends_well(start_gateway, origin, ending):
    seen = asyncio.Event()

    async def answer(request, wire):
        wire.send(CHUNKED + b"2\r\nab\r\n")
        await seen.wait()
        wire.send(ending)
        wire.close()

    origin.answer = answer
    gateway = await start_gateway()
    with await gateway.begin() as wire, await gateway.connect() as old:
        old.send(b"GET / HTTP/1.0\r\n\r\n")
        await wire.head()
        assert await wire.chunk() == b"ab"
        await old.read_until(b"ab")
        seen.set()
        assert await wire.closed()
        with pytest.raises(ConnectionResetError):
            await old.read_to_end()


@pytest.mark.parametrize(
    ("method", "body", "status", "times_seen"),
    [("GET", b"", 200, 2), ("POST", b"", 502, 1), ("PUT", b"data", 502, 1)],
)
async def test_only_a_safe_request_is_resent_when_a_kept_connection_closes(
    start_gateway, origin, method, body, status, times_seen
):
    async def close_on_second(request, wire):
        return wire.close() if len(origin.requests) == 2 else response_bytes()

    origin.answer = close_on_second
    gateway = await start_gateway()
    await gateway.request()
    assert (await gateway.request("/", method, body=body)).status == status
    assert len(origin.requests) - 1 == times_seen


async def test_a_request_is_resent_once_at_most(start_gateway, origin):
    async def close_after_first(request, wire):
        return wire.close() if len(origin.requests) > 1 else response_bytes()

    origin.answer = close_after_first
    gateway = await start_gateway()
    assert await gateway.statuses(2) == [200, 502]
    assert len(origin.requests) == 3


async def test_a_client_that_leaves_takes_its_upstream_request_along(start_gateway, gate):
    gateway = await start_gateway()
    with await gateway.begin("/hold"):
        await until(lambda: gate.held)
    await until(lambda: gate.hung_up)


async def test_a_client_that_leaves_mid_stream_ends_the_stream(start_gateway, origin):
    ended = asyncio.Event()

    async def stream(request, wire):
        wire.send(CHUNKED + b"2\r\nab\r\n")
        if await wire.closed():
            ended.set()

    origin.answer = stream
    gateway = await start_gateway()
    with await gateway.begin() as wire:
        await wire.read_until(b"ab")
    await until(ended.is_set)


async def test_a_malformed_chunk_is_a_400_and_no_whole_request(start_gateway, origin):
    gateway = await start_gateway()
    with await gateway.begin("/", "POST", headers=IN_CHUNKS, body=b"2\r\nab\r\n") as wire:
        await until(lambda: origin.connections)
        wire.send(b"zz\r\n")
        assert (await wire.response()).status == 400
        assert await wire.closed()
    assert not origin.requests


async def test_max_body_holds_whether_or_not_the_length_is_declared(start_gateway, origin):
    gateway = await start_gateway('routes = [{ max_body = "1KiB" }]')
    assert (await gateway.request("/", "POST", body=bytes(1024))).status == 200
    assert (await gateway.request("/", "POST", body=bytes(1025))).json["error"] == "body_too_large"
    for pieces in (2, 500):
        body = (b"400\r\n" + bytes(1024) + b"\r\n") * pieces + b"0\r\n\r\n"
        assert (await gateway.request("/", "POST", headers=IN_CHUNKS, body=body)).status == 413
    assert len(origin.requests) == 1


@pytest.mark.parametrize(
    "answer",
    [
        b"nonsense\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"HTTP/1.1 200 OK\r\n" + (b"X-A: " + b"a" * 30_000 + b"\r\n") * 30,
        b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 099 OK\r\nContent-Length: 0\r\n\r\n",
    ],
    ids=["nonsense", "two-lengths", "endless-head", "unasked-upgrade", "coding", "status"],
)
async def test_a_broken_answer_is_a_502(start_gateway, origin, answer):
    origin.answer = always(answer)
    response = await (await start_gateway()).request()
    assert (response.status, response.json["error"]) == (502, "upstream_unavailable")


async def test_half_a_head_is_a_502(start_gateway, origin):
    async def answer(request, wire):
        wire.send(b"HTTP/1.1 200 OK\r\nX-A: 1\r\n")
        wire.close()

    origin.answer = answer
    assert (await (await start_gateway()).request()).status == 502


async def test_an_unreachable_upstream_costs_only_the_address(start_gateway):
    gateway = await start_gateway(f"""
        upstreams.api.url = "http://127.0.0.1:{free_port()}"
        limits.edge = {{ per = "ip", rate = "3/hour" }}
        limits.all = {{ per = "global", rate = "1/hour" }}
    """)
    assert '"all";r=1;' in (await gateway.request()).headers["RateLimit"]
    assert await gateway.statuses(3) == [502, 502, 429]


async def test_read_timeout_is_for_silence_and_not_for_the_whole(start_gateway, origin):
    async def answer(request, wire):
        if request.target == "/silent":
            await wire.closed()
        wire.send(CHUNKED)
        for _ in range(15):
            await asyncio.sleep(0.1)
            wire.send(b"1\r\nx\r\n")
        return b"0\r\n\r\n"

    origin.answer = answer
    gateway = await start_gateway(upstream='read_timeout = "1s"')
    with await gateway.begin("/", "POST", headers={"Content-Length": "2"}) as slow_upload:
        silent, steady = await asyncio.gather(gateway.request("/silent"), gateway.request())
        slow_upload.send(b"ab")
        assert (await slow_upload.response()).status == 200
    assert (silent.status, silent.json["error"], steady.body) == (
        504,
        "upstream_timeout",
        b"x" * 15,
    )

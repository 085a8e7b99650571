"""Slow, silent and too many clients; and a log that nobody reads."""

import asyncio
import contextlib
import resource
import socket
import subprocess
import sys

import pytest

from tests.support.gateway import ADMIN, COMMAND
from tests.support.origin import CHUNKED, always, response_bytes
from tests.support.waiting import free_port, until
from tests.support.wire import Wire, request_bytes


async def test_a_head_must_arrive_whole_in_time(start_gateway):
    gateway = await start_gateway('server.header_timeout = "500ms"')

    async def dribble(wire):
        wire.send(b"GET / HTTP/1.1\r\nX-Slow: ")
        while not wire.writer.is_closing():
            wire.send(b"a")
            await asyncio.sleep(0.05)

    with await gateway.connect() as silent, await gateway.connect() as slow:
        await slow.request()
        assert await silent.closed()
        await asyncio.sleep(0.3)
        assert (await slow.request()).status == 200  # between requests, idle_timeout applies
        dribbling = asyncio.create_task(dribble(slow))
        assert (await slow.head()).status == 408
    await dribbling


async def test_an_idle_connection_is_closed_but_not_a_waiting_one(start_gateway, gate):
    gateway = await start_gateway('server = { idle_timeout = "200ms", stall_timeout = "200ms" }')
    with await gateway.begin("/hold") as wire:
        await asyncio.sleep(0.6)
        gate.opened.set()
        assert (await wire.response()).status == 200
        assert await wire.closed()


async def test_a_client_that_stalls_is_dropped(start_gateway, origin):
    dropped = asyncio.Event()

    async def endless(request, wire):
        wire.send(CHUNKED)
        try:
            while True:
                wire.send(b"10000\r\n" + bytes(0x10000) + b"\r\n")
                await wire.writer.drain()
        finally:
            dropped.set()

    origin.answer = endless
    gateway = await start_gateway('server.stall_timeout = "300ms"')
    assert (
        await gateway.request("/", "POST", headers={"Content-Length": "9"}, body=b"a")
    ).status == 408
    with await gateway.begin():
        await until(dropped.is_set)
    assert len(origin.requests) == 1


async def test_connections_past_the_cap_are_refused_and_the_rest_are_served(start_gateway):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    gateway = await start_gateway(ADMIN, preexec_fn=few_descriptors)
    wires = [await gateway.connect() for _ in range(250)]
    assert (await wires[-1].response()).json["error"] == "overloaded"
    assert (await wires[0].request()).status == 200
    for wire in wires:
        wire.close()
    await gateway.metric_reaches(0, "gateway_client_connections")
    assert await gateway.statuses(1) == [200]


async def test_a_blocked_log_stops_neither_traffic_nor_the_exit(origin, tmp_path):
    port = free_port()
    (tmp_path / "gateway.toml").write_text(f'upstreams.a.url = "{origin.url}"\nlog.access = true')
    with subprocess.Popen(
        [COMMAND, "run", "--listen", str(port)], cwd=tmp_path, stderr=subprocess.PIPE
    ) as process:
        try:
            for event in b"starting", b"listening":
                assert event in await asyncio.to_thread(process.stderr.readline)
            with await Wire.to(port) as wire:
                assert {(await wire.request("/" + "x" * 1000)).status for _ in range(1000)} == {200}
            process.terminate()
            assert await asyncio.to_thread(process.wait, 20) == 0
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a slow reader's progress")
async def test_a_slow_but_steady_reader_is_not_dropped(start_gateway, origin):
    origin.answer = always(response_bytes(bytes(20_000_000)))
    gateway = await start_gateway('server.stall_timeout = "1s"')
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        client.connect(("127.0.0.1", gateway.port))
        client.sendall(request_bytes())
        for _ in range(125):
            await asyncio.sleep(0.02)
            assert await asyncio.to_thread(client.recv, 4096)


@pytest.mark.parametrize("deaf", ["client", "origin"])
async def test_a_tunnel_whose_end_stops_reading_is_closed(start_gateway, origin, deaf):
    async def flood(wire):
        with contextlib.suppress(ConnectionError):
            for _ in range(200):
                wire.send(bytes(1 << 20))
                await wire.writer.drain()

    async def answer(request, wire):
        wire.send(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        if deaf == "client":
            await flood(wire)
        await asyncio.Event().wait()

    origin.answer = answer
    gateway = await start_gateway(ADMIN + 'server.stall_timeout = "300ms"', 'read_timeout = "1s"')
    with await gateway.begin(headers={"Connection": "Upgrade", "Upgrade": "websocket"}) as wire:
        assert (await wire.head()).status == 101
        if deaf == "origin":
            await asyncio.wait_for(flood(wire), 20)
        await gateway.metric_reaches(0, "gateway_upstream_open_requests")


async def test_a_stray_line_end_after_a_body_starts_no_head(start_gateway):
    gateway = await start_gateway('server.header_timeout = "500ms"')
    with await gateway.connect() as wire:
        await wire.request("/", "POST", body=b"a")
        wire.send(b"\r\n")
        await asyncio.sleep(0.9)
        assert (await wire.request()).status == 200


async def test_a_silent_client_is_closed_after_an_early_answer(start_gateway):
    gateway = await start_gateway(ADMIN + "routes = [{ deny = true }]")
    headers = {"Content-Length": "100", "Connection": "close"}
    with await gateway.begin("/", "POST", headers=headers) as wire:
        assert (await wire.response()).status == 403
        await gateway.metric_reaches(0, "gateway_client_connections")

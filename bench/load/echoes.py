"""WebSocket messages through a proxy and back. This process is both of their ends."""

import asyncio
import time

from aiohttp import ClientSession, web
from aiohttp.test_utils import RawTestServer

from bench.host import Failure
from bench.load.traffic import identity
from bench.rig import LOOPBACK

SOCKETS = 64

_MESSAGE = b"x" * 1024


async def count(proxy_port: int, origin_port: int, seconds: float) -> int:
    deadline = time.monotonic() + seconds

    async def talk(session: ClientSession, caller: int) -> int:
        url, echoes = f"ws://{LOOPBACK}:{proxy_port}/api/socket", 0
        async with session.ws_connect(url, headers=identity(caller)) as socket:
            while time.monotonic() < deadline:
                await socket.send_bytes(_MESSAGE)
                if (await socket.receive()).data != _MESSAGE:
                    raise Failure("a WebSocket message did not come back")
                echoes += 1
        return echoes

    async with RawTestServer(_echo, host=LOOPBACK, port=origin_port), ClientSession() as session:
        talks = asyncio.gather(*(talk(session, caller) for caller in range(SOCKETS)))
        return sum(await asyncio.wait_for(talks, seconds + 30))


async def _echo(request: web.BaseRequest) -> web.WebSocketResponse:
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_bytes(message.data)
    return socket

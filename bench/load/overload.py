"""An upstream with a few workers, and callers who keep coming whether or not it keeps up."""

import asyncio
import random
from collections import deque
from typing import NamedTuple

from bench.load.traffic import key
from bench.rig import LOOPBACK

PATIENCE = 2.0  # of a caller, in seconds
_CALLERS = 40
_OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


class Work(NamedTuple):
    ended: float
    seconds: float  # that it needed
    took: float


class Workers:
    """Each request says how long it needs. Like most servers, it works on for callers who left."""

    def __init__(self, count: int) -> None:
        self.done: list[Work] = []
        self._count, self._busy = count, 0
        self._backlog: deque[tuple[asyncio.Transport, float, float]] = deque()
        self._loop = asyncio.get_running_loop()

    async def listen(self, port: int) -> asyncio.Server:
        return await self._loop.create_server(lambda: _Served(self), LOOPBACK, port, backlog=4096)

    def resize(self, count: int) -> None:
        self._count = count
        self._start()

    def take(self, transport: asyncio.Transport, seconds: float) -> None:
        self._backlog.append((transport, seconds, self._loop.time()))
        self._start()

    def _start(self) -> None:
        while self._backlog and self._busy < self._count:
            self._busy += 1
            job = self._backlog.popleft()
            self._loop.call_later(job[1], self._finish, *job)

    def _finish(self, transport: asyncio.Transport, seconds: float, arrived: float) -> None:
        self._busy -= 1
        self.done.append(Work(now := self._loop.time(), seconds, now - arrived))
        if not transport.is_closing():
            transport.write(_OK)
        self._start()


class _Served(asyncio.Protocol):
    def __init__(self, workers: Workers) -> None:
        self._workers, self._head = workers, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._head += data
        if self._head.endswith(b"\r\n\r\n"):
            target, self._head = self._head.split(b" ", 2)[1], b""
            self._workers.take(self._transport, float(target.partition(b"?")[2] or 0))


class Callers:
    def __init__(self, ports: list[int]) -> None:
        self.sent = 0
        self.answered: list[Work] = []  # with 200, in time
        self._ports = ports
        self._chance = random.Random(0)
        self._idle: deque[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = deque()

    async def call(self, path: str, seconds: float) -> None:
        self.sent += 1
        loop, caller = asyncio.get_running_loop(), key(self._chance.randrange(_CALLERS))
        began = loop.time()
        port = self._chance.choice(self._ports)
        reader, writer = connection = (
            self._idle.popleft() if self._idle else await asyncio.open_connection(LOOPBACK, port)
        )
        head = f"GET {path}?{seconds:.4f} HTTP/1.1\r\nHost: bench\r\nX-API-Key: {caller}\r\n\r\n"
        writer.write(head.encode())
        try:
            async with asyncio.timeout(PATIENCE):
                answer = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(answer.partition(b"content-length:")[2].split()[0]))
        except (OSError, asyncio.IncompleteReadError):
            writer.close()
            return
        if answer.startswith(b"http/1.1 200"):
            self.answered.append(Work(loop.time(), seconds, loop.time() - began))
        if b"connection: close" in answer:
            writer.close()
        else:
            self._idle.append(connection)

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()

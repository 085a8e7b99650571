"""Honest users and a hostile sender, each from addresses of its own on loopback."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp

from bench.host import Failure
from bench.load.worst_inputs import GROUPS, MIB, OK, Case
from bench.rig import LOOPBACK
from bench.suites.soak.node import Node
from bench.suites.soak.origin import ANSWER, LAST_WORDS, PAUSE
from bench.suites.soak.recipes import Recipe, Request

_USERS, _THINKING = 6, 0.4
_PAUSES = 0, 0, 0.05, 0, 0.2, 0, 1.5  # the origin's, so that a drain and a kill meet open requests
_IDLE, _SLOW, _FLOOD = 100, 40, 25  # connections to each gateway
_PATIENCE = 30


def worst_cases() -> list[Case]:
    cases = (case for group in GROUPS.values() for _, case in group())
    return [case for case in cases if not case.to_admin and len(case.request) < 2 * MIB]


def _fields(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


def _bytes(request: Request, length: int = 0) -> bytes:
    """With a `length` above the body's, it is never finished."""
    more = {"Host": "localhost", "Content-Length": str(length or len(request.body)), PAUSE: "0.3"}
    start = f"{request.method} {request.path} HTTP/1.1\r\n".encode()
    return start + _fields(request.headers | more) + b"\r\n" + request.body.encode()


class Senders:
    def __init__(self, recipe: Recipe, nodes: list[Node], cases: list[Case]) -> None:
        self.served: list[tuple[Node, float]] = []  # by which gateway, and when
        self.cut = 0  # honest requests that were open at a gateway as it was killed
        self.failures: Counter[str] = Counter()
        self.hostile: Counter[int] = Counter()  # by status
        self._recipe, self._nodes, self._serials = recipe, nodes, itertools.count()
        self._cases, self._cases_sent = cases, Counter[Node]()

    @contextlib.asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        """At the end, honest users wait for their answers and the hostile sender just leaves."""
        done = asyncio.Event()
        attacks = self._flood, self._linger, self._send_worst
        honest = [asyncio.create_task(self._use(done)) for _ in range(_USERS)]
        hostile = [
            asyncio.create_task(self._repeat(attack, node))
            for node, attack in itertools.product(self._nodes, attacks)
        ]
        try:
            yield
        finally:
            done.set()
            await asyncio.gather(*honest)
            for task in hostile:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task

    async def send_every_case(self, node: Node) -> None:
        """Returns once it has had each of the worst inputs, from now on."""
        goal = self._cases_sent[node] + len(self._cases)
        while self._cases_sent[node] <= goal:
            if node.server.process.poll() is not None:
                raise Failure("a gateway ended by itself")
            await asyncio.sleep(0.1)

    async def _use(self, done: asyncio.Event) -> None:
        while not done.is_set():
            if nodes := [node for node in self._nodes if node.in_service]:
                serial = next(self._serials)
                await self._ask(nodes[serial // 2 % len(nodes)], serial)
            await asyncio.sleep(_THINKING)

    async def _ask(self, node: Node, serial: int) -> None:
        method, path, headers, body = self._recipe.honest(serial)
        headers = headers | {PAUSE: str(_PAUSES[serial % len(_PAUSES)])}
        connector = aiohttp.TCPConnector(local_addr=(f"127.1.{serial % 41}.1", 0))
        url, sent_at = f"http://{LOOPBACK}:{node.port}{path}", time.monotonic()
        try:
            async with (
                asyncio.timeout(_PATIENCE),
                aiohttp.ClientSession(connector=connector) as session,
                session.request(method, url, headers=headers, data=body or None) as response,
            ):
                text = await response.read()
            if response.status == 200 and LAST_WORDS in text:
                self.served.append((node, time.monotonic()))
            else:
                self.failures[f"{response.status} {text[:120]!r}"] += 1
        except (aiohttp.ClientError, OSError) as error:
            if node.killed_at and node.killed_at > sent_at:
                self.cut += 1
            else:
                self.failures[repr(error)] += 1

    async def _repeat(self, attack: Callable[..., Awaitable[None]], node: Node) -> None:
        while True:
            with contextlib.suppress(OSError):
                async with contextlib.AsyncExitStack() as connections:
                    await attack(node, connections)
            await asyncio.sleep(0.05)

    async def _open(
        self, node: Node, connections: contextlib.AsyncExitStack, data: bytes, network: int = 0
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        source = f"127.66.{network}.1", 0
        reader, writer = await asyncio.open_connection(LOOPBACK, node.port, local_addr=source)
        connections.callback(writer.transport.abort)
        writer.write(data)
        return reader, writer

    async def _note_status(self, reader: asyncio.StreamReader) -> None:
        async with asyncio.timeout(_PATIENCE):
            if start := await reader.readline():
                self.hostile[int(start.split()[1])] += 1

    async def _flood(self, node: Node, connections: contextlib.AsyncExitStack) -> None:
        """It leaves as soon as a response begins."""
        data = _bytes(self._recipe.hostile)
        for reader, _ in [await self._open(node, connections, data) for _ in range(_FLOOD)]:
            await self._note_status(reader)
        await asyncio.sleep(0.1)

    async def _linger(self, node: Node, connections: contextlib.AsyncExitStack) -> None:
        """Idle sockets, and heads and uploads that come a byte at a time."""
        upload = _bytes(self._recipe.hostile, MIB)
        starts = [b""] * _IDLE + [upload, b"GET / HTTP/1.1\r\nX-Slow: "] * (_SLOW // 2)
        writers = [(await self._open(node, connections, start, 1))[1] for start in starts]
        for _ in range(5):
            await asyncio.sleep(1)
            for writer in writers[_IDLE:]:
                if not writer.is_closing():
                    writer.write(b" ")

    async def _send_worst(self, node: Node, connections: contextlib.AsyncExitStack) -> None:
        """With the sender's key, to a path that the recipe serves, and each from a new network."""
        number = self._cases_sent[node] % len(self._cases)
        case, target = self._cases[number], self._recipe.hostile
        self._cases_sent[node] += 1
        start, end, rest = case.request.partition(b" HTTP/1.1\r\n")
        if start.startswith(b"POST "):
            start = f"POST {target.path}".encode()
        more = {name: value for name, value in target.headers.items() if name == "Authorization"}
        data = start + end + _fields(more) + rest
        if case.response != OK:
            data = _bytes(target._replace(headers=target.headers | {ANSWER: str(number)}))
        reader, _ = await self._open(node, connections, data, 2 + number)
        await self._note_status(reader)
        await reader.read(MIB)

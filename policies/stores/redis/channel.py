"""Carries operations to Redis in order, as one script call for all that are waiting.

One call is out at a time. A lone operation leaves at once; under load, those that arrive
during a call, or while the loop is busy, share the next. Nothing that may have run is sent again.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import (
    AskError,
    AuthenticationError,
    MovedError,
    NoScriptError,
    RedisError,
    ResponseError,
    TryAgainError,
)

from policies.model import StoreUnavailable
from policies.stores import Clock
from policies.stores.redis.link import Link
from policies.stores.redis.script import SCRIPT, SHA

# A full call holds Redis for a few milliseconds. One byte numbers its operations.
MAX_BATCH = 256
MAX_BACKLOG = 64 * MAX_BATCH

# A call by itself costs each side as much as several operations in it. Past this many there is
# little more to save, and the loop would be left with nothing to do while Redis works.
_WORTH_A_CALL = 32
_LONGEST_GATHERING = 0.001
_IDLE_TURN = 0.000_05  # a turn of the loop shorter than this has done next to nothing

# The timeout is counted in ticks, each a turn of our own loop. A loop that stalls delays its
# ticks with it, so a busy gateway never takes its own lateness for Redis's.
_TICKS = 10
# A handshake, with a lookup and TLS, is several round trips, and no request waits for it.
_PROBE_TIMEOUT = 1.5
_MIGRATION_PAUSE = 0.005

Reply = asyncio.Future[list[int]]


class _Batch:
    __slots__ = ("keys", "kinds", "order", "replies", "tickets")

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.kinds: dict[bytes, int] = {}  # each operation's text goes once, however often it runs
        self.order = bytearray()
        self.tickets: list[str] = []
        self.replies: list[tuple[Reply, int]] = []


class Channel:
    def __init__(self, link: Link, timeout: float, clock: Clock | None = None) -> None:
        """`clock` stands in for Redis's own, in tests."""
        self.on_failure: Callable[[str, bool], None] = lambda cause, answered: None
        self.on_latency: Callable[[float], None] = lambda seconds: None
        self._link = link
        self._timeout = timeout
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._batches: deque[_Batch] = deque()
        self._connection: AbstractConnection | None = None
        self._moved = False
        self._probing = True
        self._work = asyncio.Event()
        self._deadline = asyncio.timeout(None)
        self._ticker: asyncio.TimerHandle | None = None
        self._sender = asyncio.create_task(self._send_forever())

    @property
    def backlogged(self) -> bool:
        return len(self._batches) * MAX_BATCH >= MAX_BACKLOG

    def submit(self, operation: bytes, ticket: str, keys: Iterable[str], width: int = 0) -> Reply:
        """The reply is the operation's `width` numbers, or StoreUnavailable."""
        batches = self._batches
        if not batches or len(batches[-1].replies) == MAX_BATCH:
            batches.append(_Batch())
            self._work.set()
        batch = batches[-1]
        batch.keys += keys
        batch.order.append(batch.kinds.setdefault(operation, len(batch.kinds)))
        if ticket:
            batch.tickets.append(ticket)
        reply: Reply = self._loop.create_future()
        batch.replies.append((reply, width))
        return reply

    async def follow_primary(self) -> None:
        with contextlib.suppress(RedisError, OSError):  # Redis itself may be well
            if self._connection and await self._link.superseded():
                self._moved = True

    async def close(self) -> None:
        self._sender.cancel()
        await asyncio.wait([self._sender])
        await self._disconnect()
        await self._link.close()

    async def _send_forever(self) -> None:
        while True:
            while not self._batches:
                self._work.clear()
                await self._work.wait()
            await self._gather(self._batches[0])
            batch = self._batches.popleft()
            try:
                numbers = await self._call_in_time(batch)
            except Exception as error:  # whatever it was, nobody may be left waiting
                self._fail(batch, error)
                await self._disconnect()
                continue
            self._probing = False
            start = 0
            for reply, width in batch.replies:
                if not reply.cancelled():
                    reply.set_result(numbers[start : start + width])
                start += width

    async def _gather(self, batch: _Batch) -> None:
        """While the loop has other work to do, let more join any batch but a lone operation."""
        began = turn_began = time.monotonic()
        while 1 < len(batch.replies) < _WORTH_A_CALL:
            await asyncio.sleep(0)
            now = time.monotonic()
            if now - turn_began < _IDLE_TURN or now - began > _LONGEST_GATHERING:
                return
            turn_began = now

    async def _call_in_time(self, batch: _Batch) -> list[int]:
        timeout = max(self._timeout, _PROBE_TIMEOUT) if self._probing else self._timeout
        started = time.monotonic()
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._tick(_TICKS, timeout / _TICKS)
                numbers = await self._call(batch)
        except TimeoutError:
            raise OSError(f"no answer within {timeout:g}s") from None
        finally:
            if self._ticker:
                self._ticker.cancel()
        self.on_latency(time.monotonic() - started)
        return numbers

    def _tick(self, left: int, length: float) -> None:
        if left:
            self._ticker = self._loop.call_later(length, self._tick, left - 1, length)
        else:
            self._deadline.reschedule(0)

    async def _call(self, batch: _Batch) -> list[int]:
        now = self._clock() if self._clock else ""
        arguments = now, bytes(batch.order), *batch.kinds, "\n".join(batch.tickets)
        script = ("EVALSHA", SHA)
        while True:  # each error that is caught here proves that the script did not run
            if self._moved:
                await self._disconnect()
            if not self._connection:
                self._connection = await self._link.connect()
            command: Any = (*script, len(batch.keys), *batch.keys, *arguments)
            try:
                await self._connection.send_packed_command(hiredis.pack_command(command), False)
                numbers: Any = await self._connection.read_response()
                return cast(list[int], numbers)
            except NoScriptError:
                script = ("EVAL", SCRIPT)
            except MovedError as moved:
                self._link.redirect(moved.host, moved.port)
                self._moved = True
            except (AskError, TryAgainError):  # our keys are split between two nodes for now
                await asyncio.sleep(_MIGRATION_PAUSE)

    async def _disconnect(self) -> None:
        connection, self._connection, self._moved = self._connection, None, False
        if connection:
            await connection.disconnect(nowait=True)

    def _fail(self, batch: _Batch, error: Exception) -> None:
        """Fail those that wait behind the batch too, so that only the first waits out a timeout."""
        self._probing = True
        self._link.try_next()
        cause = f"{type(error).__name__}: {error}" if not isinstance(error, OSError) else str(error)
        self.on_failure(cause, isinstance(error, ResponseError | AuthenticationError))
        failed, self._batches = [batch, *self._batches], deque()
        for each in failed:
            for reply, _ in each.replies:
                if not reply.cancelled():
                    reply.set_exception(StoreUnavailable(cause))
                    reply.exception()  # many have nobody waiting, which asyncio would log

"""One connection to Redis. Commands are pipelined, and each reply goes to a callback."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import hiredis

from policies.model import StoreUnavailable

Command = tuple[Any, ...]
OnLost = Callable[[str], None]


class Refused(StoreUnavailable):
    """Redis answered with an error. The message is its own."""


class Connection(asyncio.Protocol):
    def __init__(self, on_lost: OnLost | None = None) -> None:
        """`on_lost` is told why it ended, if that was after the greeting and not by `close`."""
        self.lost = ""  # why it ended
        self._on_lost = on_lost
        self._in_use = False
        self._reader = hiredis.Reader(replyError=Refused)
        self._waiting: deque[Callable[[Any], None]] = deque()
        self._asked: set[asyncio.Future[Any]] = set()
        self._retired = False
        self._transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send(self, command: Command, on_reply: Callable[[Any], None]) -> None:
        """An error reply arrives as a Refused. If the connection is lost, none arrives."""
        data = hiredis.pack_command(command)
        self._waiting.append(on_reply)
        if not self._transport.is_closing():
            self._transport.write(data)

    def ask(self, command: Command) -> asyncio.Future[Any]:
        """As `send`, for a coroutine. If the connection is lost, the reply is a ConnectionError."""
        future = asyncio.get_running_loop().create_future()
        if self.lost:
            future.set_result(ConnectionError(self.lost))
        else:
            self.send(command, partial(self._resolve, future))
            self._asked.add(future)
        return future

    def _resolve(self, future: asyncio.Future[Any], reply: object) -> None:
        self._asked.discard(future)
        if not future.done():
            future.set_result(reply)
        if self._retired and not self._asked:
            self.close()

    async def greet(self, commands: list[Command]) -> None:
        """Send the commands that must succeed before any other. Raises Refused or OSError."""
        for answer in list(map(self.ask, commands)):
            if isinstance(reply := await answer, Exception):
                raise reply
        if self.lost:
            raise ConnectionError(self.lost)
        self._in_use = True

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while not self.lost and (reply := self._reader.gets()) is not False:
                if self._waiting:
                    self._waiting.popleft()(reply)
                else:  # such as "max number of clients reached"
                    self._end(str(reply))
        except hiredis.ProtocolError:
            self._end("what answers there is not Redis")

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(f"the connection was closed: {exc}" if exc else "Redis closed the connection")

    def retire(self) -> None:
        """Close, once every `ask` has its reply."""
        self._retired = True
        if not self._asked:
            self.close()

    def close(self) -> None:
        self._in_use = False
        self._end("the connection was closed")

    def _end(self, cause: str) -> None:
        if not self.lost:
            self.lost = cause
            self._transport.abort()
            self._waiting.clear()
            for future in list(self._asked):
                self._resolve(future, ConnectionError(cause))
            if self._in_use and self._on_lost:
                self._on_lost(cause)

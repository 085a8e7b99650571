"""One connection to Redis. Commands are pipelined, and each reply goes to a callback."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import hiredis

Command = tuple[Any, ...]


class Refused(Exception):
    """Redis answered with an error. The message is its own."""


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.on_lost: Callable[[str], None] = lambda cause: None
        self._reader = hiredis.Reader(replyError=Refused)
        self._waiting: deque[Callable[[Any], None]] = deque()
        self._transport: asyncio.Transport
        self._lost = ""  # why it ended

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send(self, command: Command, on_reply: Callable[[Any], None]) -> None:
        """An error reply arrives as a Refused. If the connection is lost, none arrives."""
        data = hiredis.pack_command(command)
        self._waiting.append(on_reply)
        if not self._transport.is_closing():
            self._transport.write(data)

    async def greet(self, commands: list[Command]) -> None:
        """Send the commands that must succeed before any other. Raises Refused or OSError."""
        replies: asyncio.Queue[object] = asyncio.Queue()
        self.on_lost = lambda cause: replies.put_nowait(ConnectionError(cause))
        for command in commands:
            self.send(command, replies.put_nowait)
        for _ in commands:
            if not self._lost and isinstance(reply := await replies.get(), Exception):
                raise reply
        if self._lost:
            raise ConnectionError(self._lost)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while not self._lost and (reply := self._reader.gets()) is not False:
                if self._waiting:
                    self._waiting.popleft()(reply)
                else:  # such as "max number of clients reached"
                    self._end(str(reply))
        except hiredis.ProtocolError:
            self._end("what answers there is not Redis")

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(f"the connection was closed: {exc}" if exc else "Redis closed the connection")

    def close(self) -> None:
        self.on_lost = lambda cause: None
        self._end("the connection was closed")

    def _end(self, cause: str) -> None:
        if not self._lost:
            self._lost = cause
            self._transport.abort()
            self._waiting.clear()
            self.on_lost(cause)

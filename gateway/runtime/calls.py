"""Calls from the supervisor to a worker, pickled over a socket pair that only those two hold.

Calls are numbered and run concurrently, so a ping never waits behind a call that waits for Redis.
"""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count
from struct import Struct
from typing import Any, Self

from policies.background import spawn

_HEADER = Struct("<QQ")  # the call's number, and the length of what follows


def _send(writer: asyncio.StreamWriter, number: int, message: object) -> None:
    if writer.is_closing():
        raise ConnectionResetError
    data = pickle.dumps(message)
    writer.write(_HEADER.pack(number, len(data)) + data)


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    """Until the other end is gone."""
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            number, length = _HEADER.unpack(await reader.readexactly(_HEADER.size))
            yield number, await reader.readexactly(length)


class Caller:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        spawn(self._read_answers(reader))

    @classmethod
    async def over(cls, channel: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=channel))

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises what the method raised, or ConnectionError if the worker is gone."""
        number = next(self._numbers)
        _send(self._writer, number, (method, arguments))
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            failed, answer = pickle.loads(await self._waiting[number])
        finally:
            del self._waiting[number]
        if failed:
            raise answer
        return answer

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        async for number, data in _messages(reader):
            if (answer := self._waiting.get(number)) and not answer.done():
                answer.set_result(data)
        self.close()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(ConnectionResetError())

    def close(self) -> None:
        self._writer.close()


async def answer_calls(channel: socket.socket, call: Callable[..., Awaitable[object]]) -> None:
    """Returns when the caller is gone."""
    reader, writer = await asyncio.open_unix_connection(sock=channel)

    async def answer(number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            outcome = False, await call(method, *arguments)
        except Exception as error:
            outcome = True, error
        with contextlib.suppress(ConnectionError):
            _send(writer, number, outcome)

    async for number, data in _messages(reader):
        spawn(answer(number, *pickle.loads(data)))
    writer.close()

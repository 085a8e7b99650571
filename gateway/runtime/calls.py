"""Calls from the supervisor to a worker, pickled over a socket pair that only those two hold."""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Self


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    if writer.is_closing():
        raise ConnectionResetError
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(8) + data)


async def _receive(reader: asyncio.StreamReader) -> Any:
    try:
        return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))
    except asyncio.IncompleteReadError:
        raise ConnectionResetError from None


class Caller:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._one_at_a_time = asyncio.Lock()

    @classmethod
    async def over(cls, channel: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=channel))

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises what the method raised, or ConnectionError if the worker is gone."""
        # Shielded: a call given up halfway would leave its answer for the next.
        failed, answer = await asyncio.shield(self._exchange(method, arguments))
        if failed:
            raise answer
        return answer

    async def _exchange(self, method: str, arguments: tuple[object, ...]) -> Any:
        async with self._one_at_a_time:
            try:
                _send(self._writer, (method, arguments))
                return await _receive(self._reader)
            except ConnectionError as error:
                self._writer.close()
                return True, error

    def close(self) -> None:
        self._writer.close()


async def answer_calls(channel: socket.socket, call: Callable[..., Awaitable[object]]) -> None:
    """Returns when the caller is gone."""
    reader, writer = await asyncio.open_unix_connection(sock=channel)
    try:
        while True:
            method, arguments = await _receive(reader)
            try:
                outcome = False, await call(method, *arguments)
            except Exception as error:
                outcome = True, error
            _send(writer, outcome)
    except ConnectionError:
        writer.close()

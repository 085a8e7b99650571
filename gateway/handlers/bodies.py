"""Reads a request's body into memory, for limits and routes that must see it first."""

import asyncio
from collections.abc import Callable

from gateway.downstream.connection import ClientConnection
from gateway.http.body import Body
from gateway.http.errors import BODY_TOO_LARGE, ClientError, ErrorReply
from gateway.http.request import RequestInfo
from policies.model import SECOND

MAX_HELD = 256 * 1024 * 1024
# Any connection may buffer this much, so such a body needs no share of the bound.
_SMALL = 64 * 1024

_COMPRESSED = ClientError("the gateway must read this body, so send it uncompressed", 415).reply
_LATE = ClientError("the body took too long to arrive; send it without pausing", 408).reply
_NO_ROOM = ErrorReply(
    503, "overloaded", "too many large bodies are arriving; retry shortly", SECOND
)


class BodyMemory:
    """The bodies that one process holds."""

    def __init__(self, bound: int = MAX_HELD) -> None:
        self._bound = bound
        self._sizes: dict[BodyReader, int] = {}
        self._total = 0

    def resize(self, reader: "BodyReader", size: int) -> None:
        """When it is full, the largest that is still arriving gives way."""
        self._total += size - self._sizes.pop(reader, 0)
        if size:
            self._sizes[reader] = size
        while size and self._total > self._bound:
            largest = max(
                (each for each in self._sizes if each.reading), key=self._sizes.__getitem__
            )
            self.resize(largest, 0)
            largest.stop(_NO_ROOM)


MEMORY = BodyMemory()


class BodyReader:
    """Gives `then` the whole body, or one that says why it could not be read."""

    __slots__ = ("_client", "_max_size", "_pieces", "_request", "_size", "_then", "_timer")

    def __init__(
        self,
        client: ClientConnection,
        request: RequestInfo,
        max_size: int,
        then: Callable[[Body], None],
    ) -> None:
        self._client = client
        self._request = request
        self._max_size = max_size
        self._then: Callable[[Body], None] | None = then
        self._pieces: list[bytes] = []
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def reading(self) -> bool:
        return self._then is not None

    def start(self, timeout: float) -> None:
        codings = self._request.headers.getall("Content-Encoding", ())
        if codings and any(each.strip().lower() not in ("", "identity") for each in codings):
            self.stop(_COMPRESSED)
        elif (self._request.body_length or 0) > self._max_size:
            self.stop(BODY_TOO_LARGE)
        else:
            self.read()
            if self._then:
                self._timer = asyncio.get_running_loop().call_later(timeout, self.stop, _LATE)

    def read(self) -> None:
        """Take what has arrived."""
        if not self._then:
            return
        try:
            data, done = self._client.take_body()
        except ClientError as error:
            self.stop(error.reply)
            return
        self._pieces.append(data)
        self._size += len(data)
        if self._size > _SMALL:
            MEMORY.resize(self, self._size)
        if self._size > self._max_size:
            self.stop(BODY_TOO_LARGE)
        elif done:
            self._pieces = [b"".join(self._pieces)]
            self.stop(None)
        elif self._client.disconnected:
            self.stop(_LATE)

    def stop(self, error: ErrorReply | None) -> None:
        then, self._then = self._then, None
        if self._timer:
            self._timer.cancel()
        if then:
            then(Body(b"" if error else self._pieces[0], self._request.headers, error))

    def take(self) -> bytes:
        """What was read, to be forwarded. Under a shadow limit, more may follow."""
        data, self._pieces = b"".join(self._pieces), []
        return data

    def release(self) -> None:
        self._then, self._pieces = None, []
        if self._timer:
            self._timer.cancel()
        if self._size > _SMALL:
            MEMORY.resize(self, 0)

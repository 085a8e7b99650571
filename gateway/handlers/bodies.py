"""Reads a request's body into memory, for limits and routes that must see it first."""

import asyncio
from collections import Counter
from collections.abc import Callable

from gateway.addresses import Address
from gateway.downstream.connection import ClientConnection
from gateway.http.body import Body
from gateway.http.errors import BODY_TOO_LARGE, ClientError, ErrorReply
from gateway.http.request import RequestInfo
from policies.model import SECOND

MAX_HELD = 256 * 1024 * 1024
# A body that has gone to the upstream cannot give way, so no address may fill the bound.
_ONE_ADDRESS_SHARE = 0.75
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
        self._by_address: Counter[str] = Counter()
        self._total = 0

    def resize(self, reader: "BodyReader", size: int) -> None:
        """When it is full, the address that holds most gives way."""
        growth = size - self._sizes.pop(reader, 0)
        self._total += growth
        self._by_address[reader.address] += growth
        if size:
            self._sizes[reader] = size
        elif not self._by_address[reader.address]:
            del self._by_address[reader.address]
        while reader in self._sizes:
            if self._by_address[reader.address] > self._bound * _ONE_ADDRESS_SHARE:
                rivals = [e for e in self._sizes if e.address == reader.address and e.reading]
            elif self._total > self._bound:
                rivals = [each for each in self._sizes if not each.forwarded]
            else:
                return
            loser = max(rivals, key=self._claim)
            self.resize(loser, 0)
            loser.give_way()

    def _claim(self, reader: "BodyReader") -> tuple[int, bool, int]:
        """Of one address's bodies, those still arriving go first, and of those the largest."""
        return self._by_address[reader.address], reader.reading, self._sizes[reader]


MEMORY = BodyMemory()


class BodyReader:
    """Gives `then` the whole body, or one that says why it could not be read."""

    def __init__(
        self,
        client: ClientConnection,
        request: RequestInfo,
        address: Address,
        max_size: int,
        then: Callable[[Body], None],
    ) -> None:
        self.address = address.subject
        self.forwarded = False
        self._client = client
        self._request = request
        self._max_size = max_size
        self._then: Callable[[Body], None] | None = then
        self._data = b""  # once it has stopped
        # Not a list of pieces, which for tiny ones takes many times their size.
        self._earlier: bytearray | None = None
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
        if done and not self._size:
            self._data = data
        elif self._earlier is None:
            self._earlier = bytearray(data)
        else:
            self._earlier += data
        self._size += len(data)
        if self._size > _SMALL:
            MEMORY.resize(self, self._size)
        if self._size > self._max_size:
            self.stop(BODY_TOO_LARGE)
        elif done:
            self.stop(None)
        elif self._client.disconnected:
            self.stop(_LATE)

    def stop(self, error: ErrorReply | None) -> None:
        then, self._then = self._then, None
        if self._timer:
            self._timer.cancel()
        if self._earlier:
            self._data, self._earlier = bytes(self._earlier), None
        if then:
            then(Body(b"" if error else self._data, self._request.headers, error))

    def give_way(self) -> None:
        if self._then:
            self.stop(_NO_ROOM)
        else:  # it is whole, and waits for a limit or in a queue
            self._client.shed(_NO_ROOM)

    def take(self) -> bytes:
        """What was read, to be forwarded. Under a shadow limit, more may follow."""
        data, self._data, self.forwarded = self._data, b"", True
        return data

    def release(self) -> None:
        self._then, self._data, self._earlier = None, b"", None
        if self._timer:
            self._timer.cancel()
        if self._size > _SMALL:
            MEMORY.resize(self, 0)

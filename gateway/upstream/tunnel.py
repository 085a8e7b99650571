"""After a WebSocket's handshake, two connections become one pipe of bytes."""

import asyncio
import socket
from typing import cast


class _End(asyncio.Protocol):
    """Stands in for a connection's own protocol, which still hears of the close."""

    def __init__(
        self, transport: asyncio.Transport, other: asyncio.Transport, done: asyncio.Event
    ) -> None:
        self._original = cast(asyncio.Protocol, transport.get_protocol())
        self._other = other
        self._done = done
        transport.set_protocol(self)
        # A tunnel has no deadline, so only this finds a peer that vanished.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._original.pause_writing()  # which watches for a peer that never reads
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._original.resume_writing()
        if not self._other.is_closing():
            self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._done.set()
        self._original.connection_lost(exc)


async def tunnel(client: asyncio.Transport, upstream: asyncio.Transport) -> None:
    """Returns when either has closed. The other may still have bytes to deliver."""
    done = asyncio.Event()
    for transport, other in (client, upstream), (upstream, client):
        _End(transport, other, done)
        transport.resume_reading()
    await done.wait()

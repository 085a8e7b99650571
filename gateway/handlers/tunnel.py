"""After a WebSocket's handshake, two connections become one pipe of bytes."""

import asyncio
import socket

from gateway.downstream.connection import ClientConnection
from gateway.upstream.connection import UpstreamConnection


class _End(asyncio.Protocol):
    """Stands in for a connection's own protocol, which still hears of stalls and of the close."""

    def __init__(self, original: asyncio.Protocol, other: asyncio.Transport) -> None:
        self._original = original
        self._other = other

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._original.pause_writing()
        if not self._other.is_closing():
            self._other.pause_reading()

    def resume_writing(self) -> None:
        self._original.resume_writing()
        if not self._other.is_closing():
            self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._original.connection_lost(exc)


def open_tunnel(client: ClientConnection, upstream: UpstreamConnection) -> bool:
    """False if either is closing already."""
    upstream.uploading = True  # a tunnel may be silent, but may not stop reading
    upstream.write(client.take_over())
    near, far = client.transport, upstream.transport
    if not (near and far) or near.is_closing() or far.is_closing() or client.server.draining:
        return False
    for original, transport, other in (client, near, far), (upstream, far, near):
        transport.set_protocol(_End(original, other))
        # With no deadline, only this finds a peer that has vanished.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        transport.resume_reading()
    return True

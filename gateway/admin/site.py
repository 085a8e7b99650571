"""The admin listener's connections. It shares descriptors, and maybe the loop, with the proxy.

A connection may begin with a PROXY header. A balancer such as AWS's NLB sends one with its health
checks too, while a kubelet or a browser sends none. The header is dropped.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.addresses import ADDRESSES, LOOPBACK
from gateway.downstream import proxy_protocol
from policies.background import spawn

# Fits in the descriptors that net/watchdog.py reserves for other uses than clients.
MAX_CONNECTIONS = 48

# The loop reads a socket up to 32 times in a turn, and aiohttp parses all that it is given.
_READ_SIZE = 2048
_PAUSE_ON_ERROR = 0.1

Connections = dict[asyncio.BaseTransport, str]  # each with its address; the longest unused first


class AdminSite:
    """In place of aiohttp's SockSite. It accepts until the process ends, so through a drain."""

    def __init__(self) -> None:
        self._open: Connections = {}
        self._busy: set[object] = set()

    @web.middleware
    async def note_use(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A middleware, which keeps a connection from being closed during its request."""
        transport = request.transport
        self._busy.add(transport)
        try:
            return await handler(request)
        finally:
            self._busy.discard(transport)
            if transport and transport in self._open:
                self._open[transport] = self._open.pop(transport)

    def start(self, runner: web.BaseRunner, listener: socket.socket) -> None:
        assert runner.server
        listener.setblocking(False)
        spawn(self._accept(runner.server, listener))

    async def _accept(self, http: Callable[[], asyncio.Protocol], listener: socket.socket) -> None:
        """One at a time, so that a burst never takes more descriptors than the bound."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, source = await loop.sock_accept(listener)
                peer = (ADDRESSES[source[0]] if isinstance(source, tuple) else None) or LOOPBACK
                if len(self._open) < MAX_CONNECTIONS or self._close_an_idle_one():
                    connection = partial(_Connection, http(), self._open, peer.subject)
                    await loop.connect_accepted_socket(connection, client)
                else:
                    client.close()
                    await asyncio.sleep(0)
            except ConnectionError:
                continue
            except OSError:  # out of descriptors; asking again at once would spin
                await asyncio.sleep(_PAUSE_ON_ERROR)

    def _close_an_idle_one(self) -> bool:
        """Closes the longest idle connection of the address that has the most open."""
        held = Counter(self._open.values())
        idle = [each for each in self._open if each not in self._busy]
        if idle:
            loser = max(idle, key=lambda each: held[self._open[each]])
            del self._open[loser]
            cast(asyncio.Transport, loser).abort()
        return bool(idle)


class _Connection(asyncio.BufferedProtocol):
    """Drops a PROXY header, of 64 KiB at most, and passes the rest to `http`."""

    def __init__(self, http: asyncio.Protocol, connections: Connections, address: str) -> None:
        self._http = http
        self._connections = connections
        self._address = address
        self._buffer = bytearray(_READ_SIZE)
        self._start: bytes | None = b""  # until the header has passed, or is known to be absent

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._connections[transport] = self._address
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.pop(self._transport, None)
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._buffer[:nbytes])
        if self._start is not None:
            self._start += data
            if (length := _header_length(self._start)) > len(self._start):
                return
            data, self._start = self._start[length:], None
        if data:
            self._http.data_received(data)


def _header_length(received: bytes) -> int:
    """0 if there is none, and more than has been received if it is unfinished."""
    length = 0
    try:
        while length <= len(received) and (more := proxy_protocol.bytes_missing(received[:length])):
            length += more
    except proxy_protocol.BadHeader:
        return 0
    return length

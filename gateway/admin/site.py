"""The admin listener's socket, on which a connection may begin with a PROXY header.

A balancer such as AWS's NLB sends one with its health checks too, while a kubelet or a browser
sends none. The header is dropped: nothing here depends on the caller's address.
"""

import asyncio
import socket
from typing import cast

from aiohttp import web

from gateway.downstream import proxy_protocol


class AdminSite:
    """In place of aiohttp's SockSite. It accepts until the process ends, so through a drain."""

    def __init__(self, runner: web.BaseRunner, listener: socket.socket) -> None:
        assert runner.server
        self._new_http = runner.server
        self._listener = listener

    async def start(self) -> None:
        await asyncio.get_running_loop().create_server(
            lambda: _OptionalHeader(self._new_http()), sock=self._listener
        )


class _OptionalHeader(asyncio.Protocol):
    """Stands before `http` until the header, of 64 KiB at most, has passed or is known absent."""

    def __init__(self, http: asyncio.Protocol) -> None:
        self._http = http
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += data
        length = _header_length(self._received)
        if length <= len(self._received):
            self._transport.set_protocol(self._http)
            if rest := self._received[length:]:
                self._http.data_received(rest)


def _header_length(received: bytes) -> int:
    """0 if there is none, and more than has been received if it is unfinished."""
    length = 0
    try:
        while length <= len(received) and (more := proxy_protocol.bytes_missing(received[:length])):
            length += more
    except proxy_protocol.BadHeader:
        return 0
    return length

"""What the server assumes of uvloop."""

import asyncio
import os
import socket

import uvloop


def test_an_accepted_socket_sends_small_writes_at_once_and_does_not_block():
    async def adopt(accepted):
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, accepted)
        no_delay = accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        blocks = os.get_blocking(accepted.fileno())
        transport.close()
        return no_delay and not blocks

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        assert uvloop.run(adopt(listener.accept()[0]))

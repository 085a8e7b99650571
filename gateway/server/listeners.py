"""Accepts connections: within the cap, then the PROXY header, then TLS."""

import asyncio
import contextlib
import socket
import ssl
from typing import Any

import structlog

from gateway.engine.addresses import ADDRESSES, LOOPBACK, Address
from gateway.server import proxy_protocol
from gateway.server.answers import NO_DESCRIPTORS, parting_words
from gateway.server.connection import ClientConnection, HttpServer

# New clients may not take the last descriptors: those already here need them for upstreams.
_CLIENTS_SHARE = 0.75
_ACCEPTS_A_TURN = 64
_PAUSE_ON_ERROR = 0.1
# uvloop drops what is unsent when this passes, so the connection keeps its own watch instead.
_TLS_GOODBYE = 3600.0


log = structlog.get_logger()


class Listeners:
    def __init__(self, server: HttpServer, sockets: list[tuple[socket.socket, bool]]) -> None:
        self.tls: ssl.SSLContext | None = None
        self.turned_away = 0
        self._server = server
        self._sockets = sockets
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._warned = False

    def start(self) -> None:
        for listener, secure in self._sockets:
            self._loop.add_reader(listener.fileno(), self._accept, listener, secure)

    async def stop(self) -> None:
        sockets, self._sockets = self._sockets, []
        for listener, secure in sockets:
            self._loop.remove_reader(listener.fileno())
            while self._accept(listener, secure):  # closing would reset those that wait
                pass
            listener.close()
        if self._opening:
            await asyncio.wait(self._opening, timeout=1)

    def _accept(self, listener: socket.socket, secure: bool) -> bool:
        """Whether more may be waiting."""
        watchdog = self._server.watchdog
        for _ in range(_ACCEPTS_A_TURN):
            try:
                client, source = listener.accept()
            except BlockingIOError:
                return False
            except ConnectionError:
                continue
            except OSError:  # out of descriptors after all; asking again at once would spin
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(_PAUSE_ON_ERROR, self.start)
                return False
            client.setblocking(False)
            if not watchdog.has_room(_CLIENTS_SHARE):
                self._turn_away(client, secure)
                continue
            peer = (ADDRESSES[source[0]] if isinstance(source, tuple) else None) or LOOPBACK
            watchdog.opening += 1
            task = self._loop.create_task(self._open(client, peer, secure))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
        return True

    def _turn_away(self, client: socket.socket, secure: bool) -> None:
        if not self.turned_away:
            log.warning("connections_turned_away", fix="raise the descriptor limit (ulimit -n)")
        self.turned_away += 1
        with client, contextlib.suppress(OSError):
            if not secure:
                client.send(parting_words(NO_DESCRIPTORS))
                client.recv(65536)  # unread data would turn the close into a reset

    async def _open(self, client: socket.socket, peer: Address, secure: bool) -> None:
        server, settings = self._server, self._server.settings
        options: dict[str, Any] = {}
        if secure:
            options = {
                "ssl": self.tls,
                "ssl_handshake_timeout": settings.header_timeout,
                "ssl_shutdown_timeout": _TLS_GOODBYE,
            }
        try:
            if settings.proxy_protocol and peer in server.trusted:
                async with asyncio.timeout(settings.header_timeout):
                    peer = await proxy_protocol.read(client) or peer
            connection = ClientConnection(server, client.fileno(), peer, secure)
            await self._loop.connect_accepted_socket(lambda: connection, client, **options)
        except proxy_protocol.BadHeader as error:
            client.close()
            if not self._warned:
                log.warning("proxy_protocol_refused", peer=peer.text, cause=str(error))
            self._warned = True
        except OSError:
            client.close()
        finally:
            server.watchdog.opening -= 1

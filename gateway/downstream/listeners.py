"""Accepts connections: within the cap, then the PROXY header, then TLS."""

import asyncio
import contextlib
import socket
import ssl
import sys
from functools import partial
from typing import Any

import structlog

from gateway.addresses import ADDRESSES, LOOPBACK
from gateway.downstream import proxy_protocol
from gateway.downstream.connection import ClientConnection, HttpServer
from gateway.downstream.eviction import Evictor
from gateway.downstream.sockets import ListeningSocket, Role, Sockets, endpoint_of
from gateway.http.errors import NO_DESCRIPTORS

_ACCEPTS_A_TURN = 64
_PAUSE_ON_ERROR = 0.1
# uvloop drops what is unsent when this passes, so the connection keeps its own watch instead.
_TLS_SHUTDOWN = 3600.0


log = structlog.get_logger()


class Listeners:
    def __init__(self, server: HttpServer, sockets: Sockets) -> None:
        self.tls: ssl.SSLContext | None = None
        self.turned_away = 0
        ports = (endpoint_of(listener).port for listener, role in sockets if role is Role.TLS)
        self.tls_port = next(filter(None, ports), 443)
        # Calls to [decide] have another service, under the same cap and in the same drain.
        self.deciding = HttpServer(server.watchdog)
        self.deciding.clients = server.clients
        self._server = server
        self._sockets: Sockets = [(ListeningSocket(each), role) for each, role in sockets]
        self._loop = asyncio.get_running_loop()
        self._evictor = Evictor(server.clients)
        self._warned = False
        sys.unraisablehook = _report_unraisable

    def start(self) -> None:
        for listener, role in self._sockets:
            self._loop.add_reader(listener.fileno(), self._accept, listener, role)

    def stop(self) -> None:
        sockets, self._sockets = self._sockets, []
        self.deciding.draining = True
        for listener, role in sockets:
            self._loop.remove_reader(listener.fileno())
            while self._accept(listener, role):  # closing would reset those that wait
                pass
            listener.close()

    def _accept(self, listener: socket.socket, role: Role) -> bool:
        """Whether more may be waiting."""
        server, secure = self.deciding if role is Role.DECIDE else self._server, role is Role.TLS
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
            peer = (ADDRESSES[source[0]] if isinstance(source, tuple) else None) or LOOPBACK
            if not server.watchdog.has_room_for_client():
                trusted = peer in server.settings.trusted_proxies
                if not self._evictor.make_room(peer, trusted):
                    self._turn_away(client, server, secure)
                    continue
            connection = ClientConnection(server, client.fileno(), peer, secure)
            opening = self._loop.create_task(self._open(client, connection))
            connection.stop_opening = partial(_stop_opening, opening, client, connection)
        return True

    def _turn_away(self, client: socket.socket, server: HttpServer, secure: bool) -> None:
        if not self.turned_away:
            log.warning("connections_turned_away", fix="raise the descriptor limit (ulimit -n)")
        self.turned_away += 1
        reply = server.service.reject(NO_DESCRIPTORS)  # which counts it, sent or not
        with client, contextlib.suppress(OSError):
            if not secure:
                client.setblocking(False)
                client.send(reply)
                client.recv(65536)  # unread data would turn the close into a reset

    async def _open(self, client: socket.socket, connection: ClientConnection) -> None:
        """Within the connection's own deadline."""
        settings = self._server.settings
        options: dict[str, Any] = {}
        if connection.secure:
            options = {
                "ssl": self.tls,
                "ssl_handshake_timeout": settings.header_timeout,
                "ssl_shutdown_timeout": _TLS_SHUTDOWN,
            }
        try:
            if settings.proxy_protocol and connection.trusted and connection.server is self._server:
                connection.set_peer(await proxy_protocol.read(client) or connection.peer)
            await self._loop.connect_accepted_socket(lambda: connection, client, **options)
        except proxy_protocol.BadHeader as error:
            if not self._warned:
                log.warning("proxy_protocol_refused", peer=connection.peer.text, cause=str(error))
            self._warned = True
            _give_up(client, connection)
        except OSError:
            _give_up(client, connection)


def _report_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """`ssl` refuses a server name that is not ASCII, and would print a traceback for each."""
    if failure.exc_type is not UnicodeDecodeError:
        sys.__unraisablehook__(failure)


def _stop_opening(
    opening: asyncio.Task[None], client: socket.socket, connection: ClientConnection
) -> None:
    opening.cancel()
    opening.add_done_callback(lambda _: _give_up(client, connection))


def _give_up(client: socket.socket, connection: ClientConnection) -> None:
    if not connection.transport:
        client.close()
        connection.connection_lost(None)

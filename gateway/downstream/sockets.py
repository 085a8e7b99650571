"""Binds the listening sockets, or says in one line why not."""

import contextlib
import enum
import errno
import os
import socket
import stat
from collections.abc import Sequence

from gateway.config.endpoints import Endpoint

_BACKLOG = 4096


class ListenError(Exception):
    pass


class Role(enum.Enum):
    PLAIN = enum.auto()
    TLS = enum.auto()
    DECIDE = enum.auto()


Sockets = list[tuple[socket.socket, Role]]


def bind(
    endpoints: list[Endpoint], workers: int = 1, deciding: Sequence[Endpoint] = ()
) -> list[Sockets]:
    """For each worker, its sockets. `deciding` are the endpoints of [decide]."""
    shares: list[Sockets] = [[] for _ in range(workers)]
    roles = [(endpoint, Role.TLS if endpoint.tls else Role.PLAIN) for endpoint in endpoints]
    roles += [(endpoint, Role.DECIDE) for endpoint in deciding]
    for endpoint, role in roles:
        try:
            if endpoint.path:
                groups = [[_bind_unix(endpoint.path)] * workers]
            else:
                # "[::]" takes IPv4 too, unless another endpoint asks for that by itself.
                alone = sum(other.port == endpoint.port for other, _ in roles) == 1
                groups = _bind_tcp(endpoint, workers, dual=alone and endpoint.host == "::")
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (while")[0].lower()
            hint = "; stop what is there, or choose another" * (error.errno == errno.EADDRINUSE)
            raise ListenError(f"cannot listen on {endpoint}: {reason}{hint}") from None
        for group in groups:
            for share, listener in zip(shares, group, strict=True):
                listener.setblocking(False)
                share.append((listener, role))
    return shares


def _bind_tcp(endpoint: Endpoint, workers: int, dual: bool) -> list[list[socket.socket]]:
    found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    addresses = {address: family for family, _, _, _, address in found}
    groups = []
    for address, family in addresses.items():
        try:
            first = socket.create_server(
                address, family=family, backlog=_BACKLOG, dualstack_ipv6=dual
            )
        except OSError as error:
            # "localhost" often names ::1 on a machine that has no IPv6.
            absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
            if absent and family == socket.AF_INET6 and socket.AF_INET in addresses.values():
                continue
            raise
        if workers == 1:
            groups.append([first])
            continue
        # A socket for each lets the kernel spread connections evenly. Binding alone first has
        # proved that we are not about to share the port with another gateway.
        with first:
            address = first.getsockname()
        groups.append(
            [
                socket.create_server(
                    address, family=family, backlog=_BACKLOG, dualstack_ipv6=dual, reuse_port=True
                )
                for _ in range(workers)
            ]
        )
    return groups


def _bind_unix(path: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        is_socket = stat.S_ISSOCK(os.stat(path).st_mode)
        probe.setblocking(False)
        if is_socket and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)  # left by a process that is gone
    return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)


def endpoint_of(listener: socket.socket, role: Role = Role.PLAIN) -> Endpoint:
    address, tls = listener.getsockname(), role is Role.TLS
    if isinstance(address, str):
        return Endpoint(path=address, tls=tls)
    return Endpoint(address[0], address[1], tls=tls)


class ListeningSocket(socket.socket):
    """Gives its family and type as numbers, since `accept` reads both, and enums are slow."""

    __slots__ = ()
    family, type = socket.SocketType.family, socket.SocketType.type  # type: ignore[assignment]

    def __init__(self, plain: socket.socket) -> None:
        """Takes its descriptor."""
        super().__init__(fileno=plain.detach())
        self.setblocking(False)

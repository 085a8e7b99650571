"""Finds the one Redis that holds our keys, and connects to it."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from ssl import SSLCertVerificationError, SSLContext
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio.connection import SSLConnection, parse_url
from redis.asyncio.sentinel import Sentinel

from policies.stores.redis.connection import Command, Connection, OnLost

Node = tuple[str, int]

_SCHEMES = "redis://, rediss://, unix://, redis+cluster:// or redis+sentinel://"
_QUERY = {
    "db",
    "username",
    "password",
    "sentinel_username",
    "sentinel_password",
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_cert_reqs",
    "ssl_check_hostname",
}
# Short, so that one dead Sentinel does not keep us from the next.
_SENTINEL_TIMEOUT = 0.5


@dataclass(frozen=True)
class Location:
    """A store URL, parsed."""

    nodes: list[Node]  # empty for a Unix socket
    service: str  # with Sentinel, the name of the primary
    options: dict[str, Any] = field(repr=False)  # for redis-py; these hold the password


def parse_location(url: str) -> Location:
    scheme, _, rest = url.strip().partition("://")
    scheme, _, topology = scheme.lower().partition("+")
    if scheme not in ("redis", "rediss", "unix") or topology not in ("", "cluster", "sentinel"):
        raise ValueError(f"begin with {_SCHEMES}")
    unreadable = "write redis://[USER:PASSWORD@]HOST:PORT/DB, percent-encoding the password"
    try:
        authority = re.split("[/?#]", rest)[0]  # urlsplit will not take a list of IPv6 hosts
        credentials, at, hosts = authority.rpartition("@")
        parts = urlsplit(f"//host{rest.removeprefix(authority)}")
        service, path = "", parts.path
        if topology == "sentinel":
            service, _, database = path.strip("/").partition("/")
            path = f"/{database}"
        options = dict(parse_url(f"{scheme}://{credentials}{at}{path}?{parts.query}"))
        listed = [] if scheme == "unix" else [urlsplit(f"//{host}") for host in hosts.split(",")]
        port = 26379 if topology == "sentinel" else 6379
        nodes = [(node.hostname or "", node.port or port) for node in listed]
    except ValueError:  # whose text may quote the password
        raise ValueError(unreadable) from None
    if scheme == "unix":
        if "path" not in options or hosts:
            raise ValueError("write the socket's whole path, as in unix:///run/redis.sock")
    elif not all(host for host, _ in nodes) or not (path.strip("/") or "0").isdecimal():
        raise ValueError(unreadable)
    if len(nodes) > 1 and not topology:
        raise ValueError("several hosts need redis+cluster:// or redis+sentinel://")
    if topology == "sentinel" and not service:
        raise ValueError("name the service, as in redis+sentinel://host:26379/mymaster")
    if options.keys() - _QUERY - {"path", "connection_class"}:
        raise ValueError(f"the query may set only {', '.join(sorted(_QUERY))}")
    if scheme != "rediss" and any(option.startswith("ssl_") for option in options):
        raise ValueError("the ssl_ options need rediss://")
    return Location(nodes, service, options)


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


class Link:
    def __init__(self, location: Location) -> None:
        self._options = options = location.options
        self._tls = options.get("connection_class") is SSLConnection
        self._tls_options = {name: options[name] for name in options if name.startswith("ssl_")}
        self._service = location.service
        self._nodes = list(location.nodes)
        self._hosts = [host for host, _ in location.nodes]
        self._refused_names: set[tuple[Node, str]] = set()  # so the next attempt tries others first
        self._sentinel: Any = None
        if location.service:
            sentinel_options = {
                "username": options.get("sentinel_username"),
                "password": options.get("sentinel_password"),
                "ssl": self._tls,
                "socket_timeout": _SENTINEL_TIMEOUT,
                "socket_connect_timeout": _SENTINEL_TIMEOUT,
                "retry": None,
                **self._tls_options,
            }
            self._sentinel = Sentinel(self._nodes, sentinel_kwargs=sentinel_options)
        self._node: Node | None = None
        self._context: SSLContext | None = None

    async def connect(self, on_lost: OnLost | None = None) -> Connection:
        """One attempt, with no timeout of its own."""
        loop, protocol = asyncio.get_running_loop(), partial(Connection, on_lost)
        if self._sentinel:
            self._node = await self._sentinel.discover_master(self._service)
        elif self._nodes:
            self._node = self._nodes[0]
        if not self._node:
            _, connection = await loop.create_unix_connection(protocol, self._options["path"])
        elif self._tls:
            connection = await self._connect_securely(protocol, self._node)
        else:
            _, connection = await loop.create_connection(protocol, *self._node)
        try:
            await connection.greet(self._greeting())
        except BaseException:
            connection.close()
            raise
        return connection

    async def _connect_securely(self, protocol: Callable[[], Connection], node: Node) -> Connection:
        """A cluster or Sentinel may name a node by an IP address that its certificate lacks.

        Such a node may instead show a certificate for one of the URL's hosts.
        """
        context = self._context
        if not context:
            load = SSLConnection(**self._tls_options).ssl_context.get
            self._context = context = await asyncio.to_thread(load)
        host = node[0]
        names = [*self._hosts, host] if _is_address(host) and host not in self._hosts else [host]
        *others, last = sorted(names, key=lambda name: (node, name) in self._refused_names)
        connect = asyncio.get_running_loop().create_connection
        for name in others:
            try:
                return (await connect(protocol, *node, ssl=context, server_hostname=name))[1]
            except SSLCertVerificationError:
                self._refused_names.add((node, name))
        return (await connect(protocol, *node, ssl=context, server_hostname=last))[1]

    def _greeting(self) -> list[Command]:
        username, password, database = map(self._options.get, ("username", "password", "db"))
        commands: list[Command] = []
        if username or password:
            commands.append(("AUTH", *([username] if username else []), password or ""))
        return [*commands, ("SELECT", database)] if database else commands

    def redirect(self, address: str) -> None:
        """A cluster says that our slot lives at HOST:PORT. An empty host means the same one."""
        host, _, port = address.rpartition(":")
        node = (host or self._nodes[0][0], int(port))
        self._nodes = [node, *(other for other in self._nodes if other != node)]

    def try_next(self) -> None:
        """After a failure. Any node of a cluster can say where our slot went."""
        self._context = None  # the certificates may have been renewed
        self._nodes = self._nodes[1:] + self._nodes[:1]

    async def superseded(self) -> bool:
        """Whether Sentinel has promoted another. The old primary takes writes for a while yet."""
        if not self._sentinel:
            return False
        return bool(await self._sentinel.discover_master(self._service) != self._node)

    async def close(self) -> None:
        for client in self._sentinel.sentinels if self._sentinel else ():
            await client.aclose()

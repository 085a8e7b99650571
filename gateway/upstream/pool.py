"""An upstream's servers and the connections kept open to them."""

import asyncio
import socket
import ssl
from math import inf
from time import monotonic

import structlog

from gateway.config.schema import Upstream
from gateway.config.values import Endpoint
from gateway.server.answers import NO_DESCRIPTORS
from gateway.server.request import Failure
from gateway.upstream.connection import TIMED_OUT, UNAVAILABLE, UpstreamConnection
from gateway.watchdog import Watchdog

# Under the five seconds of Node, uvicorn and Apache: a POST that meets a closing connection fails.
_IDLE_TIMEOUT = 4.0
# Exchanges that fail in a row before a server is taken out. One failed connect is enough.
_STRIKES = 3


log = structlog.get_logger()


class Member:
    """One server of an upstream."""

    def __init__(self, upstream: str, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.open = 0
        self.strikes = 0
        self.healthy = True
        self.addresses: list[str] = []
        # A dict, to take the newest and to drop any at once. The oldest are left to expire.
        self.idle: dict[UpstreamConnection, None] = {}
        self._upstream = upstream

    def forget(self, connection: UpstreamConnection) -> None:
        self.idle.pop(connection, None)

    def close_idle(self) -> None:
        for connection in list(self.idle):
            connection.close()

    def mark(self, healthy: bool, cause: str = "") -> None:
        if healthy and not self.healthy:
            log.info("upstream_recovered", upstream=self._upstream, url=self.endpoint.url)
        elif self.healthy and not healthy:
            log.error("upstream_down", upstream=self._upstream, url=self.endpoint.url, cause=cause)
        self.healthy, self.strikes = healthy, 0

    def strike(self, cause: str) -> None:
        self.strikes += 1
        if self.strikes >= _STRIKES:
            self.mark(False, cause)

    async def resolve(self) -> None:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.endpoint.host, None, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        if set(addresses) != set(self.addresses):
            self.addresses = addresses
            self.close_idle()


class Pool:
    def __init__(self, name: str, settings: Upstream, watchdog: Watchdog) -> None:
        self.settings = settings
        self.tls: ssl.SSLContext | None = None
        self.members = [Member(name, endpoint) for endpoint in settings.url]
        self._only = self.members[0] if len(self.members) == 1 else None
        self._watchdog = watchdog
        self._turn = 0
        self._retired = False

    def choose(self, avoid: list[Member] | None = None) -> Member:
        """The healthy one with fewest open requests. If none is healthy, any may be by now."""
        if self._only:
            return self._only
        self._turn = turn = (self._turn + 1) % len(self.members)
        return min(
            self.members[turn:] + self.members[:turn],
            key=lambda member: (bool(avoid and member in avoid), not member.healthy, member.open),
        )

    def take_idle(self, member: Member) -> UpstreamConnection | None:
        if not member.idle:
            return None
        member.open += 1
        return member.idle.popitem()[0]

    async def connect(self, member: Member) -> UpstreamConnection:
        """A new connection to this member, or else to the next that takes one."""
        tried: list[Member] = []
        while True:
            if not self._watchdog.has_room():
                raise Failure(NO_DESCRIPTORS)
            try:
                return await self._dial_for_request(member)
            except OSError as error:
                timed_out = isinstance(error, TimeoutError)
                member.mark(False, "connect_timeout passed" if timed_out else str(error))
                tried.append(member)
                if len(tried) == len(self.members):
                    raise Failure(TIMED_OUT if timed_out else UNAVAILABLE) from None
            member = self.choose(avoid=tried)

    async def _dial_for_request(self, member: Member) -> UpstreamConnection:
        member.open += 1
        try:
            return await self.dial(member)
        except BaseException:
            member.open -= 1
            raise

    async def dial(self, member: Member) -> UpstreamConnection:
        self._watchdog.opening += 1
        try:
            async with asyncio.timeout(self.settings.connect_timeout):
                return await self._dial(member)
        finally:
            self._watchdog.opening -= 1

    async def _dial(self, member: Member) -> UpstreamConnection:
        loop, endpoint = asyncio.get_running_loop(), member.endpoint
        connection = UpstreamConnection(member, self._watchdog)
        if endpoint.path:
            await loop.create_unix_connection(lambda: connection, endpoint.path)
            return connection
        if not member.addresses:
            await member.resolve()
        tls, name = (self.tls, endpoint.host) if endpoint.tls else (None, None)
        addresses = member.addresses
        for address in addresses:
            connection.address = address
            try:
                async with asyncio.timeout(self.settings.connect_timeout / len(addresses)):
                    await loop.create_connection(
                        lambda: connection, address, endpoint.port, ssl=tls, server_hostname=name
                    )
                break
            except OSError:
                if address == addresses[-1]:
                    raise
        if connection.address != addresses[0] and member.addresses is addresses:
            member.addresses = sorted(addresses, key=connection.address.__ne__)
        return connection

    def release(self, connection: UpstreamConnection, complete: bool) -> None:
        member = connection.member
        member.open -= 1
        current = connection.address in member.addresses or not connection.address
        if complete and connection.reusable and current and not self._retired:
            connection.reused = True
            connection.deadline = monotonic() + _IDLE_TIMEOUT
            member.idle[connection] = None
        else:
            connection.deadline = inf
            connection.close()

    def retire(self) -> None:
        """Requests in progress finish, and their connections close."""
        self._retired = True
        for member in self.members:
            member.close_idle()

"""One server of an upstream."""

import asyncio
import socket
from typing import Generic, Protocol, TypeVar

import structlog

from gateway.config.values import Endpoint

# Exchanges that fail in a row before a server is taken out. One failed connect is enough.
_MAX_FAILURES = 3

log = structlog.get_logger()


class _Closable(Protocol):
    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=_Closable)


class Backend(Generic[Connection]):
    def __init__(self, upstream: str, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.open = 0  # requests
        self.consecutive_failures = 0
        self.healthy = True
        self.addresses: list[str] = []
        # A dict, to take the newest and to drop any at once. The oldest are left to expire.
        self.idle: dict[Connection, None] = {}
        self._upstream = upstream

    def close_idle(self) -> None:
        for connection in list(self.idle):
            connection.close()

    def mark(self, healthy: bool, cause: str = "") -> None:
        if healthy and not self.healthy:
            log.info("upstream_recovered", upstream=self._upstream, url=self.endpoint.url)
        elif self.healthy and not healthy:
            log.error("upstream_down", upstream=self._upstream, url=self.endpoint.url, cause=cause)
        self.healthy, self.consecutive_failures = healthy, 0

    def count_failure(self, cause: str) -> None:
        self.consecutive_failures += 1
        if self.consecutive_failures >= _MAX_FAILURES:
            self.mark(False, cause)

    async def resolve(self) -> None:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.endpoint.host, None, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        if set(addresses) != set(self.addresses):
            self.addresses = addresses
            self.close_idle()

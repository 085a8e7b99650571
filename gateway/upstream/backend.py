"""One server of an upstream."""

import asyncio
import socket
from math import inf
from typing import Generic, Protocol, TypeVar

import structlog

from gateway.config.endpoints import Endpoint
from gateway.upstream.statuses import StatusRecord

# Exchanges that fail in a row before a server is taken out. One failed connect is enough.
_MAX_FAILURES = 3

log = structlog.get_logger()


class _Closable(Protocol):
    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=_Closable)


class Backend(Generic[Connection]):
    def __init__(self, upstream: str, endpoint: Endpoint, name: str = "") -> None:
        self.endpoint = endpoint
        self.name = name or endpoint.url  # in logs and metrics
        self.open = 0  # requests
        self.consecutive_failures = 0
        self.consecutive_errors = 0  # answers of 400 or over
        self.responsive = True  # it takes connections, answers, and passes its checks
        self.statuses = StatusRecord()
        self.taken_out = False  # for its statuses, which no check can undo
        self.paused_until = -inf
        self.addresses: list[str] = []
        # A dict, to take the newest and to drop any at once. The oldest are left to expire.
        self.idle: dict[Connection, None] = {}
        self._upstream = upstream

    def close_idle(self) -> None:
        for connection in list(self.idle):
            connection.close()

    @property
    def healthy(self) -> bool:
        return self.responsive and not self.taken_out

    def mark(self, responsive: bool, cause: str = "") -> None:
        self.consecutive_failures = 0
        self._become(responsive, self.taken_out, cause)

    def take_out(self, status: int, now: float) -> None:
        seconds = self.statuses.take_out(now)
        self._become(self.responsive, True, f"it keeps answering {status}; out for {seconds:g} s")

    def return_if_due(self, now: float) -> None:
        if self.taken_out and now >= self.statuses.out_until:
            self._become(self.responsive, False, "")

    def _become(self, responsive: bool, taken_out: bool, cause: str) -> None:
        was_healthy = self.healthy
        self.responsive, self.taken_out = responsive, taken_out
        if self.healthy and not was_healthy:
            log.info("upstream_recovered", upstream=self._upstream, url=self.name)
        elif was_healthy and not self.healthy:
            log.error("upstream_down", upstream=self._upstream, url=self.name, cause=cause)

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

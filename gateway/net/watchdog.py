"""Knows every open connection, to clients and to upstreams: their number and their deadlines.

One sweep replaces a timer for each request.
"""

import asyncio
import resource
from time import monotonic
from typing import Protocol

from policies.background import repeat

_SWEEP_EVERY = 0.1
# For listeners, the store, logs, lookups and the admin listener.
_RESERVED_DESCRIPTORS = 96
_MAX_DESCRIPTORS = 200_000
# New clients may not take the last descriptors: those already here need them for upstreams.
_CLIENTS_SHARE = 0.75
# Past this share, only an upstream with few open requests gets another connection. So one that
# has fallen silent leaves room for the others, and for their clients.
_BUSY_UPSTREAMS_SHARE = 0.6


class Watched(Protocol):
    deadline: float

    def expire(self) -> None: ...

    def abort(self) -> None: ...


def raise_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
    while wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            break
        except (ValueError, OSError):  # macOS grants less than it says
            wanted //= 2
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MAX_DESCRIPTORS)


class Watchdog:
    def __init__(self) -> None:
        self.watched: set[Watched] = set()
        self.dialling = 0  # sockets to upstreams that are not yet connections
        self._budget = raise_descriptor_limit() - _RESERVED_DESCRIPTORS

    def has_room_for_client(self) -> bool:
        return len(self.watched) + self.dialling < self._budget * _CLIENTS_SHARE

    def has_room_for_upstream(self, open_requests: int) -> bool:
        used = len(self.watched) + self.dialling
        return (
            used < self._budget * _BUSY_UPSTREAMS_SHARE or 4 * open_requests < self._budget - used
        )

    def start(self) -> asyncio.Task[None]:
        self._swept_at = monotonic()
        return repeat(self._sweep, _SWEEP_EVERY)

    def _sweep(self) -> None:
        # If the loop stalled, what fell due meanwhile gets a chance to be read first.
        now = min(monotonic(), self._swept_at + _SWEEP_EVERY)
        self._swept_at = monotonic()
        for connection in [each for each in self.watched if each.deadline < now]:
            if connection in self.watched:
                connection.expire()

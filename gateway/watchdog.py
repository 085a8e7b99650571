"""Knows every open connection, to clients and to upstreams: their number and their deadlines.

One sweep replaces a timer for each request.
"""

import asyncio
import resource
from time import monotonic
from typing import Protocol

_SWEEP_EVERY = 0.1
# For listeners, the store, logs, lookups and the admin listener.
_RESERVED_DESCRIPTORS = 96
_MAX_DESCRIPTORS = 200_000


class Watched(Protocol):
    deadline: float

    def expire(self) -> None: ...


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
        self.opening = 0  # sockets that are not yet connections
        self._budget = raise_descriptor_limit() - _RESERVED_DESCRIPTORS

    def has_room(self, share: float = 1.0) -> bool:
        return len(self.watched) + self.opening < self._budget * share

    async def sweep_forever(self) -> None:
        while True:
            # If the loop stalls, what fell due meanwhile gets a chance to be read first.
            then = monotonic()
            await asyncio.sleep(_SWEEP_EVERY)
            now = min(monotonic(), then + _SWEEP_EVERY)
            for connection in [each for each in self.watched if each.deadline < now]:
                connection.expire()

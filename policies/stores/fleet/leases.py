"""The slots that this process holds, kept alive in Redis until they are given up."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import chain

from policies.stores.redis.channel import MAX_BATCH, NoReply, Reply
from policies.stores.redis.store import RedisStore

# Slots freed while Redis was down. Any beyond these lapse by themselves.
_MAX_UNRELEASED = 10_000
# Between full calls of renewals, so that requests get their turn in Redis.
_PAUSE = 0.005

Then = Callable[[], None] | None


class Leases:
    """A lease is a ticket in a key. One ticket may be in several."""

    def __init__(self, redis: RedisStore) -> None:
        self._redis = redis
        self._held: dict[str, list[str]] = {}  # each ticket's keys
        self._crowded: set[str] = set()  # keys whose subject was near its limit when last seen
        self._unreleased: deque[tuple[str, str]] = deque(maxlen=_MAX_UNRELEASED)

    def hold(self, ticket: str, keys: list[str]) -> None:
        self._held[ticket] = keys

    def note_use(self, key: str, used: int, capacity: int) -> None:
        if 2 * used > capacity:
            self._crowded.add(key)
        else:
            self._crowded.discard(key)

    def end(self, ticket: str, now: bool, then: Then = None) -> bool:
        """Tell Redis now, or else at the next renewal. If True, `then` follows its reply.

        That is worth a wait only near the limit, where the subject's next request could reach
        Redis through another process first, and be refused.
        """
        keys = self._held.pop(ticket, [])
        if not now:
            self._unreleased += [(key, ticket) for key in keys]
            return False
        crowded = not self._crowded.isdisjoint(keys)
        for key in keys:
            waiting = key, ticket, then if crowded and key is keys[-1] else None
            self._redis.release(key, ticket, self._released, waiting)
        return crowded

    def _released(self, reply: Reply, waiting: tuple[str, str, Then]) -> None:
        key, ticket, then = waiting
        if isinstance(reply, NoReply):
            self._unreleased.append((key, ticket))
        if then:
            then()

    def sweep(self) -> None:
        if self._crowded:
            self._crowded.intersection_update(chain.from_iterable(self._held.values()))

    async def renew(self) -> None:
        """Waits for no reply, so that neither a backlog nor a distant Redis can make it late."""
        while self._unreleased:
            self._redis.release(*self._unreleased.pop())
        tickets = list(self._held)
        for start in range(0, len(tickets), MAX_BATCH):
            if start:
                await asyncio.sleep(_PAUSE)
            for ticket in tickets[start : start + MAX_BATCH]:
                for key in self._held.get(ticket, ()):
                    self._redis.renew(key, ticket)

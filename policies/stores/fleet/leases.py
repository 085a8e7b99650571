"""The slots that this process holds, kept alive in Redis until they are given up."""

import asyncio
from collections import deque
from collections.abc import Iterable

from policies.stores.redis.channel import MAX_BATCH
from policies.stores.redis.store import Answer, Lease, RedisStore

# Slots freed while Redis was down. Any beyond these lapse by themselves.
_MAX_UNRELEASED = 10_000
# Between full calls of renewals, so that requests get their turn in Redis.
_PAUSE = 0.005


class Leases:
    def __init__(self, redis: RedisStore) -> None:
        self._redis = redis
        self._held: set[Lease] = set()
        self._unreleased: deque[Lease] = deque(maxlen=_MAX_UNRELEASED)

    def hold(self, leases: Iterable[Lease]) -> None:
        self._held.update(leases)

    def end(self, lease: Lease, now: bool) -> Answer | None:
        """Tell Redis now, or else at the next renewal."""

        def retry_if_lost(reply: Answer) -> None:
            if reply.cancelled() or reply.exception():
                self._unreleased.append(lease)

        self._held.discard(lease)
        if not now:
            self._unreleased.append(lease)
            return None
        reply = self._redis.release(lease)
        reply.add_done_callback(retry_if_lost)
        return reply

    async def renew(self) -> None:
        """Waits for no reply, so that neither a backlog nor a distant Redis can make it late."""
        while self._unreleased:
            self._redis.release(self._unreleased.pop())
        leases = list(self._held)
        for start in range(0, len(leases), MAX_BATCH):
            if start:
                await asyncio.sleep(_PAUSE)
            for lease in self._held.intersection(leases[start : start + MAX_BATCH]):
                self._redis.renew(lease)

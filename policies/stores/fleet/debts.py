"""Corrections on their way to Redis. Those that cannot reach it are kept while they matter."""

import asyncio
from collections import Counter

import structlog

from policies.model import Rule
from policies.stores import Clock
from policies.stores.redis.channel import MAX_BATCH, Reply
from policies.stores.redis.store import RedisStore

MAX_OWED = 1_000_000

log = structlog.get_logger()


class Debts:
    def __init__(self, redis: RedisStore, clock: Clock) -> None:
        self._redis = redis
        self._clock = clock
        self._owed: Counter[tuple[Rule, str, int]] = Counter()  # by bucket, and when it lapses
        self._overflowed = False

    @property
    def total(self) -> int:
        return self._owed.total()

    def send(self, rule: Rule, subject: str, units: int, at: int) -> Reply:
        def keep_if_lost(reply: Reply) -> None:
            if not reply.cancelled() and reply.exception():
                self.keep(rule, subject, units, at)

        reply = self._redis.correct(rule, subject, units, at)
        reply.add_done_callback(keep_if_lost)
        return reply

    def keep(self, rule: Rule, subject: str, units: int, at: int) -> None:
        if not rule.calendar and units < 0:
            return  # a rate earns it back by itself
        lapses = rule.window_end(at) + (0 if rule.calendar else rule.period)
        if len(self._owed) < MAX_OWED or (rule, subject, lapses) in self._owed:
            self._owed[rule, subject, lapses] += units
        elif not self._overflowed:
            self._overflowed = True
            log.error("quota_use_unrecorded", cause="too many buckets were used without Redis")

    async def pay(self) -> None:
        """A batch at a time, and no more batches than were owed at first: requests add more."""
        for _ in range(0, len(self._owed), MAX_BATCH):
            debts = [self._owed.popitem() for _ in range(min(MAX_BATCH, len(self._owed)))]
            replies = [
                self.send(rule, subject, units, lapses - 1)
                for (rule, subject, lapses), units in debts
                if units and lapses > self._clock()
            ]
            if replies:
                await asyncio.shield(replies[-1])

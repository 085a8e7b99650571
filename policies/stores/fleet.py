"""The store that a fleet shares: Redis while it answers, and `on_failure` while it does not."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import Awaitable, Sequence
from typing import Literal

import structlog

from policies.model import Claim, Overloaded, Pace, Plan, Rule, Standing, StoreUnavailable, Verdict
from policies.stores import Clock, new_ticket, wall_clock
from policies.stores.redis.channel import MAX_BATCH, Channel, Reply
from policies.stores.redis.store import Lease, RedisStore
from policies.stores.refusals import Refusals
from policies.stores.stand_in import StandIn

OnFailure = Literal["local", "allow", "deny"]

# Each beat finds Redis again, counts the fleet and renews leases, which last five seconds.
_BEAT_EVERY = 1.0
# Quota buckets with use that Redis has yet to hear of.
MAX_OWED = 1_000_000
# Slots freed while Redis was away. Any beyond these lapse by themselves.
_MAX_UNRELEASED = 10_000

log = structlog.get_logger()


def _steady_clock() -> int:
    return time.monotonic_ns() // 1000


class FleetStore:
    def __init__(
        self,
        channel: Channel,
        prefix: str,
        on_failure: OnFailure = "local",
        clock: Clock = wall_clock,
        processes: int = 1,
        place: int = 0,
    ) -> None:
        """`processes` and `place` are what to assume of the fleet until Redis has told us."""
        self.available = False
        self._channel = channel
        self._on_failure = on_failure
        self._clock = clock
        self._redis = RedisStore(channel, prefix, clock)
        self._stand_in = StandIn(clock, processes, place)
        self._local = self._stand_in.memory
        self._refusals = Refusals()
        self._leases: set[Lease] = set()
        self._unreleased: deque[Lease] = deque(maxlen=_MAX_UNRELEASED)
        self._owed: Counter[tuple[Rule, str, int]] = Counter()
        self._causes_logged: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []
        channel.on_failure = self._lost

    @property
    def processes(self) -> int:
        return self._stand_in.processes

    async def start(self) -> None:
        await self._local.start()
        await self.beat()
        self._tasks = [
            asyncio.create_task(self._beat_forever()),
            asyncio.create_task(self._follow_primary_forever()),
        ]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.available:
            with contextlib.suppress(StoreUnavailable):
                await self._pay_quotas()
                await self._redis.leave()  # behind all that is still being settled
        if units := sum(self._owed.values()):
            log.warning("quota_use_unrecorded", units=units, cause="stopped while Redis was away")
        await self._channel.close()
        await self._local.close()

    # Limits

    async def admit(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict:
        asked = _steady_clock()
        if self._refusals and (refusal := self._refusals.recall(plan, subjects, asked)):
            return refusal
        keys = self._redis.keys(plan, subjects)
        ticket = new_ticket() if plan.slots else ""
        if not self.available:
            return self._admit_alone(plan, subjects, keys, ticket)
        if self._channel.backlogged:
            raise Overloaded("too many requests are waiting for the store")
        try:
            figures = await self._redis.admit(plan, keys, ticket)
        except StoreUnavailable:
            # The call may have run, and taken slots under this ticket.
            self._unreleased.extend((keys[index], ticket) for index in plan.slots)
            return self._admit_alone(plan, subjects, keys, ticket)
        at = figures.pop()
        verdict = Verdict(plan, subjects, figures.pop() == 1, figures, at, ticket, True)
        self._stand_in.observe(verdict, keys)
        if not verdict.allowed:
            self._refusals.remember(verdict, asked, _steady_clock())
        elif ticket:
            self._leases.update(self._leases_of(verdict))
        return verdict

    def _admit_alone(
        self, plan: Plan, subjects: tuple[str, ...], keys: list[str], ticket: str
    ) -> Verdict:
        if self._on_failure == "local":
            verdict = self._stand_in.decide(plan, subjects, keys)
            verdict.ticket = ticket
            self._leases.update(self._leases_of(verdict))
        elif self._on_failure == "allow" or all(rule.shadow for rule, _ in plan.charges):
            verdict = Verdict(plan, subjects, True, [], self._clock())
        else:
            raise StoreUnavailable("Redis is away")
        for index, (rule, cost) in enumerate(plan.charges):
            if verdict.charged(index):
                self._owe(rule, subjects[index], cost, verdict.at)
        return verdict

    def _leases_of(self, verdict: Verdict) -> list[Lease]:
        charges = verdict.plan.charges
        return [
            (self._redis.key(charges[index].rule, verdict.subjects[index]), verdict.ticket)
            for index in verdict.plan.slots
            if charges[index].cost and verdict.charged(index)
        ]

    def settle(self, verdict: Verdict, corrections: Sequence[int]) -> None:
        for (rule, _), subject, units in zip(
            verdict.plan.charges, verdict.subjects, corrections, strict=True
        ):
            if not units:
                continue
            if units < 0 and not rule.settles:
                self._refusals.clear()
            if verdict.shared and self.available:
                self._correct(rule, subject, units, verdict.at)
                continue
            if verdict.figures and not verdict.shared:
                self._stand_in.correct(rule, subject, units, verdict.at)
            self._owe(rule, subject, units, verdict.at if units < 0 else self._clock())

    def _correct(self, rule: Rule, subject: str, units: int, charged_at: int) -> Reply:
        def owe_if_lost(reply: Reply) -> None:
            if not reply.cancelled() and reply.exception():
                self._owe(rule, subject, units, charged_at)

        reply = self._redis.correct(rule, subject, units, charged_at)
        if rule.calendar:
            reply.add_done_callback(owe_if_lost)
        return reply

    def _owe(self, rule: Rule, subject: str, units: int, at: int) -> None:
        if rule.calendar:
            bucket = rule, subject, rule.window_end(at)
            if len(self._owed) < MAX_OWED or bucket in self._owed:
                self._owed[bucket] += units

    def release(self, verdict: Verdict) -> Awaitable[object] | None:
        if not verdict.ticket:
            return None
        self._local.release(verdict)
        replies = [self._end_lease(lease) for lease in self._leases_of(verdict)]
        return replies[-1] if replies else None

    def _end_lease(self, lease: Lease) -> Reply | None:
        def retry_if_lost(reply: Reply) -> None:
            if reply.cancelled() or reply.exception():
                self._unreleased.append(lease)

        self._leases.discard(lease)
        if not self.available:
            self._unreleased.append(lease)
            return None
        reply = self._redis.release(lease)
        reply.add_done_callback(retry_if_lost)
        return reply

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[Standing]:
        self._need_redis()
        return await self._redis.peek(plan, subjects)

    async def reset(self, plan: Plan, subjects: tuple[str, ...]) -> None:
        self._need_redis()
        for (rule, _), key in zip(plan.charges, self._redis.keys(plan, subjects), strict=True):
            if rule.algorithm != "slots":  # those requests are still in flight
                self._stand_in.forget(key)
                await self._redis.reset(key)
        await self._local.reset(plan, subjects)
        self._refusals.clear()

    def _need_redis(self) -> None:
        if not self.available:
            raise StoreUnavailable("Redis is away")

    def forget_refusals(self) -> None:
        self._refusals.clear()

    # Queues

    async def claim(self, pace: Pace, wanted: int, earliest: int) -> Claim:
        claim = None
        if self.available:
            with contextlib.suppress(StoreUnavailable):
                claim = await self._redis.claim(pace, wanted, earliest)
                self._local.note_claim(claim)
        if not claim:
            if self._on_failure == "deny":
                raise StoreUnavailable("Redis is away")
            claim = await self._stand_in.claim(pace, wanted, earliest)
        if pace.in_flight:
            self._leases.update(self._queue_lease(pace, ticket) for ticket in claim.tickets)
        return claim

    def give_back(self, claim: Claim, used: int) -> None:
        if not claim.shared:
            self._local.give_back(claim, used)
        elif self.available:
            self._redis.give_back(claim, used)
        for ticket in claim.tickets[used:]:
            self.vacate(claim.pace, ticket)

    def vacate(self, pace: Pace, ticket: str) -> None:
        if pace.in_flight:
            self._local.vacate(pace, ticket)
            self._end_lease(self._queue_lease(pace, ticket))

    def _queue_lease(self, pace: Pace, ticket: str) -> Lease:
        return self._redis.queue_key(pace, "slots"), ticket

    # Losing Redis, and finding it again

    def _lost(self, cause: str, answered: bool) -> None:
        self.available = False
        # Being unreachable has many wordings, and one is enough. What Redis itself says is news.
        if not self._causes_logged or (answered and cause not in self._causes_logged):
            self._causes_logged.add(cause)
            log.error("store_unavailable", cause=cause, on_failure=self._on_failure)

    async def beat(self) -> None:
        self._redis.age_wording()
        self._refusals.sweep(_steady_clock())
        with contextlib.suppress(StoreUnavailable):
            processes, place = await self._redis.beat()
            self._stand_in.processes, self._stand_in.place = processes, place
            await self._pay_quotas()
            self.available = True
            while self._unreleased:
                self._redis.release(self._unreleased.pop())
            for lease in self._leases:
                self._redis.renew(lease)
            await self._pay_quotas()
            if self._causes_logged:
                self._causes_logged.clear()
                log.info("store_recovered")

    async def _pay_quotas(self) -> None:
        """A batch at a time, and no more batches than were owed at first: requests add more."""
        for _ in range(0, len(self._owed), MAX_BATCH):
            debts = [self._owed.popitem() for _ in range(min(MAX_BATCH, len(self._owed)))]
            replies = [
                self._correct(rule, subject, units, end - 1)
                for (rule, subject, end), units in debts
                if units and end > self._clock()
            ]
            if replies:
                await asyncio.shield(replies[-1])

    async def _beat_forever(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_EVERY)
            await self.beat()

    async def _follow_primary_forever(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_EVERY)
            await self._channel.follow_primary()

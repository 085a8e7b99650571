"""Decides in Redis while it answers, and by `on_failure` while it does not."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Sequence
from typing import Literal

import structlog

from policies.background import repeat
from policies.model import Claim, Overloaded, Pace, Plan, Standing, StoreUnavailable, Verdict
from policies.stores import Clock, new_ticket, wall_clock
from policies.stores.fleet.debts import Debts
from policies.stores.fleet.leases import Leases
from policies.stores.fleet.refusals import Refusals
from policies.stores.fleet.stand_in import StandIn
from policies.stores.redis.channel import Channel
from policies.stores.redis.store import Lease, RedisStore

OnFailure = Literal["local", "allow", "deny"]

# Each beat finds Redis again, counts the fleet and renews leases, which last five seconds.
_BEAT_EVERY = 1.0
# After an outage others may still be going it alone, so a queue keeps to its share this long.
_REGROUP_BEATS = 4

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
        self._leases = Leases(self._redis)
        self._debts = Debts(self._redis, clock)
        self._regrouping = 0  # beats to go
        self._causes_logged: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []
        channel.on_failure = self._lost

    async def start(self) -> None:
        await self._local.start()
        await self.beat()
        steps = self.beat, self._channel.follow_primary
        self._tasks = [repeat(step, _BEAT_EVERY) for step in steps]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.available:
            with contextlib.suppress(StoreUnavailable):
                await self._debts.pay()
                await self._redis.leave()  # behind all that is still being settled
        if units := self._debts.total:
            log.warning("quota_use_unrecorded", units=units, cause="stopped while Redis was away")
        await self._channel.close()
        await self._local.close()

    # Limits

    async def admit(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict:
        asked = _steady_clock()
        if self._refusals.verdicts and (refusal := self._refusals.recall(plan, subjects, asked)):
            return refusal
        ticket = new_ticket() if plan.slots else ""
        if not self.available:
            return self._admit_alone(plan, subjects, ticket)
        if self._channel.backlogged:
            raise Overloaded("too many requests are waiting for the store")
        try:
            figures = await self._redis.admit(plan, subjects, ticket)
        except StoreUnavailable:
            # The call may have run, and taken slots under this ticket.
            for index in plan.slots:
                key = self._redis.key(plan.charges[index].rule, subjects[index])
                self._leases.end((key, ticket), now=False)
            return self._admit_alone(plan, subjects, ticket and new_ticket())
        at = figures.pop()
        verdict = Verdict(plan, subjects, at > 0, figures, abs(at), ticket, True)
        self._stand_in.observe(verdict)
        if not verdict.allowed:
            self._refusals.remember(verdict, asked, _steady_clock())
        elif ticket:
            self._leases.hold(self._leases_of(verdict))
        return verdict

    def _admit_alone(self, plan: Plan, subjects: tuple[str, ...], ticket: str) -> Verdict:
        if self._on_failure == "local":
            verdict = self._stand_in.decide(plan, subjects)
            verdict.ticket = ticket
            self._leases.hold(self._leases_of(verdict))
        elif self._on_failure == "allow" or all(rule.shadow for rule, _ in plan.charges):
            verdict = Verdict(plan, subjects, True, [], self._clock())
        else:
            raise StoreUnavailable("Redis is away")
        for index, (rule, cost) in enumerate(plan.charges):
            if rule.calendar and verdict.charged(index):
                self._debts.keep(rule, subjects[index], cost, verdict.at)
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
            if units < 0:
                self._refusals.note_refund(rule, subject)
            self._stand_in.correct(rule, subject, units, verdict.at)
            at = verdict.at if units < 0 else self._clock()
            if verdict.shared and self.available:
                self._debts.send(rule, subject, units, at)
            elif verdict.shared or rule.calendar:
                self._debts.keep(rule, subject, units, at)

    def release(self, verdict: Verdict) -> Awaitable[object] | None:
        if not verdict.ticket:
            return None
        self._local.release(verdict)
        replies = [self._leases.end(lease, self.available) for lease in self._leases_of(verdict)]
        return replies[-1] if replies else None

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[Standing]:
        self._need_redis()
        return await self._redis.peek(plan, subjects)

    async def reset(self, plan: Plan, subjects: tuple[str, ...]) -> None:
        self._need_redis()
        for (rule, _), subject in zip(plan.charges, subjects, strict=True):
            self._stand_in.forget(rule, subject)
            await self._redis.reset(rule, subject)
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
        if self.available and self._regrouping:
            share = await self._stand_in.claim(pace, 1, earliest)
            if not share.tickets:
                return share
            self._local.give_back(share, 0)
            wanted, earliest = 1, share.delay
        if self.available:
            with contextlib.suppress(StoreUnavailable):
                claim = await self._redis.claim(pace, wanted, earliest)
                self._local.note_claim(claim)
        if not claim:
            if self._on_failure == "deny":
                raise StoreUnavailable("Redis is away")
            claim = await self._stand_in.claim(pace, wanted, earliest)
        if pace.in_flight:
            self._leases.hold(self._queue_lease(pace, ticket) for ticket in claim.tickets)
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
            self._leases.end(self._queue_lease(pace, ticket), self.available)

    def _queue_lease(self, pace: Pace, ticket: str) -> Lease:
        return self._redis.queue_key(pace, "slots"), ticket

    # Losing Redis, and finding it again

    def _lost(self, cause: str, answered: bool) -> None:
        self.available = False
        self._regrouping = _REGROUP_BEATS
        # Being unreachable has many wordings, and one is enough. What Redis itself says is news.
        if not self._causes_logged or (answered and cause not in self._causes_logged):
            self._causes_logged.add(cause)
            log.error("store_unavailable", cause=cause, on_failure=self._on_failure)

    async def beat(self) -> None:
        self._redis.age_wording()
        self._stand_in.age_sightings()
        self._refusals.sweep(_steady_clock())
        with contextlib.suppress(StoreUnavailable):
            processes, place = await self._redis.beat()
            self._regrouping = max(0, self._regrouping - 1)
            if not self._regrouping or processes >= self._stand_in.processes:
                self._stand_in.processes, self._stand_in.place = processes, place
            await self._debts.pay()
            self.available = True
            if self._causes_logged:
                self._causes_logged.clear()
                log.info("store_recovered")
            await self._leases.renew()
            await self._debts.pay()

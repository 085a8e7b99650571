"""Decides in Redis while it answers, and by `on_failure` while it does not."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import structlog

from policies.background import repeat
from policies.clock import Clock, wall_clock
from policies.model import (
    Claim,
    LimitStatus,
    Overloaded,
    Pace,
    Plan,
    StoreError,
    StoreUnavailable,
    Verdict,
)
from policies.stores import OnAdded, OnVerdict, ignore_added
from policies.stores.fleet.adjustments import PendingAdjustments
from policies.stores.fleet.batch import Adjustment
from policies.stores.fleet.fallback import LocalFallback
from policies.stores.fleet.leases import Leases
from policies.stores.fleet.refusals import Refusals
from policies.stores.fleet.reservations import Reservations
from policies.stores.fleet.spool import SAVE_EVERY, Spool
from policies.stores.fleet.upkeep import Upkeep
from policies.stores.ledger import Cursor
from policies.stores.redis.advice import advice
from policies.stores.redis.channel import UNPACK, Channel, NoReply, OperationFailed, Reply
from policies.stores.redis.client import RedisClient
from policies.stores.redis.ledger import RECORD_BEHIND, RedisLedger
from policies.stores.redis.members import Members
from policies.stores.redis.store import RedisStore
from policies.tickets import new_ticket

OnFailure = Literal["local", "allow", "deny"]

# Requests waiting for Redis. It works through this many in well under the default timeout.
MAX_BACKLOG = 16_384
# Heartbeats find Redis again and count the fleet. Leases, which last 5 s, are renewed as often.
_HEARTBEAT_EVERY = 1.0
# After an outage others may still be deciding alone, so a queue keeps to its share this long.
_REGROUP_HEARTBEATS = 4
# At a stop, what Redis has not taken by then goes to disk.
_LAST_FLUSH = 2.0

log = structlog.get_logger()

_Waiting = tuple[Plan, tuple[str, ...], str, OnVerdict]  # the third is its ticket


class FleetStore:
    def __init__(
        self,
        client: RedisClient,
        on_failure: OnFailure = "local",
        clock: Clock = wall_clock,
        processes: int = 1,
        index: int = 0,
        spool_beside: Path | None = None,
        on_added: OnAdded = ignore_added,
        on_latency: Callable[[float], None] | None = None,
        redis_clock: Clock | None = None,
    ) -> None:
        """`processes` and `index` are what to assume of the fleet until Redis has told us.

        It closes the client when it closes. `redis_clock` stands in for Redis's own, in tests.
        """
        self.available = False
        self.client = client
        self.members = Members(client)
        self._channel = channel = Channel(client, self, on_latency, redis_clock)
        self._on_added = on_added
        self._on_failure = on_failure
        self._clock = clock
        self._fallback = LocalFallback(clock, processes, index)
        self._redis = RedisStore(channel, self.members, self._redis_time)
        self._local = self._fallback.memory
        self.faults = self._local.faults
        self._refusals = Refusals()
        self._leases = Leases(self._redis)
        self._reservations = Reservations(channel, looks_for_lapsed=not index)
        self.adjustments = self._new_adjustments()
        self._spool = spool_beside and Spool(spool_beside, self._redis, channel, clock)
        self._first_worker = not index
        self.ledger = RedisLedger(client, channel, self._redis_time, migrates=self._first_worker)
        self._upkeep = Upkeep(self.ledger, self.faults, self._redis_time, spool_beside)
        self._backlog = 0
        self._regrouping = 0  # heartbeats to go
        self._created_at: int | None = None
        self._causes_logged: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []

    def on_script_error(self, cause: str) -> None:
        self.faults.report("store_operation_failed", cause=cause, **advice(cause))
        if cause.startswith(RECORD_BEHIND):
            self.ledger.note_missed_write()

    def _redis_time(self) -> int:
        """Periods follow Redis's clock, whatever this machine's says."""
        return self._clock() - self._fallback.clock_offset

    @property
    def processes(self) -> int:
        """In the fleet, as last heard."""
        return self._fallback.processes

    @property
    def eviction_policy(self) -> str:
        return self._upkeep.eviction_policy

    def _new_adjustments(self) -> PendingAdjustments:
        return PendingAdjustments(
            self._redis, self._channel, self._clock, self.faults, self._on_added
        )

    async def start(self) -> None:
        await self._local.start()
        await self.heartbeat()
        await self.catch_up()
        await self.keep_up()
        steps = self.heartbeat, self.renew_leases, self.catch_up, self.keep_up
        following = self._channel.follow_primary, self.client.follow_primary
        self._tasks = [repeat(step, _HEARTBEAT_EVERY) for step in (*steps, *following)]
        self._tasks.append(repeat(self.save_pending, SAVE_EVERY))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.available:
            with contextlib.suppress(StoreUnavailable, TimeoutError):
                async with asyncio.timeout(_LAST_FLUSH):
                    await self.adjustments.flush()
                    await self._redis.leave()  # runs after every adjustment sent so far
        self.available = False
        await self._channel.close()
        await self.client.close()
        await self._local.close()
        await self._leave_pending()

    async def save_pending(self) -> None:
        """So that a kill during an outage loses only the last moments."""
        try:
            if self._spool:
                await self._spool.save(self.adjustments)
        except OSError as error:
            self.faults.report(
                "quota_file_unwritable",
                cause=f"usage that Redis has yet to get cannot be saved: {error}",
                fix="make the folder of [store] file writable",
            )

    async def _leave_pending(self) -> None:
        cause = "the gateway stopped while Redis was down"
        if self._spool:
            try:
                await self._spool.save(self.adjustments)
                for batch in filter(None, self.adjustments.batches):
                    file = str(self._spool.path_of(batch.id))
                    log.warning("pending_usage_saved", file=file, buckets=batch.size)
                return
            except OSError as error:
                cause += f", and the folder of [store] file cannot be written: {error.strerror}"
            finally:
                self._spool.release()
        if counts := [(rule.limit, subject, units) for rule, subject, units, _ in self.adjustments]:
            self.faults.report_lost("units", counts, cause)

    # Limits

    def check(self, plan: Plan, subjects: tuple[str, ...], then: OnVerdict) -> None:
        if self._refusals.verdicts and (refusal := self._refusals.recall(plan, subjects)):
            then(refusal)
        elif not subjects:
            then(Verdict(plan, subjects, True, at=self._clock()))
        elif not self.available:
            then(self._decide_alone(plan, subjects))
        elif self._backlog >= MAX_BACKLOG:
            then(Overloaded("too many requests are waiting for the store"))
        else:
            if self.adjustments.sealed:
                self.adjustments.send_for(subjects)
            self._backlog += 1
            ticket = new_ticket() if plan.slots else ""
            waiting = plan, subjects, ticket, then
            self._redis.admit(plan, subjects, ticket, self._decided, waiting)

    def _decided(self, reply: Reply, waiting: _Waiting) -> None:
        plan, subjects, ticket, then = waiting
        self._backlog -= 1
        if isinstance(reply, NoReply):
            if ticket:  # the call may have run, and taken slots under it
                self._hold_slots(Verdict(plan, subjects, True, ticket=ticket))
                self._leases.end(ticket, now=False)
            if plan.lease:
                self._reservations.end_in_redis(plan.lease.id, now=False)
            self.adjustments.note_unanswered(plan, subjects, reply)
            then(self._decide_alone(plan, subjects))
            return
        at = (numbers := UNPACK[len(reply)](reply))[-1]
        verdict = Verdict(plan, subjects, at > 0, numbers, abs(at), ticket, True)
        self._fallback.observe(plan, subjects, reply)
        if at < 0:
            self._refusals.remember(verdict, self._channel.last_sent_at)
        elif ticket:
            self._fallback.follow_slots(verdict)
            self._hold_slots(verdict)
        if plan.lease:
            self._reservations.hold(verdict)
        then(verdict)

    def _decide_alone(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict | StoreError:
        if self._on_failure == "local":
            try:
                verdict = self._fallback.decide(plan, subjects)
            except Overloaded as full:
                return full
            if plan.slots and verdict.allowed:
                verdict.ticket = new_ticket()
                self._hold_slots(verdict)
        elif self._on_failure == "allow" or all(r.shadow or r.unlimited for r, _ in plan.charges):
            verdict = Verdict(plan, subjects, True, at=self._clock())
        else:
            return StoreUnavailable("Redis is down")
        self._reservations.hold(verdict)
        for index, (rule, _) in enumerate(plan.charges):
            if rule.calendar and verdict.charged(index):
                cost = plan.lasting_cost(index)  # Redis never hears of the rest
                self.adjustments.keep(Adjustment(rule, subjects[index], cost, verdict.at))
        return verdict

    def _hold_slots(self, verdict: Verdict) -> None:
        keys = []
        for index in verdict.plan.slots:
            rule, cost = verdict.plan.charges[index]
            if cost and verdict.charged(index):
                keys.append(key := self._redis.key(rule, verdict.subjects[index]))
                if verdict.numbers and not rule.shadow:
                    self._leases.note_use(key, verdict.used(index), rule.capacity)
        self._leases.hold(verdict.ticket, keys)

    def settle(self, verdict: Verdict, corrections: Sequence[int]) -> None:
        for (rule, _), subject, units in zip(
            verdict.plan.charges, verdict.subjects, corrections, strict=True
        ):
            if not units:
                continue
            if units < 0:
                self._refusals.note_refund(rule, subject)
            self._fallback.correct(rule, subject, units, verdict.at)
            adjustment = Adjustment(
                rule, subject, units, verdict.at if units < 0 else self._redis_time()
            )
            if verdict.shared or rule.calendar:
                (self.adjustments.send if self.available else self.adjustments.keep)(adjustment)

    def end_lease(self, id: str) -> None:
        if verdict := self._reservations.end(id, self.available):
            for index, units in verdict.leased():
                rule, subject = verdict.plan.charges[index].rule, verdict.subjects[index]
                self._refusals.note_refund(rule, subject)
                self._fallback.correct(rule, subject, -units, verdict.at)

    def release(self, verdict: Verdict, then: Callable[[], None] | None = None) -> bool:
        if not verdict.ticket:
            return False
        self._fallback.release(verdict)
        return self._leases.end(verdict.ticket, self.available, then)

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[LimitStatus]:
        self._bring_up_to_date(subjects)
        return await self._redis.peek(plan, subjects)

    async def reset(self, plan: Plan, subjects: tuple[str, ...]) -> None:
        self._bring_up_to_date(subjects)
        answers = []
        for (rule, _), subject in zip(plan.charges, subjects, strict=True):
            self._fallback.take_snapshot(rule, subject)
            answers.append(self._redis.reset(rule, subject))
        await asyncio.gather(*answers)
        await self._local.reset(plan, subjects)
        self._refusals.clear()

    async def find_subjects(self, part: str, cursor: Cursor) -> tuple[set[str], Cursor]:
        return await self.ledger.find_subjects(part, cursor)

    def _bring_up_to_date(self, subjects: tuple[str, ...]) -> None:
        if not self.available:
            raise StoreUnavailable("Redis is down")
        self.adjustments.send_for(subjects)

    def forget_refusals(self) -> None:
        self._refusals.clear()

    # Queues

    async def claim(
        self, pace: Pace, wanted: int, earliest: int, horizon: int, rank: int = 0, load: int = 0
    ) -> Claim:
        claim = None
        if self.available and self._regrouping:
            share = await self._fallback.claim(pace, 1, earliest, horizon)
            if not share.tickets:
                return share
            self._local.give_back(share, 0)
            wanted, earliest = 1, share.delay
        if self.available:
            with contextlib.suppress(StoreUnavailable):
                claim = await self._redis.claim(pace, wanted, earliest, horizon, rank, load)
                self._local.note_claim(claim)
        if not claim:
            if self._on_failure == "deny":
                raise StoreUnavailable("Redis is down")
            claim = await self._fallback.claim(pace, wanted, earliest, horizon)
        for ticket in claim.tickets if pace.in_flight else ():
            self._leases.hold(ticket, [self._redis.queue_key(pace, "slots")])
        return claim

    def pause(self, pace: Pace, length: int, caused_by: int) -> None:
        if self.available:
            self._redis.pause(pace, length, caused_by)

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
            self._leases.end(ticket, self.available)

    def note_served(self, subject: str, length: int) -> None:
        if self.available:
            self._redis.note_served(subject, length)

    def ask_served(self, subject: str, then: Callable[[int], None]) -> bool:
        if self.available:
            self._redis.ask_served(subject, then)
        return self.available

    # Losing Redis, and finding it again

    def on_outage(self, cause: str, answered: bool) -> None:
        self.available = False
        self._regrouping = _REGROUP_HEARTBEATS
        # Log the first cause, and each new error reply. Other connection errors add nothing.
        if not self._causes_logged or (answered and cause not in self._causes_logged):
            self._causes_logged.add(cause)
            log.error(
                "store_unavailable", cause=cause, on_failure=self._on_failure, **advice(cause)
            )

    async def heartbeat(self) -> None:
        self._fallback.expire_snapshots()
        self._refusals.sweep()
        self.adjustments.drop_lapsed()
        with contextlib.suppress(StoreUnavailable):
            processes, index = self._fallback.processes, self._fallback.index
            with contextlib.suppress(OperationFailed):  # Redis answered, so it is no outage
                processes, index, created_at, now = await self._redis.heartbeat()
                self._fallback.clock_offset = self._clock() - now
                self._redis.expire_encodings()
                self._check_for_data_loss(created_at)
            await self.adjustments.confirm()
            if not self._channel.responsive:
                self.on_outage(f"its answers take over {self._channel.timeout:g}s", answered=False)
                return
            self._regrouping = max(0, self._regrouping - 1)
            if not self._regrouping or processes >= self._fallback.processes:
                self._fallback.processes, self._fallback.index = processes, index
            self.adjustments.seal()
            recovered, self.available = not self.available, True
            if self._causes_logged:
                self._causes_logged.clear()
                log.info("store_recovered")
            if recovered:
                await self.renew_leases()

    def _check_for_data_loss(self, created_at: int) -> None:
        if created_at and self._created_at not in (None, created_at):
            self.faults.report(
                "store_data_lost",
                cause="Redis came back empty, so every limit and quota has started afresh",
                fix="turn on Redis's persistence, or restore its data",
            )
        self._created_at = created_at or self._created_at or 0

    def on_rollback(self, seconds: float) -> None:
        self.faults.report(
            "store_data_lost",
            cause=f"Redis came back without its last {seconds:,.3f} s of usage and changes",
            fix="its snapshot or replica was behind; for restarts, set appendonly yes",
        )

    async def renew_leases(self) -> None:
        self._leases.sweep()
        if self.available:
            await self._leases.renew()
            with contextlib.suppress(StoreUnavailable):
                await self._reservations.keep()

    async def keep_up(self) -> None:
        if self.available and self._first_worker:
            await self._upkeep.run_if_due()

    async def catch_up(self) -> None:
        """Send what is pending. A Redis that is too slow to decide requests can still take it."""
        if self._channel.connection:
            with contextlib.suppress(StoreUnavailable):
                await self.ledger.client_accounts.resend()
                if self._spool and self._first_worker:
                    await self._spool.replay(self._new_adjustments)
                await self.adjustments.flush()

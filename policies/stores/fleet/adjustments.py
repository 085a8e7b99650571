"""Units on their way to Redis, to be added or given back. Each arrives exactly once.

What Redis does not confirm is kept in the open batch, while it still counts. If its call may have
run, that is noted too, and Redis is asked about the call before the batch is sealed and sent.
"""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from policies.clock import Clock
from policies.model import WIDTH, Plan
from policies.stores import OnAdded
from policies.stores.faults import Faults
from policies.stores.fleet.batch import Adjustment, Batch, Unconfirmed, Window
from policies.stores.redis.channel import (
    MAX_BATCH,
    UNPACK,
    Channel,
    NoReply,
    OperationFailed,
    Reply,
)
from policies.stores.redis.store import ADJUST_ANSWERS, RedisStore

# Verified clients have as many again, so that a flood of strangers costs no billed usage.
MAX_PENDING = 1_000_000
# Enough to keep a distant Redis busy, and few enough that requests never wait long behind them.
SENT_AT_ONCE = 8 * MAX_BATCH
# A Redis that comes and goes leaves one each time. Past this many, the open batch waits its turn.
_MAX_SEALED = 8


class PendingAdjustments:
    def __init__(
        self, redis: RedisStore, channel: Channel, clock: Clock, faults: Faults, on_added: OnAdded
    ) -> None:
        self.open = Batch()
        self.sealed: list[Batch] = []  # oldest first
        self._redis = redis
        self._channel = channel
        self._clock = clock
        self._faults = faults
        self._on_added = on_added

    @property
    def batches(self) -> list[Batch]:
        return [*self.sealed, self.open]

    @property
    def size(self) -> int:
        return sum(batch.size for batch in self.batches)

    def __iter__(self) -> Iterator[Adjustment]:
        return chain.from_iterable(self.batches)

    def send(self, adjustment: Adjustment) -> None:
        """A refund must not overtake its charge, so this joins or follows what is pending."""
        if self.open.size and self.open.units_of(adjustment.window, adjustment.subject):
            self.open.add(adjustment)
            return
        if self.sealed:
            self.send_for([adjustment.subject])
        self._channel.submit(*self._redis.adjustment(*adjustment), self._sent, adjustment)

    def _sent(self, reply: Reply, adjustment: Adjustment) -> None:
        if isinstance(reply, bytes):
            self._note_added(adjustment, reply)
        # A failed operation has been reported already, and would only fail again.
        elif not isinstance(reply, OperationFailed):
            self.keep(adjustment)
            # `keep` may drop a rate's refund.
            if reply.call and (adjustment.rule.calendar or adjustment.units > 0):
                time_offset = reply.offset + ADJUST_ANSWERS
                self.open.add_unconfirmed(Unconfirmed(adjustment, reply.call, time_offset))

    def _note_added(self, adjustment: Adjustment, reply: bytes) -> None:
        rule, subject, units, _ = adjustment
        if rule.calendar and units > 0:
            balance, reset, now = UNPACK[len(reply)](reply)
            if reset:
                self._on_added(rule, subject, units, rule.capacity - balance, now + reset)

    def keep(self, adjustment: Adjustment) -> None:
        bound = 2 * MAX_PENDING if adjustment.rule.recorded else MAX_PENDING
        if self.size < bound or self.open.units_of(adjustment.window, adjustment.subject):
            self.open.add(adjustment)
        else:
            cause = f"over {bound:,} buckets were used without Redis"
            self._faults.report("quota_use_unrecorded", cause=cause)

    def note_unanswered(self, plan: Plan, subjects: tuple[str, ...], lost: NoReply) -> None:
        """A request is decided without Redis, which may have charged its quotas even so."""
        for index, (rule, _) in enumerate(plan.charges):
            if lost.call and rule.calendar and (cost := plan.lasting_cost(index)):
                charge = Adjustment(rule, subjects[index], cost, self._clock())
                offsets = lost.offset + WIDTH * len(plan.charges), lost.offset + WIDTH * index
                self.open.add_unconfirmed(Unconfirmed(charge, lost.call, *offsets))

    async def confirm(self) -> None:
        """Ask Redis about the unanswered calls. What it already has is no longer pending."""
        while asked := self.open.unconfirmed.copy():
            calls = list({each.call: None for each in asked})
            answers = await asyncio.gather(*map(self._channel.call_once, calls))
            replies = dict(zip(calls, answers, strict=True))
            if self.open.unconfirmed[: len(asked)] != asked:
                continue  # another caller has dealt with them meanwhile
            del self.open.unconfirmed[: len(asked)]
            for adjustment, call, time_offset, wait_offset in asked:
                reply = replies[call]
                if (
                    reply
                    and reply[time_offset] > 0
                    and (wait_offset is None or not reply[wait_offset])
                ):
                    self.open.add(adjustment._replace(units=-adjustment.units))

    def seal(self) -> None:
        """Make what is pending ready to be sent. Call it straight after `confirm`."""
        if self.open.size and len(self.sealed) < _MAX_SEALED:
            self.sealed.append(self.open)
            self.open = Batch()

    def send_for(self, subjects: Iterable[str]) -> None:
        """Send these subjects' pending units, so that Redis has them when it next decides."""
        for batch in self.sealed:
            for window in batch.units:
                for subject in subjects:
                    self._send_pending(batch, window, subject)

    def _send_pending(self, batch: Batch, window: Window, subject: str) -> None:
        if (units := batch.units_of(window, subject)) and (window, subject) not in batch.in_flight:
            batch.in_flight.add((window, subject))
            adjustment = Adjustment(window[0], subject, units, window[1])
            number = batch.numbers[window]
            request = self._redis.adjustment_once(batch.id, batch.began, number, *adjustment)
            self._channel.submit(*request, self._sent_pending, (batch, adjustment))

    def _sent_pending(self, reply: Reply, sent: tuple[Batch, Adjustment]) -> None:
        batch, adjustment = sent
        bucket = (adjustment.rule, adjustment.at), adjustment.subject
        batch.in_flight.discard(bucket)
        if isinstance(reply, bytes | OperationFailed):
            batch.remove(*bucket)
        if isinstance(reply, bytes):
            self._note_added(adjustment, reply)

    async def flush(self) -> None:
        """Send all that is pending now; requests may add more. Raises StoreUnavailable."""
        await self._send_sealed()
        await self.confirm()
        self.seal()
        await self._send_sealed()

    async def _send_sealed(self) -> None:
        self.drop_lapsed()
        for batch in self.sealed.copy():
            while batch.size:
                buckets = (
                    (window, each) for window, units in batch.units.items() for each in units
                )
                for window, subject in list(islice(buckets, SENT_AT_ONCE)):
                    self._send_pending(batch, window, subject)
                await self._redis.heartbeat()  # its reply follows theirs
            await self._redis.finish_batch(batch.id)
            self.sealed = [other for other in self.sealed if other is not batch]

    def drop_lapsed(self) -> None:
        for batch in self.batches:
            batch.drop_lapsed(self._clock())

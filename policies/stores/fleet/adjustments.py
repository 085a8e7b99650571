"""Units on their way to Redis, to be added or given back. Each arrives exactly once.

What Redis does not confirm is kept as pending, while it still counts. If its call may have run,
that is noted too, and Redis is asked about the call before anything pending is sent.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from policies.model import WIDTH, Plan, Rule
from policies.stores import Clock, OnAdded
from policies.stores.faults import Faults
from policies.stores.redis.channel import (
    MAX_BATCH,
    UNPACK,
    CallId,
    Channel,
    NoReply,
    OperationFailed,
    Reply,
)
from policies.stores.redis.store import ADJUST_ANSWERS, RedisStore

MAX_PENDING = 1_000_000
# Enough to keep a distant Redis busy, and few enough that requests never wait long behind them.
SENT_AT_ONCE = 8 * MAX_BATCH


class Adjustment(NamedTuple):
    rule: Rule
    subject: str
    units: int
    at: int  # when they were charged

    @property
    def lapses(self) -> int:
        """When they stop counting. A rate's may outlast their window by a period."""
        if self.rule.recorded and not self.rule.keeps_end:  # its ended period can be amended
            return self.rule.window_end(self.at) + self.rule.period // 2
        return self.rule.window_end(self.at) + (0 if self.rule.calendar else self.rule.period)


class Unconfirmed(NamedTuple):
    """Units that Redis already has, if this call ran and its reply shows that it charged them."""

    adjustment: Adjustment
    call: CallId
    time_offset: int  # where the reply has the operation's time, which is positive if it passed
    wait_offset: int | None = None  # and the limit's wait, which a shadow limit can have even so


class PendingAdjustments:
    def __init__(
        self, redis: RedisStore, channel: Channel, clock: Clock, faults: Faults, on_added: OnAdded
    ) -> None:
        self.unconfirmed: list[Unconfirmed] = []
        # By rule and the last instant of their window, and then by subject.
        self.pending: dict[tuple[Rule, int], Counter[str]] = {}
        self.size = 0
        self._redis = redis
        self._channel = channel
        self._clock = clock
        self._faults = faults
        self._on_added = on_added

    def __iter__(self) -> Iterator[Adjustment]:
        for (rule, at), subjects in self.pending.items():
            for subject, units in subjects.items():
                yield Adjustment(rule, subject, units, at)

    def send(self, adjustment: Adjustment) -> None:
        self._channel.submit(*self._redis.adjustment(*adjustment), self._sent, adjustment)

    def _sent(self, reply: Reply, adjustment: Adjustment) -> None:
        rule, subject, units, _ = adjustment
        if isinstance(reply, bytes):
            if rule.calendar and units > 0:
                balance, reset, now = UNPACK[len(reply)](reply)
                if reset:
                    self._on_added(rule, subject, units, rule.capacity - balance, now + reset)
        # A failed operation has been reported already, and would only fail again.
        elif not isinstance(reply, OperationFailed):
            self.keep(adjustment)
            if reply.call and (rule.calendar or units > 0):  # `keep` may drop a rate's refund
                time_offset = reply.offset + ADJUST_ANSWERS
                self.unconfirmed.append(Unconfirmed(adjustment, reply.call, time_offset))

    def keep(self, adjustment: Adjustment) -> None:
        rule, subject, units, at = adjustment
        window = rule, rule.window_end(at) - 1
        subjects = self.pending.get(window) or Counter()
        before = subjects.pop(subject, 0)
        # A rate refills by itself, so its refund only cancels units that are still pending.
        after = before + units if rule.calendar else max(0, before + units)
        if after and not before and self.size >= MAX_PENDING:
            cause = f"over {MAX_PENDING:,} buckets were used without Redis"
            self._faults.report("quota_use_unrecorded", cause=cause)
            return
        self.size += bool(after) - bool(before)
        if after:
            subjects[subject] = after
        if subjects:
            self.pending[window] = subjects
        else:
            self.pending.pop(window, None)

    def note_unanswered(self, plan: Plan, subjects: tuple[str, ...], lost: NoReply) -> None:
        """A request is decided without Redis, which may have charged its quotas even so."""
        for index, (rule, cost) in enumerate(plan.charges):
            if lost.call and rule.calendar and cost:
                charge = Adjustment(rule, subjects[index], cost, self._clock())
                offsets = lost.offset + WIDTH * len(plan.charges), lost.offset + WIDTH * index
                self.unconfirmed.append(Unconfirmed(charge, lost.call, *offsets))

    async def confirm(self) -> None:
        """Ask Redis about the unanswered calls. What it already has is no longer pending."""
        while asked := self.unconfirmed.copy():
            calls = list({each.call: None for each in asked})
            answers = await asyncio.gather(*map(self._channel.call_once, calls))
            replies = dict(zip(calls, answers, strict=True))
            if self.unconfirmed[: len(asked)] != asked:
                continue  # another caller has dealt with them meanwhile
            del self.unconfirmed[: len(asked)]
            for adjustment, call, time_offset, wait_offset in asked:
                reply = replies[call]
                if (
                    reply
                    and reply[time_offset] > 0
                    and (wait_offset is None or not reply[wait_offset])
                ):
                    self.keep(adjustment._replace(units=-adjustment.units))

    def send_for(self, subjects: Iterable[str]) -> None:
        """Send these subjects' pending units, so that Redis has them when it next decides."""
        for window in list(self.pending):
            for subject in subjects:
                self._send_pending(window, subject)

    def _send_pending(self, window: tuple[Rule, int], subject: str) -> None:
        if window in self.pending and (units := self.pending[window][subject]):
            adjustment = Adjustment(window[0], subject, units, window[1])
            self.keep(Adjustment(window[0], subject, -units, window[1]))
            if adjustment.lapses > self._clock():
                self.send(adjustment)

    async def flush(self) -> None:
        """Send as many as are pending now; requests may add more. Raises StoreUnavailable."""
        for _ in range(0, self.size, SENT_AT_ONCE):
            await self.confirm()
            buckets = (
                (window, subject) for window, each in self.pending.items() for subject in each
            )
            for window, subject in list(islice(buckets, SENT_AT_ONCE)):
                self._send_pending(window, subject)
            await self._redis.heartbeat()  # its reply follows theirs

    def drop_lapsed(self) -> None:
        for rule, at in list(self.pending):
            if Adjustment(rule, "", 0, at).lapses <= self._clock():
                self.size -= len(self.pending.pop((rule, at)))

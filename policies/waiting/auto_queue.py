"""A queue with `in_flight = "auto"`. Its slots follow the trials of `policies.capacity`."""

import asyncio

from policies.background import repeat
from policies.capacity.tuner import STEP, Tuner
from policies.model import Claim, Pace
from policies.stores import QueueStore
from policies.waiting.queue import Permit, Place, Queue
from policies.waiting.room import WaitingRoom
from policies.waiting.waiter import Waiter

_TIMER_PRECISION = 0.001


class TimedPermit(Permit):
    """It counts as open until it is released, even while requests take no slots in the store."""

    def __init__(self, queue: "AutoQueue", waiter: Waiter, pace: Pace, slot: str) -> None:
        super().__init__(queue, waiter, pace, slot)
        self.counts = self.held = True
        self._owner = queue
        self._sent_at = waiter.arrived + self.waited
        self._was_denied = waiter.arrived <= queue.denied_at
        queue.sampler.sent(self._sent_at)

    def wants_sample(self) -> bool:
        return self.held and self._owner.sampler.wants(self._sent_at)

    def sample(self, kind: str, seconds_excused: float, succeeded: bool, overloaded: bool) -> None:
        sampler, sent_at = self._owner.sampler, self._sent_at
        sampler.answer(sent_at, self.waiter.subject, overloaded)
        if succeeded:  # quick errors must not pass for health
            seconds = max(0.0, self.queue.clock() - sent_at - seconds_excused)
            sampler.time(sent_at, kind, seconds, self._was_denied)

    def release(self) -> None:
        if self.held:
            self._owner.ended(self._sent_at)
            super().release()


class AutoQueue(Queue):
    def __init__(
        self, room: WaitingRoom, store: QueueStore, pace: Pace, size: int, max_wait: float
    ) -> None:
        super().__init__(room, store, pace, size, max_wait)
        self._tuner = Tuner(store, pace.name, room.clock)
        self.sampler = self._tuner.sampler
        self.denied_at = -1.0  # when a claim last found no room
        self.pauses = False  # whether other processes may pause it, which only a claim would show
        self._closing = False
        self._next_spell: asyncio.TimerHandle | None = None
        self._give_way_timers: dict[Waiter, asyncio.TimerHandle] = {}
        self._steps = repeat(self._step, STEP)

    @property
    def limit(self) -> int:
        """As operators see it: without the brief changes of a trial."""
        return self.sampler.trial.resting or self.sampler.trial.ceiling

    def configure(self, pace: Pace, size: int, max_wait: float) -> None:
        super().configure(pace._replace(in_flight=self._pace.in_flight), size, max_wait)

    def close(self) -> None:
        self._closing = True

    async def _step(self) -> None:
        if self._closing and not self._line:
            self._steps.cancel()
            return
        await self._tuner.step(len(self._line))
        self._apply_trial()

    def _apply_trial(self) -> None:
        now = self.clock()
        if (limit := self.sampler.limit(now)) != self._pace.in_flight:
            self._pace = self._pace._replace(in_flight=limit)
        self._nudged.set()
        if self._next_spell:
            self._next_spell.cancel()
        if (delay := self.sampler.trial.next_change(now) - now) < 2 * STEP:
            loop = asyncio.get_running_loop()
            self._next_spell = loop.call_later(delay + _TIMER_PRECISION, self._apply_trial)

    def enter(self, place: Place) -> None:
        pace, sampler = self._pace, self.sampler
        claims = pace.in_flight or pace.interval or self.pauses or self._claimer
        if claims or sampler.open >= sampler.ceiling:
            super().enter(place)
        else:  # there is nothing to wait for, or to ask the store
            place.arrived = self.clock()
            self._room.note_served(place)
            place.request.on_permit(TimedPermit(self, place, pace, ""))

    def ended(self, sent_at: float) -> None:
        self.sampler.ended(sent_at)
        if self._claimer:
            self._nudged.set()

    def _permit(self, place: Place, pace: Pace, slot: str) -> Permit:
        return TimedPermit(self, place, pace, slot)

    def _next_in_line(self) -> tuple[int, int]:
        rank, waiting = super()._next_in_line()
        room = self.sampler.ceiling - self.sampler.open - len(self._departures)
        return rank, max(0, min(waiting, room))

    async def _claim(self, lead: float, last: Claim | None) -> Claim:
        asked = self.clock()
        claim = await super()._claim(lead, last)
        if not claim.tickets:
            self.denied_at = asked
        return claim

    # Until overload is proven, the limit gives way before any request is refused

    def add(self, waiter: Waiter) -> None:
        if self.sampler.may_give_way:
            delay = min(self._max_wait, waiter.newcomer_wait) / 2
            loop = asyncio.get_running_loop()
            self._give_way_timers[waiter] = loop.call_later(delay, self._give_way)
        super().add(waiter)

    def discard(self, waiter: Waiter) -> None:
        if timer := self._give_way_timers.pop(waiter, None):
            timer.cancel()
        super().discard(waiter)

    def _trim(self) -> None:
        if len(self._line) > self._size / 2 and self._give_way():
            return
        # A claim that was denied before the limit gave way is no reason to shed.
        paced = self._pace.in_flight or self._pace.interval or self._paused_until > self.clock()
        if paced or self.sampler.open + len(self._line) > self.sampler.ceiling:
            super()._trim()

    def _give_way(self) -> bool:
        if not self.sampler.may_give_way:
            return False
        self.sampler.give_way()
        self._denied = False
        self._apply_trial()
        return True

"""Runs beside an upstream's queue, and keeps its sampler on the fleet's present trial."""

from collections.abc import Callable

import structlog

from policies.capacity.controller import Controller
from policies.capacity.redis import RedisExchange
from policies.capacity.sampler import Sampler
from policies.capacity.samples import Report
from policies.model import StoreUnavailable
from policies.stores import QueueStore
from policies.stores.fleet.store import FleetStore
from policies.stores.redis.advice import advice
from policies.stores.redis.connection import Refused

STEP = 0.1  # seconds
_IDLE_READ_EVERY = 1.0  # a process with no requests only reads the limit, for its status

log = structlog.get_logger()


class Tuner:
    def __init__(self, store: QueueStore, upstream: str, clock: Callable[[], float]) -> None:
        self.sampler = Sampler()
        self._upstream = upstream
        self._clock = clock
        self._store = store if isinstance(store, FleetStore) else None
        self._exchange = self._store and RedisExchange(self._store.client, upstream, clock)
        self._controller: Controller | None = None  # while this process leads, or is alone
        self._called_at = 0.0
        self._warned = False

    async def step(self, waiting: int) -> None:
        report = self.sampler.report(waiting)
        if not (self._store and self._exchange):
            self._decide(report, [])
            return
        try:
            if self._store.available:
                await self._step_with_fleet(self._exchange, report)
                return
        except StoreUnavailable as error:
            if isinstance(error, Refused) and not self._warned:
                self._warned, cause = True, str(error)
                log.warning(
                    "queue_limit_not_shared", upstream=self._upstream, cause=cause, **advice(cause)
                )
        self._decide(report, [], cut_off=self._store.processes)

    async def _step_with_fleet(self, exchange: RedisExchange, report: Report) -> None:
        own, now = self.sampler.trial, self._clock()
        busy = report.open or report.waiting or report.recent.ended or own.resting or own.low
        if not busy and now - self._called_at < _IDLE_READ_EVERY:
            return
        self._called_at = now
        news = await exchange.call(own if self._controller else None, report if busy else None)
        if news.trial and (not self._controller or not news.trial.is_like(own)):
            self._controller = None  # another process has decided since
            self.sampler.follow(news.trial)
        if news.leads:
            self._decide(report, news.reports)
            if self.sampler.trial != own:
                await exchange.call(self.sampler.trial, None)
        elif busy:
            self._controller = None

    def _decide(self, own: Report, others: list[tuple[str, Report]], cut_off: int = 0) -> None:
        now = self._clock()
        self._controller = controller = self._controller or Controller(now, self.sampler.trial)
        for process, report in (("", own), *others):
            controller.add(process, report, now)
        self.sampler.follow(controller.advance(now, cut_off))

"""Notices when a quota's use reaches one of its `notify_at` percentages.

Any process may notice, and more than once, since a refund can take the use back under a threshold.
So a threshold that has been reported has a mark: a quota of one unit in the store, which ends with
the period. The event is stored first and marked second, so that a kill between the two loses
nothing. A request only leaves a note; a task does the rest.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import compress, islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

import structlog

from gateway.config.limits import Limit
from gateway.events.sender import Event
from gateway.rules.metered import companion_rule
from gateway.subjects import display
from policies.cache import BoundedCache
from policies.clock import Clock, wall_clock
from policies.model import SECOND, Charge, Plan, Rule, StoreError, Verdict
from policies.periods import Calendar, nearest_quarter_hour
from policies.rates import DOLLAR, LENGTHS
from policies.stores import LimitStore, admit
from policies.stores.memory import MemoryStore

Send = Callable[[Sequence[Event]], Awaitable[None]]  # raises StoreError
# For each rule and subject, False if an outdated token's tier gave another allowance.
AreCurrent = Callable[[list[tuple[Rule, str]]], Awaitable[list[bool]]]

# Past either bound no event is lost: the bucket's next request is checked again.
MAX_PENDING = 100_000
MAX_REMEMBERED = 100_000

_BATCH = 256
_BETWEEN_BATCHES = 0.05
_RETRY_AFTER = 1.0
_LAST_REPORT = 1.0

log = structlog.get_logger()

_Bucket = tuple[str, str]  # a rule's family, and a subject


class _Use(NamedTuple):
    """How a quota stood after a request."""

    limit: Limit
    rule: Rule
    subject: str
    used: int
    period_end: int
    withheld: int | None = None  # what a short period lacks, counted in `used`; None if unknown

    @property
    def bucket(self) -> _Bucket:
        return self.rule.family, self.subject


class _Reported(NamedTuple):
    """The highest threshold that is known to be marked, and what it was a threshold of."""

    percent: float
    capacity: int
    period_end: int
    withheld: int


class Thresholds:
    def __init__(
        self,
        store: LimitStore,
        send: Send,
        clock: Clock = wall_clock,
        are_current: AreCurrent | None = None,
    ) -> None:
        self._store = store
        self._send = send
        self._are_current = are_current
        self._clock = clock
        self._limits: dict[str, Limit] = {}
        self._reported = BoundedCache[_Bucket, _Reported](MAX_REMEMBERED)
        self._reached: dict[_Bucket, _Use] = {}
        self._unsure: dict[_Bucket, _Use] = {}  # reached, but with units that may come back
        self._reporter: asyncio.Task[None] | None = None
        self._noted = asyncio.Event()
        self._mark_plans = BoundedCache(4096, _mark_plan)

    def configure(self, limits: Mapping[str, Limit]) -> bool:
        """Returns whether any has a threshold."""
        self._limits = {name: limit for name, limit in limits.items() if limit.notify_at}
        return bool(self._limits)

    def on_finished(self, verdict: Verdict, status: int) -> None:
        """Call it once a request's charges are settled."""
        if not (verdict.shared or isinstance(self._store, MemoryStore)):
            return  # Redis was down; `on_added` is called when it gets these units
        for index, (rule, _) in enumerate(verdict.plan.charges):
            limit = self._limits.get(rule.limit)
            if not (limit and verdict.numbers):
                continue
            used = verdict.used(index)
            if 100 * (used + 1) > min(100, *limit.notify_at) * rule.capacity:  # a cheap first test
                period_end = nearest_quarter_hour(verdict.at + verdict.reset(index))
                use = _Use(limit, rule, verdict.subjects[index], used, period_end)
                if self._may_be_due(use):
                    exact = not (limit.cost_from or status in limit.refund_status)
                    self._note(self._reached if exact else self._unsure, use)

    def on_added(self, rule: Rule, subject: str, _units: int, used: int, period_end: int) -> None:
        """For units that the store gets after admission, such as a settlement's."""
        if limit := self._limits.get(rule.limit):
            use = _Use(limit, rule, subject, used, nearest_quarter_hour(period_end))
            if self._may_be_due(use):
                self._note(self._unsure if limit.cost_from else self._reached, use)

    async def close(self) -> None:
        """Reports what the last requests reached, if the store answers in time."""
        if self._reporter:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_REPORT):
                    while self._reached or self._unsure:
                        await asyncio.sleep(_BETWEEN_BATCHES)
            self._reporter.cancel()

    def _last_report(self, use: _Use) -> _Reported | None:
        last = self._reported.get(use.bucket)
        return last if last and last[1:3] == (use.rule.capacity, use.period_end) else None

    def _may_be_due(self, use: _Use) -> bool:
        """A period that is used up may be a short one, whose thresholds come sooner."""
        rule = use.rule
        is_spent = rule.follows_account and not rule.unlimited and use.used >= rule.capacity
        return bool(self._unreported(use) or (is_spent and not self._last_report(use)))

    def _unreported(self, use: _Use) -> list[float]:
        if use.rule.unlimited or not (use.rule.calendar and use.used):
            return []
        last = self._last_report(use)
        withheld = use.withheld or (last.withheld if last else 0)
        # In hundredths of a percent, which is all that the file can state, so that it is exact.
        reached = (use.used - withheld) * 10_000 // max(use.rule.capacity - withheld, 1)
        percents = {percent for percent in use.limit.notify_at if round(percent * 100) <= reached}
        return sorted(percent for percent in percents if not last or percent > last.percent)

    def _note(self, pending: dict[_Bucket, _Use], use: _Use) -> None:
        if len(pending) < MAX_PENDING or use.bucket in pending:
            pending[use.bucket] = use
        self._noted.set()
        if not self._reporter:
            self._reporter = asyncio.create_task(self._report_for_ever())

    async def _report_for_ever(self) -> None:
        while await self._noted.wait():
            try:
                await self._report_batch()
            except StoreError:
                await asyncio.sleep(_RETRY_AFTER)
            except Exception:
                log.exception("background_step_failed")
                await asyncio.sleep(_RETRY_AFTER)
            await asyncio.sleep(_BETWEEN_BATCHES)
            if not (self._reached or self._unsure):
                self._noted.clear()

    async def _report_batch(self) -> None:
        """Raises StoreError. What was not dealt with stays pending."""
        await self._report(list(islice(self._reached.values(), _BATCH)))
        await self._read_unsure()

    async def _read_unsure(self) -> None:
        """Asks the store what is really spent: the use, less the reservations still open."""
        if not (uses := list(islice(self._unsure.values(), _BATCH))):
            return
        rules = [rule for use in uses for rule in (use.rule, companion_rule(use.rule))]
        subjects = tuple(use.subject for use in uses for _ in range(2))
        statuses = await self._store.peek(Plan([Charge(rule, 0) for rule in rules]), subjects)
        for use, status, reserved in zip(uses, statuses[::2], statuses[1::2], strict=True):
            _discard(self._unsure, use)
            period_end = nearest_quarter_hour(self._clock() + status.reset)
            used = status.used + status.withheld
            now = use._replace(used=used, period_end=period_end, withheld=status.withheld)
            spent = now._replace(used=max(0, used - reserved.used))
            if self._unreported(spent) or not self._last_report(spent):
                self._note(self._reached, spent)
            if self._unreported(now) != self._unreported(spent):
                self._note(self._unsure, now)  # it depends on how the open requests end

    async def _report(self, uses: list[_Use]) -> None:
        current = await self._current([use for use in uses if use.period_end > self._clock()])
        reached = [(use, percent) for use in current for percent in self._unreported(use)]
        if unmarked := await self._unmarked([(use, _event(use, p)) for use, p in reached]):
            await self._send([event for _, event in unmarked])
            marking = (self._mark(use, event) for use, event in unmarked)
            for error in filter(None, await asyncio.gather(*marking, return_exceptions=True)):
                raise error
        for use in current:
            last = self._last_report(use)
            highest = max(self._unreported(use), default=last.percent if last else -1)
            report = _Reported(highest, use.rule.capacity, use.period_end, use.withheld or 0)
            self._reported.put(use.bucket, report)
        for use in uses:
            _discard(self._reached, use)

    async def _current(self, uses: list[_Use]) -> list[_Use]:
        """Those under their clients' present tiers, with what their periods withhold."""
        if uses and self._are_current:
            answers = await self._are_current([(use.rule, use.subject) for use in uses])
            uses = list(compress(uses, answers))
        known = [use for use in uses if use.withheld is not None or not use.rule.follows_account]
        if asked := [use for use in uses if use.withheld is None and use.rule.follows_account]:
            plan = Plan([Charge(use.rule, 0) for use in asked])
            statuses = await self._store.peek(plan, tuple(use.subject for use in asked))
            known += [u._replace(withheld=s.withheld) for u, s in zip(asked, statuses, strict=True)]
        return known

    async def _unmarked(self, found: list[tuple[_Use, Event]]) -> list[tuple[_Use, Event]]:
        if not found:
            return []
        plan = Plan([self._mark_plans[_calendar(use)].charges[0] for use, _ in found])
        marks = await self._store.peek(plan, tuple(event["id"] for _, event in found))
        return [each for each, mark in zip(found, marks, strict=True) if not mark.used]

    async def _mark(self, use: _Use, event: Event) -> None:
        if (await admit(self._store, self._mark_plans[_calendar(use)], (event["id"],))).allowed:
            log.info(event["type"], **{k: v for k, v in event.items() if k != "type"})


def _discard(pending: dict[_Bucket, _Use], use: _Use) -> None:
    """A later request's entry is kept, at the back, so that a busy bucket starves no other."""
    if (latest := pending.pop(use.bucket, use)) is not use:
        pending[use.bucket] = latest


def _calendar(use: _Use) -> Calendar:
    """One whose present period ends with the quota's, whatever the client's billing day."""
    assert use.rule.calendar
    unit, timezone, _ = use.rule.calendar
    end = datetime.fromtimestamp(use.period_end // SECOND, ZoneInfo(timezone))
    return Calendar(unit, timezone, end.day)


def _mark_plan(calendar: Calendar) -> Plan:
    # No limit in a file can have this name.
    period = LENGTHS[calendar.unit]
    rule = Rule("!notified", "event", "fixed_window", 1, period, 1, calendar=calendar, settles=True)
    return Plan([Charge(rule, 1)])


def _event(use: _Use, percent: float) -> Event:
    """Every gateway gives a threshold the same id, so a receiver can tell a repeat."""
    allowance, used = (units - (use.withheld or 0) for units in (use.rule.capacity, use.used))
    in_dollars = use.limit.in_dollars
    identity = repr((use.bucket, percent, allowance, use.period_end))
    return {
        "id": "evt_" + hashlib.sha256(identity.encode()).hexdigest()[:32],
        "type": "quota_threshold",
        "limit": use.rule.limit,
        "subject": display(use.subject),
        "percent": int(percent) if percent.is_integer() else percent,
        "used": used / DOLLAR if in_dollars else used,
        "allowance": allowance / DOLLAR if in_dollars else allowance,
        "period_end": f"{datetime.fromtimestamp(use.period_end // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}",
        **({"shadow": True} if use.rule.shadow else {}),
    }

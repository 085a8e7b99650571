"""Sums a process's usage by combination, and sends the sums to the store once a second."""

import asyncio
import contextlib
from collections import Counter, deque
from datetime import datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from urllib.parse import quote, unquote
from zoneinfo import ZoneInfo

from policies.background import repeat
from policies.breakdown.file import FileBreakdowns
from policies.breakdown.model import Breakdowns, Share
from policies.breakdown.redis import RedisBreakdowns
from policies.clock import Clock, wall_clock
from policies.model import SECOND, Charge, Plan, Rule, StoreUnavailable
from policies.periods import QUARTER_HOUR, nearest_quarter_hour
from policies.stores import Store
from policies.stores.fleet.store import FleetStore
from policies.stores.ledger import FOREVER, PAGE_SIZE
from policies.tickets import new_ticket

DAY_PART = "day"
# Of the sums that wait for the store. What comes past it shows as "(other)".
MAX_PENDING = 200_000

_SEND_EVERY = 1.0
_SWEEP_EVERY = 60.0
_LAST_SEND = 1.0
# A row is final by then, and the ledger counts what comes later in another period.
_TOO_LATE = 3600 * SECOND

# A quota, a subject, and its period's end, negated if that is a guess; the quarter of an hour in
# which the request came; the parts' names, and the values of all but the day.
Key = tuple[Rule, str, int, int, tuple[str, ...], tuple[str, ...]]


def open_breakdowns(store: Store, file: Path) -> Breakdowns:
    return RedisBreakdowns(store.client) if isinstance(store, FleetStore) else FileBreakdowns(file)


class Tally:
    def __init__(
        self, store: Store, breakdowns: Breakdowns, sweeps: bool = True, clock: Clock = wall_clock
    ) -> None:
        self.clock = clock
        self._store = store
        self._breakdowns = breakdowns
        self._sweeps = sweeps
        self._open: dict[Key, int] = {}
        self._since = FOREVER  # the earliest time in the open sums
        self._sealed: deque[tuple[dict[Key, int], int]] = deque()
        self._unconfirmed: tuple[list[Share], str, int, int] | None = None
        self._sender, self._number = new_ticket(), 0
        self._sending = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """A write to the file goes on when it is cancelled, so a stop lets each send finish."""
        if not self._tasks:
            self._tasks = [repeat(lambda: asyncio.shield(self.send()), _SEND_EVERY)]
            self._tasks += [repeat(self.sweep, _SWEEP_EVERY)] if self._sweeps else []

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.send(), _LAST_SEND)

    def add(self, key: Key, units: int, at: int) -> None:
        if (before := self._open.get(key)) is not None:
            self._open[key] = before + units
        elif len(self._open) < MAX_PENDING:
            self._open[key] = units
        if at < self._since:
            self._since = at

    async def send(self) -> None:
        """What the store does not take is kept for the next time."""
        async with self._sending:
            with contextlib.suppress(StoreUnavailable):
                await self._send_sealed()
                if self._open and self._reachable:
                    self._seal()
                    await self._send_sealed()

    @property
    def _reachable(self) -> bool:
        return self._store.available or not isinstance(self._store, FleetStore)

    def _seal(self) -> None:
        sums = iter(self._open.items())
        while some := dict(islice(sums, PAGE_SIZE)):
            self._sealed.append((some, self._since))
        self._open, self._since = {}, FOREVER

    async def _send_sealed(self) -> None:
        while self._reachable and (self._unconfirmed or self._sealed):
            if not self._unconfirmed:
                shares = await self._shares(self._sealed[0][0])
                self._number += 1
                self._unconfirmed = shares, self._sender, self._number, self._sealed.popleft()[1]
            await self._breakdowns.add(*self._unconfirmed)
            self._unconfirmed = None

    async def _shares(self, sums: dict[Key, int]) -> list[Share]:
        now = self.clock()
        ends = await self._true_ends({key[:2] for key in sums if -key[2] > now})
        units = Counter[tuple[str, str, int, str]]()
        for (rule, subject, end, quarter, names, values), count in sums.items():
            end = ends.get((rule, subject), -end) if -end > now else abs(end)
            if end + _TOO_LATE > now:
                assert rule.calendar
                text = _template(names, rule.calendar.timezone, quarter).format(*values)
                units[subject, rule.family, nearest_quarter_hour(end), text] += count
        return [Share(*key, count) for key, count in units.items()]

    async def _true_ends(self, buckets: set[tuple[Rule, str]]) -> dict[tuple[Rule, str], int]:
        """Only the store knows where a client's open period ends."""
        if not (asked := list(buckets)):
            return {}
        plan = Plan([Charge(rule, 0) for rule, _ in asked])
        statuses = await self._store.peek(plan, tuple(subject for _, subject in asked))
        answers = zip(asked, statuses, strict=True)
        return {bucket: self.clock() + status.reset for bucket, status in answers if status.reset}

    async def sweep(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            while self._reachable and await self._breakdowns.sweep(self.clock()):
                await asyncio.sleep(0.01)  # which leaves the store mostly to requests


@lru_cache(maxsize=1024)
def _template(names: tuple[str, ...], timezone: str, quarter: int) -> str:
    day = datetime.fromtimestamp(quarter * QUARTER_HOUR // SECOND, ZoneInfo(timezone)).date()
    return " ".join(f"{quote(name)}:{day if name == DAY_PART else '{}'}" for name in names)


def values_of(combination: str) -> dict[str, str]:
    """By the parts' names. Each is a day, or is written as a subject is."""
    parts = (part.partition(":") for part in combination.split(" "))
    return {unquote(name): value for name, _, value in parts}

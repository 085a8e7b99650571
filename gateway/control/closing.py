"""Closes periods. At the end their terms are fixed; an hour later they are final, and announced.

One process of a fleet leads. Each row shows how far it has come, so any other can take over. The
store's marks say until when all periods are "fixed", "final" and "announced"; "since" when they
have been closed at all; and which "file" has been in force, from "file_since".
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from time import monotonic

import structlog

from gateway.control import terms
from gateway.control.record import is_usage, row_of
from gateway.events.sender import Event
from gateway.events.thresholds import Send
from gateway.limiter.limiter import Limiter
from policies.model import SECOND, StoreError
from policies.outbox.model import Full
from policies.stores.ledger import FOREVER, Entry, Ledger, Marks, decode_terms

STEP_EVERY = 1.0
FINAL_AFTER = 3600 * SECOND

_JUMP = 60.0  # seconds, of the store's clock against the time that has passed
# After an outage, gateways get this long to send the usage that they have kept.
_AFTER_OUTAGE = 5.0

log = structlog.get_logger()

_Work = Callable[[list[Entry]], Awaitable[bool]]  # returns whether it changed any


class _Replaced(StoreError):
    """Another process leads now."""


class Closer:
    """Run `close` and `announce` apart, so that a receiver that is down delays no invoice."""

    def __init__(
        self, limiter: Callable[[], Limiter], send: Send, elapsed: Callable[[], float] = monotonic
    ) -> None:
        """`limiter` gives the present one, and `elapsed` is a clock that never jumps."""
        self._limiter = limiter
        self._send = send
        self._elapsed = elapsed
        self._offset: float | None = None
        self._wait_until = 0.0
        self._marks: Marks | None = None  # while we lead

    async def close(self) -> None:
        limiter = self._limiter()
        if not (ledger := limiter.store.ledger):
            return
        now = ledger.now()
        self._notice_jump(now)
        try:
            is_billed = any(limit.billable for limit in limiter.settings.limits.values())
            if is_billed or await ledger.last_end(FOREVER):
                await self._close(limiter, ledger, now)
        except _Replaced:
            pass
        except StoreError:
            self._wait_until = max(self._wait_until, self._elapsed() + _AFTER_OUTAGE)

    def _notice_jump(self, now: int) -> None:
        earlier, self._offset = self._offset, now / SECOND - self._elapsed()
        if earlier is not None and abs(self._offset - earlier) > _JUMP:
            self._wait_until = self._elapsed() + FINAL_AFTER / SECOND
            seconds = round(self._offset - earlier)
            log.warning("clock_jumped", seconds=seconds, effect="no period is closed for an hour")

    async def _lead(self, ledger: Ledger, **marks: int) -> Marks:
        self._marks = await ledger.lead(marks)
        if self._marks is None:
            raise _Replaced
        return self._marks

    async def _close(self, limiter: Limiter, ledger: Ledger, now: int) -> None:
        marks, file = await self._lead(ledger), terms.file_mark(limiter)
        if marks.get("file") != file:
            marks = await self._lead(
                ledger, file=file, file_since=now, since=marks.get("since", now)
            )
        if self._elapsed() < self._wait_until:
            return

        async def fix(entries: list[Entry]) -> bool:
            await terms.fix_terms(limiter, ledger, entries, marks)
            return not all(decode_terms(entry.terms).start for entry in entries)

        # A mark moves only to the end of a real period, so that a clock which is ahead for hours
        # does not close the periods in between.
        if (ended := await ledger.last_end(now)) > (fixed := marks.get("fixed", 0)):
            await self._for_all(ledger, fixed, ended, fix)
            await self._lead(ledger, fixed=ended)
        final = marks.get("final", 0)
        if ended > final and (due := await ledger.last_end(now - FINAL_AFTER)) > final:
            await self._lead(ledger, final=due)

    async def announce(self) -> None:
        limiter, marks = self._limiter(), self._marks
        if not (marks and (ledger := limiter.store.ledger)):
            return

        async def send(entries: list[Entry]) -> bool:
            # Usage from an outage may have made rows since the terms were fixed.
            entries = await terms.fix_terms(limiter, ledger, entries, marks)
            due = [
                entry
                for entry in entries
                if entry.end > marks["since"] and not decode_terms(entry.terms).announced
            ]
            if not (due and limiter.settings.events):
                return False
            await self._send_when_there_is_room(ledger, [_event(e) for e in due if is_usage(e)])
            announced = [decode_terms(e.terms)._replace(announced=True).encode() for e in due]
            await ledger.set_terms(due, announced)
            return True

        if (final := marks.get("final", 0)) > (done := marks.get("announced", 0)):
            with contextlib.suppress(StoreError):
                await self._for_all(ledger, done, final, send)
                await self._lead(ledger, announced=final)

    async def _send_when_there_is_room(self, ledger: Ledger, events: list[Event]) -> None:
        while True:
            try:
                return await self._send(events)
            except Full:
                await asyncio.sleep(STEP_EVERY)
                await self._lead(ledger)

    async def _for_all(self, ledger: Ledger, after: int, until: int, work: _Work) -> None:
        """Repeats until a whole pass changes nothing, since a failover makes a scan miss rows."""
        cursor, changed, renewed = None, False, monotonic()
        while True:
            entries, cursor = await ledger.read(after, until, cursor)
            changed |= await work([entry for entry in entries if entry.terms])
            if monotonic() - renewed > STEP_EVERY:
                await self._lead(ledger)
                renewed = monotonic()
            if cursor is None:
                if not changed:
                    return
                changed = False


def _event(entry: Entry) -> Event:
    its = decode_terms(entry.terms)
    identity = f"{entry.limit} {entry.subject} {its.start} {entry.end}"
    return {
        "id": "evt_" + hashlib.sha256(identity.encode()).hexdigest()[:32],
        "type": "period_closed",
        **row_of(entry, its, True).as_object(),
    }

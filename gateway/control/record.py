"""The record of quotas, as rows of the export."""

from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from gateway.control import terms
from gateway.limiter.limiter import Limiter
from gateway.limiter.usage import amount
from gateway.subjects import client_subject, display
from policies.model import SECOND, QuotaTerms
from policies.rates import DAY
from policies.stores.ledger import FOREVER, Cursor, Entry, Ledger, decode_terms

COLUMNS = (
    *("limit", "subject", "tier", "period_start", "period_end"),
    *("used", "allowance", "overage", "late", "final"),
)

Month = tuple[int, int]  # with its year first


class Selection(NamedTuple):
    """Which rows to export. With no month and no date, those of the periods in progress."""

    month: Month | None = None  # in which their periods began
    ended_since: date | None = None  # only final ones, that ended on or after this
    client: str | None = None


class Row(NamedTuple):
    """One line of the export."""

    family: str
    subject: str
    period_start: str
    period_end: str
    tier: str
    used: int
    allowance: int | None
    counted: int  # against the allowance, which leaves out use before a reset
    late: int
    final: bool
    in_dollars: bool
    shadow: bool
    parts: dict[str, str] | None = None  # by column, if it is one piece of a row

    @property
    def texts(self) -> tuple[str, ...]:
        limit = self.family.partition(":")[0]
        return limit, display(self.subject), self.tier, self.period_start, self.period_end

    @property
    def figures(self) -> tuple[int | None, ...]:
        past = 0 if self.allowance is None else min(self.counted, self.used) - self.allowance
        return self.used, self.allowance, max(0, past), self.late

    def as_object(self) -> dict[str, Any]:
        figures = (amount(units, self.in_dollars) for units in self.figures)
        described = dict(zip(COLUMNS, (*self.texts, *figures, self.final), strict=True))
        if self.parts:  # these two belong to the whole row, and must not be summed twice
            described |= {"overage": None, "late": None, **self.parts}
        flags = {"money": self.in_dollars, "shadow": self.shadow}
        return described | {flag: True for flag, is_set in flags.items() if is_set}


def row_of(entry: Entry, its: QuotaTerms, final: bool) -> Row:
    start, end = _in_zone(its.start, its.timezone), _in_zone(entry.end, its.timezone)
    return Row(
        entry.family,
        entry.subject,
        start,
        end,
        its.tier,
        entry.total,
        its.allowance,
        entry.used,
        entry.late,
        final,
        its.in_dollars,
        its.shadow,
    )


@lru_cache(maxsize=1024)
def _in_zone(time: int, timezone: str) -> str:
    there = datetime.fromtimestamp(time // SECOND, ZoneInfo(timezone))
    return there.isoformat().replace("+00:00", "Z")


def is_usage(entry: Entry) -> bool:
    """An entry whose name has "!" is no usage: it marks a threshold's event as sent."""
    return bool(entry.total or entry.late) and "!" not in entry.limit


def _midnight(day: date) -> int:
    return int(datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()) * SECOND


def _ends(selection: Selection, now: int, final: int) -> tuple[int, int]:
    """The earliest and latest times at which the selected periods can end, in any time zone."""
    month, since, _ = selection
    after, until = (0 if month or since else now), FOREVER
    if month:
        after = _midnight(date(*month, 1)) - DAY
        until = after + 64 * DAY
    return (max(after, _midnight(since) - DAY), min(until, final)) if since else (after, until)


async def count_rows(limiter: Limiter, selection: Selection) -> int:
    """Roughly; 0 if that is not known."""
    if selection.client or not (ledger := limiter.store.ledger):
        return 0
    final = (await ledger.marks()).get("final", 0)
    return await ledger.count(*_ends(selection, ledger.now(), final))


async def read_rows(
    limiter: Limiter, selection: Selection, cursor: Cursor
) -> tuple[list[Row], Cursor]:
    if not (ledger := limiter.store.ledger):
        return [], None
    # The marks come first, so that no row is called final with figures from before it was.
    marks, now = await ledger.marks(), ledger.now()
    final = marks.get("final", 0)
    (after, until), place = cursor or (_ends(selection, now, final), None)
    if selection.client:
        entries, place = (
            await ledger.entries_of(client_subject(selection.client), after, until),
            None,
        )
    else:
        entries, place = await ledger.read(after, until, place)
    entries = list(filter(is_usage, entries))
    closed = [entry for entry in entries if entry.terms and entry.end <= final]
    rows = [
        row_of(entry, decode_terms(entry.terms), True)
        for entry in await terms.fix_terms(limiter, ledger, closed, marks)
    ]
    rows += await _rows_not_final(limiter, ledger, [e for e in entries if e.end > final], marks)
    month = f"{selection.month[0]:04}-{selection.month[1]:02}" if selection.month else ""
    since = str(selection.ended_since or "")
    wanted = [row for row in rows if row.period_start.startswith(month) and row.period_end >= since]
    return wanted, place and ((after, until), place)


async def rows_not_final(limiter: Limiter, client: str) -> list[Row]:
    """Of one client, by its subject."""
    if not (ledger := limiter.store.ledger):
        return []
    marks = await ledger.marks()
    entries = await ledger.entries_of(client, marks.get("final", 0), FOREVER)
    return await _rows_not_final(limiter, ledger, list(filter(is_usage, entries)), marks)


async def _rows_not_final(
    limiter: Limiter, ledger: Ledger, entries: list[Entry], marks: dict[str, int]
) -> list[Row]:
    """An open period follows the file, the account and the stored changes as they are now."""
    rows, now = [], ledger.now()
    for entry, account in zip(entries, await terms.accounts_of(ledger, entries), strict=True):
        if not entry.terms:
            if rule := terms.unrecorded_rule(limiter, entry):
                assert rule.calendar
                its = rule.terms._replace(start=rule.calendar.start_before(entry.end))
                rows.append(row_of(entry, its, False))
        elif entry.end <= now:
            rows.append(row_of(entry, terms.terms_at_end(limiter, entry, account, marks), False))
        elif entry.late or entry.has_begun(now):
            rows.append(row_of(entry, terms.terms_at(limiter, entry, account, now), False))
    return rows

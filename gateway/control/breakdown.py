"""Splits the export's rows by the parts of their `breakdown`, and carries those in backups."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from gateway.control.record import Row
from gateway.limiter.limiter import Limiter
from gateway.subjects import display
from policies.breakdown.model import Breakdowns, RowId, Share
from policies.breakdown.tally import open_breakdowns, values_of
from policies.model import SECOND
from policies.stores.ledger import Cursor

OTHER = "(other)"

Parts = Mapping[str, str]  # each one's name in the store, by its column


def store_of(limiter: Limiter) -> Breakdowns:
    return open_breakdowns(limiter.store, limiter.settings.store.file)


async def split(
    limiter: Limiter, rows: list[Row], parts: Parts, cursor: Cursor
) -> tuple[list[Row], Cursor]:
    """Splits rows, beginning at the index `cursor`, for as many as one read of the store gives."""
    start, pieces = cursor or 0, []
    found = await store_of(limiter).read(list(map(_id_of, rows[start:]))) if rows else []
    for row, units in zip(rows[start:], found, strict=False):
        pieces += _pieces(row, units, parts)
        await asyncio.sleep(0)
    return pieces, start + len(found) if start + len(found) < len(rows) else None


def _id_of(row: Row) -> RowId:
    end = int(datetime.fromisoformat(row.period_end).timestamp()) * SECOND
    return RowId(row.subject, row.family, end)


def _pieces(row: Row, units: Mapping[str, int], parts: Parts) -> list[Row]:
    """They add up to the row, since "(other)" has the difference, which may be negative."""
    sums = Counter[tuple[str, ...]]()
    for combination, count in units.items():
        values = values_of(combination)
        sums[tuple([values.get(name, OTHER) for name in parts.values()])] += count
    sums[(OTHER,) * len(parts)] += row.used - sums.total()
    return [
        row._replace(used=count, parts=dict(zip(parts, map(display, key), strict=True)))
        for key, count in sorted(sums.items())
        if count
    ]


async def read_shares(limiter: Limiter, cursor: Cursor) -> tuple[list[Share], Cursor]:
    """A cursor has the rows that are listed and not yet read, and the place of the next ones."""
    store = store_of(limiter)
    rows, place = cursor if cursor and cursor[0] else await store.rows(cursor and cursor[1])
    found = await store.read(rows) if rows else []
    shares = [
        Share(row.subject, row.family, row.end, combination, count)
        for row, units in zip(rows, found, strict=False)
        for combination, count in units.items()
    ]
    rest = rows[len(found) :]
    return shares, (rest, place) if rest or place else None


async def merge_shares(limiter: Limiter, shares: list[Share], origin: str) -> None:
    await store_of(limiter).merge(shares, origin)

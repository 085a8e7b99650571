"""The route that exports the record of quotas, as JSON or CSV."""

import contextlib
import csv
import io
import re
from collections.abc import AsyncIterator, Iterable
from datetime import date
from typing import Any

from aiohttp import web

from gateway.admin.common import SUPERVISOR, AdminError, in_worker, needs, takes
from gateway.admin.streams import json_list, pages, stream
from gateway.config.values import suggest
from gateway.control import breakdown, record
from gateway.control.record import COLUMNS, Row, Selection
from gateway.limiter.usage import amount
from policies.rates import Dollars

ROWS_HEADER = "X-Estimated-Rows"
# A scan of Redis can repeat what it gave a moment ago.
_ROWS_REMEMBERED = 10_000
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")  # noqa: RUF001 - some spreadsheets take the wide ones

routes = web.RouteTableDef()


def _selection(request: web.Request) -> Selection:
    query, month, since = request.query, None, None
    if (text := query.get("period")) is not None:
        if not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", text):
            raise AdminError(400, "bad_request", "write the period as a year and month: 2026-12")
        month = int(text[:4]), int(text[5:])
    if (text := query.get("ended_since")) is not None:
        with contextlib.suppress(ValueError):
            since = date.fromisoformat(text)
        if not since or since.isoformat() != text:
            raise AdminError(400, "bad_request", "write the date with its year first: 2027-03-01")
    if (client := query.get("client")) is not None and not (client := client.strip()):
        raise AdminError(400, "bad_request", "the client's name is empty")
    return Selection(month, since, client)


async def _pages_of_rows(request: web.Request, selection: Selection) -> AsyncIterator[list[Row]]:
    seen: set[tuple[object, ...]] = set()
    seen_earlier = seen
    async for page in pages(request, record.read_rows, selection):
        rows = []
        for row in page:
            if (key := row[:4]) not in seen and key not in seen_earlier:
                seen.add(key)
                rows.append(row)
        if len(seen) > _ROWS_REMEMBERED:
            seen, seen_earlier = set(), seen
        yield rows


def _parts(request: web.Request) -> breakdown.Parts:
    if (text := request.query.get("by")) is None:
        return {}
    limits = request.app[SUPERVISOR].config.settings.limits.values()
    known = {str(part): None for limit in limits for part in limit.breakdown}
    parts = {}
    for name in map(str.strip, text.split(",")):
        parts[name] = name if name in known else name.lower()  # as a header's name is stored
        if parts[name] not in known:
            choices = f"there are: {', '.join(known)}" if known else "give a quota a breakdown"
            problem = f'no breakdown has "{name[:40]}"; {suggest(name[:40], known)}{choices}'
            raise AdminError(400, "bad_request", problem)
    return parts


async def _split(
    request: web.Request, source: AsyncIterator[list[Row]], parts: breakdown.Parts
) -> AsyncIterator[list[Row]]:
    async for rows in source:
        async for pieces in pages(request, breakdown.split, rows, parts):
            yield pieces


async def usage_rows(request: web.Request) -> AsyncIterator[dict[str, Any]]:
    """The present period's, as the export's JSON has them, with `counted`."""
    async for rows in _pages_of_rows(request, Selection()):
        for row in rows:
            yield row.as_object() | {"counted": amount(row.counted, row.in_dollars)}


def _figure(units: int | None, in_dollars: bool) -> object:
    if units is None:
        return "unlimited"
    return str(Dollars(units)).replace("$", "") if in_dollars else units


def _text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _cells(row: Row) -> list[object]:
    limit, *texts = map(_text, row.texts)
    figures = [_figure(units, row.in_dollars) for units in row.figures]
    if row.parts:
        figures[2:] = "", ""  # see `Row.as_object`
    parts = map(_text, (row.parts or {}).values())
    return [limit + " (shadow)" * row.shadow, *texts, *figures, str(row.final).lower(), *parts]


def _csv(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


async def _as_csv(source: AsyncIterator[list[Row]], parts: Iterable[str]) -> AsyncIterator[bytes]:
    start = _csv([[*COLUMNS, *parts]])
    async for rows in source:
        yield start + _csv(map(_cells, rows))
        start = b""


@routes.get("/api/usage", allow_head=False)
@needs("read")
@takes("period", "ended_since", "client", "by", "format")
async def _export(request: web.Request) -> web.StreamResponse:
    selection, form = _selection(request), request.query.get("format", "json")
    parts, rows = _parts(request), _pages_of_rows(request, selection)
    if form not in ("json", "csv"):
        raise AdminError(400, "bad_request", "the format is json or csv")
    headers = {
        "Content-Type": "text/csv; charset=utf-8" if form == "csv" else "application/json",
        ROWS_HEADER: str(0 if parts else await in_worker(request, record.count_rows, selection)),
    }
    if parts:
        rows = _split(request, rows, parts)
    chunks = _as_csv(rows, parts) if form == "csv" else json_list("usage", rows, Row.as_object)
    return await stream(request, chunks, headers)

"""The routes that read and reset allowances, and export the record of quotas."""

import contextlib
import csv
import io
import re
from collections.abc import AsyncIterator, Iterable
from datetime import date
from typing import Any

from aiohttp import web

from gateway.admin.calls import call_of
from gateway.admin.common import SUPERVISOR, AdminError, ask_one, changes, in_worker, needs, takes
from gateway.admin.streams import json_list, pages, stream
from gateway.config.values import suggest
from gateway.control import ban_actions, breakdown, record, subject_usage
from gateway.control.change_list import BadChange
from gateway.control.record import COLUMNS, Row, Selection
from gateway.control.subject_usage import Who
from gateway.limiter.usage import Usage, amount
from policies.rates import Dollars

ROWS_HEADER = "X-Estimated-Rows"

_MAX_SUBJECTS = 10_000  # of one client's keys and compound subjects
# A scan of Redis can repeat what it gave a moment ago.
_ROWS_REMEMBERED = 10_000
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")  # noqa: RUF001 - some spreadsheets take the wide ones

routes = web.RouteTableDef()


async def _who(request: web.Request) -> Who:
    name, found = request.match_info["who"], set[str]()
    async for page in pages(request, subject_usage.find_subjects, name):
        found |= page
        if len(found) > _MAX_SUBJECTS:
            problem = f"it has over {_MAX_SUBJECTS:,} subjects; name one, as `top` shows it"
            raise AdminError(400, "bad_request", problem)
    return Who(name, frozenset(found))


async def _answer(request: web.Request, usage: Usage) -> web.Response:
    """Adds `banned`, since a subject with a full allowance may still be banned."""
    who = request.match_info["who"]
    try:
        bans = await ask_one(request, "run_with_follower", ban_actions.listing, who, 0)
    except BadChange:  # nothing of that kind can be banned
        bans = {"total": 0}
    return web.json_response(usage | {"banned": bans["total"] > 0})


@routes.get("/api/usage/{who:.+}")
@needs("read")
async def _usage(request: web.Request) -> web.Response:
    usage = await in_worker(request, subject_usage.usage_of, await _who(request))
    return await _answer(request, usage)


@routes.delete("/api/usage/{who:.+}")
@changes("reset", "support", needs_store=False)
@takes("limit")
async def _reset(request: web.Request) -> web.Response:
    supervisor = request.app[SUPERVISOR]
    limits, only = supervisor.config.settings.limits, request.query.get("limit")
    if only is not None and only not in limits:
        raise AdminError(400, "bad_request", f"no such limit; there are: {', '.join(limits)}")
    who = await _who(request)
    before = await in_worker(request, subject_usage.usage_of, who)
    if only and limits[only].in_flight:
        raise AdminError(400, "bad_request", f"{only} counts requests that are still in flight")
    if only in before["not_covered"] and before["known"]:
        per = " and ".join(map(str, limits[str(only)].per))
        raise AdminError(400, "bad_request", f"{only} counts by {per}, so name one of those")
    names = [only] if only else [name for name, limit in limits.items() if not limit.in_flight]
    # In every worker, since each remembers refusals of its own.
    await supervisor.workers.ask("run", subject_usage.reset, who, names)
    call = call_of(request)
    call.describe(who=before["who"])
    call.actor.log("reset", {"who": before["who"], "limit": only})
    after = await in_worker(request, subject_usage.usage_of, who, before["not_covered"])
    return await _answer(request, after | {"who": before["who"], "known": before["known"]})


# The export


def _selection(request: web.Request) -> Selection:
    query, month, since = request.query, None, None
    if (text := query.get("period")) is not None:
        if not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", text):
            raise AdminError(400, "bad_request", "write the period as a year and month: 2026-12")
        month = int(text[:4]), int(text[5:])
    if (text := query.get("ended_since")) is not None:
        with contextlib.suppress(ValueError):
            since = date.fromisoformat(text)
        if str(since) != text:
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
    return "-" * (units < 0) + str(Dollars(abs(units)))[1:] if in_dollars else units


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

"""The routes that back up and restore quotas, their record, stored changes and the audit trail."""

import asyncio
import io
import json
from collections import Counter
from collections.abc import AsyncIterator

import structlog
from aiohttp import web

from gateway.admin import changes as stored_changes
from gateway.admin.backup_file import BadBackup, Header, Reader, Writer
from gateway.admin.calls import call_of
from gateway.admin.common import AdminError, changes, in_worker, needs, takes
from gateway.admin.forget import without_forgotten
from gateway.admin.streams import pages, stream
from gateway.admin.trail import TRAIL
from gateway.control import breakdown, forget, transfer
from policies.stores.ledger import Origins

# It is checked whole before anything changes, and there may be no disk to hold it meanwhile.
MAX_BACKUP = 256 * 2**20

routes = web.RouteTableDef()
log = structlog.get_logger()


@routes.get("/api/backup", allow_head=False)
@needs("admin")
async def _backup(request: web.Request) -> web.StreamResponse:
    async def chunks() -> AsyncIterator[bytes]:
        known, writer = await in_worker(request, transfer.origins, {}), Writer()
        own = next((origin for origin, kind in known.items() if kind == "self"), "")
        now = await in_worker(request, forget.store_time)
        yield writer.header(Header(own, [origin for origin in known if origin != own], now))
        async for accounts in pages(request, transfer.read_accounts):
            yield writer.page("accounts", list(accounts.items()))
        async for entries in pages(request, transfer.read_entries):
            yield writer.page("quotas", entries)
        async for shares in pages(request, breakdown.read_shares):
            yield writer.page("breakdown", shares)
        async for page in stored_changes.export(request):
            yield writer.page("changes", page)
        async for audited in request.app[TRAIL].pages():
            yield writer.page("audit", audited)
        async for hashes in pages(request, forget.read_hashes):
            yield writer.page("forgotten", list(hashes.items()))
        yield writer.end()
        log.info("backed_up")

    return await stream(request, chunks(), {"Content-Type": "application/gzip"})


async def _receive(request: web.Request) -> bytes:
    file = io.BytesIO()
    try:
        async for chunk in request.content.iter_any():
            if file.tell() + len(chunk) > MAX_BACKUP:
                problem = f"nothing was restored, as it is over {MAX_BACKUP >> 20} MiB"
                raise AdminError(413, "bad_backup", problem)
            file.write(chunk)
    except ConnectionError:
        raise AdminError(400, "bad_backup", "nothing was restored, as it did not arrive") from None
    return file.getvalue()


@routes.post("/api/restore")
@changes("restore", "admin", repeatable=True, receive=_receive)
@takes("reason")
async def _restore(request: web.Request) -> web.StreamResponse:
    call = call_of(request)
    file = io.BytesIO(call.body)
    try:
        counts = await _check(file)
    except BadBackup as cause:
        raise AdminError(400, "bad_backup", f"nothing was restored, as {cause}") from None
    reader = Reader(file)
    origin = await _origin_to_add(request, reader.header) if counts["quotas"] else ""
    known = await in_worker(request, transfer.origins, {}) if counts["quotas"] else {}
    saved_at = reader.header.made_at if known.get(reader.header.origin) == "self" else 0

    async def progress() -> AsyncIterator[bytes]:
        done = lifted = 0
        for kind, page in reader.pages():
            items = await without_forgotten(request, kind, page, reader.header.made_at)
            if not items:
                pass
            elif kind == "forgotten":
                await in_worker(request, forget.add_hashes, dict(items))
            elif kind == "breakdown":
                await in_worker(request, breakdown.merge_shares, items, origin)
            elif kind == "accounts":
                await in_worker(request, transfer.merge_accounts, dict(items))
            elif kind == "quotas":
                has_accounts = counts["accounts"] > 0
                await in_worker(
                    request, transfer.merge_entries, items, origin, has_accounts, saved_at
                )
            elif kind == "audit":
                await request.app[TRAIL].restore(items)
            else:
                lifted += await stored_changes.restore(request, items)
            done += len(page)
            yield _line({"done": done, "total": counts.total()})
        outcome = {**counts, "added": bool(origin), "lifted": lifted}
        log.info("restored", **outcome)
        call.describe(quotas=counts["quotas"], changes=counts["changes"])
        yield call.ends_with(_line({"restored": True, **outcome}))

    return await stream(request, progress(), {"Content-Type": "application/x-ndjson"})


def _line(content: object) -> bytes:
    return json.dumps(content).encode() + b"\n"


async def _check(file: io.BytesIO) -> Counter[str]:
    counts = Counter(accounts=0, quotas=0, changes=0, audit=0)
    for kind, items in Reader(file).pages():
        counts[kind] += len(items)
        await asyncio.sleep(0)
    return counts


async def _origin_to_add(request: web.Request, header: Header) -> str:
    """The backup's origin, or "" if adding its usage would count some of it twice."""
    known = await in_worker(request, transfer.origins, {})
    if not known:
        problem = "nothing was restored, as the backup has quotas and no limit here is one"
        raise AdminError(409, "no_quotas", problem)
    kinds = {known.get(origin) for origin in (header.origin, *header.includes)}
    adds = kinds == {None} or (known.get(header.origin) == "added" and "self" not in kinds)
    more: Origins = {origin: "included" for origin in header.includes if origin not in known}
    if header.origin not in known:
        more[header.origin] = "added" if adds else "included"
    await in_worker(request, transfer.origins, more)
    return header.origin if adds else ""

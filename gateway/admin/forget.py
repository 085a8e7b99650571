"""The routes that erase a client, and what keeps it out of a restore."""

import asyncio
import re
from typing import Any

from aiohttp import web

from gateway.admin.calls import call_of
from gateway.admin.changes import Name, Reasoned, act, body_of
from gateway.admin.common import SUPERVISOR, ask_one, changes, in_worker, needs
from gateway.admin.history import HISTORY
from gateway.admin.streams import pages
from gateway.control import audit, client_actions, forget
from gateway.subjects import client_subject, display
from policies.audit.model import Entry

# Other gateways list a client's newest subjects within a second.
_LAST_NOTES = 1.2
_WORD = re.compile(r"[\w.@-]*\w")

routes = web.RouteTableDef()


class _Forget(Reasoned):
    client: Name


@routes.get("/api/forget/{client:.+}")
@needs("admin")
async def _preview(request: web.Request) -> web.Response:
    who = request.match_info["client"].strip()
    return web.json_response(await in_worker(request, forget.preview, who))


@routes.post("/api/forget")
@changes("forget", "admin", repeatable=True)
async def _forget(request: web.Request) -> web.Response:
    """The answer is kept for retries, so it does not name the client."""
    supervisor, body = request.app[SUPERVISOR], await body_of(request, _Forget)
    client = await act(request, forget.begin, body.client)
    if supervisor.config.settings.store.url:
        await asyncio.sleep(_LAST_NOTES)
    async for _ in pages(request, forget.erase_buckets_of, client):
        pass
    await in_worker(request, forget.erase_record, client)
    await ask_one(request, "run_with_follower", forget.erase_history, client)
    async for _ in pages(request, forget.erase_events, client):
        pass
    await supervisor.workers.ask("run", client_actions.forget_refusals)
    await request.app[HISTORY].forget(display(client))
    await call_of(request).forget(display(client))
    return web.json_response({"forgotten": True})


async def without_forgotten(
    request: web.Request, kind: str, items: list[Any], made_at: int
) -> list[Any]:
    """A page of a backup, without the clients that have been forgotten since it was made."""
    if kind == "forgotten":
        return items
    if kind == "audit":
        return await _masked(request, items, made_at)
    if kind == "changes":
        subjects = ["" if each["kind"] == "ban" else each["subject"] for each in items]
    else:
        subjects = [each[0] if kind == "accounts" else each.subject for each in items]
    gone = await in_worker(request, forget.forgotten_since, set(subjects), made_at)
    return [item for item, subject in zip(items, subjects, strict=True) if subject not in gone]


async def _masked(request: web.Request, entries: list[Entry], made_at: int) -> list[Entry]:
    """Only a hash of each name is left, so every word that may be one is looked up."""
    words: set[str] = set()
    for _, text in entries:
        record = audit.Record.decode(text)
        words.update([record.who, record.who.rpartition("/")[0], *record.who.split("|")])
        words.update(_WORD.findall(" ".join([record.reason, *record.details.values()])))
    names = {client_subject(word): word for word in words if word}
    for subject in await in_worker(request, forget.forgotten_since, set(names), made_at):
        entries = [(id, audit.without_name(text, names[subject])) for id, text in entries]
    return entries

"""The routes that erase a client, and the filter that keeps it out of a restore."""

import asyncio
import re
from typing import Any, get_args

from aiohttp import web
from pydantic import Field

from gateway.admin.bodies import Name, Reasoned, body_of
from gateway.admin.calls import call_of
from gateway.admin.changes import act
from gateway.admin.common import SUPERVISOR, AdminError, ask_one, changes, in_worker, needs, takes
from gateway.admin.history import HISTORY
from gateway.admin.streams import pages
from gateway.control import audit, client_actions, forget
from gateway.subjects import client_subject, display, value_subject
from policies.audit.model import Entry

# Other gateways take up to a second to add a client's newest subjects to the index.
_INDEX_DELAY = 1.2
_WORD = re.compile(r"[\w.@-]*\w")

routes = web.RouteTableDef()


class _Forget(Reasoned):
    client: Name
    meaning: forget.Meaning | None = Field(default=None, alias="as")


@routes.get("/api/forget/{client:.+}")
@needs("admin")
@takes("as")
async def _preview(request: web.Request) -> web.Response:
    who, meaning = request.match_info["client"].strip(), request.query.get("as")
    if meaning not in (None, *get_args(forget.Meaning)):
        raise AdminError(400, "bad_request", "as is client, claim or both")
    return web.json_response(await in_worker(request, forget.preview, who, meaning))


@routes.post("/api/forget")
@changes("forget", "admin", repeatable=True)
async def _forget(request: web.Request) -> web.Response:
    """The answer is kept for retries, so it does not name the client."""
    supervisor, body = request.app[SUPERVISOR], await body_of(request, _Forget)
    owners = await in_worker(request, forget.owners_named, body.client, body.meaning)
    for owner in owners:
        await act(request, forget.begin, owner)
    if supervisor.config.settings.store.url:
        await asyncio.sleep(_INDEX_DELAY)
    for owner in owners:
        await _erase(request, owner)
    await supervisor.workers.ask("run", client_actions.forget_refusals)
    for name in set(map(display, owners)):
        await request.app[HISTORY].forget(name)
    await call_of(request).forget(display(client_subject(body.client)))
    return web.json_response({"forgotten": True})


async def _erase(request: web.Request, owner: str) -> None:
    async for _ in pages(request, forget.erase_buckets_of, owner):
        pass
    await in_worker(request, forget.erase_record, owner)
    await ask_one(request, "run_with_follower", forget.erase_history, owner)
    async for _ in pages(request, forget.erase_events, owner):
        pass


async def without_forgotten(
    request: web.Request, kind: str, items: list[Any], made_at: int
) -> list[Any]:
    """A page of a backup, without the clients that have been forgotten since it was made."""
    if kind == "forgotten":
        return items
    if kind == "audit":
        return await _masked(request, items, made_at)
    if kind == "changes":
        subjects = ["" if each.kind == "ban" else each.subject for each in items]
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
    names = {each(word): word for word in words if word for each in (client_subject, value_subject)}
    for subject in await in_worker(request, forget.forgotten_since, set(names), made_at):
        entries = [(id, audit.without_name(text, names[subject])) for id, text in entries]
    return entries

"""The routes that read and reset allowances."""

from aiohttp import web

from gateway.admin.calls import call_of
from gateway.admin.common import SUPERVISOR, AdminError, ask_one, changes, in_worker, needs, takes
from gateway.admin.streams import pages
from gateway.control import ban_actions, subject_usage
from gateway.control.change_list import BadChange
from gateway.control.subject_usage import Who
from gateway.limiter.usage import Usage

_MAX_SUBJECTS = 10_000  # of one client's keys and compound subjects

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

"""The routes for bans, overrides and grants."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, TypeVar, cast

import structlog
from aiohttp import web
from pydantic import Field

from gateway.admin.bodies import Name, Reasoned, Timed, body_of
from gateway.admin.calls import call_of
from gateway.admin.common import SUPERVISOR, AdminError, ask_one, changes, in_worker, needs, takes
from gateway.control import ban_actions, change_list, key_bans, override_actions
from gateway.control.names import UNKNOWN_CLIENT
from gateway.control.subject_usage import is_client
from gateway.control.transfer import lifted_versions
from policies.changes.model import PAGE, Change, Full
from policies.model import StoreUnavailable
from policies.rates import parse_count

Result = TypeVar("Result")

_MOST_LISTED = 10_000
_NO_SUCH_KEY = (
    "it matches no client's key that is listed or was seen lately; check that it is exact"
)
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

log = structlog.get_logger()
routes = web.RouteTableDef()


class _Ban(Timed):
    who: Name | None = None
    key: Annotated[str, Field(max_length=65_536)] | None = None


class _Override(Timed):
    number: Name
    burst: Name | None = None


class _Grant(Reasoned):
    client: Name
    limit: Name
    units: Name


def _filters(request: web.Request) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        if (most := parse_count(request.query.get("max", "1000"))) <= _MOST_LISTED:
            return request.query.get("who", "").strip(), most
    raise AdminError(400, "bad_request", f"max is a whole number up to {_MOST_LISTED}")


async def _run(
    request: web.Request, action: Callable[..., Awaitable[Result]], *arguments: Any
) -> Result:
    try:
        return cast(Result, await ask_one(request, "run_with_follower", action, *arguments))
    except Full as error:
        raise AdminError(409, "store_full", str(error)) from None


async def _change(
    request: web.Request, action: Callable[..., Awaitable[Result]], *arguments: Any
) -> Result:
    """When this returns, the change is stored, and in force in all our workers."""
    try:
        result = await _run(request, action, *arguments)
    except StoreUnavailable as cause:
        message = f"the store did not confirm the change, so do not count on it: {cause}"
        log.error("change_failed", cause=str(cause))
        raise AdminError(503, "store_unavailable", message) from None
    with contextlib.suppress(StoreUnavailable):  # then they read it when the store is back
        await request.app[SUPERVISOR].workers.ask("run_with_follower", change_list.catch_up)
    return result


async def act(
    request: web.Request, action: Callable[..., Awaitable[Result]], *arguments: Any
) -> Result:
    """Runs `action(limiter, follower, actor, *arguments)` in a worker, to store a change."""
    return await _change(request, action, call_of(request).actor, *arguments)


def _joined(*warnings: str | None) -> str | None:
    return "; ".join(filter(None, warnings)) or None


@routes.get("/api/bans")
@needs("read")
@takes("who", "max")
async def _bans(request: web.Request) -> web.Response:
    return web.json_response(await _run(request, ban_actions.listing, *_filters(request)))


@routes.post("/api/bans")
@changes("ban", "support", repeatable=True)
async def _ban(request: web.Request) -> web.Response:
    body = await body_of(request, _Ban)
    key = (body.key or "").strip()
    if bool(body.who) == bool(key):
        raise AdminError(400, "bad_request", "give either who or key")
    key = key and key_bans.read_key(key, request.app[SUPERVISOR].config)
    who = body.who or key_bans.as_hash(key)
    ban, shortened = await act(request, ban_actions.ban, who, body.length, body.reason)
    call_of(request).describe(who=ban["who"], until=ban["until"])
    answer, problem = {"ban": ban}, None
    # The ban is stored, so the call succeeds even if the store or a worker fails from here on.
    with contextlib.suppress(StoreUnavailable, AdminError):
        if hashed := key_bans.written_hash(who):
            if name := await in_worker(request, key_bans.client_of, key or who):
                return web.json_response(answer | {"client": name, "warning": shortened})
            is_short = len(hashed) < 32 and key in ("", who)
            problem = key_bans.SHORT_HASH if is_short else _NO_SUCH_KEY
        elif ban["type"] == "client" and not await in_worker(
            request, is_client, who.removeprefix("@")
        ):
            problem = UNKNOWN_CLIENT
    return web.json_response(answer | {"warning": _joined(shortened, problem)})


@routes.delete("/api/bans/{who:.+}")
@changes("unban", "support", repeatable=True)
async def _unban(request: web.Request) -> web.Response:
    outcome = await act(request, ban_actions.unban, request.match_info["who"].strip())
    if not outcome["ended"]:
        others = ", ".join(ban["who"] for ban in outcome["remaining"])
        message = f"the ban is on {others}; unban that" if others else "no such ban is in force"
        raise AdminError(404, "not_found", message)
    call_of(request).describe(who=outcome["ended"][0]["who"])
    return web.json_response(outcome)


@routes.get("/api/overrides")
@needs("read")
@takes("who", "max")
async def _overrides(request: web.Request) -> web.Response:
    return web.json_response(await _run(request, override_actions.listing, *_filters(request)))


@routes.put("/api/overrides/{limit}/{client:.+}")
@changes("override", "support", repeatable=True)
async def _override(request: web.Request) -> web.Response:
    body, who = await body_of(request, _Override), request.match_info["client"].strip()
    known = await in_worker(request, is_client, who)
    wanted = request.match_info["limit"], body.number, body.burst, body.length, body.reason
    shown, shortened = await act(request, override_actions.override, who, *wanted)
    call_of(request).describe(who=shown["client"], until=shown["until"])
    return web.json_response(
        {"override": shown, "warning": _joined(shortened, None if known else UNKNOWN_CLIENT)}
    )


@routes.delete("/api/overrides/{limit}/{client:.+}")
@changes("clear", "support", repeatable=True)
@takes("grants")
async def _clear(request: web.Request) -> web.Response:
    if (grants := _TRUTH.get(request.query.get("grants", "0").lower())) is None:
        raise AdminError(400, "bad_request", "grants is 1 or 0")
    kind = "grant" if grants else "override"
    names = request.match_info["client"], request.match_info["limit"]
    ended = await act(request, override_actions.clear, *names, kind)
    if not ended:
        raise AdminError(404, "not_found", f"that client has no {kind} for that limit")
    was = ended[0]["amount" if grants else "number"]
    call_of(request).describe(action=f"clear_{kind}", who=ended[0]["client"], was=was)
    return web.json_response({"ended": ended})


@routes.post("/api/grants")
@changes("grant", "support", repeatable=True)
async def _grant(request: web.Request) -> web.Response:
    body = await body_of(request, _Grant)
    known = await in_worker(request, is_client, body.client)
    shown = await act(
        request, override_actions.grant, body.client, body.limit, body.units, body.reason
    )
    call_of(request).describe(who=shown["client"])
    return web.json_response({"grant": shown, "warning": None if known else UNKNOWN_CLIENT})


@routes.get("/api/fleet")
@needs("read")
async def _fleet(request: web.Request) -> web.Response:
    return web.json_response(await fleet(request))


async def fleet(request: web.Request) -> dict[str, Any]:
    supervisor = request.app[SUPERVISOR]
    alone = {"config": supervisor.config.hash, "agree": True, "gateways": []}
    return next(iter(await supervisor.workers.ask("fleet")), alone)


# For backups


async def export(request: web.Request) -> AsyncIterator[list[dict[str, Any]]]:
    position = None
    while position != "":
        page, position = await _run(request, change_list.export, position or "")
        if page:
            yield [change.as_saved() for change in page]


async def restore(request: web.Request, saved: list[Change]) -> int:
    """Returns how many were left out, since they were lifted after the backup."""
    left_out = 0
    for start in range(0, len(saved), PAGE):
        page = saved[start : start + PAGE]
        lifted = await _change(request, lifted_versions, page)
        await _change(request, change_list.restore, [c for c in page if c.version not in lifted])
        left_out += len(lifted)
    return left_out

"""The routes for a client's plan, and for corrections to its usage."""

from typing import Annotated

from aiohttp import web
from pydantic import Field

from gateway.admin.bodies import Name, Reasoned, Timed, body_of
from gateway.admin.calls import call_of
from gateway.admin.changes import act
from gateway.admin.common import SUPERVISOR, AdminError, changes, in_worker, needs
from gateway.control import client_actions
from gateway.control.names import UNKNOWN_CLIENT

routes = web.RouteTableDef()


class _Plan(Timed):
    tier: Name | None = None
    billing_day: Annotated[int, Field(ge=1, le=31)] | None = None


class _Adjustment(Reasoned):
    client: Name
    limit: Name
    units: Name


def _client(request: web.Request) -> str:
    return request.match_info["client"].strip()


@routes.get("/api/clients/{client:.+}")
@needs("read")
async def _plan(request: web.Request) -> web.Response:
    plan = await in_worker(request, client_actions.plan_of, _client(request))
    if not plan.pop("known"):
        raise AdminError(404, "not_found", UNKNOWN_CLIENT)
    return web.json_response({"plan": plan})


@routes.put("/api/clients/{client:.+}")
@changes("plan", "support", repeatable=True)
async def _set_plan(request: web.Request) -> web.Response:
    body, who = await body_of(request, _Plan), _client(request)
    if not (body.tier or body.billing_day):
        raise AdminError(400, "bad_request", "give a tier, a billing day or both")
    if body.length and not body.tier:
        raise AdminError(400, "bad_request", "only a tier can be given for a time")
    known = (await in_worker(request, client_actions.plan_of, who))["known"]
    wanted = body.tier, body.billing_day, body.length, body.reason
    await act(request, client_actions.set_plan, who, *wanted)
    return await _answer(request, None if known else UNKNOWN_CLIENT)


@routes.delete("/api/clients/{client:.+}")
@changes("clear_plan", "support", repeatable=True)
async def _clear_plan(request: web.Request) -> web.Response:
    if not await act(request, client_actions.clear_plan, _client(request)):
        raise AdminError(404, "not_found", "that client has no stored plan")
    return await _answer(request, None)


async def _answer(request: web.Request, warning: str | None) -> web.Response:
    plan = await in_worker(request, client_actions.plan_of, _client(request))
    del plan["known"]
    call_of(request).describe(who=plan["client"])
    return web.json_response({"plan": plan, "warning": warning})


@routes.post("/api/adjustments")
@changes("adjust", "admin")
async def _adjust(request: web.Request) -> web.Response:
    body = await body_of(request, _Adjustment)
    if not body.reason:
        raise AdminError(400, "bad_request", "give a reason, since this changes a bill")
    wanted = body.client, body.limit, body.units, body.reason
    shown = await act(request, client_actions.adjust, *wanted)
    await request.app[SUPERVISOR].workers.ask("run", client_actions.forget_refusals)
    call_of(request).describe(who=shown["subject"])
    return web.json_response({"adjustment": shown})

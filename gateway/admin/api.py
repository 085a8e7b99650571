"""The admin listener's routes, and what wraps each of them."""

from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway import summed_log
from gateway.admin import audit, backup, clients, export, forget, page, usage
from gateway.admin import changes as change_routes
from gateway.admin.access import OPERATOR, Access
from gateway.admin.calls import call_of, run_change
from gateway.admin.common import (
    SUPERVISOR,
    AdminError,
    changes,
    declaration,
    error_response,
    needs,
    refuse_unread_input,
    takes,
)
from gateway.admin.reports import Reports
from gateway.admin.site import AdminSite
from gateway.admin.trail import TRAIL, Trail
from gateway.config.problems import ConfigError
from gateway.control.change_list import BadChange
from gateway.runtime.supervisor import Supervisor
from policies.background import repeat
from policies.model import StoreUnavailable

SERVER_NAME = "gateway-admin"  # tells a command that it has reached the right port

_ROUTE_TABLES = [
    usage.routes,
    export.routes,
    change_routes.routes,
    clients.routes,
    forget.routes,
    backup.routes,
    audit.routes,
]
_STORE_ENTRIES_EVERY = 2.0
_IDLE_TIMEOUT = 75


async def _mark(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(
        {"Server": SERVER_NAME, "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    )


async def _answering_errors(handler: Handler, request: web.Request) -> web.StreamResponse:
    try:
        return await handler(request)
    except BadChange as error:
        return error_response(400, "bad_request", str(error))
    except AdminError as error:
        return error_response(error.status, error.error, str(error))
    except StoreUnavailable as cause:
        return error_response(503, "store_unavailable", f"the store is unavailable: {cause}")


class Admin:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._access = Access(supervisor.admin_endpoints)

    async def serve(self) -> web.AppRunner:
        site = AdminSite()
        app = web.Application(middlewares=[site.note_use, self._guard])
        app.add_routes(
            [
                web.get("/healthz", self._health),
                web.get("/readyz", self._readiness),
                web.get("/api/token", self._token),
                web.post("/api/reload", self._reload),
            ]
        )
        app.on_response_prepare.append(_mark)
        app[SUPERVISOR] = self._supervisor
        app[TRAIL] = Trail(self._supervisor.workers)
        app.cleanup_ctx.append(self._upkeep)
        for routes in _ROUTE_TABLES:
            app.add_routes(routes)
        app.add_routes(page.routes())
        Reports(self._supervisor).add_to(app)
        for route in app.router.routes():
            declaration(route)  # so that a route with no role stops the start
        runner = web.AppRunner(
            app,
            access_log=None,
            keepalive_timeout=_IDLE_TIMEOUT,
            shutdown_timeout=0.5,
            auto_decompress=False,  # or anyone could have us inflate a body that nothing reads
        )
        await runner.setup()
        for listener in self._supervisor.admin_sockets:
            site.start(runner, listener)
        return runner

    async def _upkeep(self, app: web.Application) -> AsyncIterator[None]:
        tasks = [
            repeat(self._access.flush_logs, summed_log.INTERVAL),
            repeat(app[TRAIL].catch_up, _STORE_ENTRIES_EVERY),
        ]
        yield
        for task in tasks:
            task.cancel()
        self._access.flush_logs()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # By the route that was chosen, so that no spelling of a path slips past.
        if request.match_info.http_exception:  # no route matched
            return await handler(request)
        return await _answering_errors(partial(self._as_declared, handler), request)

    async def _as_declared(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        role, action = declaration(request.match_info.route)
        if role != "anyone":
            settings = self._supervisor.config.settings.admin
            request[OPERATOR] = self._access.admit(request, role, settings)
            await refuse_unread_input(request)
        if action:
            return await run_change(request, action, partial(_answering_errors, handler))
        return await handler(request)

    @needs("read")
    async def _token(self, request: web.Request) -> web.Response:
        operator = request[OPERATOR]
        declared = map(declaration, request.app.router.routes())
        actions = sorted(
            {action.name for role, action in declared if action and operator.may(role)}
        )
        return web.json_response({**operator._asdict(), "actions": actions})

    @needs("anyone")
    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    @needs("anyone")
    async def _readiness(self, request: web.Request) -> web.Response:
        if self._supervisor.stopping.is_set():
            return web.Response(status=503, text="draining\n")
        return web.Response(text="ready\n")

    @changes("reload", "admin", repeatable=True, needs_store=False)
    @takes("reason")
    async def _reload(self, request: web.Request) -> web.Response:
        try:
            needs_restart = await self._supervisor.reload()
        except ConfigError as error:
            return error_response(400, "bad_config", "nothing was changed", errors=error.problems)
        call_of(request).describe(config=self._supervisor.config.hash)
        return web.json_response({"reloaded": True, "needs_restart": needs_restart})

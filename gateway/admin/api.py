"""The admin listener's routes, and who may use them."""

import hmac
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.admin import backup, changes, page, usage
from gateway.admin.common import SUPERVISOR, AdminError, refuse_unread_input
from gateway.admin.reports import Reports
from gateway.admin.site import AdminSite
from gateway.config.problems import ConfigError
from gateway.control.change_list import BadChange
from gateway.http.fields import host_name
from gateway.runtime.supervisor import Supervisor
from policies.model import StoreUnavailable

SERVER_NAME = "gateway-admin"  # by which the commands know that they have the right port

_ROUTE_TABLES = [usage.routes, changes.routes, backup.routes]
_NO_TOKEN = 'this needs a token: add token = "..." under [admin], and send the gateway SIGHUP'
_IDLE_TIMEOUT = 75


def _error(status: int, error: str, message: str, **more: object) -> web.Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    body = {"error": error, "message": message, **more}
    return web.json_response(body, status=status, headers=challenge)


async def _mark(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(
        {"Server": SERVER_NAME, "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Admin:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._local = all(e.path or _is_loopback(e.host) for e in supervisor.admin_endpoints)

    async def serve(self) -> web.AppRunner:
        site = AdminSite()
        app = web.Application(middlewares=[site.note_use, self._guard])
        app.add_routes(
            [
                web.get("/healthz", self._health),
                web.get("/readyz", self._readiness),
                web.post("/api/reload", self._reload),
            ]
        )
        app.on_response_prepare.append(_mark)
        app[SUPERVISOR] = self._supervisor
        for routes in _ROUTE_TABLES:
            app.add_routes(routes)
        app.add_routes(page.routes())
        Reports(self._supervisor).add_to(app)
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

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # By the route that was chosen, so that no spelling of a path slips past.
        resource = request.match_info.route.resource
        guarded = resource is not None and resource.canonical.startswith("/api/")
        if guarded and (refusal := self._refusal(request)) is not None:
            return refusal
        try:
            if guarded:
                await refuse_unread_input(request)
            return await handler(request)
        except BadChange as error:
            return _error(400, "bad_request", str(error))
        except AdminError as error:
            return _error(error.status, error.error, str(error))
        except StoreUnavailable as cause:
            return _error(503, "store_unavailable", str(cause))

    def _refusal(self, request: web.Request) -> web.Response | None:
        if token := self._supervisor.config.settings.admin.token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
            if scheme.lower() == "bearer" and matches:
                return None
            return _error(401, "token_required", "send the [admin] token as a bearer token")
        # The Host matters too: a page from anywhere can have its own name resolve to loopback.
        local = self._local and _is_loopback(host_name(request.headers.get("Host", "")))
        if local and request.method in ("GET", "HEAD"):
            return None
        return _error(403, "forbidden", _NO_TOKEN)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readiness(self, request: web.Request) -> web.Response:
        if self._supervisor.stopping.is_set():
            return web.Response(status=503, text="draining\n")
        return web.Response(text="ready\n")

    async def _reload(self, request: web.Request) -> web.Response:
        try:
            needs_restart = await self._supervisor.reload()
        except ConfigError as error:
            return _error(400, "bad_config", "nothing was changed", errors=error.problems)
        return web.json_response({"reloaded": True, "needs_restart": needs_restart})

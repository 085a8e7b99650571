"""The admin listener's routes, and who may use them."""

import hmac
from ipaddress import ip_address

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.admin import changes, page
from gateway.admin.common import SUPERVISOR, AdminError
from gateway.admin.reports import Reports
from gateway.admin.site import AdminSite
from gateway.config.problems import ConfigError
from gateway.http.fields import host_name
from gateway.runtime.supervisor import Supervisor
from policies.model import StoreUnavailable

SERVER_NAME = "gateway-admin"  # by which the commands know that they have the right port

_ROUTE_TABLES = [changes.routes]
_NO_TOKEN = 'this needs a token: add token = "..." under [admin], and send the gateway SIGHUP'
_IDLE_TIMEOUT = 75

log = structlog.get_logger()


def _error(status: int, error: str, message: str, **more: object) -> web.Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    body = {"error": error, "message": message, **more}
    return web.json_response(body, status=status, headers=challenge)


def _marked(response: web.StreamResponse) -> web.StreamResponse:
    response.headers.update(
        {"Server": SERVER_NAME, "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    )
    return response


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Admin:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._workers = supervisor.workers
        self._local = all(e.path or _is_loopback(e.host) for e in supervisor.admin_endpoints)

    async def serve(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard])
        app.add_routes(
            [
                web.get("/healthz", self._health),
                web.get("/readyz", self._readiness),
                web.get("/api/usage/{who:.+}", self._usage),
                web.delete("/api/usage/{who:.+}", self._usage),
                web.post("/api/reload", self._reload),
            ]
        )
        app[SUPERVISOR] = self._supervisor
        for routes in _ROUTE_TABLES:
            app.add_routes(routes)
        app.add_routes(page.routes())
        Reports(self._supervisor).add_to(app)
        runner = web.AppRunner(
            app, access_log=None, keepalive_timeout=_IDLE_TIMEOUT, shutdown_timeout=0.5
        )
        await runner.setup()
        for listener in self._supervisor.admin_sockets:
            await AdminSite(runner, listener).start()
        return runner

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # By the route that was chosen, so that no spelling of a path slips past.
        resource = request.match_info.route.resource
        guarded = resource is not None and resource.canonical.startswith("/api/")
        if guarded and (refusal := self._refusal(request)) is not None:
            return _marked(refusal)
        try:
            return _marked(await handler(request))
        except AdminError as error:
            return _marked(_error(error.status, error.error, str(error)))
        except StoreUnavailable as cause:
            return _marked(_error(503, "store_unavailable", str(cause)))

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

    async def _usage(self, request: web.Request) -> web.Response:
        who = request.match_info["who"]
        client = next(filter(None, await self._workers.ask("find_client", who)), None)
        found = await self._workers.ask("usage", who, client)
        if not found:
            return _error(503, "overloaded", "no worker is running")
        if request.method == "DELETE":
            await self._workers.ask(
                "reset", who, client
            )  # each worker remembers refusals of its own
            log.info("reset", who=found[0]["who"])
            after = await self._workers.ask("usage", who, client) or found
            return web.json_response(
                after[0] | {"who": found[0]["who"], "known": found[0]["known"]}
            )
        return web.json_response(found[0])

    async def _reload(self, request: web.Request) -> web.Response:
        try:
            needs_restart = await self._supervisor.reload()
        except ConfigError as error:
            return _error(400, "bad_config", "nothing was changed", errors=error.problems)
        return web.json_response({"reloaded": True, "needs_restart": needs_restart})

"""The admin listener's routes, and who may use them."""

import hmac
import time
from collections import Counter, defaultdict
from importlib.resources import files
from ipaddress import ip_address
from typing import Any

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.admin.common import SUPERVISOR, AdminError
from gateway.admin.metrics import exposition
from gateway.config.problems import ConfigError
from gateway.http.fields import host_name
from gateway.runtime.supervisor import Supervisor
from gateway.subjects import display
from gateway.telemetry.top import MINUTES
from policies.model import StoreUnavailable

SERVER_NAME = "gateway-admin"  # by which the commands know that they have the right port

_ROUTE_TABLES: list[web.RouteTableDef] = []
_DASHBOARD = files("gateway.admin").joinpath("dashboard.html").read_text("utf-8")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline';"
    " connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
_NO_TOKEN = 'this needs a token: add token = "..." under [admin], and send the gateway SIGHUP'
_FAILURES = (
    *("queue_full", "queue_timeout", "store_unavailable", "overloaded"),
    *("upstream_unavailable", "upstream_timeout"),
)
_TOP_ROWS = 10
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
                web.get("/", self._dashboard),
                web.get("/healthz", self._health),
                web.get("/readyz", self._readiness),
                web.get("/metrics", self._metrics),
                web.get("/api/status", self._status),
                web.get("/api/top", self._top),
                web.get("/api/usage/{who:.+}", self._usage),
                web.delete("/api/usage/{who:.+}", self._usage),
                web.post("/api/reload", self._reload),
            ]
        )
        app[SUPERVISOR] = self._supervisor
        for routes in _ROUTE_TABLES:
            app.add_routes(routes)
        runner = web.AppRunner(
            app, access_log=None, keepalive_timeout=_IDLE_TIMEOUT, shutdown_timeout=0.5
        )
        await runner.setup()
        for listener in self._supervisor.admin_sockets:
            await web.SockSite(runner, listener).start()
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

    async def _dashboard(self, request: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        return web.Response(text=_DASHBOARD, content_type="text/html", headers=headers)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readiness(self, request: web.Request) -> web.Response:
        if self._supervisor.stopping.is_set():
            return web.Response(status=503, text="draining\n")
        return web.Response(text="ready\n")

    async def _metrics(self, request: web.Request) -> web.Response:
        report = await self._workers.report()
        report.counters.update({("reloads", k): n for k, n in self._supervisor.reloads.items()})
        return web.Response(
            body=exposition(report), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    async def _status(self, request: web.Request) -> web.Response:
        """Totals since the start, from which the dashboard draws its rates."""
        counters, gauges = await self._workers.report()
        settings = self._supervisor.config.settings
        decided: Counter[tuple[str, bool]] = Counter()
        for key, count in counters.items():
            if key[0] == "decisions":
                decided[key[1], key[3] == "allowed"] += count
        workers = gauges["workers",]
        status = {
            "time": time.time(),
            "workers": workers,
            "draining": self._supervisor.stopping.is_set(),
            "connections": gauges["client_connections",],
            "failures": {error: counters["errors", error] for error in _FAILURES},
            "store": {
                "kind": "redis" if settings.store.url else "memory",
                "up": 0 < workers == gauges["store_up",],
                "on_failure": settings.store.on_failure,
            },
            "limits": {
                name: {
                    "policy": str(limit),
                    "per": [str(source) for source in limit.per],
                    "shadow": limit.shadow,
                    "allowed": decided[name, True],
                    "refused": decided[name, False],
                }
                for name, limit in settings.limits.items()
            },
            "upstreams": {
                name: {
                    "open": gauges["upstream_open_requests", name],
                    "servers": len(upstream.url),
                    "healthy": sum(
                        gauges["upstream_up", name, server.url] == workers
                        for server in upstream.url
                    ),
                    "queue": upstream.queue
                    and {
                        "depth": gauges["queue_depth", name],
                        "size": upstream.queue.size * workers,
                    },
                }
                for name, upstream in settings.upstreams.items()
            },
        }
        return web.json_response(status)

    async def _top(self, request: web.Request) -> web.Response:
        total: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for tables in await self._workers.ask("top"):
            for key, counts in tables.items():
                total[key].update(counts)

        def rows(limit: str, measure: str) -> list[dict[str, Any]]:
            heaviest = total[limit, measure].most_common(_TOP_ROWS)
            return [{"subject": display(subject), measure: count} for subject, count in heaviest]

        limits = {
            name: {"refused": rows(name, "refused"), "busiest": rows(name, "requests")}
            for name in self._supervisor.config.settings.limits
        }
        return web.json_response({"minutes": MINUTES, "limits": limits})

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

"""The routes that report: metrics, status, history, and the top subjects and quotas."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.admin.changes import fleet
from gateway.admin.common import needs, takes
from gateway.admin.history import STEP, History
from gateway.admin.metrics import exposition
from gateway.admin.quotas import rank_quotas
from gateway.admin.rankings import rankings
from gateway.admin.usage import usage_rows
from gateway.runtime.supervisor import Supervisor
from policies.background import repeat

_OUTCOMES = ("allowed", "refused", "shadow_refused")
_FAILURES = (
    *("queue_full", "queue_timeout", "store_unavailable", "overloaded"),
    *("upstream_unavailable", "upstream_timeout", "internal_error"),
)


class Reports:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._workers = supervisor.workers
        self._past = History(time.time())

    def add_to(self, app: web.Application) -> None:
        app.cleanup_ctx.append(self._keep_history)
        app.add_routes(
            [
                web.get("/metrics", self._metrics),
                web.get("/api/status", self._status),
                web.get("/api/history", self._history),
                web.get("/api/top", self._top),
                web.get("/api/quotas", self._quotas),
            ]
        )

    async def _keep_history(self, app: web.Application) -> AsyncIterator[None]:
        async def end_step() -> None:
            counters, _ = await self._workers.report()
            self._past.add(time.time(), counters)

        task = repeat(end_step, STEP)
        yield
        task.cancel()

    @needs("anyone")
    async def _metrics(self, request: web.Request) -> web.Response:
        report = await self._workers.report()
        report.counters.update({("reloads", k): n for k, n in self._supervisor.reloads.items()})
        report.gauges["config_info", self._supervisor.config.hash] = 1
        return web.Response(
            body=exposition(report), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    @needs("read")
    async def _history(self, request: web.Request) -> web.Response:
        counters, _ = await self._workers.report()
        return web.json_response(self._past.report(time.time(), counters))

    @needs("read")
    @takes("search")
    async def _top(self, request: web.Request) -> web.Response:
        tables = await self._workers.ask("top")
        limits = self._supervisor.config.settings.limits
        return web.json_response(rankings(tables, limits, request.query.get("search", "")))

    @needs("read")
    async def _quotas(self, request: web.Request) -> web.Response:
        return web.json_response(await rank_quotas(usage_rows(request)))

    @needs("read")
    async def _status(self, request: web.Request) -> web.Response:
        """How things stand now, and totals since the start."""
        (counters, gauges), peers = await asyncio.gather(self._workers.report(), fleet(request))
        settings = self._supervisor.config.settings
        decided: Counter[tuple[str, str]] = Counter()
        for key, count in counters.items():
            if key[0] == "decisions":
                decided[key[1], key[3]] += count
        workers = gauges["workers",]
        status = {
            "time": time.time(),
            "workers": workers,
            "workers_configured": settings.server.workers,
            "draining": self._supervisor.stopping.is_set(),
            "connections": gauges["client_connections",],
            "failures": {error: counters["errors", error] for error in _FAILURES},
            "fleet": peers,
            "store": {
                "kind": "redis" if settings.store.url else "memory",
                "up": 0 < workers == gauges["store_up",],
                "evicts": counters["store_faults", "store_evicts"] > 0,
                "on_failure": settings.store.on_failure,
            },
            "limits": {
                name: {
                    "policy": str(limit),
                    "per": [str(source) for source in limit.per],
                    "shadow": limit.shadow,
                    **{outcome: decided[name, outcome] for outcome in _OUTCOMES},
                }
                for name, limit in settings.limits.items()
            },
            "upstreams": {
                name: {
                    "open": gauges["upstream_open_requests", name],
                    "servers": len(upstream.url),
                    "healthy": sum(
                        gauges["upstream_up", name, server] == workers
                        for server in upstream.servers
                    ),
                    "queue": upstream.queue
                    and {
                        "depth": gauges["queue_depth", name],
                        "size": upstream.queue.size * workers,
                        "limit": round(gauges["queue_limit", name] / (workers or 1)) or None,
                        "auto": upstream.queue.is_auto,
                    },
                }
                for name, upstream in settings.upstreams.items()
            },
        }
        return web.json_response(status)

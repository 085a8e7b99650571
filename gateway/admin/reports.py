"""The routes that report: metrics, status, history, and the top subjects and quotas."""

import asyncio
import math
import time
from collections import Counter
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.admin import search, timeline
from gateway.admin.access import OPERATOR
from gateway.admin.changes import fleet
from gateway.admin.common import AdminError, needs, takes, time_parameter
from gateway.admin.export import usage_rows
from gateway.admin.history import HISTORY, History, Span
from gateway.admin.metrics import exposition
from gateway.admin.quotas import rank_quotas
from gateway.admin.rankings import rankings
from gateway.admin.sampling import FAILURES
from gateway.admin.summary import Summary
from gateway.admin.trail import TRAIL
from gateway.control import audit
from gateway.runtime.supervisor import Supervisor
from policies.audit.model import time_of
from policies.model import SECOND, StoreUnavailable

_OUTCOMES = ("allowed", "refused", "shadow_refused")
_TOP_SECONDS = 240  # and the unfinished minute
_HISTORY_SECONDS = 900
_MOST_CHANGES = 1000  # on the timeline; later ones in the span are left out


async def _changes(request: web.Request, span: Span) -> list[dict[str, Any]] | None:
    """From the audit trail. None if this token may not read it, or the store cannot be read."""
    if not request[OPERATOR].may("admin") or span.missing:
        return None
    found: list[dict[str, Any]] = []
    try:
        async for page in request.app[TRAIL].pages(span.since * SECOND):
            wanted = [entry for entry in page if time_of(entry[0]) <= span.until * SECOND]
            found += (audit.show(*entry) for entry in wanted)
            if len(wanted) < len(page) or len(found) >= _MOST_CHANGES:
                break
    except StoreUnavailable:
        return None
    return found[:_MOST_CHANGES]


class Reports:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._workers = supervisor.workers
        self._past = History(supervisor)

    def add_to(self, app: web.Application) -> None:
        app[HISTORY] = self._past
        app.cleanup_ctx.append(self._past.record)
        app.add_routes(
            [
                web.get("/metrics", self._metrics),
                web.get("/api/status", self._status),
                web.get("/api/history", self._history),
                web.get("/api/top", self._top),
                web.get("/api/quotas", self._quotas),
                web.get("/api/search", search.route),
            ]
        )

    @needs("anyone")
    async def _metrics(self, request: web.Request) -> web.Response:
        report = await self._supervisor.report()
        report.gauges["config_info", self._supervisor.config.hash] = 1
        return web.Response(
            body=exposition(report), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    async def _span(self, request: web.Request, seconds: int, with_subjects: bool) -> Span:
        until = time_parameter(request, "until", math.inf)
        since = time_parameter(request, "since", min(until, time.time()) - seconds)
        if since >= min(until, time.time()):
            raise AdminError(400, "bad_request", "since must be in the past, and before until")
        return await self._past.read(since, until, request.query.get("gateway", ""), with_subjects)

    async def _scope(self, request: web.Request, span: Span, total: Summary) -> dict[str, Any]:
        """What an answer covers, and what it does not."""
        chosen = request.query.get("gateway")
        members = {each["name"] for each in (await fleet(request))["gateways"]}
        reporting = members if span.missing else await self._past.reporting()
        included = {run.gateway for run in total.runs}
        if chosen and not span.missing and chosen not in members | reporting | included:
            known = ", ".join(sorted(members | reporting))
            raise AdminError(
                404, "not_found", f"no such gateway reported then; now there are {known}"
            )
        return {
            "since": span.since,
            "until": span.until,
            "step": span.step,
            "gateways": sorted(included),
            "not_reporting": sorted(members - reporting),
            "only_this_gateway": span.missing,
        }

    @needs("read")
    @takes("since", "until", "gateway")
    async def _history(self, request: web.Request) -> web.Response:
        span = await self._span(request, _HISTORY_SECONDS, with_subjects=False)
        total = await span.total()
        answer = await self._scope(request, span, total) | timeline.series(span)
        answer |= {"events": timeline.events(total, span), "changes": await _changes(request, span)}
        return web.json_response(answer)

    @needs("read")
    @takes("since", "until", "gateway", "search")
    async def _top(self, request: web.Request) -> web.Response:
        span = await self._span(request, _TOP_SECONDS, with_subjects=True)
        total, limits = await span.total(), self._supervisor.config.settings.limits
        answer = {"minutes": math.ceil((span.until - span.since) / 60)}
        answer |= await self._scope(request, span, total)
        text = request.query.get("search") or search.search_text(request)
        return web.json_response(answer | rankings(total.top, limits, text))

    @needs("read")
    async def _quotas(self, request: web.Request) -> web.Response:
        limits = self._supervisor.config.settings.limits
        shadows = {name for name, limit in limits.items() if limit.shadow}
        return web.json_response(await rank_quotas(usage_rows(request), shadows=shadows))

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
            "failures": {error: counters["errors", error] for error in FAILURES},
            "fleet": peers,
            "key_sources": [str(place) for place in settings.keys.places],
            "history_seconds": settings.admin.history,
            "store": {
                "kind": "redis" if settings.store.url else "memory",
                "up": 0 < workers == gauges["store_up",],
                "evicts": gauges["store_evicts",] > 0,
                "on_failure": settings.store.on_failure,
            },
            "limits": {
                name: {
                    "policy": str(limit),
                    "per": [str(source) for source in limit.per],
                    "shadow": limit.shadow,
                    "breakdown": [str(part) for part in limit.breakdown],
                    "kind": "rate" if limit.rate else "quota" if limit.quota else "in_flight",
                    "algorithm": limit.algorithm if limit.rate else None,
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

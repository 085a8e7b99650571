"""Turns the workers' reports into summaries: what was counted, and what was wrong meanwhile."""

from collections import deque
from collections.abc import Iterator

from gateway.admin.summary import Counts, Event, Run, Summary
from gateway.config.schema import Settings
from gateway.runtime.worker import Report
from gateway.telemetry.stats import Series

SHED = ("queue_full", "queue_timeout")
OWN_FAILURES = ("store_unavailable", "overloaded", "internal_error")
FAILURES = (*SHED, *OWN_FAILURES, "upstream_unavailable", "upstream_timeout")

SAME_EVENT_WITHIN = 15  # seconds; trouble that comes back this soon is one event
# Most applications send a few 5xx all the time. An upstream is failing if it failed this many of
# its recent requests, and at least half of them.
_FEWEST_FAILURES = 5
_RECENT = 30  # seconds

_TIMINGS = {"upstream_latency_seconds": "latency", "queue_wait_seconds": "wait"}


def _charted(counters: Series) -> Counts:
    counts = Counts()
    for key, count in counters.items():
        match key:
            case "decisions", limit, _, outcome:
                counts["limits", limit, outcome] += count
                if outcome == "refused":  # which one limit counts for each request
                    counts["requests", "all", "refused"] += count
            case "upstream_responses", upstream, outcome:
                answered = outcome.isdecimal() and int(outcome) < 500
                counts["upstreams", upstream, "answered" if answered else outcome] += count
                if outcome.isdecimal() and not answered:
                    counts["requests", "all", "failed"] += count
            case "errors", error:
                counts["errors", error, "count"] += count
                counts["requests", "all", "failed" if error in FAILURES else "refused"] += count
            case "responses", _:
                counts["requests", "all", "served"] += count
            case timing, upstream, "sum_us" | "+Inf" as part if timing in _TIMINGS:
                unit = "us" if part == "sum_us" else "count"
                counts["sums", upstream, f"{_TIMINGS[timing]}_{unit}"] += count
    for outcome in "failed", "refused":
        counts["requests", "all", "served"] -= counts["requests", "all", outcome]
    return counts


class Sampler:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._totals = Series()
        self._recent = deque[tuple[float, Counts]]()
        self._open: dict[tuple[str, str], tuple[Event, int]] = {}  # by kind and name

    def sample(
        self, report: Report, settings: Settings, since: float, now: float, stopping: bool = False
    ) -> Summary:
        """What has happened since the last report, which was made at `since`."""
        summary, gauges = Summary(), report.gauges
        new, self._totals = report.counters - self._totals, report.counters
        summary.counts = counts = +_charted(new)
        # Weighted by time, so that they add up across steps and gateways, and give a mean.
        elapsed, workers = round(max(0, now - since) * 1000), gauges["workers",] or 1
        for name, upstream in settings.upstreams.items():
            if upstream.queue:
                counts["sums", name, "depth_ms"] = gauges["queue_depth", name] * elapsed
                counts["sums", name, "limit_ms"] = gauges["queue_limit", name] * elapsed // workers
                counts["sums", name, "queue_ms"] = elapsed
        self._recent.append((now, counts))
        while self._recent[0][0] < now - _RECENT:
            self._recent.popleft()
        time = int(now)
        summary.runs[self._run] = time, stopping
        states = () if stopping else _states(gauges, settings)  # workers end, as they should
        for kind, name in (*states, *self._failures(counts)):
            event, end = self._open.get((kind, name), (None, 0))
            if not event or time - end > SAME_EVENT_WITHIN:
                event = Event(self._run.gateway, kind, name, time)
            self._open[kind, name] = event, time
            summary.events[event] = time
        for kind in _moments(new):
            summary.events[Event(self._run.gateway, kind, "", time)] = time
        return summary

    def _failures(self, counts: Counts) -> Iterator[tuple[str, str]]:
        failing = set()
        for group, name, outcome in counts:
            if group == "errors" and name in OWN_FAILURES:
                yield "gateway_failing", name
            elif group == "upstreams" and outcome in SHED:
                yield "shedding", name
            elif group == "upstreams" and _is_upstream_failure(outcome):
                failing.add(name)
        yield from (("upstream_failing", name) for name in failing if self._mostly_fails(name))

    def _mostly_fails(self, upstream: str) -> bool:
        """Looks back only as far as it takes to find enough failures."""
        failed = answered = 0
        for _, counts in reversed(self._recent):
            for (group, name, outcome), count in counts.items():
                if (group, name) == ("upstreams", upstream):
                    failed += count * _is_upstream_failure(outcome)
                    answered += count * (outcome == "answered")
            if failed >= _FEWEST_FAILURES:
                return failed >= answered
        return False


def _is_upstream_failure(outcome: str) -> bool:
    return outcome.isdecimal() or outcome.startswith("upstream_")


def _states(gauges: Series, settings: Settings) -> Iterator[tuple[str, str]]:
    workers = gauges["workers",]
    if workers < settings.server.workers:
        yield "worker_down", ""
    if gauges["store_up",] < workers:
        yield "redis_down" if settings.store.url else "file_unwritable", ""
    for name, upstream in settings.upstreams.items():
        healthy = sum(gauges["upstream_up", name, each] == workers for each in upstream.servers)
        if healthy < len(upstream.servers):
            yield "server_out" if healthy else "upstream_down", name


def _moments(new: Series) -> Iterator[str]:
    counters = {
        "reloaded": ("reloads", "ok"),
        "reload_failed": ("reloads", "failed"),
        "worker_died": ("worker_deaths",),
        "redis_data_lost": ("store_faults", "store_data_lost"),
    }
    return (kind for kind, key in counters.items() if new[key])

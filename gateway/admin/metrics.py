"""The workers' counts, in Prometheus's text format. No label ever holds a client."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from gateway.runtime.worker import Report
from gateway.telemetry.stats import BOUNDS, Series

# Each metric's labels, and its help text.
COUNTERS = {
    "decisions": ("limit tier outcome", "Requests allowed, refused or shadow_refused, by limit."),
    "responses": ("status", "Responses to clients; 499 if the client left first."),
    "errors": ("error", "The gateway's own errors, other than 429s."),
    "upstream_responses": ("upstream status", "An upstream's statuses, or why it gave none."),
    "settled_units": ("limit tier", "What cost_from settled to. Dollars are in millionths."),
    "estimated_units": ("limit", "The part of that estimated for LLM calls that ended early."),
    "costs_missing": ("limit", "Responses that lacked their cost, or had a part with no price."),
    "store_faults": ("fault", "Faults of the store other than outages, by their log event."),
    "events": ("type outcome", "Events delivered or dropped, and attempts that failed."),
    "reloads": ("outcome", "Reloads of the configuration."),
    "connections_turned_away": ("", "Connections refused at the cap."),
    "log_lines_dropped": ("", "Lines lost because the log was not being read."),
    "cpu_seconds": ("", "Processor time used by the workers."),
}
GAUGES = {
    "workers": ("", "Workers that are serving."),
    "store_up": ("", "The share of workers that reach Redis, or can write the quota file."),
    "client_connections": ("", "Open connections from clients."),
    "buckets": ("", "Buckets in the memory store."),
    "pending_adjustments": ("", "Buckets with usage that Redis has yet to be told of."),
    "event_backlog": ("", "Events that the receiver has yet to take."),
    "config_info": ("hash", "Always 1; the label is the hash of the configuration in force."),
    "fleet_configs": ("", "Different configurations among the gateways that share this Redis."),
    "bans": ("", "Bans in force, and automatic ones that ended within the last day."),
    "overrides": ("", "Overrides and grants in force."),
    "waiting_requests": ("", "Requests waiting in any queue, or held under a limit's max_wait."),
    "queue_depth": ("upstream", "Requests waiting in a queue."),
    "queue_limit": ("upstream", "A queue's in_flight: as it is set, or as auto has found it."),
    "upstream_open_requests": ("upstream", "Requests in flight to an upstream."),
    "upstream_up": ("upstream url", "The share of workers that find a server healthy."),
}
# Each worker reports on the whole of these, so their sum would mean nothing.
_AVERAGED = ("store_up", "upstream_up", "fleet_configs", "bans", "overrides", "queue_limit")
HISTOGRAMS = {
    "upstream_latency_seconds": ("upstream", "From sending a request to its response's head."),
    "queue_wait_seconds": ("upstream", "Time in a queue, of requests that got their turn."),
    "store_latency_seconds": ("", "The round trip of one call to Redis."),
}


def _by_name(series: Series) -> defaultdict[str, dict[tuple[str, ...], int]]:
    grouped: defaultdict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for key, value in sorted(series.items()):
        grouped[key[0]][key[1:]] = value
    return grouped


class _Snapshot(Collector):
    def __init__(self, report: Report) -> None:
        self._counters = _by_name(report.counters)
        self._gauges = _by_name(report.gauges)
        workers = report.gauges["workers",] or 1
        self._divisors = {"cpu_seconds": 1e6} | dict.fromkeys(_AVERAGED, workers)
        self._counters["cpu_seconds"] = self._counters["cpu_microseconds"]

    def collect(self) -> Iterator[Metric]:
        for kind, table, series in (
            (CounterMetricFamily, COUNTERS, self._counters),
            (GaugeMetricFamily, GAUGES, self._gauges),
        ):
            for name, (labels, text) in table.items():
                family = kind(f"gateway_{name}", text, labels=labels.split())
                for values, value in series[name].items():
                    family.add_metric(values, value / self._divisors.get(name, 1))
                yield family
        for name, (labels, text) in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"gateway_{name}", text, labels=labels.split())
            counts = self._counters[name]
            for values in sorted({key[:-1] for key in counts}):
                buckets = [(le, counts[*values, le]) for le in (*BOUNDS, "+Inf")]
                histogram.add_metric(values, buckets, counts[*values, "sum_us"] / 1e6)
            yield histogram


def exposition(report: Report) -> bytes:
    return generate_latest(_Snapshot(report))

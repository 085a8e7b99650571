"""Turns a span of history into the answer of /api/history: series for charts, and events."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from gateway.admin.history import SILENT_AFTER, Span
from gateway.admin.summary import Event, Run, Summary

_MOST_EVENTS = 500  # the latest

Shown = dict[str, Any]


def series(span: Span) -> Shown:
    """Each has a value for each step, the unfinished one too. Idle ones are left out."""
    steps = [summary.counts for summary in span.summaries.values()]
    times = [*(slot.start for slot in span.summaries), span.until]
    groups: Shown = {each: {} for each in ("requests", "limits", "upstreams", "errors", "sums")}
    for key in set().union(*steps):
        group, name, outcome = key
        groups[group].setdefault(name, {})[outcome] = [step.get(key, 0) for step in steps]
    covered = [bool(summary.runs) for summary in span.summaries.values()]
    lengths = [1000 * max(0.001, end - start) for start, end in pairwise(times)]
    means = {name: _means(sums, lengths) for name, sums in groups.pop("sums").items()}
    requests = groups.pop("requests").get("all", {})
    return {"times": times, "covered": covered, "requests": requests, **groups, "means": means}


def _means(sums: dict[str, list[int]], lengths_ms: list[float]) -> Shown:
    def mean(totals: str, sizes: list[int] | list[float], scale: int = 1) -> list[float | None]:
        pairs = zip(sums.get(totals) or [0] * len(sizes), sizes, strict=True)
        return [round(total / size / scale, 1) if size else None for total, size in pairs]

    means = {}
    for timing in "latency", "wait":
        if counts := sums.get(f"{timing}_count"):
            means[f"{timing}_ms"] = mean(f"{timing}_us", counts, 1000)
    if watched := sums.get("queue_ms"):
        # The gateways' depths add up, while they share one limit.
        means["depth"] = mean("depth_ms", [*map(min, zip(watched, lengths_ms, strict=True))])
        if any(sums.get("limit_ms", ())):
            means["limit"] = mean("limit_ms", watched)
    return means


def events(total: Summary, span: Span) -> list[Shown]:
    """Oldest first. The same trouble at several gateways at once is one event."""
    merged: list[Shown] = []
    latest: dict[tuple[str, str], Shown] = {}
    found = [*_starts_and_ends(total, span), *total.events.items()]
    for (gateway, kind, name, start), end in sorted(found, key=_in_order):
        if (same := latest.get((kind, name))) and start <= same["end"] + 2:
            same["end"] = max(same["end"], end)
            same["gateways"] = sorted({*same["gateways"], gateway})
        else:
            shown = {"kind": kind, "name": name or None, "start": start, "end": end}
            merged.append(shown | {"gateways": [gateway]})
            latest[kind, name] = merged[-1]
    return merged[-_MOST_EVENTS:]


def _in_order(found: tuple[Event, int]) -> tuple[int, bool, bool]:
    """Within one second, a run's start comes first and its end last."""
    event, _ = found
    return event.start, event.kind != "started", event.kind.startswith(("restarted", "stopped"))


def _starts_and_ends(total: Summary, span: Span) -> Iterator[tuple[Event, int]]:
    """A run that begins where another has ended is a restart, which lasts for the gap between."""
    by_place = defaultdict[str, list[Run]](list)
    for run in sorted(total.runs, key=lambda run: (run.started, total.runs[run])):
        by_place[run.place].append(run)
    for runs in by_place.values():
        unexplained = [run for run in runs if run.started >= span.since]
        for run in runs:
            heard, stopped = total.runs[run]
            if not stopped and span.until - heard <= SILENT_AFTER:
                continue
            following = next((r for r in unexplained if r != run and r.started >= heard), None)
            if following:
                unexplained.remove(following)
                kind = "restarted" if stopped else "restarted_after_crash"
                yield Event(following.gateway, kind, "", heard), following.started
            elif stopped or heard < span.catching_up_from:
                yield Event(run.gateway, "stopped" if stopped else "fell_silent", "", heard), heard
        for run in unexplained:
            yield Event(run.gateway, "started", "", run.started), run.started

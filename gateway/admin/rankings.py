"""Turns the tables of a span of history into the lists of /api/top."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from gateway.subjects import display
from gateway.telemetry.stats import ERROR_EVENTS
from gateway.telemetry.top import SAMPLED, Top

_ROWS = 10
_CLIENTS = 3  # named beside one subject
_LIMIT_MEASURES = ("refused", "shadow_refused", "requests")


def rankings(top: Top, limits: Iterable[str], search: str) -> dict[str, Any]:
    """With `search`, only the rows whose subject, client, limit or error holds that text."""
    search, tables = search.casefold(), top.tables

    def rows(cause: str, measure: str, counted: str = "") -> list[dict[str, Any]]:
        behind = defaultdict(list)
        for pair, _ in tables[cause, f"{measure}_clients"].most_common():
            subject, _, client = pair.partition(" ")
            behind[subject].append(display(client))
        found: list[dict[str, Any]] = []
        for subject, count in tables[cause, measure].most_common():
            shown, clients = display(subject), behind[subject]
            if search not in cause.casefold() and search not in shown.casefold():
                clients = [client for client in clients if search in client.casefold()]
                if not clients:
                    continue
            named = {"clients": clients[:_CLIENTS]} if clients else {}
            if "%7C" in subject and "|" in subject:  # a part has a "|" of its own
                named["parts"] = [*map(display, subject.split("|"))]
            found.append({"subject": shown, counted or measure: count, **named})
            if len(found) == _ROWS:
                break
        return found

    def values(measure: str) -> list[dict[str, Any]]:
        found = (pair for pair in tables["", measure].most_common() if search in pair[0].casefold())
        return [{"value": value, "requests": count} for value, count in found][:_ROWS]

    errors = [key for key in tables if key[1] in ERROR_EVENTS]
    # Include limits that were in force then, and have since been removed from the file.
    limits = dict.fromkeys([*limits, *(key[0] for key in tables if key[1] in _LIMIT_MEASURES)])
    return {
        "limits": {
            name: {
                "refused": rows(name, "refused"),
                "shadow_refused": rows(name, "shadow_refused"),
                "busiest": rows(name, "requests"),
            }
            for name in limits
        },
        **{
            event: {error: rows(error, event) for error, measure in errors if measure == event}
            for event in ERROR_EVENTS
        },
        "senders": rows("", "senders", "requests"),
        **{measure: values(measure) for measure in SAMPLED if measure != "senders"},
        "partial": sorted({measure.removesuffix("_clients") for _, measure in top.partial}),
    }

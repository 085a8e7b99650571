"""Joins the workers' tables of top subjects into the answer of /api/top."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from gateway.subjects import display
from gateway.telemetry.stats import ERROR_EVENTS
from gateway.telemetry.top import MINUTES, Tables

_ROWS = 10
_CLIENTS = 3  # named beside one subject


def rankings(workers: list[Tables], limits: Iterable[str], search: str) -> dict[str, Any]:
    """With `search`, only the rows whose subject, client, limit or error holds that text."""
    search = search.casefold()
    total: Tables = defaultdict(Counter)
    for tables in workers:
        for key, counts in tables.items():
            total[key].update(counts)

    def rows(cause: str, measure: str) -> list[dict[str, Any]]:
        behind = defaultdict(list)
        for pair, _ in total[cause, f"{measure}_clients"].most_common():
            subject, _, client = pair.partition(" ")
            behind[subject].append(display(client))
        found: list[dict[str, Any]] = []
        for subject, count in total[cause, measure].most_common():
            shown, clients = display(subject), behind[subject]
            if search not in cause.casefold() and search not in shown.casefold():
                clients = [client for client in clients if search in client.casefold()]
                if not clients:
                    continue
            named = {"clients": clients[:_CLIENTS]} if clients else {}
            found.append({"subject": shown, measure: count, **named})
            if len(found) == _ROWS:
                break
        return found

    errors = [key for key in total if key[1] in ERROR_EVENTS]
    return {
        "minutes": MINUTES,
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
    }

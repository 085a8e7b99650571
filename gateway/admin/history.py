"""What happened in the last minutes, for someone who opens the dashboard afterwards."""

from collections import Counter, deque
from typing import Any

from gateway.telemetry.stats import Series

STEP = 5.0  # seconds
_STEPS = 180  # 15 minutes: an alert often waits for ten before it fires

Counts = Counter[tuple[str, str, str]]  # by group, name and outcome


def _charted(counters: Series) -> Counts:
    counts = Counts()
    for key, count in counters.items():
        match key:
            case "decisions", limit, _, outcome:
                counts["limits", limit, outcome] += count
            case "upstream_responses", upstream, outcome:
                answered = outcome.isdecimal() and int(outcome) < 500
                counts["upstreams", upstream, "answered" if answered else outcome] += count
            case "errors", error:
                counts["errors", error, "count"] += count
    return counts


class History:
    def __init__(self, now: float) -> None:
        self._times = deque([now], _STEPS + 1)  # the bounds of the steps
        self._steps = deque[Counts](maxlen=_STEPS)
        self._totals = Counts()

    def add(self, now: float, counters: Series) -> None:
        """End a step. `counters` are the totals since the start."""
        totals = _charted(counters)
        self._times.append(now)
        self._steps.append(totals - self._totals)
        self._totals = totals

    def report(self, now: float, counters: Series) -> dict[str, Any]:
        """Each series has a count for each step, the unfinished one too. Idle ones are left out."""
        steps = [*self._steps, _charted(counters) - self._totals]
        groups: dict[str, dict[str, dict[str, list[int]]]]
        groups = {"limits": {}, "upstreams": {}, "errors": {}}
        for key in set().union(*steps):
            group, name, outcome = key
            groups[group].setdefault(name, {})[outcome] = [step.get(key, 0) for step in steps]
        return {"times": [*self._times, now], **groups}

"""Logs repeated events as sums, so that a flood cannot flood the log."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

import structlog

# A value's first events in an interval are logged at once, and the rest as one sum at its end.
INTERVAL = 10.0
# Values named in one interval, for each log. The others are logged as one sum.
MAX_VALUES = 100

log = structlog.get_logger()

_unflushed: set["SummedLog"] = set()


class SummedLog:
    def __init__(
        self,
        event: str,
        field: str,
        level: str = "info",
        show: Callable[[str], str] = str,
        **fixed: str,
    ) -> None:
        """Each line has the `fixed` fields, one value of `field`, and a count."""
        self._event = event
        self._field = field
        self._level = level
        self._show = show
        self._fixed = fixed
        self._unlogged: Counter[tuple[str, str]] = Counter()  # by value and client

    def add(self, value: str, count: int = 1, client: str = "") -> None:
        """A `client` is named beside the value, and each has a sum of its own."""
        key = value, client
        if key in self._unlogged:
            self._unlogged[key] += count
        elif len(self._unlogged) < MAX_VALUES:
            _unflushed.add(self)
            self._unlogged[key] = 0
            self._write(value, client, count)
        else:
            self._unlogged["", ""] += count

    def add_all(self, counts: Mapping[tuple[str, str], int]) -> None:
        """By value and client. Past MAX_VALUES, new values are summed in one step."""
        named: Collection[tuple[str, str]] = counts
        if len(self._unlogged) >= MAX_VALUES:
            named = counts.keys() & self._unlogged.keys()
            self._unlogged["", ""] += sum(counts.values()) - sum(map(counts.__getitem__, named))
        for value, client in named:
            self.add(value, counts[value, client], client)

    def flush(self) -> None:
        for (value, client), count in (+self._unlogged).items():
            self._write(value, client, count)
        self._unlogged.clear()

    def _write(self, value: str, client: str, count: int) -> None:
        shown = {self._field: self._show(value) if value else "(others)"}
        if client:
            shown["client"] = self._show(client)
        getattr(log, self._level)(self._event, **self._fixed, **shown, count=count)


def flush_all() -> None:
    """To be called at the end of each interval."""
    while _unflushed:
        _unflushed.pop().flush()

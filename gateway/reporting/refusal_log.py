"""Logs refusals, summed per subject and limit, so that a flood cannot flood the log."""

import time
from collections import Counter
from collections.abc import Callable

import structlog

from gateway.engine.subjects import display
from policies.model import Rule

# A subject's first refusals in an interval are logged at once, and the rest at its end.
_INTERVAL = 10.0
# Named in one interval, for each limit. The others are logged as one sum.
MAX_SUBJECTS = 100

log = structlog.get_logger()


class RefusalLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self._unlogged: dict[tuple[str, bool], Counter[str]] = {}

    def add(self, rule: Rule, subjects: Counter[str]) -> None:
        key = rule.limit, rule.shadow
        unlogged = self._unlogged.setdefault(key, Counter())
        for subject, count in subjects.items():
            if subject in unlogged:
                unlogged[subject] += count
            elif len(unlogged) < MAX_SUBJECTS:
                unlogged[subject] = 0
                _write(key, subject, count)
            else:
                unlogged[""] += count

    def flush_if_due(self) -> None:
        if self._clock() - self._began >= _INTERVAL:
            self.flush()

    def flush(self) -> None:
        for key, unlogged in self._unlogged.items():
            for subject, count in (+unlogged).items():
                _write(key, subject, count)
        self._unlogged.clear()
        self._began = self._clock()


def _write(key: tuple[str, bool], subject: str, count: int) -> None:
    limit, shadow = key
    event = "shadow_refused" if shadow else "refused"
    log.info(event, limit=limit, subject=display(subject) if subject else "(others)", count=count)

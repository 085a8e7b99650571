"""Logs why tokens are rejected, summed per reason, so that a flood cannot flood the log."""

import asyncio
from collections import Counter

import structlog

from policies.background import repeat

# A reason's first rejection in an interval is logged at once, and the rest at its end.
_INTERVAL = 10.0

log = structlog.get_logger()


class RejectionLog:
    """It only counts until it is started, which an offline command never does."""

    def __init__(self) -> None:
        self.unlogged: Counter[str] = Counter()
        self._flusher: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._flusher = self._flusher or repeat(self._flush, _INTERVAL)

    def close(self) -> None:
        if self._flusher:
            self._flusher.cancel()
        self._flush()

    def add(self, reason: str) -> None:
        """`reason` is our own text, and never any part of a token."""
        if self._flusher and reason not in self.unlogged:
            self.unlogged[reason] = 0
            _write(reason, 1)
        else:
            self.unlogged[reason] += 1

    def _flush(self) -> None:
        for reason, count in (+self.unlogged).items():
            _write(reason, count)
        self.unlogged.clear()


def _write(reason: str, count: int) -> None:
    log.info("token_rejected", reason=reason, count=count)

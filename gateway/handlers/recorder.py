"""Tells everything that keeps a record how a request was decided, and how it ended."""

from time import monotonic

from gateway.config.schema import Settings
from gateway.events.thresholds import Thresholds
from gateway.limiter.decision import Outcome
from gateway.telemetry import access_log
from gateway.telemetry.clients import ClientRecords
from gateway.telemetry.stats import Stats


class Recorder:
    def __init__(
        self,
        settings: Settings,
        stats: Stats,
        thresholds: Thresholds | None,
        clients: ClientRecords | None = None,
    ) -> None:
        """Either of the last two is None if no limit needs it."""
        self.stats = stats
        self._thresholds = thresholds
        self._clients = clients
        self._logs_access = settings.log.access

    def start_time(self) -> float:
        return monotonic() if self._logs_access else 0.0

    def record(self, outcome: Outcome, started_at: float) -> None:
        self.stats.record_response(outcome)
        if self._thresholds:
            self._thresholds.on_finished(outcome.decision.verdict, outcome.status)
        if self._clients:
            self._clients.record(outcome)
        if self._logs_access:
            access_log.write(outcome, monotonic() - started_at)

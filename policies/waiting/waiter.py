"""A waiting request, and what it waits at."""

import asyncio
from math import inf
from typing import Literal, NamedTuple, Protocol

Reason = Literal["queue_full", "queue_timeout", "store_unavailable"]


class Shed(NamedTuple):
    reason: Reason
    retry_after: int


class Applicant(Protocol):
    """The request itself."""

    def may_wait(self) -> bool:
        """False if it is banned or its client has left. It has then left the room by itself."""

    def on_shed(self, shed: Shed) -> None: ...


class Waiter:
    def __init__(self, applicant: Applicant, subject: str, rank: int, has_key: bool) -> None:
        self.applicant = applicant
        self.subject = subject
        self.rank = rank  # the lowest is served first
        self.has_key = has_key
        self.cost = 1
        self.gives_way = False  # as a newcomer, it waits only briefly where others are being shed
        self.newcomer_wait = inf  # if it gives way, its longest wait where none are being shed
        self.cookie_issued: int | None = None  # a visitor's time; the lowest goes first
        # The room sets the rest.
        self.newcomer = False
        self.arrived = self.deadline = 0.0
        self.gate: Gate | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.asking = False  # the store is deciding it, so it cannot leave


class Gate:
    """A line, with what opens it. The room calls these."""

    def __len__(self) -> int:
        raise NotImplementedError

    def add(self, waiter: Waiter) -> None:
        """Give it a place, or turn it away."""
        raise NotImplementedError

    def discard(self, waiter: Waiter) -> None:
        """It has left the room, perhaps before it had a place."""
        raise NotImplementedError

    def promote(self, waiter: Waiter) -> None:
        """It is no longer a newcomer."""
        raise NotImplementedError

    def time_out(self, waiter: Waiter) -> None:
        raise NotImplementedError

    def is_shedding(self) -> bool:
        return False

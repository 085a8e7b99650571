"""Where buckets live: in this process, or in Redis with this process standing in for it."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import Protocol

from policies.model import Claim, Pace, Plan, Standing, Verdict

Clock = Callable[[], int]

_PROCESS = secrets.token_hex(6)
_tickets = count()


def new_ticket() -> str:
    """A name that no other process of the fleet will make."""
    return f"{_PROCESS}.{next(_tickets)}"


def wall_clock() -> int:
    return time.time_ns() // 1000


class Store(Protocol):
    @property
    def available(self) -> bool: ...

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def admit(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict:
        """Check every charge, then make all of them or none."""

    def settle(self, verdict: Verdict, corrections: Sequence[int]) -> None:
        """Add to each charge (debt) or take from it (a refund). Nobody waits for this."""

    def release(self, verdict: Verdict) -> Awaitable[object] | None:
        """Free the verdict's slots.

        The result, if any, ends once other processes see that, or in StoreUnavailable.
        """

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[Standing]: ...

    async def reset(self, plan: Plan, subjects: tuple[str, ...]) -> None: ...

    def forget_refusals(self) -> None: ...

    async def claim(self, pace: Pace, wanted: int, earliest: int) -> Claim:
        """Reserve up to `wanted` departures, with their slots; none if it is too early."""

    def give_back(self, claim: Claim, used: int) -> None:
        """Return the departures after the first `used`, with their slots."""

    def vacate(self, pace: Pace, ticket: str) -> None:
        """Free the slot of one departure."""

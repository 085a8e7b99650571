"""Where buckets live: in this process, or in Redis with this process as its fallback."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from policies.model import Claim, LimitStatus, Pace, Plan, Rule, StoreError, Verdict
from policies.stores.faults import Faults
from policies.stores.ledger import Cursor, Ledger

OnVerdict = Callable[[Verdict | StoreError], None]
# Is told of units that reach a quota other than through a verdict. It gets the
# quota's rule and subject, the units just added, all that it has used now, and its period's end.
OnAdded = Callable[[Rule, str, int, int, int], None]


def ignore_added(rule: Rule, subject: str, units: int, used: int, period_end: int) -> None:
    pass


class LimitStore(Protocol):
    @property
    def ledger(self) -> Ledger | None:
        """None if quotas are kept nowhere but in memory."""

    def check(self, plan: Plan, subjects: tuple[str, ...], then: OnVerdict) -> None:
        """Check every charge, and make all of them or none. Calls `then` once, perhaps at once."""

    def settle(self, verdict: Verdict, corrections: Sequence[int]) -> None:
        """Add to each charge (debt) or take from it (a refund). Nobody waits for this."""

    def end_lease(self, id: str) -> None:
        """Give back its units, unless that has been done. Nobody waits for this."""

    def release(self, verdict: Verdict, then: Callable[[], None] | None = None) -> bool:
        """Free the verdict's slots. Returns True if the caller should wait for the store.

        In that case it calls `then` later, once the store has confirmed it or has failed.
        """

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[LimitStatus]: ...

    async def reset(self, plan: Plan, subjects: tuple[str, ...]) -> None: ...

    async def find_subjects(self, part: str, cursor: Cursor) -> tuple[set[str], Cursor]:
        """Some of the subjects that hold this text and have a bucket."""

    def forget_refusals(self) -> None: ...


class QueueStore(Protocol):
    async def claim(
        self, pace: Pace, wanted: int, earliest: int, horizon: int, rank: int = 0, load: int = 0
    ) -> Claim:
        """Reserve up to `wanted` departures, with their slots; none if the first is too far off.

        `earliest` and `horizon` bound the first departure, and count from when the store decides.
        None is granted while another process waits with a lower `rank`. One is left for each
        process whose next subject has fewer requests open than `load`.
        """

    def pause(self, pace: Pace, length: int, caused_by: int) -> None:
        """Have other processes' claims denied for this long."""

    def give_back(self, claim: Claim, used: int) -> None:
        """Return the departures after the first `used`, with their slots."""

    def vacate(self, pace: Pace, ticket: str) -> None:
        """Free the slot of one departure."""

    def note_served(self, subject: str, length: int) -> None:
        """Have other processes remember for so long that this subject was served."""

    def ask_served(self, subject: str, then: Callable[[int], None]) -> bool:
        """False with no shared store. Otherwise `then` gets how long it still counts as served."""


class Store(LimitStore, QueueStore, Protocol):
    faults: Faults

    @property
    def available(self) -> bool: ...

    async def start(self) -> None: ...

    async def close(self) -> None: ...


async def admit(store: LimitStore, plan: Plan, subjects: tuple[str, ...]) -> Verdict:
    """`check`, for a coroutine. Raises StoreError."""
    outcomes: asyncio.Queue[Verdict | StoreError] = asyncio.Queue()
    store.check(plan, subjects, outcomes.put_nowait)
    outcome = await outcomes.get()
    if isinstance(outcome, StoreError):
        raise outcome
    return outcome

"""What both stores of breakdowns do.

They hold only what the gateways have sent. The ledger has the true total, so whoever reads both
shows the difference as "(other)".
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from policies.stores.ledger import Cursor

MAX_COMBINATIONS = 10_000  # of one client, limit and period
# A read stops at the row that takes it past this many combinations.
READ_AT_ONCE = 2_000


class RowId(NamedTuple):
    """Names one row of the ledger."""

    subject: str
    family: str
    end: int


class Share(NamedTuple):
    """The units of one row that went on one combination."""

    subject: str
    family: str
    end: int
    combination: str  # NAME:VALUE for each part, joined by spaces
    units: int


class Breakdowns(Protocol):
    """Its calls raise StoreUnavailable."""

    async def add(self, shares: Sequence[Share], sender: str, number: int, since: int) -> None:
        """A sender numbers its calls upwards, and may repeat the latest one.

        Clients that were forgotten after `since` are left out, and so are new combinations past
        the bound.
        """

    async def read(self, rows: Sequence[RowId]) -> list[dict[str, int]]:
        """The units by combination, for the first of these rows and perhaps for more."""

    async def rows(self, cursor: Cursor) -> tuple[list[RowId], Cursor]:
        """Some of the rows that have a breakdown."""

    async def merge(self, shares: Sequence[Share], origin: str) -> None:
        """Add the units from `origin` that are new here, and keep at least the given count."""

    async def sweep(self, now: int) -> bool:
        """Delete some of those whose rows are no longer kept. Returns whether there were any."""

    async def forget(self, client: str) -> None:
        """`client` is its subject."""

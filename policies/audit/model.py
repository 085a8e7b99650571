"""What a store of the audit trail can do. Records and claims are text that it does not read."""

import secrets
from typing import NamedTuple, Protocol

from policies.rates import DAY
from policies.stores.ledger import KEPT_FOR, Cursor

ENTRY_KEPT_FOR = KEPT_FOR
MAX_ENTRIES = 250_000  # beyond this, the oldest are dropped
CLAIM_KEPT_FOR = DAY
PAGE = 500  # entries in one call: few enough to stall neither the store nor our loop

Entry = tuple[str, str]  # an id, and its record


def id_at(time: int) -> str:
    """Ids sort by time, and this comes before all those of that time."""
    return f"{max(time, 0):016}"


def new_id(time: int) -> str:
    return f"{id_at(time)}-{secrets.token_hex(6)}"


def time_of(id: str) -> int:
    return int(id.partition("-")[0])


class Claim(NamedTuple):
    """A new state for an idempotency key. An empty state is none at all."""

    key: str
    expected: str | None  # None if any will do
    new: str


class Written(NamedTuple):
    conflict: str | None  # the claim's state, if it was not as expected and nothing was written
    dropped: int  # old entries, to make room


class AuditStore(Protocol):
    """Its methods raise StoreUnavailable."""

    async def write(self, entries: list[Entry], claim: Claim | None = None) -> Written:
        """All or nothing. An entry replaces the one with its id; an empty record removes that."""

    async def add(self, entries: list[Entry]) -> Written:
        """Like `write`, but an entry that is stored already stays as it is."""

    async def read(self, after: str) -> list[Entry]:
        """The next PAGE entries, oldest first."""

    async def read_claims(self, cursor: Cursor) -> tuple[dict[str, str], Cursor]:
        """Some of the states, by idempotency key."""

"""The record of what each quota has used, period by period, as both stores offer it."""

from typing import Any, Literal, NamedTuple, Protocol

from policies.rates import DAY

# From a period's end: 13 months at their longest.
KEPT_FOR = 397 * DAY
FOREVER = 2**53  # later than any period ends
# A tier that a token or the lookup gave is remembered for longer than any period lasts.
TIER_KEPT_FOR = 62 * DAY
# Reading or merging this many holds Redis, or the event loop, for a few milliseconds.
PAGE_SIZE = 250

# A position in a listing, opaque to all but its store. None is both the start and the end.
Cursor = Any
# By a store's id. "self" is this store. An "added" one's backups are added to our counts. An
# "included" one's usage is here already, as through another store's backup.
Origins = dict[str, Literal["self", "added", "included"]]


class Entry(NamedTuple):
    """One quota of one subject, in one period."""

    family: str
    subject: str
    end: int
    used: int  # what counts against the allowance
    extra: int  # what counts only in the record: use before a reset, and late corrections
    terms: str  # an encoded QuotaTerms; empty if the entry goes when its period ends

    @property
    def limit(self) -> str:
        return self.family.partition(":")[0]

    @property
    def total(self) -> int:
        return max(0, self.used + self.extra)


class Ledger(Protocol):
    # Whether usage may have been counted but not recorded, as by an older gateway. Whoever
    # records it clears this.
    is_behind: bool

    async def count(self, after: int, until: int) -> int:
        """About how many entries `read` will give."""

    async def read(self, after: int, until: int, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        """Some of the entries whose periods end after `after`, and no later than `until`."""

    async def merge(self, entries: list[Entry], origin: str = "") -> None:
        """Add what this store has not yet had from `origin`; then the higher count stands."""

    async def origins(self, more: Origins) -> Origins:
        """Those known so far, with any of `more` that are new."""

    def note_tier(self, subject: str, tier: str) -> None: ...

    async def tier_of(self, subject: str) -> str | None: ...


def merged(ours: Entry, theirs: Entry, unseen: int) -> tuple[int, int]:
    """The `used` and `extra` after a merge that adds `unseen` units. ledger.lua has its twin."""
    used = max(ours.used + min(unseen, theirs.used), theirs.used)
    return used, max(ours.total + unseen, theirs.total) - used

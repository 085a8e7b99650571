"""The record of what each quota has used, period by period, as both stores offer it."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol, cast

from policies.accounts import Account, Statement
from policies.model import SECOND, QuotaTerms
from policies.periods import Calendar, Unit
from policies.rates import DAY

# From a period's end: 13 months at their longest.
KEPT_FOR = 397 * DAY
FOREVER = 2**53  # later than any period ends
# A clock that steps back by less than this leaves each quota in the period that it has reached.
SMALL_STEP = 60 * SECOND
# A store's settled time follows the clock, but gains at most this much at each minute's sweep. It
# decides what is old enough to delete, so a clock that jumps ahead deletes no history.
SETTLES_BY = 3600 * SECOND
# Reading or merging this many holds Redis, or the event loop, for a few milliseconds.
PAGE_SIZE = 250

# A position in a listing, opaque to all but its store. None is both the start and the end.
Cursor = Any
# By a store's id. "self" is this store. An "added" one's backups are added to our counts. An
# "included" one's usage is here already, as through another store's backup.
Origins = dict[str, Literal["self", "added", "included"]]
# Times that the store keeps, by name. No row of a period that ended by "final" changes.
Marks = dict[str, int]


class Entry(NamedTuple):
    """One quota of one subject, in one period."""

    family: str
    subject: str
    end: int
    used: int  # what counts against the allowance
    extra: int  # what counts only in the record: use before a reset, less its refunds
    terms: str  # an encoded QuotaTerms; empty if the entry goes when its period ends
    late: int = 0  # units that came after their own period was final

    @property
    def limit(self) -> str:
        return self.family.partition(":")[0]

    @property
    def total(self) -> int:
        return max(0, self.used + self.extra)

    @property
    def calendar(self) -> Calendar:
        """Only an entry with terms has one."""
        unit = cast(Unit, self.family.rpartition("-")[2])
        return Calendar(unit, *decode_terms(self.terms)[3:5])

    def less(self, reserved: int) -> "Entry":
        """Without open reservations, which a reset may have moved to `extra`."""
        counted = min(reserved, self.used)
        return self._replace(used=self.used - counted, extra=self.extra - reserved + counted)

    def has_begun(self, time: int) -> bool:
        """Whether its period has begun by then. It has, unless the clock has stepped back."""
        calendar = self.calendar
        return self.end <= calendar.latest_end(time) or calendar.start_before(self.end) <= time


@lru_cache(maxsize=1024)
def decode_terms(text: str) -> QuotaTerms:
    return QuotaTerms(*json.loads(text))


class Ledger(Protocol):
    async def is_behind(self) -> bool:
        """Whether usage may have been counted but not recorded, as all of 0.1.0's was."""

    async def mark_caught_up(self) -> None:
        """All that was missing when `is_behind` last said so is now on record."""

    async def count(self, after: int, until: int) -> int:
        """About how many entries `read` will give."""

    async def read(self, after: int, until: int, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        """Some of the entries whose periods end after `after`, and no later than `until`."""

    async def merge(self, entries: list[Entry], origin: str = "", saved_at: int = 0) -> None:
        """Add the units from `origin` that are new here, and keep at least the given count.

        `saved_at` is for this store's own backup. If Redis has since fallen back to a snapshot
        from before that time, what it lost is added.
        """

    async def origins(self, more: Origins) -> Origins:
        """Those known so far, with any of `more` that are new."""

    def now(self) -> int:
        """On the store's clock."""

    # One client, by its subject

    def note(self, client: str, statement: Statement) -> None:
        """It takes effect before any later charge. Nobody waits for this."""

    async def accounts(self, clients: list[str]) -> list[Account]: ...

    async def read_accounts(self, cursor: Cursor) -> tuple[dict[str, Account], Cursor]: ...

    async def merge_accounts(self, accounts: Mapping[str, Account]) -> None: ...

    async def entries_of(self, client: str, after: int, until: int) -> list[Entry]:
        """Its recorded entries, with those of its keys and compound subjects."""

    async def erase(self, client: str) -> None:
        """Delete its account, those entries, and the counts behind them."""

    # Closing periods

    async def marks(self) -> Marks: ...

    async def lead(self, marks: Marks) -> Marks | None:
        """Be the process that closes periods for a few seconds more, and set these marks.

        Returns all the marks, or None if another process leads, or one runs 0.2.0.
        """

    async def last_end(self, until: int) -> int:
        """The latest end by then of any period that has rows, or 0."""

    async def set_terms(self, entries: list[Entry], terms: list[str]) -> list[Entry]:
        """Returns the entries with their stored terms: these, unless another wrote first."""


class LocalLedger(Ledger, Protocol):
    def reload(self, now: int) -> None:
        """Give the memory store the quotas of the periods that hold this time."""


def merged(ours: Entry, theirs: Entry, unseen: int) -> tuple[int, int]:
    """The `used` and `extra` after a merge that adds `unseen` units, as in ledger_edits.lua."""
    used = max(ours.used + min(unseen, theirs.used), theirs.used)
    return used, max(ours.total + unseen, theirs.total) - used

"""A change, and what a store of changes can do."""

import json
from sys import intern
from typing import Literal, NamedTuple, Protocol, Self

from policies.model import StoreError
from policies.rates import DAY
from policies.stores.ledger import KEPT_FOR

Kind = Literal["ban", "override", "grant", "plan"]
# The two parts of a stored plan, in place of a limit's name. No limit can have these.
PLAN_TIER, PLAN_DAY = "!tier", "!day"

MAX_CHANGES = 120_000
PAGE = 1000  # changes in one call: few enough to stall neither the store nor our loop
FOREVER = 2**53 - 1  # exact in Lua, and in whatever reads a backup's JSON
# An automatic ban is remembered for this long after its end, so that the next one can be longer.
PROBATION = DAY
# A lifted change is remembered for as long as usage is kept, so that no restore brings it back.
LIFTED_KEPT_FOR = KEPT_FOR


class Full(StoreError):
    """The store is at its capacity, and has no automatic ban to remove."""

    def __str__(self) -> str:
        return "the store holds as many bans, overrides and grants as it can; end some first"


class Part(NamedTuple):
    """One of the grants that a stored grant adds up."""

    call: str  # the id of the call that made it
    time: int
    units: int
    reason: str


class Change(NamedTuple):
    """Its fields, in this order, are the stored format. New ones go last, with a default."""

    kind: Kind
    limit: str  # empty for a manual ban
    subject: str
    start: int
    end: int = FOREVER
    reason: str = ""
    # A grant's units, an override's burst, a billing day, or which automatic ban in a row this is.
    amount: int = 0
    number: str = ""  # an override's, as in the file; or a plan's tier
    refused_until: int = 0  # if the limit behind an automatic ban goes on refusing after it
    parts: tuple[Part, ...] = ()  # of a grant

    @property
    def id(self) -> str:
        """A store holds one change for each."""
        return change_id(self.kind, self.limit, self.subject)

    @property
    def version(self) -> str:
        """Distinguishes it from earlier and later changes with the same id."""
        return f"{self.start} {self.id}"

    @property
    def automatic(self) -> bool:
        return self.kind == "ban" and bool(self.limit)

    @property
    def kept_until(self) -> int:
        """A grant ends with its period, and is needed until that has been closed."""
        return self.end + PROBATION if self.automatic or self.kind == "grant" else self.end

    def encode(self) -> str:
        return json.dumps(self if self.parts else self[:-1], separators=(",", ":"))

    def as_saved(self) -> dict[str, object]:
        """For a backup."""
        return {name: value for name, value in self._asdict().items() if value != ()}

    @classmethod
    def decode(cls, record: str) -> Self:
        kind, limit, subject, start, end, reason, *rest = json.loads(record)[: len(cls._fields)]
        if len(rest) > 3:
            rest[3] = tuple(Part(*part) for part in rest[3])
        # Interned, since thousands of bans share these strings.
        return cls(intern(kind), intern(limit), subject, start, end, intern(reason), *rest)  # type: ignore[arg-type]


def change_id(kind: Kind, limit: str, subject: str) -> str:
    return f"{kind} {limit} {subject}"


Entry = tuple[str, str]  # an id, and its record; that is empty if it has none


class Swap(NamedTuple):
    """Store `new`, or remove the id if that is None, provided that its record is `expected`."""

    id: str
    expected: str
    new: Change | None

    @property
    def lifts(self) -> str:
        """The version that this removes or replaces, if any. An automatic ban lifts none."""
        if not self.expected or (self.new and self.new.automatic):
            return ""
        version = Change.decode(self.expected).version
        return "" if self.new and self.new.version == version else version


class News(NamedTuple):
    """What has been written since a cursor."""

    cursor: str
    entries: list[Entry] | None  # None if the store cannot say, and all must be read again
    now: int  # the store's clock


class ChangeStore(Protocol):
    """Its methods raise StoreUnavailable."""

    async def since(self, cursor: str | None) -> News:
        """At most PAGE entries. A reader that has read nothing has no cursor."""

    async def scan(self, position: str) -> tuple[list[Entry], str]:
        """A page of all changes, and the next position. An empty one is the start or the end.

        What is written meanwhile may be missed, but `since` has it.
        """

    async def swap(self, swaps: list[Swap]) -> list[str]:
        """Returns the records that it found. Raises Full, and then has changed nothing.

        Past the store's capacity, the automatic bans that end first are removed.
        """

    async def lifted(self, versions: list[str]) -> set[str]:
        """Those of them that a swap has removed or replaced."""

    async def erase_history(self, subject: str) -> None:
        """Keep no trace of the changes that a client once had, apart from its bans."""

    async def sweep(self) -> int:
        """Remove up to PAGE changes that are past `kept_until`, and return how many."""

    async def close(self) -> None: ...

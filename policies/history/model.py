"""What a store of history can do. A record is bytes that it does not read."""

from typing import NamedTuple, Protocol


class Slot(NamedTuple):
    """A span of time. It holds one record for each run of a gateway that was up during it."""

    step: int  # its length in seconds
    start: int  # in seconds since 1970, a multiple of `step`

    @property
    def end(self) -> int:
        return self.start + self.step


class Record(NamedTuple):
    slot: Slot
    run: str
    data: bytes
    kept_for: int  # seconds from now


class HistoryStore(Protocol):
    """Its methods raise StoreUnavailable."""

    async def write(self, records: list[Record]) -> None:
        """Each replaces the record of that slot and run."""

    async def versions(self, step: int, first: int, last: int) -> dict[Slot, str]:
        """The slots that start in this span. A slot's version changes with each write."""

    async def read(self, slots: list[Slot]) -> list[dict[str, bytes]]:
        """Each slot's records, by run."""

    async def announce_forgotten(self, hashed: str, kept_for: int) -> None:
        """Tells the other gateways to drop a name from what they hold in memory."""

    async def forgotten(self, after: int) -> list[tuple[str, int]]:
        """The hashes announced since that position, each with its own. Oldest first."""

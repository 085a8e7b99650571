"""An access log, as a stream of requests in the order of their times."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import IO, Final

from gateway.simulation.formats import Entry, LineReader, Unreadable
from policies.model import SECOND

# Some servers log a request when it ends, stamped with when it began.
_DISORDER: Final = 60 * SECOND
_MAX_HELD_BYTES: Final = 64 << 20
_ENTRY_BYTES: Final = 500  # what an entry takes besides its target and headers
_SORT_EVERY: Final = 1024
# So many lines in a row that come too late to be sorted in are not slow requests, but another log.
_MOST_LATE: Final = 200
# A longer line is read in pieces, and those are skipped.
_LONGEST_LINE: Final = 128 * 1024
_READ_AT_ONCE: Final = 16 * 1024  # small, since thousands of logs may be open

by_time = attrgetter("time")


def lines_of(file: IO[str]) -> Iterator[list[str]]:
    """Many at a time, which is quicker than one by one."""
    while text := file.read(_READ_AT_ONCE):
        yield (text + file.readline(_LONGEST_LINE)).removesuffix("\n").split("\n")


def _size(entry: Entry) -> int:
    headers = sum(map(len, entry.headers.values())) if entry.headers else 0
    return _ENTRY_BYTES + len(entry.target) + len(entry.host) + headers


class OutOfOrder(Exception):
    pass


class Log:
    def __init__(self, name: str, lines: Iterable[list[str]], reader: LineReader) -> None:
        self.skipped = 0
        self.left_out = 0  # for coming too late; replayed then, they would look like a burst
        self._name = name
        self._lines = lines
        self._reader = reader

    def __iter__(self) -> Iterator[Entry]:
        """Raises OutOfOrder."""
        held: list[Entry] = []
        held_bytes, sort_at = 0, _SORT_EVERY
        number = oldest = late = first_late = 0
        for line in chain.from_iterable(self._lines):
            number += 1
            try:
                entry = self._reader.read(line)
            except Unreadable:
                self.skipped += 1
                continue
            if entry is None:
                continue
            if entry.time < oldest:
                self.left_out += 1
                late, first_late = late + 1, first_late if late else number
                if late > _MOST_LATE:
                    raise self._out_of_order(first_late)
                continue
            late = 0
            held.append(entry)
            held_bytes += _size(entry)
            full = held_bytes > _MAX_HELD_BYTES
            if full or len(held) >= sort_at:
                held.sort(key=by_time)
                count = bisect_left(held, entry.time - _DISORDER, key=by_time)
                if full:
                    count = max(count, len(held) // 4)
                for settled in held[:count]:
                    held_bytes -= _size(settled)
                    oldest = settled.time - _DISORDER
                    yield settled
                del held[:count]
                sort_at = len(held) + max(_SORT_EVERY, len(held) // 4)
        yield from sorted(held, key=by_time)

    def _out_of_order(self, number: int) -> OutOfOrder:
        return OutOfOrder(
            f"the time goes back at line {number:,} of {self._name}, as when logs are joined with"
            " cat; give each log as an argument of its own, and they are merged by time"
        )

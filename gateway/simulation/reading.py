"""An access log, as a stream of requests in the order of their times."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from operator import itemgetter

from gateway.simulation.formats import Entry, LineReader, Unreadable
from policies.model import SECOND

# Some servers log a request when it ends, stamped with when it began.
_DISORDER = 60 * SECOND
_MAX_HELD_BYTES = 64 << 20
_ENTRY_BYTES = 500  # what an entry takes besides its target and headers
_SORT_EVERY = 1024

by_time = itemgetter(0)


def _size(entry: Entry) -> int:
    headers = sum(map(len, entry.headers.values())) if entry.headers else 0
    return _ENTRY_BYTES + len(entry.target) + len(entry.host) + headers


class Log:
    def __init__(self, lines: Iterable[str], reader: LineReader) -> None:
        self.skipped = 0
        self._lines = lines
        self._reader = reader

    def __iter__(self) -> Iterator[Entry]:
        held: list[Entry] = []
        held_bytes, sort_at = 0, _SORT_EVERY
        for line in self._lines:
            try:
                entry = self._reader.read(line)
            except Unreadable:
                self.skipped += 1
                continue
            if not entry:
                continue
            held.append(entry)
            held_bytes += _size(entry)
            full = held_bytes > _MAX_HELD_BYTES
            if full or len(held) >= sort_at:
                held.sort(key=by_time)
                settled = bisect_left(held, entry.time - _DISORDER, key=by_time)
                if full:
                    settled = max(settled, len(held) // 4)
                held_bytes -= sum(map(_size, held[:settled]))
                yield from held[:settled]
                del held[:settled]
                sort_at = len(held) + max(_SORT_EVERY, len(held) // 4)
        yield from sorted(held, key=by_time)

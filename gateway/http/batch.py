"""A JSON body that is an array, in which JSON-RPC and GraphQL take each item for a request."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

from gateway.config.sources import Source
from gateway.http.errors import ClientError
from gateway.http.json_body import find_all, fold_member, pairs_of
from gateway.http.spelling import fold_case

Item = Mapping[Source, Sequence[str]]  # its values, as `Body.values` gives a whole body's
NO_ITEM: Item = {}

# Each different item is matched by itself, on the event loop.
MAX_DIFFERENT = 250
MAX_TEXT = 256 * 1024
_MOST_REPEATS = 16


class Batch:
    def __init__(self, items: list[Any]) -> None:
        """There is at least one."""
        # The first item is a row whatever it holds. Of the rest, only objects can have a value.
        rows = [items[0], *[each for each in islice(items, 1, None) if isinstance(each, dict)]]
        self._rows, self._blank = len(rows), len(items) - len(rows)
        self._columns: dict[Source, list[tuple[str, ...]]] = {}
        self._members: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        for at, row in enumerate(rows):
            for name, value in pairs_of(row) if row and isinstance(row, dict) else ():
                self._members[fold_member(name)].append((at, value))

    def read(self, source: Source, steps: Sequence[str], as_text: Callable[[Any], str]) -> None:
        """Note each item's values at these steps. Raises ClientError."""
        column: list[tuple[str, ...]] = [()] * self._rows
        self._columns[source] = column
        first, *rest = steps
        for at, member in self._members.get(fold_case(first), ()):
            for value in find_all(member, rest) if rest else (member,):
                if len(column[at]) == _MOST_REPEATS:
                    raise ClientError(f"{source} is repeated; send it once")
                column[at] += (as_text(value),)

    def drop_document(self) -> None:
        self._members.clear()

    def items(self, sources: Collection[Source], most_text: int) -> list[tuple[Item, int]] | None:
        """Those that differ in these sources, in order, each with its count. None if too many.

        Sources that have not been read are left out.
        """
        read = [source for source in sources if source in self._columns]
        if not read:
            return []
        counts = Counter(zip(*[self._columns[source] for source in read], strict=True))
        if self._blank:
            counts[((),) * len(read)] += self._blank
        if len(counts) > MAX_DIFFERENT:
            return None
        if sum(len(text) for row in counts for values in row for text in values) > most_text:
            return None
        return [(dict(zip(read, row, strict=True)), count) for row, count in counts.items()]

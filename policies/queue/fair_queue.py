"""Waiting clients take turns. Every operation costs the same however many wait."""

from collections import OrderedDict, defaultdict
from typing import Generic, TypeVar

Waiter = TypeVar("Waiter")


class FairQueue(Generic[Waiter]):
    def __init__(self) -> None:
        self._size = 0
        # Each client's waiters, oldest first; the client whose turn is next comes first.
        self._lines: OrderedDict[str, OrderedDict[Waiter, None]] = OrderedDict()
        self._by_length: defaultdict[int, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self._longest = 0
        self._served = ""

    def __len__(self) -> int:
        return self._size

    def add(self, client: str, waiter: Waiter) -> None:
        if client not in self._lines:
            self._lines[client] = OrderedDict()
        line = self._lines[client]
        line[waiter] = None
        self._resize(client, len(line) - 1, len(line))

    def discard(self, client: str, waiter: Waiter) -> None:
        line = self._lines.get(client)
        if line and waiter in line:
            del line[waiter]
            if not line:
                del self._lines[client]
            self._resize(client, len(line) + 1, len(line))

    def pop_next(self) -> Waiter:
        # The last one served goes to the back only now, behind any who have come since.
        if self._served in self._lines:
            self._lines.move_to_end(self._served)
        client = self._served = next(iter(self._lines))
        waiter = next(iter(self._lines[client]))
        self.discard(client, waiter)
        return waiter

    def pop_excess(self) -> Waiter:
        """The newest waiter of the client with most; of equals, the last to have that many."""
        client = next(reversed(self._by_length[self._longest]))
        waiter = next(reversed(self._lines[client]))
        self.discard(client, waiter)
        return waiter

    def _resize(self, client: str, before: int, after: int) -> None:
        self._size += after - before
        if before:
            del self._by_length[before][client]
            if not self._by_length[before]:
                del self._by_length[before]
        if after:
            self._by_length[after][client] = None
        if after > self._longest or self._longest not in self._by_length:
            self._longest = after

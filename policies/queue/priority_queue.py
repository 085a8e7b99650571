"""Waiters by rank, the lowest number first. Within a rank, clients take turns.

A client can be demoted: its waiters then leave after all who are waiting at the next departure,
whatever their rank. Demotion does not change who is shed.
"""

import zlib
from collections import defaultdict
from typing import Generic, NamedTuple

from policies.queue.fair_queue import FairQueue, Waiter

# Far more clients than have a request open at one moment. Past this, no more are demoted.
MAX_DEMOTED = 10_000


def fingerprint(client: str) -> int:
    """Stands for a client in the store, whose replies hold only numbers."""
    return zlib.crc32(client.encode())


class Group(NamedTuple):
    """Sorts in the order of service."""

    demoted: bool
    rank: int


class PriorityQueue(Generic[Waiter]):
    def __init__(self) -> None:
        self._groups: defaultdict[Group, FairQueue[Waiter]] = defaultdict(FairQueue)
        self._places: dict[Waiter, tuple[str, Group]] = {}  # oldest first
        self._demoted: set[int] = set()
        # The waiters that must leave before the demoted clients; None until the next departure.
        self._ahead: set[Waiter] | None = None

    def __len__(self) -> int:
        return len(self._places)

    def add(self, client: str, rank: int, waiter: Waiter) -> None:
        group = Group(self._is_demoted(client), rank)
        self._places[waiter] = client, group
        self._groups[group].add(client, waiter)

    def discard(self, waiter: Waiter) -> None:
        if place := self._places.pop(waiter, None):
            client, group = place
            self._groups[group].discard(client, waiter)
            if self._ahead:
                self._ahead.discard(waiter)

    def next_group(self) -> tuple[Group, int]:
        """The group that is served next, and how many wait in it."""
        return min((group, len(waiters)) for group, waiters in self._groups.items() if waiters)

    def pop_next(self) -> Waiter:
        if self._demoted:
            self._end_demotion_if_served()
        waiter = self._groups[self.next_group()[0]].pop_next()
        self.discard(waiter)
        return waiter

    def pop_excess(self) -> Waiter:
        """From the lowest rank that has waiters."""
        occupied = (group for group, waiters in self._groups.items() if waiters)
        waiter = self._groups[max(occupied, key=lambda g: (g.rank, g.demoted))].pop_excess()
        self.discard(waiter)
        return waiter

    def demote(self, client_fingerprint: int) -> None:
        self._ahead = None
        if client_fingerprint not in self._demoted and len(self._demoted) < MAX_DEMOTED:
            self._demoted.add(client_fingerprint)
            self._regroup()

    def _end_demotion_if_served(self) -> None:
        if self._ahead is None:
            self._ahead = {each for each, (_, group) in self._places.items() if not group.demoted}
        if not self._ahead:
            self._demoted.clear()
            self._regroup()

    def _is_demoted(self, client: str) -> bool:
        return bool(self._demoted) and fingerprint(client) in self._demoted

    def _regroup(self) -> None:
        for waiter, (client, group) in list(self._places.items()):
            if group.demoted != self._is_demoted(client):
                self.discard(waiter)
                self.add(client, group.rank, waiter)

"""When descriptors run short, finds the connection that should give way to a new client.

The address that holds most loses its idle connections first. Trusted proxies lose none.
"""

from collections import Counter
from collections.abc import Collection
from math import inf
from time import monotonic

from gateway.addresses import Address
from gateway.downstream.connection import ClientConnection

# Ranking walks every connection, so one ranking serves many new clients.
_RANKING_LASTS = 0.5


class Evictor:
    def __init__(self, clients: Collection[ClientConnection]) -> None:
        self._clients = clients
        self._held: Counter[str] = Counter()  # by address
        self._victims: list[tuple[tuple[bool, int], ClientConnection]] = []  # the next is last
        self._ranked_at = -inf

    def make_room(self, peer: Address, trusted: bool) -> bool:
        """Close a connection of an address that holds more than this peer's, if there is one."""
        if monotonic() - self._ranked_at > _RANKING_LASTS:
            self._rank()
        held, own = self._held, 0 if trusted else self._held[peer.subject]
        while self._victims:
            (was_idle, _), victim = self._victims[-1]
            if victim.peer.subject == peer.subject or held[victim.peer.subject] <= own:
                return False
            self._victims.pop()
            if not victim.disconnected and (victim.idle or not was_idle):
                victim.evict() if victim.idle else victim.abort()
                held[victim.peer.subject] -= 1
                held[peer.subject] += 1
                return True
        return False

    def _rank(self) -> None:
        untrusted = [client for client in self._clients if not client.trusted]
        self._held = Counter(client.peer.subject for client in untrusted)
        left = self._held.copy()  # what each address will hold when this connection's turn comes
        self._victims = []
        for client in sorted(untrusted, key=lambda client: not client.idle):
            holds = left[client.peer.subject]
            left[client.peer.subject] -= 1
            # Requests in progress are cut only for an address with most of all connections.
            if client.idle or holds > len(self._clients) / 2:
                self._victims.append(((client.idle, holds), client))
        self._victims.sort(key=lambda victim: victim[0][1])
        self._ranked_at = monotonic()

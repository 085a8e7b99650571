"""Indexes the manual bans that a lookup by subject would miss: those on ranges and on keys."""

from ipaddress import ip_network
from typing import Final

from policies.changes.model import Change

_MAPPED: Final = 0xFFFF << 32  # where IPv4 lies within IPv6


class ManualBans:
    def __init__(self, by_subject: dict[str, Change]) -> None:
        """Whoever changes `by_subject` calls `index`."""
        self.by_subject = by_subject
        self.keys: set[str] = set()  # by their hashes
        self.key_ids: set[str] = set()  # as a limit per key names them
        self._ranges: dict[int, dict[int, Change]] = {}  # by host bits, then by network

    def index(self, subject: str, ban: Change | None) -> None:
        if subject[0] == "=":
            (self.keys.add if ban else self.keys.discard)(subject)
        elif subject[0] == "@" and "/" in subject:
            (self.key_ids.add if ban else self.key_ids.discard)(subject)
        elif "/" in subject:
            network = ip_network(subject, strict=False)
            first = int(network.network_address) | (_MAPPED if network.version == 4 else 0)
            bits = network.max_prefixlen - network.prefixlen
            networks = self._ranges.setdefault(bits, {})
            if ban:
                networks[first >> bits] = ban
            else:
                networks.pop(first >> bits, None)
            if not networks:
                del self._ranges[bits]

    def on_address(self, text: str, number: int) -> list[Change]:
        """`number` is the address as IPv6."""
        found = [ban] if (ban := self.by_subject.get(text)) else []
        for bits, networks in self._ranges.items():
            ban = networks.get(number >> bits)
            # IPv4's numbers lie within ::/64, which is what a ban on ::1 covers.
            if ban and (bits <= 32 or ":" in text):
                found.append(ban)
        return found

"""A bounded table of bucket states that expires and evicts a little at a time."""

from collections.abc import Iterable
from typing import Final

from policies.algorithms.bucket import LABEL_SIZE, State
from policies.model import MILLISECOND, Overloaded

# Small enough that growing, sweeping or thinning one shard takes well under a millisecond.
_SHARD_SIZE: Final = 512
# How many shards a new bucket may search for room before it is refused.
_SEARCH: Final = 4

NEVER: Final = (2**48 - 1) * MILLISECOND
PINNED: Final = 255


def label(expires: int, pressure: int) -> bytes:
    """A state's first bytes: when it equals a fresh bucket, and how much was used, 0 to PINNED.

    The time comes first, high byte first, so that states sort by their expiry.
    """
    return (-(-expires // MILLISECOND) << 8 | pressure).to_bytes(LABEL_SIZE)


class Table:
    def __init__(self, name: str, capacity: int) -> None:
        self.size = 0
        self.capacity = capacity
        self._name = name
        self._count = max(1, capacity // _SHARD_SIZE)
        self._shards: list[dict[str, dict[str, State]]] = [{} for _ in range(self._count)]
        self._next = 0

    def states(self, family: str, subject: str) -> dict[str, State]:
        """Where this bucket is or would be. Whoever adds or removes one keeps `size` true."""
        shard = self._shards[hash(subject) % self._count]
        states = shard.get(family)
        if states is None:
            states = shard[family] = {}
        return states

    def find_subjects(self, part: str, first: int, count: int) -> set[str] | None:
        """Those that hold this text, in so many shards. None if `first` is past the last shard."""
        if first >= self._count:
            return None
        return {
            subject
            for shard in self._shards[first : first + count]
            for states in shard.values()
            for subject in states
            if part in subject
        }

    def erase(self, subjects: Iterable[str]) -> None:
        for subject in subjects:
            for states in self._shards[hash(subject) % self._count].values():
                self.size -= states.pop(subject, None) is not None

    def sweep(self, now: int, share: float) -> None:
        """Free what has expired in the next `share` of the table."""
        expired = label(now - MILLISECOND, 0)
        for _ in range(max(1, int(self._count * share))):
            shard = self._next_shard()
            for family, states in list(shard.items()):
                gone = [subject for subject, state in states.items() if state < expired]
                if gone or not states:
                    self._remove(shard, family, gone)

    def make_room(self, now: int) -> None:
        """Drop the buckets that are closest to fresh, and never a pinned one."""
        expired = label(now - MILLISECOND, 0)
        searched = 0
        for _ in range(self._count):
            shard = self._next_shard()
            ranked = sorted(
                (-1 if state < expired else state[LABEL_SIZE - 1], family, subject)
                for family, states in shard.items()
                for subject, state in states.items()
            )
            victims = [entry for entry in ranked[: 1 + len(ranked) // 8] if entry[0] < PINNED]
            for _, family, subject in victims:
                del shard[family][subject]
            self.size -= len(victims)
            if victims:
                return
            if (searched := searched + bool(ranked)) == _SEARCH:
                break
        raise Overloaded(f"the table of {self._name} is full")

    def _next_shard(self) -> dict[str, dict[str, State]]:
        self._next = (self._next + 1) % self._count
        return self._shards[self._next]

    def _remove(self, shard: dict[str, dict[str, State]], family: str, gone: list[str]) -> None:
        states = shard[family]
        for subject in gone:
            del states[subject]
        self.size -= len(gone)
        if not states:
            del shard[family]
        elif len(gone) > len(states):
            shard[family] = dict(states)  # a dict never shrinks by itself

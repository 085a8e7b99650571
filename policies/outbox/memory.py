"""An outbox that ends with its process, for when the store cannot be used."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from heapq import nsmallest

from policies.clock import Clock, wall_clock
from policies.outbox.model import LEASE, Full, Message, Taken


class MemoryOutbox:
    """It remembers no finished ids, since no other process adds to it. Keep its capacity small."""

    def __init__(self, clock: Clock = wall_clock) -> None:
        self._clock = clock
        self._due = defaultdict[str, dict[str, int]](dict)
        self._messages: dict[tuple[str, str], tuple[str, int]] = {}  # with when it was added

    @property
    def sizes(self) -> Counter[str]:
        return +Counter({topic: len(due) for topic, due in self._due.items()})

    def make_all_due(self) -> None:
        for due in self._due.values():
            due.update(dict.fromkeys(due, 0))

    async def add(self, topic: str, bodies: Mapping[str, str], capacity: int) -> None:
        due, now = self._due[topic], self._clock()
        if len(due) >= capacity:
            raise Full(topic, capacity)
        for id, body in bodies.items():
            if id not in due:
                due[id], self._messages[topic, id] = now, (body, now)

    async def exchange(
        self, topic: str, finished: Collection[str], delays: Mapping[str, int], wanted: int
    ) -> Taken:
        due, now, taken = self._due[topic], self._clock(), []
        for id in due.keys() & finished:
            del due[id], self._messages[topic, id]
        due.update({id: now + delay for id, delay in delays.items() if id in due})
        for id in nsmallest(wanted, due, key=due.__getitem__):
            if due[id] <= now:
                due[id] = now + LEASE
                body, added = self._messages[topic, id]
                taken.append(Message(id, body, now - added))
        return Taken(taken, len(due), min(due.values()) - now if due else None)

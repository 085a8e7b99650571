"""What every outbox does. Each topic is a queue of its own, and times are in microseconds."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from policies.model import SECOND, Overloaded

# A message that was taken is due again after this, in case its taker has died.
LEASE = 5 * SECOND
# The id of a finished message is remembered, since another process may be about to add it too.
REMEMBERED_FOR = 600 * SECOND


class Full(Overloaded):
    def __init__(self, topic: str, capacity: int) -> None:
        super().__init__(f"{capacity:,} {topic} events are already waiting")


class Message(NamedTuple):
    id: str
    body: str
    age: int


class Taken(NamedTuple):
    messages: list[Message]
    size: int  # of the topic, with the messages that anyone has taken
    next_due: int | None  # the time until then; None if the topic is empty


class Outbox(Protocol):
    """Its calls raise StoreUnavailable, and any of them may safely be repeated."""

    async def add(self, topic: str, bodies: Mapping[str, str], capacity: int) -> None:
        """Add those whose ids are new. Raises Full, and adds none, if the topic is at capacity."""

    async def exchange(
        self, topic: str, finished: Collection[str], delays: Mapping[str, int], wanted: int
    ) -> Taken:
        """Remove the finished, put off others, and then take those that have been due longest."""

"""An outbox in Redis, from which any gateway of the fleet delivers."""

import json
from collections.abc import Collection, Mapping
from importlib.resources import files
from typing import Any

from policies.clock import Clock
from policies.outbox.model import LEASE, REMEMBERED_FOR, Full, Message, Taken
from policies.stores.ledger import PAGE_SIZE, Cursor
from policies.stores.redis.client import RedisClient, Script

_SCRIPT = Script(files("policies.outbox").joinpath("script.lua").read_text("utf-8"))
_KEYS = ("messages", "due", "finished")


class RedisOutbox:
    def __init__(self, client: RedisClient, clock: Clock | None = None) -> None:
        """Without a clock it uses Redis's."""
        self._client = client
        self._clock = clock

    async def add(self, topic: str, bodies: Mapping[str, str], capacity: int) -> None:
        if not await self._run(topic, "add", json.dumps(list(bodies.items())), capacity):
            raise Full(topic, capacity)

    async def exchange(
        self, topic: str, finished: Collection[str], delays: Mapping[str, int], wanted: int
    ) -> Taken:
        arguments = json.dumps(list(finished)), json.dumps(dict(delays)), wanted, LEASE
        taken, size, next_due = await self._run(topic, "exchange", *arguments)
        messages = [Message(id.decode(), body.decode(), age) for id, body, age in taken]
        return Taken(messages, size, next_due if size else None)

    async def read(self, topic: str, cursor: Cursor) -> tuple[dict[str, str], Cursor]:
        """Some of the bodies, by id. It takes none of them."""
        key = f"{self._client.namespace}outbox:v1:{topic}:messages"
        place, flat = await self._client.command("HSCAN", key, cursor or 0, "COUNT", PAGE_SIZE)
        pairs = zip(flat[::2], flat[1::2], strict=True)
        bodies = {id.decode(): each.decode().partition(" ")[2] for id, each in pairs}
        return bodies, int(place) or None

    async def _run(self, topic: str, operation: str, *arguments: object) -> Any:
        keys = [f"{self._client.namespace}outbox:v1:{topic}:{name}" for name in _KEYS]
        now = self._clock() if self._clock else ""
        return await self._client.run(_SCRIPT, keys, operation, now, REMEMBERED_FOR, *arguments)

"""The fleet's history in Redis."""

import secrets
from importlib.resources import files

from policies.history.model import Record, Slot
from policies.stores.redis.client import RedisClient, Script

_SCRIPT = Script(files("policies.history").joinpath("script.lua").read_text("utf-8"))


class RedisHistory:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._prefix = f"{client.namespace}history:v1:"
        self._forgotten = f"{self._prefix}forgotten"

    def _index(self, step: int) -> str:
        return f"{self._prefix}{step}"

    def _key(self, slot: Slot) -> str:
        return f"{self._prefix}{slot.step}:{slot.start}"

    async def write(self, records: list[Record]) -> None:
        keys = [key for slot, *_ in records for key in (self._key(slot), self._index(slot.step))]
        arguments = [each for slot, *rest in records for each in (*slot, *rest)]
        await self._client.run(_SCRIPT, keys, "write", secrets.token_hex(4), *arguments)

    async def versions(self, step: int, first: int, last: int) -> dict[Slot, str]:
        found = await self._client.command("ZRANGE", self._index(step), first, last, "BYSCORE")
        return {Slot(step, int(start)): tag.decode() for start, tag in map(bytes.split, found)}

    async def read(self, slots: list[Slot]) -> list[dict[str, bytes]]:
        found = await self._client.run(_SCRIPT, [*map(self._key, slots)], "read")
        return [dict(zip(map(bytes.decode, each[::2]), each[1::2], strict=True)) for each in found]

    async def announce_forgotten(self, hashed: str, kept_for: int) -> None:
        await self._client.run(_SCRIPT, [self._forgotten], "forget", hashed, kept_for)

    async def forgotten(self, after: int) -> list[tuple[str, int]]:
        found = await self._client.run(_SCRIPT, [self._forgotten], "forgotten", after)
        return list(zip(map(bytes.decode, found[::2]), map(int, found[1::2]), strict=True))

"""Breakdowns in Redis, on the connection that no request waits behind."""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from policies.breakdown.model import MAX_COMBINATIONS, READ_AT_ONCE, RowId, Share
from policies.forgotten import redis_key
from policies.stores.ledger import KEPT_FOR, PAGE_SIZE, Cursor
from policies.stores.redis.client import RedisClient, Script

_SCRIPT = Script(files("policies.breakdown").joinpath("script.lua").read_text("utf-8"))


class RedisBreakdowns:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._rows = f"{client.namespace}breakdown:v1:rows"
        self._keys = [self._rows, redis_key(client), f"{client.namespace}v2:marks"]

    async def add(self, shares: Sequence[Share], sender: str, number: int, since: int) -> None:
        await self._run("add", _encoded(shares), MAX_COMBINATIONS, sender, number, since)

    async def read(self, rows: Sequence[RowId]) -> list[dict[str, int]]:
        names = json.dumps([_name(*row) for row in rows])
        return [
            _units(list(each)) for each in json.loads(await self._run("read", names, READ_AT_ONCE))
        ]

    async def rows(self, cursor: Cursor) -> tuple[list[RowId], Cursor]:
        place, found = await self._client.command(
            "ZSCAN", self._rows, cursor or 0, "COUNT", PAGE_SIZE
        )
        names = (name.decode().split(" ") for name in found[::2])
        rows = [RowId(subject, family, int(end)) for subject, family, end in names]
        return rows, int(place) or None

    async def merge(self, shares: Sequence[Share], origin: str) -> None:
        for start in range(0, len(shares), PAGE_SIZE):
            await self._run(
                "merge", _encoded(shares[start : start + PAGE_SIZE]), MAX_COMBINATIONS, origin
            )

    async def sweep(self, now: int) -> bool:
        return bool(await self._run("sweep", now, KEPT_FOR))

    async def forget(self, client: str) -> None:
        place = 0
        while place := int(await self._run("forget", client, place)):
            pass

    async def _run(self, *arguments: object) -> Any:
        return await self._client.run(_SCRIPT, self._keys, *arguments)


def _name(subject: str, family: str, end: int) -> str:
    return f"{subject} {family} {end}"


def _encoded(shares: Sequence[Share]) -> str:
    """Units go as text, since Lua would write a large number with an exponent."""
    return json.dumps([(_name(*each[:3]), each.combination, str(each.units)) for each in shares])


def _units(fields: list[str]) -> dict[str, int]:
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return {combination: int(units) for combination, units in pairs if combination[0] != "!"}

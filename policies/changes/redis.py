"""Changes in Redis."""

import json
from importlib.resources import files
from typing import Any

from policies.changes.model import (
    FOREVER,
    LIFTED_KEPT_FOR,
    MAX_CHANGES,
    PAGE,
    Entry,
    Full,
    News,
    Swap,
)
from policies.stores.redis.client import RedisClient, Script
from policies.stores.redis.connection import Refused

_SCRIPT = Script(files("policies.changes").joinpath("script.lua").read_text("utf-8"))
_KEYS = ("records", "timed", "automatic", "journal", "lifted")


class RedisChanges:
    def __init__(self, client: RedisClient, capacity: int = MAX_CHANGES) -> None:
        self._client = client
        self._keys = [f"{client.namespace}changes:v1:{name}" for name in _KEYS]
        self._capacity = capacity
        self._has_written = False

    async def since(self, cursor: str | None) -> News:
        now, latest, *read = await self._run("since", cursor or "", PAGE)
        if read:
            entries = [(id.decode(), record.decode()) for _, (id, record) in read[0][1:]]
            return News(latest.decode(), entries, now)
        # An emptied store has no journal, so it cannot say that our own writes are gone.
        still_empty = cursor == "" and not (latest or self._has_written)
        self._has_written = False
        return News(latest.decode(), [] if still_empty else None, now)

    async def scan(self, position: str) -> tuple[list[Entry], str]:
        following, flat = await self._client.command(
            "HSCAN", self._keys[0], position or 0, "COUNT", PAGE
        )
        texts = [each.decode() for each in flat]
        return list(zip(texts[::2], texts[1::2], strict=True)), following.decode().lstrip("0")

    async def swap(self, swaps: list[Swap]) -> list[str]:
        self._has_written = True
        encoded = json.dumps([_arguments(swap) for swap in swaps])
        found = await self._run("swap", self._capacity, encoded, LIFTED_KEPT_FOR)
        return [record.decode() for record in found]

    async def lifted(self, versions: list[str]) -> set[str]:
        times = await self._client.command("ZMSCORE", self._keys[-1], *versions)
        return {version for version, time in zip(versions, times, strict=True) if time}

    async def erase_history(self, subject: str) -> None:
        def is_its(id: bytes) -> bool:
            return id.endswith(f" {subject}".encode()) and id.split(b" ")[-3] != b"ban"

        ask, (journal, lifted), place = self._client.command, self._keys[3:5], b""
        while place != b"0":
            place, flat = await ask("ZSCAN", lifted, place or 0, "COUNT", PAGE)
            if versions := list(filter(is_its, flat[::2])):
                await ask("ZREM", lifted, *versions)
        after = "-"
        while page := await ask("XRANGE", journal, after, "+", "COUNT", PAGE):
            if any(is_its(id) for _, (id, _) in page):
                await self._run("restart_journal")
                return
            after = f"({page[-1][0].decode()}"

    async def sweep(self) -> int:
        return int(await self._run("sweep", PAGE))

    async def close(self) -> None:
        """The client is not ours to close."""

    async def _run(self, *arguments: object) -> Any:
        try:
            return await self._client.run(_SCRIPT, self._keys, *arguments)
        except Refused as refusal:
            if str(refusal).startswith("FULL"):
                raise Full from None
            raise


def _arguments(swap: Swap) -> list[str]:
    id, expected, new = swap
    if not new:
        return [id, expected, "", "", "", swap.lifts]
    index = "automatic" if new.automatic else "" if new.end == FOREVER else "timed"
    return [id, expected, new.encode(), index, str(new.kept_until), swap.lifts]

"""The audit trail in Redis."""

import json
from importlib.resources import files

from policies.audit.model import (
    CLAIM_KEPT_FOR,
    ENTRY_KEPT_FOR,
    MAX_ENTRIES,
    PAGE,
    Claim,
    Entry,
    Written,
)
from policies.stores.ledger import Cursor
from policies.stores.redis.client import RedisClient, Script

_SCRIPT = Script(files("policies.audit").joinpath("script.lua").read_text("utf-8"))


class RedisAudit:
    def __init__(self, client: RedisClient, capacity: int = MAX_ENTRIES) -> None:
        self._client = client
        prefix = f"{client.namespace}audit:v1:"
        self._trail = f"{prefix}entries"
        self._claim_list = f"{prefix}calls"
        self._claim_prefix = f"{prefix}call:"
        self._capacity = capacity

    async def write(self, entries: list[Entry], claim: Claim | None = None) -> Written:
        return await self._run(entries, claim, replaces=True)

    async def add(self, entries: list[Entry]) -> Written:
        return await self._run(entries, None, replaces=False)

    async def _run(self, entries: list[Entry], claim: Claim | None, replaces: bool) -> Written:
        keys = [self._trail, self._claim_list]
        arguments = [json.dumps(entries), int(replaces), self._capacity]
        arguments += ENTRY_KEPT_FOR // 1000, CLAIM_KEPT_FOR // 1000
        if claim:
            keys.append(self._claim_prefix + claim.key)
            arguments += [claim.new] if claim.expected is None else [claim.new, claim.expected]
        dropped, *found = await self._client.run(_SCRIPT, keys, *arguments)
        return Written(found[0].decode() if found else None, dropped)

    async def read(self, after: str) -> list[Entry]:
        span = f"({after}!", "+", "BYLEX", "LIMIT", 0, PAGE
        members = await self._client.command("ZRANGE", self._trail, *span)
        return [member.decode().partition(" ")[::2] for member in members]

    async def read_claims(self, cursor: Cursor) -> tuple[dict[str, str], Cursor]:
        ask = self._client.command
        place, listed = await ask("ZSCAN", self._claim_list, cursor or 0, "COUNT", PAGE)
        names = listed[::2]
        pairs = zip(names, await ask("MGET", *names) if names else (), strict=True)
        states = {
            name.decode().removeprefix(self._claim_prefix): state.decode()
            for name, state in pairs
            if state
        }
        return states, int(place) or None

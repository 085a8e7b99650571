"""Accounts in Redis, one key each. statements.lua and periods.lua write them as requests come.

A request reads no account unless it opens a period or its client's day has changed, since the
quota's own state names its period's end.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from itertools import islice
from typing import Any

from policies.accounts import NO_ACCOUNT, Account, Statement, decode_account
from policies.cache import BoundedCache
from policies.model import MILLISECOND, StoreUnavailable
from policies.stores.ledger import PAGE_SIZE, Cursor
from policies.stores.redis.channel import Channel, OperationFailed, Reply
from policies.stores.redis.store import encode

# Statements that wait for Redis. Past this the oldest go, and those clients' next tokens count.
MAX_UNSENT = 100_000
_SEARCHED_AT_ONCE = 4 * PAGE_SIZE
_MAX_ATTEMPTS = 10
_NOTE = encode("note", ticketed=True)

_Ask = Callable[..., Awaitable[Any]]


class RedisAccounts:
    def __init__(self, channel: Channel, record: str, command: _Ask, operation: _Ask) -> None:
        """`record` begins our keys, and `operation` runs one of records.lua."""
        self._channel = channel
        self._prefix = f"{record}account:"
        self._old_prefix = f"{record}tier:"  # where 0.2.0 kept a client's tier
        self._command = command
        self._operation = operation
        self._unsent = BoundedCache[tuple[str, str, int], Statement](MAX_UNSENT)

    def note(self, client: str, statement: Statement) -> None:
        if self._channel.connection:
            key, ticket = self._prefix + client, json.dumps(statement)
            self._channel.submit(_NOTE, (key,), ticket, self._noted, (client, statement))
        else:
            self._keep(client, statement)

    def _noted(self, reply: Reply, sent: tuple[str, Statement]) -> None:
        if not isinstance(reply, bytes | OperationFailed):
            self._keep(*sent)

    def _keep(self, client: str, statement: Statement) -> None:
        key = client, statement.tier, statement.day
        kept = self._unsent.get(key, statement)
        self._unsent.put(key, kept._replace(issued=max(kept.issued, statement.issued)))

    async def resend(self) -> None:
        """What Redis missed, in order. Raises StoreUnavailable."""
        while page := list(islice(self._unsent.items(), PAGE_SIZE)):
            answers = [
                self._channel.ask(_NOTE, [self._prefix + key[0]], json.dumps(statement))
                for key, statement in page
            ]
            for answer in await asyncio.gather(*answers, return_exceptions=True):
                if isinstance(answer, Exception) and not isinstance(answer, OperationFailed):
                    raise answer
            for key, statement in page:
                if self._unsent.get(key) is statement:
                    del self._unsent[key]

    async def _texts(self, prefix: str, clients: list[str]) -> list[bytes | None]:
        return await self._command("MGET", *(prefix + each for each in clients)) if clients else []

    async def get(self, clients: list[str]) -> list[Account]:
        texts = await self._texts(self._prefix, clients)
        accounts = [decode_account(text) if text else NO_ACCOUNT for text in texts]
        places = [place for place, account in enumerate(accounts) if not account.tiers]
        old = await self._texts(self._old_prefix, [clients[place] for place in places])
        for place, tier in zip(places, old, strict=True):
            if tier:
                accounts[place] = accounts[place]._replace(tiers=((0, json.loads(tier)),))
        return accounts

    async def read(self, cursor: Cursor) -> tuple[dict[str, Account], Cursor]:
        following, keys = await self._command(
            "SCAN", cursor or 0, "MATCH", f"{self._prefix}*", "COUNT", _SEARCHED_AT_ONCE
        )
        clients = [key.decode().removeprefix(self._prefix) for key in keys]
        return dict(zip(clients, await self.get(clients), strict=True)), int(following) or None

    async def merge(self, accounts: Mapping[str, Account], now: int) -> None:
        clients = list(accounts)
        for _ in range(_MAX_ATTEMPTS):
            swaps = []
            for client, text in zip(clients, await self._texts(self._prefix, clients), strict=True):
                new = (decode_account(text) if text else NO_ACCOUNT).merged(accounts[client], now)
                kept = 0 if len(new.days) > 1 else new.kept_for // MILLISECOND  # see account.lua
                swaps.append([client, (text or b"").decode(), new.encode(), str(kept)])
            changed = await self._operation("swap_accounts", swaps) if swaps else []
            if not (clients := [client.decode() for client in changed]):
                return
        raise StoreUnavailable("other gateways keep changing the same accounts; try again")

    async def erase(self, client: str) -> None:
        await self._command("UNLINK", self._prefix + client, self._old_prefix + client)

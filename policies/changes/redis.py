"""Changes in Redis, over a connection that no request waits behind."""

import asyncio
import contextlib
import hashlib
import json
from importlib.resources import files
from typing import Any

from redis.exceptions import RedisError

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
from policies.model import StoreUnavailable
from policies.stores.redis.connection import Command, Connection, Refused
from policies.stores.redis.link import Link

_SCRIPT = files("policies.changes").joinpath("script.lua").read_text("utf-8")
_SCRIPT_HASH = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_KEYS = ("records", "timed", "automatic", "journal", "gateways", "lifted")
# On top of the store's timeout: a page takes longer than a decision, and no request waits for it.
_EXTRA_TIME = 1.0


class RedisChanges:
    def __init__(
        self, link: Link, prefix: str, timeout: float, capacity: int = MAX_CHANGES
    ) -> None:
        self._link = link
        self._keys = [f"{prefix}:{{{prefix}}}:changes:v1:{name}" for name in _KEYS]
        self._timeout = timeout + _EXTRA_TIME
        self._capacity = capacity
        self._connection: Connection | None = None
        self._has_written = False
        self._one_at_a_time = asyncio.Lock()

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
        following, flat = await self._call(("HSCAN", self._keys[0], position or 0, "COUNT", PAGE))
        texts = [each.decode() for each in flat]
        return list(zip(texts[::2], texts[1::2], strict=True)), following.decode().lstrip("0")

    async def swap(self, swaps: list[Swap]) -> list[str]:
        self._has_written = True
        encoded = json.dumps([_arguments(swap) for swap in swaps])
        found = await self._run("swap", self._capacity, encoded, LIFTED_KEPT_FOR)
        return [record.decode() for record in found]

    async def lifted(self, versions: list[str]) -> set[str]:
        times = await self._call(("ZMSCORE", self._keys[-1], *versions))
        return {version for version, time in zip(versions, times, strict=True) if time}

    async def sweep(self) -> int:
        return int(await self._run("sweep", PAGE))

    async def check_in(self, member: str, previous: str, lifetime: float) -> list[str]:
        """List a gateway in place of `previous`, and return all who are listed."""
        members = await self._run("check_in", member, previous, round(lifetime * 1000))
        return [each.decode() for each in members]

    async def follow_primary(self) -> None:
        with contextlib.suppress(RedisError, OSError):  # Redis itself may be well
            if self._connection and await self._link.superseded():
                async with self._one_at_a_time:
                    self._disconnect()

    async def close(self) -> None:
        self._disconnect()
        await self._link.close()

    async def _run(self, *arguments: object) -> Any:
        return await self._call(("EVALSHA", _SCRIPT_HASH, len(self._keys), *self._keys, *arguments))

    async def _call(self, command: Command) -> Any:
        async with self._one_at_a_time:
            try:
                return await self._send_where_it_belongs(command)
            except (Refused, RedisError, OSError) as error:
                if str(error).startswith("FULL"):
                    raise Full from None
                self._disconnect()
                self._link.try_next()
                raise StoreUnavailable(str(error) or "Redis did not answer in time") from None

    async def _send_where_it_belongs(self, command: Command) -> Any:
        """A command is sent again only if Redis has said that it did not run."""
        reply = await self._send(command)
        if isinstance(reply, Refused) and str(reply).startswith("MOVED"):
            self._link.redirect(str(reply).rpartition(" ")[2])
            self._disconnect()
            reply = await self._send(command)
        if isinstance(reply, Refused) and str(reply).startswith("NOSCRIPT"):
            reply = await self._send(("EVAL", _SCRIPT, *command[2:]))
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def _send(self, command: Command) -> Any:
        if not self._connection:
            self._connection = await asyncio.wait_for(self._link.connect(), self._timeout)
        replies: asyncio.Queue[object] = asyncio.Queue()

        def lost(cause: str) -> None:
            self._connection = None
            replies.put_nowait(ConnectionError(cause))

        self._connection.on_lost = lost
        self._connection.send(command, replies.put_nowait)
        async with asyncio.timeout(self._timeout):
            return await replies.get()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _arguments(swap: Swap) -> list[str]:
    id, expected, new = swap
    if not new:
        return [id, expected, "", "", "", swap.lifts]
    index = "automatic" if new.automatic else "" if new.end == FOREVER else "timed"
    return [id, expected, new.encode(), index, str(new.kept_until), swap.lifts]

"""A process's client for all that is not a request, on a connection that no request waits behind.

Any number of tasks may use it at once. Unlike the channel, it sends a command again only if Redis
has said that it did not run: after a failure, a write may or may not have been made.
"""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from redis.exceptions import RedisError

from policies.model import StoreUnavailable
from policies.stores.redis.connection import Command, Connection, Refused
from policies.stores.redis.link import Link, Location

# On top of the store's timeout: a page takes longer than a decision, and no request waits for it.
_EXTRA_TIME = 1.0
_MOST_REDIRECTS = 2
# After these errors, another node or a new greeting may do better.
_ABOUT_THE_NODE = ("READONLY", "LOADING", "MASTERDOWN", "CLUSTERDOWN", "NOAUTH")


class Script:
    def __init__(self, text: str) -> None:
        self.text = text
        self.sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


class RedisClient:
    """Its calls raise StoreUnavailable, which is a Refused if Redis answered with an error."""

    def __init__(self, location: Location, prefix: str, timeout: float) -> None:
        self.location = location
        # Every key begins with this. The braces are a cluster's hash tag: one slot for all keys
        # keeps a decision atomic.
        self.namespace = f"{prefix}:{{{prefix}}}:"
        self.timeout = timeout
        self._link = Link(location)
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()

    @property
    def identity(self) -> str:
        """Tells our keys from those of another prefix, database or Redis. It holds no secret."""
        nodes, options = sorted(self.location.nodes), self.location.options
        where = self.location.service or options.get("path") or nodes
        return json.dumps([self.namespace, where, options.get("db", 0)])

    async def command(self, *command: object, patience: float = _EXTRA_TIME) -> Any:
        """It may take `patience` seconds longer than a decision."""
        timeout, connection = self.timeout + patience, None
        try:
            async with asyncio.timeout(timeout):
                for _ in range(1 + _MOST_REDIRECTS):
                    connection = await self._connected()
                    reply = await connection.ask(command)
                    if not (isinstance(reply, Refused) and str(reply).startswith("MOVED")):
                        break
                    self._link.redirect(str(reply).rpartition(" ")[2])
                    self._retire(connection)
        except (RedisError, OSError) as error:
            reply = error
        if isinstance(reply, Refused):
            if str(reply).startswith(_ABOUT_THE_NODE):
                self._give_up(connection)
            raise reply
        if isinstance(reply, Exception):
            self._give_up(connection)
            raise StoreUnavailable(str(reply) or f"Redis gave no answer within {timeout:g}s")
        return reply

    async def run(
        self, script: Script, keys: Sequence[str], *arguments: object, patience: float = _EXTRA_TIME
    ) -> Any:
        """Name at least one key, which is how a cluster finds the right node."""
        rest: Command = (len(keys), *keys, *arguments)
        try:
            return await self.command("EVALSHA", script.sha, *rest, patience=patience)
        except Refused as refusal:
            if not str(refusal).startswith("NOSCRIPT"):
                raise
        return await self.command("EVAL", script.text, *rest, patience=patience)

    async def follow_primary(self) -> None:
        with contextlib.suppress(RedisError, OSError):  # Redis itself may be well
            if (connection := self._connection) and await self._link.superseded():
                self._retire(connection)

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
        await self._link.close()

    async def _connected(self) -> Connection:
        async with self._connecting:
            if not self._connection or self._connection.lost:
                self._connection = None
                try:
                    self._connection = await self._link.connect()
                except BaseException:  # a timeout too
                    self._link.try_next()
                    raise
            return self._connection

    def _retire(self, connection: Connection) -> None:
        connection.retire()
        if connection is self._connection:
            self._connection = None

    def _give_up(self, connection: Connection | None) -> None:
        if connection:
            connection.close()
            if connection is self._connection:
                self._connection = None
                self._link.try_next()

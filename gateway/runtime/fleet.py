"""Which gateways share this one's Redis, and the hash of each one's configuration."""

import asyncio
import contextlib
import socket
from typing import Any

from policies.background import repeat
from policies.changes.redis import RedisChanges
from policies.model import StoreUnavailable

_CHECK_IN_EVERY = 2.0
_FORGOTTEN_AFTER = 7.0


class Fleet:
    def __init__(self, store: RedisChanges | None, pid: int) -> None:
        """`pid` is the supervisor's, so that all its workers are one gateway."""
        self.config = ""  # our hash
        self._store = store
        self._name = f"{socket.gethostname()}:{pid}"
        self._listed_as = ""
        self._others: list[str] = []
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._store:
            self._task = repeat(self.check_in, _CHECK_IN_EVERY)

    async def check_in(self, leaving: bool = False) -> None:
        if not self._store:
            return
        member, members = "" if leaving else self._member, []
        with contextlib.suppress(StoreUnavailable):  # which the store reports
            await self._store.follow_primary()
            members = await self._store.check_in(member, self._listed_as, _FORGOTTEN_AFTER)
            self._listed_as = member
        self._others = [each for each in members if each != member]

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._others:  # a gateway that is alone or cut off has nobody to tell
            await self.check_in(leaving=True)

    @property
    def _member(self) -> str:
        return f"{self._name} {self.config}"

    def report(self) -> dict[str, Any]:
        members = sorted(each.rpartition(" ")[::2] for each in [self._member, *self._others])
        return {
            "config": self.config,
            "agree": all(config == self.config for _, config in members),
            "gateways": [
                {"name": name, "config": config, "self": f"{name} {config}" == self._member}
                for name, config in members
            ],
        }

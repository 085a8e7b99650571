"""Which gateways share this one's Redis, and the hash of each one's configuration."""

import os
import socket
from typing import Any

from policies.model import StoreUnavailable
from policies.stores.redis.members import Gateway, Members

REFRESH_EVERY = 1.0


def own_name(pid: int | None = None) -> str:
    return f"{socket.gethostname()}:{pid or os.getpid()}"


class Fleet:
    def __init__(self, members: Members | None, pid: int) -> None:
        """`pid` is the supervisor's, so that all its workers are one gateway."""
        self.own = Gateway(own_name(pid), "")
        self._members = members
        self._others: set[Gateway] = set()

    def configure(self, config_hash: str) -> None:
        self.own = self.own._replace(config=config_hash)
        if self._members:
            self._members.own = self.own

    async def refresh(self) -> None:
        try:
            self._others = await self._members.others() if self._members else set()
        except StoreUnavailable:  # which the store reports
            self._others = set()

    def report(self) -> dict[str, Any]:
        gateways = sorted({self.own, *self._others})
        return {
            "config": self.own.config,
            "agree": all(each.config == self.own.config for each in gateways),
            "gateways": [{**each._asdict(), "self": each == self.own} for each in gateways],
        }

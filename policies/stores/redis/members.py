"""The fleet's one list of members: a lease for each process, which its heartbeat renews.

A member reads "ID/2 GATEWAY CONFIG". Processes of 0.2.0 give only "ID/2", and name their gateways
in a second list. While one of them is alive, heartbeats copy our gateway to that list too.
"""

from typing import NamedTuple

from policies.stores.redis.client import RedisClient


class Gateway(NamedTuple):
    name: str  # the same for all its workers
    config: str  # the hash of its configuration


class Members:
    def __init__(self, client: RedisClient) -> None:
        self.keys = [f"{client.namespace}v1:processes", f"{client.namespace}changes:v1:gateways"]
        self.own = Gateway("", "")  # as the next heartbeat lists it
        self._listed_as = self.own
        self._client = client

    def entry(self, process: str) -> str:
        """For a heartbeat."""
        self._listed_as = self.own
        return " ".join((process, *self.own))

    async def others(self) -> set[Gateway]:
        """Raises StoreUnavailable."""
        own = self._listed_as
        processes = await self._client.command("ZRANGE", self.keys[0], 0, -1)
        labels = {process.partition(b" ")[2] for process in processes}
        if b"" in labels:
            labels.update(await self._client.command("ZRANGE", self.keys[1], 0, -1))
        return {Gateway(*each.decode().rpartition(" ")[::2]) for each in labels if each} - {own}

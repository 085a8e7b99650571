"""Puts events in the store's outbox, where they stay until the receiver has taken them."""

import asyncio
import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gateway.config.events import Events
from gateway.events.delivery import Delivery, Tally
from gateway.events.webhook import Webhook
from gateway.subjects import display
from policies.model import StoreError, StoreUnavailable
from policies.outbox.file import FileOutbox
from policies.outbox.memory import MemoryOutbox
from policies.outbox.model import Full, Outbox
from policies.outbox.redis import RedisOutbox
from policies.stores import Store
from policies.stores.fleet.store import FleetStore

Event = dict[str, Any]

# The types of event, and how many of each may wait. Each type has its own queue and its own calls,
# so that a flood of bans delays no quota's event.
MAX_BACKLOG = {"banned": 10_000, "quota_threshold": 100_000, "period_closed": 100_000}

_PAGE = 250
# At a stop: for events that are due, and then for telling the outbox how they went.
_LAST_ATTEMPTS = 2.0
_LAST_EXCHANGE = 0.5


def open_outbox(store: Store, file: Path) -> RedisOutbox | FileOutbox:
    return RedisOutbox(store.client) if isinstance(store, FleetStore) else FileOutbox(file)


class EventSender:
    def __init__(self, outbox: Outbox, webhook: Webhook, reports_outbox: bool = True) -> None:
        """Workers share an outbox, so only one of them counts it in its `backlog`."""
        self._outbox = outbox
        self._fallback = MemoryOutbox()
        self._webhook = webhook
        self._reports_outbox = reports_outbox
        self._tally = Tally()
        self.counts = self._tally.counts
        self._stored: dict[str, Delivery] = {}  # by type
        self._unstored: dict[str, Delivery] = {}
        self._new_bans: list[Event] = []
        self._storing_bans: asyncio.Task[None] | None = None

    def configure(self, settings: Events | None) -> None:
        """Events that are waiting go to the new URL, with the new secret."""
        self._webhook.configure(settings)
        if settings and not self._stored:
            for kind in MAX_BACKLOG:
                self._stored[kind] = Delivery(kind, self._outbox, self._webhook, self._tally)
        for delivery in self._deliveries:
            delivery.wake()

    @property
    def _deliveries(self) -> list[Delivery]:
        return [*self._stored.values(), *self._unstored.values()]

    @property
    def backlog(self) -> int:
        stored = sum(each.backlog for each in self._stored.values()) if self._reports_outbox else 0
        return stored + self._fallback.sizes.total()

    async def send(self, events: Sequence[Event]) -> None:
        """Returns once they are stored. Give it a page of one type at a time, each with an `id`.

        Raises StoreError if the store is down or the backlog is full. Send them again later: an
        event that was stored after all is not added twice.
        """
        if not (events and self._webhook.settings):
            return
        kind = events[0]["type"]
        try:
            await self._outbox.add(kind, _bodies(events), MAX_BACKLOG[kind])
        except StoreError as error:
            self._tally.failed(kind, f"it could not be stored: {error}")
            raise
        self._stored[kind].wake()

    def send_ban(self, limit: str, subject: str, start: int) -> None:
        """Returns at once. Nobody would retry it, so if the store is down it waits in memory."""
        if not self._webhook.settings:
            return
        if len(self._new_bans) >= MAX_BACKLOG["banned"]:
            self._tally.dropped("banned", str(Full("banned", MAX_BACKLOG["banned"])))
            return
        name = hashlib.sha256(f"{limit} {subject} {start}".encode()).hexdigest()[:32]
        self._new_bans.append(
            {"id": f"evt_{name}", "type": "banned", "limit": limit, "subject": display(subject)}
        )
        if not self._storing_bans or self._storing_bans.done():
            self._storing_bans = asyncio.create_task(self._store_bans())

    async def _store_bans(self) -> None:
        while page := self._new_bans[:_PAGE]:
            try:
                await self._store_or_keep("banned", _bodies(page))
            except Full as error:
                self._tally.dropped("banned", str(error), len(page))
            del self._new_bans[: len(page)]

    async def _store_or_keep(self, kind: str, bodies: dict[str, str]) -> None:
        try:
            await self._outbox.add(kind, bodies, MAX_BACKLOG[kind])
            self._stored[kind].wake()
        except StoreUnavailable:
            await self._fallback.add(kind, bodies, MAX_BACKLOG[kind])
            if kind not in self._unstored:
                self._unstored[kind] = Delivery(kind, self._fallback, self._webhook, self._tally)
            self._unstored[kind].wake()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_ATTEMPTS):
                if self._storing_bans:
                    await self._storing_bans
                self._fallback.make_all_due()
                for delivery in self._unstored.values():
                    delivery.wake()
                for delivery in self._deliveries:
                    await delivery.wait_until_idle()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_EXCHANGE):
                await asyncio.gather(*(delivery.close() for delivery in self._deliveries))
        unstored = self._fallback.sizes + Counter(banned=len(self._new_bans))
        for kind, count in unstored.items():
            self._tally.dropped(kind, "the gateway stopped, and the store could not keep it", count)
        await self._webhook.close()


def _bodies(events: Sequence[Event]) -> dict[str, str]:
    return {event["id"]: json.dumps(event) for event in events}

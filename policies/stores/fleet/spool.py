"""Files that carry pending adjustments over a stop during an outage.

A file's contents go to Redis as calls whose ids follow from its name. So it is added once,
even if a gateway is killed before it can delete the file, or two read it at the same time.
"""

import asyncio
import contextlib
import glob
import json
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import structlog

from policies.model import Rule
from policies.periods import Calendar
from policies.stores import Clock, new_ticket
from policies.stores.fleet.adjustments import (
    SENT_AT_ONCE,
    Adjustment,
    PendingAdjustments,
    Unconfirmed,
)
from policies.stores.redis.channel import MAX_BATCH, CallId, Channel
from policies.stores.redis.store import RedisStore

FORMAT_VERSION = 1

log = structlog.get_logger()


class Spool:
    def __init__(self, beside: Path, redis: RedisStore, channel: Channel, clock: Clock) -> None:
        self._stem = f"{beside}-pending-"
        self._redis = redis
        self._channel = channel
        self._clock = clock
        self.waiting = sorted(map(Path, glob.glob(f"{glob.escape(self._stem)}*.json")))

    def save(self, adjustments: PendingAdjustments) -> Path:
        """Raises OSError."""
        rules: dict[Rule, int] = {}

        def row(adjustment: Adjustment) -> list[object]:
            return [rules.setdefault(adjustment.rule, len(rules)), *adjustment[1:]]

        content = {
            "format": FORMAT_VERSION,
            "prefix": self._channel.prefix,
            "id": (name := new_ticket()),
            "pending": [row(each) for each in adjustments],
            "unconfirmed": [[row(each.adjustment), *each[1:]] for each in adjustments.unconfirmed],
            "rules": [{f.name: getattr(r, f.name) for f in fields(r) if f.init} for r in rules],
        }
        unfinished = Path(f"{self._stem}{name}.tmp")
        try:
            with unfinished.open("w") as file:
                file.write(json.dumps(content))
                file.flush()
                os.fsync(file.fileno())
            return unfinished.rename(unfinished.with_suffix(".json"))
        finally:
            unfinished.unlink(missing_ok=True)

    async def replay(self, new_adjustments: Callable[[], PendingAdjustments]) -> None:
        """Add each waiting file to Redis, and delete it. Raises StoreUnavailable."""
        while self.waiting:
            path = self.waiting[-1]
            try:
                adjustments = new_adjustments()
                if name := await asyncio.to_thread(self._read, path, adjustments):
                    await self._send(name, adjustments)
                    log.info("pending_usage_added", file=str(path), buckets=adjustments.size)
                    with contextlib.suppress(OSError):  # reading it again adds nothing
                        path.unlink()
            except FileNotFoundError:  # another gateway was first
                pass
            except (OSError, ValueError, LookupError, TypeError) as error:
                log.error("pending_usage_unreadable", file=str(path), cause=repr(error))
            self.waiting = [other for other in self.waiting if other != path]

    def _read(self, path: Path, adjustments: PendingAdjustments) -> str | None:
        """Returns the file's id, unless it belongs to another fleet."""
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT_VERSION:
            raise ValueError(f"it has format {content['format']}, from a newer gateway")
        if content["prefix"] != self._channel.prefix:
            return None
        rules = [
            Rule(**rule | {"calendar": rule["calendar"] and Calendar(*rule["calendar"])})
            for rule in content["rules"]
        ]

        def adjustment(row: list[Any]) -> Adjustment:
            return Adjustment(rules[row[0]], *row[1:])

        for row in content["pending"]:
            adjustments.keep(adjustment(row))
        for row, call, *offsets in content["unconfirmed"]:
            adjustments.unconfirmed.append(Unconfirmed(adjustment(row), CallId(*call), *offsets))
        return str(content["id"])

    async def _send(self, name: str, adjustments: PendingAdjustments) -> None:
        await adjustments.confirm()
        # Split before dropping expired entries, so that a call's id always covers the same ones.
        everything, calls = list(adjustments), []
        for start in range(0, len(everything), MAX_BATCH):
            requests = [
                self._redis.adjustment(*each)
                for each in everything[start : start + MAX_BATCH]
                if each.lapses > self._clock()
            ]
            calls.append(self._channel.call_once(CallId(name, start, 1), requests))
            if len(calls) * MAX_BATCH >= SENT_AT_ONCE:
                await calls.pop(0)
        await asyncio.gather(*calls)

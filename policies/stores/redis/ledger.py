"""The record of quotas in Redis, read a page at a time. script/ledger.lua writes it."""

import asyncio
import json
import re
from importlib.resources import files
from struct import Struct
from typing import Any

from policies.model import MILLISECOND, StoreUnavailable
from policies.stores import Clock, new_ticket
from policies.stores.ledger import (
    KEPT_FOR,
    PAGE_SIZE,
    SETTLES_BY,
    TIER_KEPT_FOR,
    Cursor,
    Entry,
    Origins,
)
from policies.stores.redis.channel import Channel
from policies.stores.redis.client import RedisClient, Script
from policies.stores.redis.connection import Refused
from policies.stores.redis.store import encode

RECORD_BEHIND = "the record is behind"  # as when a cluster has moved a ledger ahead of the rest

_LISTING = Script(files("policies.stores.redis.script").joinpath("listing.lua").read_text("utf-8"))
_STATE = Struct("<ddd")  # the end, the last use, the units
_PATIENCE = 5.0
# Matching a key's name costs far less than reading it.
_SEARCHED_AT_ONCE = 10 * PAGE_SIZE
_MERGED_AT_ONCE = 128
_SAMPLED = 10
_OWN_KEY = re.compile(r".*?:(?:sliding_log-\d+-\d+|slots):")

_SWEEP = encode("sweep", keys=0, answers=1, kept=KEPT_FOR, settles_by=SETTLES_BY)
_REFILE = encode("refile", ticketed=True)
_NOTE_TIER = encode("note", ticketed=True, kept=TIER_KEPT_FOR)


class RedisLedger:
    """A cursor holds the ledgers still to be read, and the place in the first of them.

    After the ledgers come the subjects' own hashes, which an empty name stands for.
    """

    def __init__(self, client: RedisClient, channel: Channel, clock: Clock, migrates: bool) -> None:
        """One process of each gateway `migrates`, unless Redis has the mark of that already."""
        self._migrated = not migrates
        self._missed_writes = self._being_repaired = 0
        self._client = client
        self._channel = channel
        self._clock = clock
        self._subjects = channel.prefix
        self._record = f"{client.namespace}v2:"
        self._ledgers = f"{self._record}ledger:"

    async def command(self, *command: object) -> Any:
        """Raises Refused, or StoreUnavailable."""
        if not self._channel.connection:
            raise StoreUnavailable("Redis is away")
        return await self._client.command(*command, patience=_PATIENCE)

    async def _ask(self, *command: object) -> Any:
        try:
            return await self.command(*command)
        except Refused as refusal:
            raise StoreUnavailable(f"Redis answered: {refusal}") from None

    def note_missed_write(self) -> None:
        self._missed_writes += 1

    async def is_behind(self) -> bool:
        if not self._migrated:
            self._migrated = bool(await self._ask("HEXISTS", f"{self._record}marks", "migrated"))
        self._being_repaired = self._missed_writes
        return self._missed_writes > 0 or not self._migrated

    async def mark_caught_up(self) -> None:
        await self._ask("HSETNX", f"{self._record}marks", "migrated", self._clock())
        self._missed_writes -= self._being_repaired
        self._being_repaired = 0

    async def _sources(self, after: int, until: int | str) -> list[str]:
        names = await self._ask("ZRANGEBYSCORE", f"{self._record}ledgers", f"({after}", until)
        any_open = isinstance(until, str) or until > self._clock()
        return [name.decode() for name in names] + [""] * any_open

    async def count(self, after: int, until: int) -> int:
        ledgers = filter(None, await self._sources(after, until))
        return sum(await asyncio.gather(*(self._ask("HLEN", ledger) for ledger in ledgers)))

    async def read(self, after: int, until: int, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        sources, place = cursor or (await self._sources(after, until), 0)
        if not sources:
            return [], None
        entries, place = await self._page(sources[0], place, PAGE_SIZE)
        return [each for each in entries if after < each.end <= until], _next(sources, place)

    async def _page(self, source: str, place: int, size: int) -> tuple[list[Entry], int]:
        family = source.removeprefix(self._ledgers).rpartition(":")[0]
        following, values = await self._client.run(
            _LISTING,
            [source or f"{self._record}ledgers"],
            *(self._subjects, self._ledgers, self._clock(), place, size, family),
            patience=_PATIENCE,
        )
        entries = []
        for start in range(0, len(values), 5):
            name, subject, state, extra, terms = values[start : start + 5]
            end, _, used = map(int, _STATE.unpack(state))
            entry = Entry(name.decode(), subject.decode(), end, used, int(extra), terms.decode())
            entries.append(entry)
        return entries, int(following)

    async def find_subjects(self, part: str, cursor: Cursor) -> tuple[set[str], Cursor]:
        sources, place = cursor or (await self._sources(self._clock(), "+inf"), 0)
        pattern = "*" + re.sub(r"([][*?\\])", r"\\\1", part) + "*"
        if sources[0]:
            place, rows = await self._ask(
                "HSCAN", sources[0], place, "MATCH", pattern, "COUNT", _SEARCHED_AT_ONCE
            )
            return {subject.decode() for subject in rows[::2]}, _next(sources, place)
        place, keys = await self._ask(
            "SCAN", place, "MATCH", self._subjects + pattern, "COUNT", _SEARCHED_AT_ONCE
        )
        names = (key.decode().removeprefix(self._subjects) for key in keys)
        return {_OWN_KEY.sub("", name, 1) for name in names}, _next(sources, place)

    async def merge(self, entries: list[Entry], origin: str = "") -> None:
        operation = encode("merge", ticketed=True, origin=origin)
        for start in range(0, len(entries), _MERGED_AT_ONCE):
            answers = []
            for entry in entries[start : start + _MERGED_AT_ONCE]:
                ticket = json.dumps([entry.family, entry.end, entry.used, entry.total, entry.terms])
                answers.append(
                    self._channel.ask(operation, [self._subjects + entry.subject], ticket)
                )
            await asyncio.gather(*answers)

    async def origins(self, more: Origins) -> Origins:
        key = f"{self._record}origins"
        if await self._ask("HSETNX", key, "self", new_ticket()):  # so there is no ledger yet
            await self._ask("PEXPIRE", key, KEPT_FOR // MILLISECOND)
        for origin, kind in more.items():
            await self._ask("HSETNX", key, origin, kind)
        texts = [text.decode() for text in await self._ask("HGETALL", key)]
        known = dict(zip(texts[::2], texts[1::2], strict=True))
        own = known.pop("self")
        return known | {own: "self"}

    async def has_had(self, origin: str) -> bool:
        return bool(await self._ask("HEXISTS", f"{self._record}origins", origin))

    def note_tier(self, subject: str, tier: str) -> None:
        if self._channel.connection:
            self._channel.ask(_NOTE_TIER, [f"{self._record}tier:{subject}"], json.dumps(tier))

    async def tier_of(self, subject: str) -> str | None:
        text = await self._ask("GET", f"{self._record}tier:{subject}")
        return json.loads(text) if text else None

    async def sweep(self) -> None:
        """Delete what is no longer kept, and move what was filed while the clock was ahead."""
        settled, now = await self._channel.ask(_SWEEP, [], "")
        for ledger in filter(None, await self._sources(max(settled, now), "+inf")):
            await self._refile(ledger, max(settled, now), now)

    async def _refile(self, ledger: str, reached: int, now: int) -> None:
        """Move its rows to the present period, unless time has `reached` the start of theirs."""
        entries, place = await self._page(ledger, 0, _SAMPLED)
        while not any(entry.has_begun(reached) for entry in entries):
            answers = []
            for entry in entries:
                ticket = json.dumps([entry.family, entry.end, entry.calendar.period_at(now)[1]])
                answers.append(self._channel.ask(_REFILE, [self._subjects + entry.subject], ticket))
            await asyncio.gather(*answers)
            if not place:
                return
            entries, place = await self._page(ledger, place, _MERGED_AT_ONCE)


def _next(sources: list[str], place: bytes | int) -> Cursor:
    if int(place):
        return sources, int(place)
    return (sources[1:], 0) if sources[1:] else None

"""The record of quotas in Redis, read a page at a time. script/ledger.lua writes it."""

import asyncio
import json
import re
from collections.abc import Mapping
from importlib.resources import files
from struct import Struct
from typing import Any

from policies.accounts import Account, Statement, owner_of
from policies.clock import Clock
from policies.model import MILLISECOND, StoreUnavailable
from policies.stores.ledger import (
    FOREVER,
    KEPT_FOR,
    PAGE_SIZE,
    SETTLES_BY,
    Cursor,
    Entry,
    Marks,
    Origins,
)
from policies.stores.redis.accounts import RedisAccounts
from policies.stores.redis.channel import Channel
from policies.stores.redis.client import RedisClient, Script
from policies.stores.redis.connection import Refused
from policies.stores.redis.store import encode
from policies.tickets import new_ticket

RECORD_BEHIND = "the record is behind"  # as while a cluster is moving our slot

_LISTING, _RECORDS = (
    Script(files("policies.stores.redis.script").joinpath(name).read_text("utf-8"))
    for name in ("listing.lua", "records.lua")
)
_STATE = Struct("<ddd")  # the end, the last use, the units
_PATIENCE = 5.0
# Matching a key's name costs far less than reading it.
_SEARCHED_AT_ONCE = 10 * PAGE_SIZE
_MERGED_AT_ONCE = 128
_SAMPLED = 10
_OWN_KEY = re.compile(r".*?:(?:sliding_log-\d+-\d+|slots):")

_SWEEP = encode("sweep", keys=0, answers=1, kept=KEPT_FOR, settles_by=SETTLES_BY)
_REFILE = encode("refile", ticketed=True)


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
        self._marks = f"{self._record}marks"
        self._name = new_ticket()
        self.client_accounts = RedisAccounts(channel, self._record, self._ask, self._run)

    async def command(self, *command: object) -> Any:
        """Raises Refused, or StoreUnavailable."""
        if not self._channel.connection:
            raise StoreUnavailable("Redis is down")
        return await self._client.command(*command, patience=_PATIENCE)

    async def _ask(self, *command: object) -> Any:
        try:
            return await self.command(*command)
        except Refused as refusal:
            raise StoreUnavailable(f"Redis answered: {refusal}") from None

    async def _run(self, operation: str, given: object) -> Any:
        """One of records.lua."""
        if not self._channel.connection:
            raise StoreUnavailable("Redis is down")
        arguments = operation, self._record, json.dumps(given)
        return await self._client.run(_RECORDS, [self._marks], *arguments, patience=_PATIENCE)

    def now(self) -> int:
        return self._clock()

    def note_missed_write(self) -> None:
        self._missed_writes += 1

    async def is_behind(self) -> bool:
        if not self._migrated:
            self._migrated = bool(await self._ask("HEXISTS", self._marks, "migrated"))
        self._being_repaired = self._missed_writes
        return self._missed_writes > 0 or not self._migrated

    async def mark_caught_up(self) -> None:
        await self._ask("HSETNX", self._marks, "migrated", self._clock())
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
            [source or f"{self._record}ledgers", self._marks],
            *(self._subjects, self._ledgers, self._clock(), place, size, family),
            patience=_PATIENCE,
        )
        return _entries(values), int(following)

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

    async def merge(self, entries: list[Entry], origin: str = "", saved_at: int = 0) -> None:
        operation = encode("merge", ticketed=True, origin=origin, saved_at=saved_at)
        for start in range(0, len(entries), _MERGED_AT_ONCE):
            answers = []
            for entry in entries[start : start + _MERGED_AT_ONCE]:
                ticket = json.dumps(
                    [entry.family, entry.end, entry.used, entry.total, entry.terms, entry.late]
                )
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

    # One client

    def note(self, client: str, statement: Statement) -> None:
        self.client_accounts.note(client, statement)

    async def accounts(self, clients: list[str]) -> list[Account]:
        return await self.client_accounts.get(clients)

    async def read_accounts(self, cursor: Cursor) -> tuple[dict[str, Account], Cursor]:
        return await self.client_accounts.read(cursor)

    async def merge_accounts(self, accounts: Mapping[str, Account]) -> None:
        await self.client_accounts.merge(accounts, self._clock())

    async def _rows_of(self, client: str, after: int, until: int) -> list[list[str]]:
        """The period and the subject of each row that it may have."""
        ledgers = filter(None, await self._sources(after, until))
        rows = [[ledger.removeprefix(self._ledgers), client] for ledger in ledgers]
        key = f"{self._record}rows:{client}"
        first, last = [await self._ask("ZCOUNT", key, 0, time) for time in (after, until)]
        for start in range(first, last, _SEARCHED_AT_ONCE):
            listed = await self._ask("ZRANGE", key, start, min(start + _SEARCHED_AT_ONCE, last) - 1)
            rows += [each.decode().rsplit(" ", 1) for each in listed]
        return rows

    async def entries_of(self, client: str, after: int, until: int) -> list[Entry]:
        rows, entries = await self._rows_of(client, after, until), []
        for start in range(0, len(rows), PAGE_SIZE):
            entries += _entries(await self._run("read", rows[start : start + PAGE_SIZE]))
        return entries

    async def erase(self, client: str) -> None:
        rows = [[*row, self._subjects + row[1]] for row in await self._rows_of(client, 0, FOREVER)]
        for start in range(0, len(rows), PAGE_SIZE):
            await self._run("erase", rows[start : start + PAGE_SIZE])
        listed = f"{self._record}rows:{client}"
        await self._ask("UNLINK", self._subjects + client, listed)
        await self._ask("ZREM", f"{self._record}lists", listed)
        await self.client_accounts.erase(client)

    # Closing periods

    async def marks(self) -> Marks:
        return _marks(await self._ask("HGETALL", self._marks))

    async def lead(self, marks: Marks) -> Marks | None:
        found = await self._run("lead", [self._name, {k: str(v) for k, v in marks.items()}])
        return None if found is None else _marks(found)

    async def last_end(self, until: int) -> int:
        key = f"{self._record}ledgers"
        last = await self._ask("ZREVRANGEBYSCORE", key, until, 0, "LIMIT", 0, 1)
        return int(last[0].rpartition(b":")[2]) if last else 0

    async def set_terms(self, entries: list[Entry], terms: list[str]) -> list[Entry]:
        rows = []
        for entry, new in zip(entries, terms, strict=True):
            client = owner_of(entry.subject)
            period, listed_under = f"{entry.family}:{entry.end}", client * (client != entry.subject)
            rows.append([period, entry.subject, entry.terms, new, listed_under])
        standing = await self._run("set_terms", rows) if rows else []
        return [e._replace(terms=t.decode()) for e, t in zip(entries, standing, strict=True)]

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
            accounts = await self.accounts([owner_of(entry.subject) for entry in entries])
            for entry, account in zip(entries, accounts, strict=True):
                present = account.period(entry.calendar, now)
                ticket = json.dumps([entry.family, entry.end, present.end])
                answers.append(self._channel.ask(_REFILE, [self._subjects + entry.subject], ticket))
            await asyncio.gather(*answers)
            if not place:
                return
            entries, place = await self._page(ledger, place, _MERGED_AT_ONCE)


def _entries(values: list[Any]) -> list[Entry]:
    entries = []
    for start in range(0, len(values), 7):
        family, subject, state, extra, terms, late, reserved = values[start : start + 7]
        end, _, used = map(int, _STATE.unpack(state))
        numbers = end, used, int(extra)
        entry = Entry(family.decode(), subject.decode(), *numbers, terms.decode(), int(late))
        entries.append(entry.less(int(reserved)) if reserved else entry)
    return entries


def _marks(flat: list[bytes]) -> Marks:
    return {name.decode(): int(time) for name, time in zip(flat[::2], flat[1::2], strict=True)}


def _next(sources: list[str], place: bytes | int) -> Cursor:
    if int(place):
        return sources, int(place)
    return (sources[1:], 0) if sources[1:] else None

"""Finds a client's keys and compound subjects from its name, with no scan of the store.

A request only leaves a note, and a task sends the notes once a second. An entry outlasts its
bucket by a little, and then goes by itself. This is for live buckets, rates' included, and may
miss a killed process's last second. A bill may miss nothing, so the ledger lists its own rows, in
the step that writes them.
"""

import asyncio
import contextlib
import json
from collections.abc import Collection
from itertools import islice

from policies.accounts import owner_of
from policies.background import repeat
from policies.clock import Clock, wall_clock
from policies.model import SECOND, Rule, StoreUnavailable
from policies.rates import DAY
from policies.stores import Store
from policies.stores.fleet.store import FleetStore
from policies.stores.ledger import PAGE_SIZE
from policies.stores.redis.client import RedisClient, Script

MOST_READ = 1000  # of one client's subjects
MAX_NOTES = 200_000  # remembered, or waiting to be sent
MAX_CLIENTS = 500_000  # without Redis

_SEND_EVERY = 1.0
_LAST_SEND = 1.0
_NOTED_AGAIN_AFTER = 60 * SECOND
_LONGEST_PERIOD = 62 * DAY  # which a change of billing day can make
_PRUNED_AT_ONCE = 1000

_ADD = Script("""
    local time = redis.call('TIME')
    local now = time[1] * 1000
    for index, note in ipairs(cjson.decode(ARGV[1])) do
      local key, expiry = KEYS[index], string.format('%d', now + note[2])
      local lapsed = redis.call('ZRANGEBYSCORE', key, 0, now, 'LIMIT', 0, 4)
      if lapsed[1] then redis.call('ZREM', key, unpack(lapsed)) end
      redis.call('ZADD', key, 'GT', expiry, note[1])
      if redis.call('PEXPIREAT', key, expiry, 'NX') == 0 then
        redis.call('PEXPIREAT', key, expiry, 'GT')
      end
    end
""")

_Note = tuple[Rule, str]


def _lifetime(rule: Rule) -> int:
    """How long a bucket may last, from the first request of those that one note covers."""
    if rule.calendar:
        return _LONGEST_PERIOD if rule.calendar.unit == "month" else 2 * rule.period
    filling = rule.period * rule.capacity // max(rule.count, 1)
    return 2 * (max(filling, rule.period) + _NOTED_AGAIN_AFTER)  # twice, for debts and slices


def redis_key(client: RedisClient, owner: str) -> str:
    """A sorted set of "SUBJECT FAMILY", by when each may go."""
    return f"{client.namespace}subjects:v1:{owner}"


class SubjectIndex:
    def __init__(self, store: Store, clock: Clock = wall_clock) -> None:
        self._store = store
        self._clock = clock
        self._noted: set[_Note] = set()
        self._noted_since = clock()
        self._unsent: dict[_Note, None] = {}
        self._here: dict[str, dict[str, int]] = {}  # without Redis: until when, by client
        self._task: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[None] | None = None

    def start(self) -> None:
        if not self._task:
            self._task = repeat(self.send, _SEND_EVERY)
            if not isinstance(self._store, FleetStore):
                self._loading = asyncio.create_task(self._load())

    async def _load(self) -> None:
        """Index the compound subjects that were loaded from the quota file."""
        cursor = None
        while True:
            subjects, cursor = await self._store.find_subjects("|", cursor)
            for subject in subjects:
                self._keep_here(subject, _LONGEST_PERIOD)
            if not cursor:
                return
            await asyncio.sleep(0)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.send(), _LAST_SEND)

    def note(self, rule: Rule, subject: str) -> None:
        if (note := (rule, subject)) not in self._noted and len(self._unsent) < MAX_NOTES:
            self._noted.add(note)
            self._unsent[note] = None

    async def send(self) -> None:
        now, store = self._clock(), self._store
        if abs(now - self._noted_since) > _NOTED_AGAIN_AFTER or len(self._noted) > MAX_NOTES:
            self._noted, self._noted_since = set(), now
        if not isinstance(store, FleetStore):
            for rule, subject in self._unsent:
                self._keep_here(subject, _lifetime(rule))
            self._unsent = {}
            self._prune(now)
            return
        with contextlib.suppress(StoreUnavailable):
            while store.available and (notes := list(islice(self._unsent, PAGE_SIZE))):
                keys = [redis_key(store.client, owner_of(subject)) for _, subject in notes]
                entries = [(f"{each} {r.family}", _lifetime(r) // 1000) for r, each in notes]
                await store.client.run(_ADD, keys, json.dumps(entries))
                for note in notes:
                    self._unsent.pop(note, None)
                if len(notes) < PAGE_SIZE:
                    return

    def _keep_here(self, subject: str, lifetime: int) -> None:
        client = owner_of(subject)
        if client[0] == "@" and (client in self._here or len(self._here) < MAX_CLIENTS):
            subjects = self._here.setdefault(client, {})
            subjects[subject] = max(subjects.pop(subject, 0), self._clock() + lifetime)
            if len(subjects) > MOST_READ:
                del subjects[next(iter(subjects))]

    def _prune(self, now: int) -> None:
        """Drop expired subjects for some clients, and move those clients to the back."""
        seen = 0
        for client in list(islice(self._here, _PRUNED_AT_ONCE)):
            subjects = self._here.pop(client)
            if kept := {subject: until for subject, until in subjects.items() if until > now}:
                self._here[client] = kept
            if (seen := seen + len(subjects)) > 10 * _PRUNED_AT_ONCE:
                return

    async def find(self, client: str) -> list[str]:
        """Roughly the latest first. Some may have no bucket now. Raises StoreUnavailable."""
        unsent = [s for _, s in islice(reversed(self._unsent), MOST_READ) if client in s]
        if isinstance(self._store, FleetStore):
            redis = self._store.client
            entries = await redis.command("ZREVRANGE", redis_key(redis, client), 0, MOST_READ - 1)
            stored = [entry.decode().partition(" ")[0] for entry in entries]
        else:
            stored = list(reversed(self._here.get(client, {})))
        return list(dict.fromkeys([s for s in unsent if owner_of(s) == client] + stored))

    def drop(self, client: str) -> None:
        """Without Redis, what is known of a client that has been forgotten."""
        self._here.pop(client, None)
        self._noted = set()
        self._unsent = {note: None for note in self._unsent if owner_of(note[1]) != client}


async def erase_buckets(redis: RedisClient, client: str, families: Collection[str]) -> bool:
    """Deletes some of a client's buckets. Returns whether it has more.

    Its own subject is not listed, so `families` are those that it may have.
    """
    index, prefix = redis_key(redis, client), f"{redis.namespace}v1:"
    entries = await redis.command("ZRANGE", index, 0, PAGE_SIZE - 1)
    buckets = [entry.decode().split(" ") for entry in entries]
    buckets += [[client, family] for family in (*families, "!served")]
    # A bucket is a field of its subject's hash, or else has a key to itself.
    keys = {
        prefix + name for subject, family in buckets for name in (subject, f"{family}:{subject}")
    }
    await redis.command("UNLINK", *keys)
    if entries:
        await redis.command("ZREM", index, *entries)
    return len(entries) == PAGE_SIZE

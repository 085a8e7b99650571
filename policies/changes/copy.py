"""One process's copy of the changes, which requests read without a round trip."""

from collections import defaultdict
from collections.abc import Iterator

from policies.cache import BoundedCache
from policies.changes.manual_bans import ManualBans
from policies.changes.model import MAX_CHANGES, PROBATION, Change, Kind
from policies.clock import Clock, wall_clock

# Automatic bans that the store has yet to take. Beyond this the oldest is lifted.
MAX_UNSTORED = 20_000
_MOST_PAST = 16  # replaced or removed changes that are kept for each client

Table = dict[str, Change]  # by subject


class Changes:
    """A change stays here a while after its end, so whoever reads one compares that with `now`.

    With no Follower to keep it, this is the whole store, as for a simulation.
    """

    def __init__(self, clock: Clock = wall_clock) -> None:
        self.clock = clock
        self.skew = 0  # how far the store's clock is ahead of ours
        self.tables: defaultdict[tuple[Kind, str], Table] = defaultdict(dict)  # by kind and limit
        self.manual_bans = ManualBans(self.tables["ban", ""])
        self.ban_count = 0
        self.bans_made = 0  # so far, here or elsewhere
        # Each client's overrides, grants and plan.
        self.by_client: dict[str, tuple[Change, ...]] = {}
        # Those that were replaced or removed, for closing a period that had ended by then.
        self._past = BoundedCache[str, tuple[Change, ...]](MAX_CHANGES)
        self.unstored: dict[str, Change] = {}  # by id
        self.unannounced: dict[str, Change] = {}  # unstored, with no event sent yet

    def now(self) -> int:
        return self.clock() + self.skew

    def __iter__(self) -> Iterator[Change]:
        """Safe to use while the copy changes."""
        for table in list(self.tables.values()):
            yield from list(table.values())

    def in_force(self, subject: str, time: int) -> tuple[Change, ...]:
        """A client's overrides, grants and plan, as they were at a recent time."""
        known = (*self._past.get(subject, ()), *self.by_client.get(subject, ()))
        return known and tuple({c.id: c for c in known if c.start <= time < c.end}.values())

    def count_overrides(self) -> int:
        """The overrides and grants that are in force."""
        now, stored = self.now(), self.by_client.values()
        return sum(each.kind != "plan" and each.end > now for own in stored for each in own)

    def put(self, change: Change) -> None:
        self._set(change.kind, change.limit, change.subject, change)

    def remove(self, id: str) -> None:
        kind, limit, subject = id.split(" ", 2)
        self._set(kind, limit, subject, None)  # type: ignore[arg-type]

    def _set(self, kind: Kind, limit: str, subject: str, change: Change | None) -> None:
        table = self.tables[kind, limit]
        old = table.pop(subject, None)
        if change:
            table[subject] = change
        if kind == "ban":
            self.ban_count += bool(change) - bool(old)
            self.bans_made += bool(change)
            if not limit:
                self.manual_bans.index(subject, change)
            return
        if old and old != change:
            ended = old._replace(end=min(old.end, change.start if change else self.now()))
            self._past.put(subject, (*self._past.get(subject, ()), ended)[-_MOST_PAST:])
        own = [each for each in self.by_client.pop(subject, ()) if each is not old]
        if own := [*own, change] if change else own:
            self.by_client[subject] = tuple(own)

    def ban(
        self, limit: str, subject: str, lengths: list[int], wait: int, reason: str
    ) -> Change | None:
        """An automatic ban, in force here at once. `wait` is that of the limit's refusal."""
        now = self.now()
        last = self.tables["ban", limit].get(subject)
        if last and last.end > now:  # the request was already on its way
            return None
        count = last.amount + 1 if last and now < last.end + PROBATION else 1
        length = lengths[min(count, len(lengths)) - 1]
        refused_until = now + wait if wait > length else 0
        ban = Change("ban", limit, subject, now, now + length, reason, count, "", refused_until)
        self.put(ban)
        self.forget_unstored(ban.id)
        self.unstored[ban.id] = self.unannounced[ban.id] = ban
        if len(self.unstored) > MAX_UNSTORED:
            oldest = next(iter(self.unstored))
            self.forget_unstored(oldest)
            self.remove(oldest)
        return ban

    def forget_unstored(self, id: str) -> None:
        self.unstored.pop(id, None)
        self.unannounced.pop(id, None)

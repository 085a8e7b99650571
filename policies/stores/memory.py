"""The store of one process."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence

from policies.accounts import owner_of
from policies.algorithms import ALGORITHMS
from policies.algorithms.bucket import Bucket, State
from policies.algorithms.fixed_window import STATE, FixedWindow
from policies.algorithms.pace import first_departure
from policies.background import repeat
from policies.cache import BoundedCache
from policies.clock import Clock, wall_clock
from policies.model import Claim, LimitStatus, Overloaded, Pace, Plan, Rule, Verdict
from policies.periods import crosses_midnight
from policies.stores import OnAdded, OnVerdict, ignore_added
from policies.stores.account_table import AccountTable
from policies.stores.faults import Faults
from policies.stores.journal import Journal
from policies.stores.ledger import FOREVER, Cursor, LocalLedger
from policies.stores.open_leases import OpenLeases
from policies.stores.table import NEVER, PINNED, Table, label
from policies.tickets import new_ticket

# Two buckets for each of a million addresses, with room to spare.
MAX_BUCKETS = 2_500_000
# Quotas are never evicted, so they have a table of their own that cannot crowd out the rates.
MAX_QUOTAS = 2_000_000

_SWEEP_EVERY = 0.1
_SWEEP_SHARE = 1 / 300  # all of a table each 30 seconds
_MOST_ERASED = 10_000  # clients, whose open requests must then leave no trace
_SHARDS_SEARCHED = 50  # at once


class _Opened:
    """A charge that has been checked, and may yet be made."""

    def __init__(
        self,
        rule: Rule,
        cost: int,
        subject: str,
        states: dict[str, State],
        bucket: Bucket,
        now: int,
        wait: int,
    ) -> None:
        self.rule, self.cost, self.subject = rule, cost, subject
        self.states, self.bucket, self.now, self.wait = states, bucket, now, wait


class MemoryStore:
    def __init__(
        self,
        clock: Clock = wall_clock,
        capacity: int = MAX_BUCKETS,
        on_added: OnAdded = ignore_added,
    ) -> None:
        self.available = True  # unless its quota file cannot be written; it decides either way
        self.clock = clock
        self.faults = Faults()
        self._on_added = on_added
        # Rates follow the clock plus the sum of its backward steps, so a step changes nothing for
        # them. Quotas follow the calendar, and so the clock itself.
        self._skew = self._last_reading = 0
        self.buckets = Table("buckets", capacity)
        self.quotas = Table("quotas", MAX_QUOTAS)
        self.accounts = AccountTable()
        # A quota file sets these.
        self.final = 0  # no row of a period that ended by then may change
        self.journal: Journal | None = None
        self.ledger: LocalLedger | None = None
        self.reload_at = FOREVER  # when a period begins for which the file already has usage
        self._leases = OpenLeases()
        self._erased_at = BoundedCache[str, int](_MOST_ERASED)
        self._departures: dict[str, tuple[int, int]] = {}
        self._in_flight: defaultdict[str, set[str]] = defaultdict(set)
        self._sweeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._sweeper = repeat(lambda: self.sweep(_SWEEP_SHARE), _SWEEP_EVERY)

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()

    def sweep(self, share: float) -> None:
        wall = self._read_clock()
        for table, now in (
            (self.buckets, wall + self._skew),
            (self.quotas, wall),
            (self.accounts.table, wall),
        ):
            if table.size:
                table.sweep(now, share)

    def _read_clock(self) -> int:
        wall = self.clock()
        last, self._last_reading = self._last_reading, wall
        if wall < last:
            self._skew += last - wall
            if self.ledger and crosses_midnight(wall, last):
                self.ledger.reload(wall)
        elif wall >= self.reload_at and self.ledger:
            self.ledger.reload(wall)
        return wall

    def _on_clock_of(self, rule: Rule, wall: int) -> int:
        return wall if rule.calendar else wall + self._skew

    def check(self, plan: Plan, subjects: tuple[str, ...], then: OnVerdict) -> None:
        then(self.outcome(plan, subjects))

    def outcome(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict | Overloaded:
        try:
            verdict = self.decide(plan, subjects)
        except Overloaded as full:
            return full
        if plan.lease:
            self._leases.begin(verdict, self.journal)
        return verdict

    def decide(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict:
        wall = self._read_clock()
        allowed = True
        crowded = None
        opened: list[_Opened] = []
        for index, (rule, cost) in enumerate(plan.charges):
            subject = subjects[index]
            table, now = (self.quotas, wall) if rule.calendar else (self.buckets, wall + self._skew)
            states = table.states(rule.family, subject)
            state = states.get(subject)
            if rule.follows_account:
                rule = self.accounts.present_rule(rule, subject, state, now)
            bucket = ALGORITHMS[rule.algorithm](rule, state, now)
            wait = 0
            if bucket.used + (cost or rule.charged_after) > rule.ceiling:
                wait = bucket.until(rule.room(cost))
                allowed = allowed and rule.shadow
            elif state is None and table.size >= table.capacity:
                crowded = table, now
            opened.append(_Opened(rule, cost, subject, states, bucket, now, wait))
        if crowded and allowed:
            self._make_room(*crowded)

        numbers: list[int] = []
        for each in opened:
            bucket, charged = each.bucket, allowed and not each.wait
            if charged:
                bucket.add(each.cost)
            if charged or bucket.stale:
                reset = self._save(
                    each.rule, each.subject, each.states, bucket, each.now, each.cost
                )
            else:
                reset = bucket.until(0)
            numbers.append(each.wait)
            numbers.append(each.rule.capacity - bucket.used)
            numbers.append(reset)
        return Verdict(plan, subjects, allowed, tuple(numbers), wall)

    def _make_room(self, table: Table, now: int) -> None:
        try:
            table.make_room(now)
        except Overloaded as full:
            self.faults.report("store_full", cause=f"{full}, so new subjects get 503")
            raise

    def _save(
        self,
        rule: Rule,
        subject: str,
        states: dict[str, State],
        bucket: Bucket,
        now: int,
        cost: int = 1,
    ) -> int:
        """Store the bucket, or drop it if it is as good as fresh. Returns its reset."""
        before = len(states)
        reset = bucket.until(0)
        if bucket.remembers > reset:
            states[subject] = bucket.dump(label(now + bucket.remembers, PINNED))
        elif not reset:
            states.pop(subject, None)
        elif rule.algorithm == "slots":
            states[subject] = bucket.dump(label(NEVER, PINNED))
        elif rule.calendar or bucket.used + (cost or 1) > rule.capacity:
            states[subject] = bucket.dump(label(now + reset, PINNED))
        else:
            states[subject] = bucket.dump(label(now + reset, bucket.used * PINNED // rule.capacity))
        if not rule.calendar:
            self.buckets.size += len(states) - before
        else:
            self.quotas.size += len(states) - before
            if self.journal is None or not isinstance(bucket, FixedWindow):
                return reset
            if bucket.end <= self.final and rule.recorded:  # the clock has stepped back
                self._amend(rule, subject, bucket.end, bucket.used - bucket.last_used)
            else:
                counts, terms = self.journal.counts, rule.recorded_terms
                if bucket.stale:
                    counts[bucket.last_end, rule.family, subject] = now, 0, terms
                if reset or bucket.last_end:
                    counts[bucket.end, rule.family, subject] = bucket.stamp, bucket.used, terms
        return reset

    def _amend(self, rule: Rule, subject: str, end: int, units: int) -> None:
        """For a period that has ended. If it is final, they go to the first that is not."""
        assert self.journal is not None
        if end <= self.final:
            end = self._end_at(rule, subject, max(self.clock(), self.final))
            self.journal.late[end, rule.family, subject] += units
        else:
            self.journal.extras[end, rule.family, subject] += units
            self.journal.amended[end, rule.family, subject] += units
        self.journal.new_rows[end, rule.family, subject] = rule.recorded_terms

    def _end_at(self, rule: Rule, subject: str, time: int) -> int:
        if rule.follows_account:
            open_end = self.quota(rule.family, subject)[0]
            rule = self.accounts.rule_at(rule, subject, time, self.clock(), open_end)
        return rule.window_end(time)

    def _present(self, rule: Rule, subject: str, now: int, opens: bool = True) -> Rule:
        if not rule.follows_account:
            return rule
        state = self._states(rule, subject).get(subject)
        return self.accounts.present_rule(rule, subject, state, now, opens)

    def quota(self, family: str, subject: str) -> tuple[int, int]:
        """The end and the units of its open period, or zeros."""
        state = self.quotas.states(family, subject).get(subject)
        _, _, end, used = STATE.unpack(state) if state else (b"", 0, 0, 0)
        return (end, used) if end > self.clock() else (0, 0)

    def forget_quotas(self) -> None:
        """For the quota file, which then sets them afresh."""
        self.quotas = Table("quotas", self.quotas.capacity)
        self.accounts = AccountTable(saved=True)
        self.reload_at = FOREVER
        self._last_reading = self._last_reading or self.clock()

    def set_quota(self, family: str, subject: str, stamp: int, end: int, used: int) -> None:
        """For the quota file, so the journal is left alone."""
        states = self.quotas.states(family, subject)
        self.quotas.size += subject not in states
        states[subject] = STATE.pack(label(end, PINNED), stamp, end, used)

    def drop_quota(self, family: str, subject: str) -> None:
        """Likewise."""
        self.quotas.size -= self.quotas.states(family, subject).pop(subject, None) is not None

    def _states(self, rule: Rule, subject: str) -> dict[str, State]:
        return (self.quotas if rule.calendar else self.buckets).states(rule.family, subject)

    def correct(self, rule: Rule, subject: str, units: int, charged_at: int) -> None:
        now = self._on_clock_of(rule, self._read_clock())
        states, given = self._states(rule, subject), rule
        rule = self._present(given, subject, now)
        bucket = ALGORITHMS[rule.algorithm](rule, states.get(subject), now)
        if units > 0:
            bucket.add(units)
        else:
            before = bucket.used
            bucket.refund(-units, self._on_clock_of(rule, charged_at))
            # After a reset only the billing record can take the refund.
            if (
                rule.recorded
                and self.journal is not None
                and (rest := units + before - bucket.used)
            ):
                end = self.quota(rule.family, subject)[0] or rule.window_end(now)
                if end <= self.final:
                    self._amend(given, subject, end, rest)
                else:
                    self.journal.extras[end, rule.family, subject] += rest
        reset = self._save(rule, subject, states, bucket, now)
        if rule.calendar and units > 0:
            used = bucket.used + given.capacity - rule.capacity  # as a verdict has it
            self._on_added(given, subject, units, used, now + reset)

    def restore(self, rule: Rule, subject: str, used: int, at: int, reset: int = 0) -> None:
        """Set a bucket to `used` units at time `at`, backdated so that it empties by `reset`."""
        now = self._on_clock_of(rule, at)
        bucket = ALGORITHMS[rule.algorithm](rule, None, now)
        bucket.add(used)
        if reset and (age := bucket.until(0) - reset) > 0:
            self.restore(rule, subject, used, at - age)
            return
        self._save(rule, subject, self._states(rule, subject), bucket, now)

    def settle(self, verdict: Verdict, corrections: Sequence[int]) -> None:
        for (rule, _), subject, units in zip(
            verdict.plan.charges, verdict.subjects, corrections, strict=True
        ):
            if self._is_erased(subject, verdict.at):
                continue
            is_recorded = units < 0 and rule.recorded and self.journal is not None
            if is_recorded and (end := self._end_at(rule, subject, verdict.at)) <= self.clock():
                self._amend(rule, subject, end, units)
            elif units:
                self.correct(rule, subject, units, verdict.at)

    def end_lease(self, id: str) -> None:
        if verdict := self._leases.end(id, self.journal):
            leased = dict(verdict.leased())
            for index in leased:
                self._move_if_final(verdict, index)
            self.settle(verdict, [-leased.get(index, 0) for index in range(len(verdict.subjects))])

    def _move_if_final(self, verdict: Verdict, index: int) -> None:
        """A row that became final while a charge was open does not show it, so it is all late."""
        (rule, cost), subject = verdict.plan.charges[index], verdict.subjects[index]
        end, journal = verdict.at + verdict.reset(index), self.journal
        is_final = rule.recorded and verdict.at < end <= self.final
        if is_final and journal is not None and not self._is_erased(subject, verdict.at):
            journal.extras[end, rule.family, subject] -= cost
            journal.amended[end, rule.family, subject] -= cost
            self._amend(rule, subject, end, cost)

    def _is_erased(self, subject: str, since: int) -> bool:
        return bool(self._erased_at) and since <= self._erased_at.get(owner_of(subject), 0)

    def release(self, verdict: Verdict, then: Callable[[], None] | None = None) -> bool:
        self.change_slots(verdict, -1)
        return False

    def change_slots(self, verdict: Verdict, change: int) -> None:
        """Add to the use of each limit in which the verdict holds a slot."""
        for index in verdict.plan.slots:
            rule, cost = verdict.plan.charges[index]
            if cost and verdict.charged(index):
                self.correct(rule, verdict.subjects[index], change, verdict.at)

    async def peek(self, plan: Plan, subjects: tuple[str, ...]) -> list[LimitStatus]:
        wall = self._read_clock()
        statuses = []
        for (given, cost), subject in zip(plan.charges, subjects, strict=True):
            now = self._on_clock_of(given, wall)
            rule = self._present(given, subject, now, opens=False)
            bucket = ALGORITHMS[rule.algorithm](rule, self._states(rule, subject).get(subject), now)
            wait, remaining = bucket.until(rule.room(cost)), max(0, rule.capacity - bucket.used)
            end = rule.window_end(now) if rule.follows_account else 0
            withheld = given.capacity - rule.capacity
            statuses.append(
                LimitStatus(wait, remaining, bucket.until(0), bucket.used, withheld, end)
            )
        return statuses

    async def reset(self, plan: Plan, subjects: tuple[str, ...]) -> None:
        for (rule, _), subject in zip(plan.charges, subjects, strict=True):
            end, used = self.quota(rule.family, subject) if rule.calendar else (0, 0)
            if used and self.journal is not None and end > self.final:
                period = end, rule.family, subject
                terms = self.journal.counts.get(period, (0, 0, ""))[2]
                self.journal.counts[period] = self.clock(), 0, terms
                self.journal.extras[period] += used
            self.restore(rule, subject, 0, self.clock())

    async def find_subjects(self, part: str, cursor: Cursor) -> tuple[set[str], Cursor]:
        first = cursor or 0
        tables = self.buckets, self.quotas
        pages = [table.find_subjects(part, first, _SHARDS_SEARCHED) for table in tables]
        found = [page for page in pages if page is not None]
        return set().union(*found), first + _SHARDS_SEARCHED if found else None

    async def erase(self, client: str, cursor: Cursor) -> Cursor:
        """Deletes some of the buckets of a client, its keys and its compound subjects."""
        self._erased_at.put(client, self.clock())
        found, cursor = await self.find_subjects(client, cursor)
        for table in self.buckets, self.quotas:
            table.erase(subject for subject in found if owner_of(subject) == client)
        return cursor

    def forget_refusals(self) -> None:
        """Deciding is as cheap here as remembering would be."""

    async def claim(
        self, pace: Pace, wanted: int, earliest: int, horizon: int, rank: int = 0, load: int = 0
    ) -> Claim:
        now = self.clock()
        if pace.in_flight:
            wanted = min(wanted, pace.in_flight - len(self._in_flight[pace.name]))
        last, stamp = self._departures.get(pace.name, (0, 0))
        first = first_departure(pace, last, stamp, now, earliest)
        tickets = [new_ticket() for _ in range(wanted if first - now <= horizon else 0)]
        claim = Claim(pace, tickets, first - now, first, last)
        self.note_claim(claim)
        return claim

    def note_claim(self, claim: Claim) -> None:
        """Count these departures, whoever granted them."""
        if claim.tickets:
            now = self.clock()
            first = now + claim.delay if claim.shared else claim.first
            last = first + (len(claim.tickets) - 1) * claim.pace.interval
            self._departures[claim.pace.name] = last, now
            if claim.pace.in_flight:
                self._in_flight[claim.pace.name].update(claim.tickets)

    def pause(self, pace: Pace, length: int, caused_by: int) -> None:
        """No other process uses this store, and the queue itself keeps to its pause."""

    def give_back(self, claim: Claim, used: int) -> None:
        if claim.tickets:
            self._departures[claim.pace.name] = claim.last_of(used), self.clock()
            self._in_flight[claim.pace.name].difference_update(claim.tickets[used:])

    def vacate(self, pace: Pace, ticket: str) -> None:
        self._in_flight[pace.name].discard(ticket)

    def note_served(self, subject: str, length: int) -> None:
        """The waiting room remembers for this process."""

    def ask_served(self, subject: str, then: Callable[[int], None]) -> bool:
        return False

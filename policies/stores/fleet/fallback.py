"""Decides in this process while Redis is down, from the last state that it saw there."""

from collections import defaultdict
from dataclasses import replace

from policies.accounts import NO_ACCOUNT, Account, owner_of
from policies.cache import BoundedCache
from policies.clock import Clock
from policies.model import SECOND, WIDTH, Charge, Claim, Pace, Plan, Rule, Verdict
from policies.stores.memory import MemoryStore
from policies.stores.redis.channel import UNPACK

# The last state of between half and all of about this many buckets is kept.
MAX_SEEN = 200_000
_MAX_PLANS = 4096


class Snapshot:
    """How a bucket stood in Redis."""

    def __init__(self, used: int, wait: int, reset: int, at: int) -> None:
        self.used, self.wait, self.reset = used, wait, reset
        self.at = at  # on this process's clock


class _Answer:
    def __init__(self, plan: Plan, subjects: tuple[str, ...], reply: bytes) -> None:
        self.plan, self.subjects, self.reply = plan, subjects, reply


# By family, then by subject. Redis's reply stays packed unless an outage comes: holding on to
# a verdict's many small objects would scatter the heap, and slow each request by a tenth.
_Seen = defaultdict[str, dict[str, _Answer | Snapshot]]


class LocalFallback:
    def __init__(self, clock: Clock, processes: int, index: int) -> None:
        self.memory = MemoryStore(clock)
        self.processes = processes
        self.index = index
        self.clock_offset = 0  # how far our clock is ahead of Redis's
        self._seen: _Seen = defaultdict(dict)
        self._seen_earlier: _Seen = defaultdict(dict)
        self._with_slots: dict[str, Verdict] = {}  # by ticket, until `memory` counts them
        self._shares = BoundedCache(_MAX_PLANS, self._share_of)

    def observe(self, plan: Plan, subjects: tuple[str, ...], reply: bytes) -> None:
        """Note what Redis answered."""
        seen, answer = self._seen, _Answer(plan, subjects, reply)
        for index, family in enumerate(plan.families):
            seen[family][subjects[index]] = answer

    def follow_slots(self, verdict: Verdict) -> None:
        """Only this process's own slots can be followed without Redis."""
        self._with_slots[verdict.ticket] = verdict

    def release(self, verdict: Verdict) -> None:
        if not self._with_slots.pop(verdict.ticket, None):
            self.memory.release(verdict)

    def expire_snapshots(self) -> None:
        if sum(map(len, self._seen.values())) > MAX_SEEN // 2:
            self._seen, self._seen_earlier = defaultdict(dict), self._seen

    def take_snapshot(self, rule: Rule, subject: str) -> Snapshot | None:
        """The bucket's last state in Redis, which is then forgotten. `rule` is not a share."""
        earlier = self._seen_earlier[rule.family].pop(subject, None)
        last = self._seen[rule.family].pop(subject, earlier)
        if last is None or isinstance(last, Snapshot):
            return last
        plan, reply = last.plan, last.reply
        index = plan.families.index(rule.family)
        while last.subjects[index] != subject:  # a rule that comes again has another subject
            index = plan.families.index(rule.family, index + 1)
        numbers = UNPACK[len(reply)](reply)
        wait, remaining, reset = numbers[WIDTH * index : WIDTH * (index + 1)]
        at = min(abs(numbers[-1]) + self.clock_offset, self.memory.clock())
        capacity = plan.charges[index].rule.capacity
        used = capacity - remaining
        # A rate that has fallen carries over no more than its capacity.
        if rule.capacity < capacity and not rule.calendar:
            used = min(used, rule.capacity)
        return Snapshot(used, wait, reset, at)

    def decide(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict:
        while self._with_slots:
            self.memory.change_slots(self._with_slots.popitem()[1], 1)
        fleet = plan, self.processes, self.index
        share = self._share_of(fleet) if plan.base else self._shares[fleet]
        for whole, charge, subject in zip(plan.charges, share.charges, subjects, strict=True):
            snapshot = self.take_snapshot(whole.rule, subject)
            if snapshot and charge.rule.algorithm != "slots":
                self._resume(charge, subject, snapshot)
        verdict = self.memory.decide(share, subjects)
        verdict.plan = plan
        return verdict

    def _resume(self, charge: Charge, subject: str, snapshot: Snapshot) -> None:
        rule, cost = charge
        used, wait, reset, at = snapshot.used, snapshot.wait, snapshot.reset, snapshot.at
        if rule.per == "global":
            used = -(-used // self.processes)
        if rule.follows_account and rule.calendar and reset:
            # Only Redis has the account, so the period's end stands in for it.
            end = round((at - self.clock_offset + reset) / SECOND) * SECOND
            day = rule.calendar.day_ending(end)
            account = Account(days=((0, day),), opened=at // SECOND) if day else NO_ACCOUNT
            self.memory.accounts.put(owner_of(subject), account, at)
            rule = self.memory.accounts.rule_at(rule, subject, at, at)
        if rule.algorithm == "fixed_window":
            reset = 0  # it ends when it ends
        elif rule.algorithm != "token_bucket" and 0 < wait <= self.memory.clock() - at:
            # We do not know when each unit was used, but we did promise room by now.
            used = min(used, rule.room(cost))
        self.memory.restore(rule, subject, used, at, reset)

    def correct(self, rule: Rule, subject: str, units: int, charged_at: int) -> None:
        if last := self.take_snapshot(rule, subject):
            self._seen[rule.family][subject] = Snapshot(
                max(0, last.used + units), 0, last.reset if rule.calendar else 0, last.at
            )
        else:
            self.memory.correct(
                self._share_charge(Charge(rule, 1)).rule, subject, units, charged_at
            )

    def _share_of(self, key: tuple[Plan, int, int]) -> Plan:
        return Plan([self._share_charge(charge) for charge in key[0].charges])

    def _share_charge(self, charge: Charge) -> Charge:
        rule, cost = charge
        if rule.per != "global" or self.processes == 1:
            return charge
        capacity = max(self._portion(rule.capacity), cost, 1)
        if rule.algorithm == "token_bucket":
            return Charge(
                replace(rule, capacity=capacity, period=rule.period * self.processes), cost
            )
        overage = self._portion(rule.overage)
        return Charge(replace(rule, capacity=capacity, count=capacity, overage=overage), cost)

    def _portion(self, whole: int) -> int:
        """Portions add up to the whole: the first few processes take the odd ones."""
        return whole // self.processes + (self.index < whole % self.processes)

    async def claim(self, pace: Pace, wanted: int, earliest: int, horizon: int) -> Claim:
        in_flight = self._portion(pace.in_flight)
        share = Pace(pace.name, pace.interval * self.processes, in_flight)
        if pace.in_flight and not in_flight:
            wanted = 0
        return await self.memory.claim(share, -(-wanted // self.processes), earliest, horizon)

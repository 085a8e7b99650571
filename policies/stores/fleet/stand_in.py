"""Decides in this process while Redis is away, from the last state that it saw there."""

from collections import defaultdict
from dataclasses import replace

from policies.model import Charge, Claim, Pace, Plan, Rule, Verdict
from policies.stores import Clock
from policies.stores.memory import MemoryStore

# The last state of between half and all of about this many buckets is kept.
MAX_SEEN = 200_000
_MAX_PLANS = 4096

Sighting = tuple[int, int, int, int]  # units used, wait, reset, and when


class StandIn:
    def __init__(self, clock: Clock, processes: int, place: int) -> None:
        self.memory = MemoryStore(clock)
        self.processes = processes
        self.place = place
        # By family, then by subject.
        self._seen: defaultdict[str, dict[str, Sighting]] = defaultdict(dict)
        self._seen_earlier: defaultdict[str, dict[str, Sighting]] = defaultdict(dict)
        self._shares: dict[tuple[Plan, int, int], Plan] = {}

    def observe(self, verdict: Verdict) -> None:
        """Note what Redis answered."""
        seen, figures, now = self._seen, verdict.figures, self.memory.clock()
        at = 0
        for (rule, _), subject in zip(verdict.plan.charges, verdict.subjects):  # noqa: B905 - slow
            used = rule.capacity - figures[at + 1]
            seen[rule.family][subject] = used, figures[at], figures[at + 2], now
            at += 3
        # Only this process's own slots can be followed without Redis.
        for index in verdict.plan.slots:
            rule, cost = verdict.plan.charges[index]
            if cost and verdict.charged(index):
                self.memory.correct(rule, verdict.subjects[index], 1, now)

    def age_sightings(self) -> None:
        if sum(map(len, self._seen.values())) > MAX_SEEN // 2:
            self._seen, self._seen_earlier = defaultdict(dict), self._seen

    def forget(self, rule: Rule, subject: str) -> Sighting | None:
        earlier = self._seen_earlier[rule.family].pop(subject, None)
        return self._seen[rule.family].pop(subject, earlier)

    def decide(self, plan: Plan, subjects: tuple[str, ...]) -> Verdict:
        share = self._share_of(plan)
        for charge, subject in zip(share.charges, subjects, strict=True):
            if (sighting := self.forget(charge.rule, subject)) and charge.rule.algorithm != "slots":
                self._resume(charge, subject, sighting)
        verdict = self.memory.decide(share, subjects)
        verdict.plan = plan
        return verdict

    def _resume(self, charge: Charge, subject: str, sighting: Sighting) -> None:
        (rule, cost), (used, wait, reset, at) = charge, sighting
        if rule.per == "global":
            used = -(-used // self.processes)
        if rule.algorithm == "fixed_window":
            reset = 0  # it ends when it ends
        elif rule.algorithm != "token_bucket" and 0 < wait <= self.memory.clock() - at:
            # We do not know when each unit was used, but we did promise room by now.
            used = min(used, rule.capacity - cost)
        self.memory.restore(rule, subject, used, at, reset)

    def correct(self, rule: Rule, subject: str, units: int, charged_at: int) -> None:
        if sighting := self.forget(rule, subject):
            self._seen[rule.family][subject] = max(0, sighting[0] + units), 0, 0, sighting[3]
        else:
            self.memory.correct(
                self._share_charge(Charge(rule, 1)).rule, subject, units, charged_at
            )

    def _share_of(self, plan: Plan) -> Plan:
        key = plan, self.processes, self.place
        if key not in self._shares:
            if len(self._shares) >= _MAX_PLANS:
                self._shares.clear()
            self._shares[key] = Plan([self._share_charge(charge) for charge in plan.charges])
        return self._shares[key]

    def _share_charge(self, charge: Charge) -> Charge:
        rule, cost = charge
        if rule.per != "global" or self.processes == 1:
            return charge
        capacity = max(self._portion(rule.capacity), cost, 1)
        if rule.algorithm == "token_bucket":
            return Charge(
                replace(rule, capacity=capacity, period=rule.period * self.processes), cost
            )
        return Charge(replace(rule, capacity=capacity, count=capacity), cost)

    def _portion(self, whole: int) -> int:
        """Portions add up to the whole: the first few processes take the odd ones."""
        return whole // self.processes + (self.place < whole % self.processes)

    async def claim(self, pace: Pace, wanted: int, earliest: int) -> Claim:
        in_flight = self._portion(pace.in_flight)
        share = Pace(pace.name, pace.interval * self.processes, in_flight)
        if pace.in_flight and not in_flight:
            wanted = 0
        return await self.memory.claim(share, -(-wanted // self.processes), earliest)

"""Decides in this process while Redis is away, from the last state that it saw there."""

from dataclasses import replace

from policies.model import Charge, Claim, Pace, Plan, Rule, Verdict
from policies.stores import Clock
from policies.stores.memory import MemoryStore

# The last state of between half and all of this many buckets is kept.
MAX_SEEN = 200_000
_MAX_PLANS = 4096

Sighting = tuple[int, int, int, int]  # units used, wait, reset, and when


class StandIn:
    def __init__(self, clock: Clock, processes: int, place: int) -> None:
        self.memory = MemoryStore(clock)
        self.processes = processes
        self.place = place
        self._seen: dict[str, Sighting] = {}
        self._seen_earlier: dict[str, Sighting] = {}
        self._shares: dict[tuple[Plan, int, int], Plan] = {}

    def observe(self, verdict: Verdict, keys: list[str]) -> None:
        """Note what Redis answered."""
        seen, figures, now = self._seen, verdict.figures, self.memory.clock()
        at = 0
        for key, capacity in zip(keys, verdict.plan.capacities):  # noqa: B905 - strict is slow
            seen[key] = capacity - figures[at + 1], figures[at], figures[at + 2], now
            at += 3
        if len(seen) > MAX_SEEN // 2:
            self._seen, self._seen_earlier = {}, seen
        # Only this process's own slots can be followed without Redis.
        for index in verdict.plan.slots:
            rule, cost = verdict.plan.charges[index]
            if cost and verdict.charged(index):
                self.memory.correct(rule, verdict.subjects[index], 1, now)

    def forget(self, key: str) -> Sighting | None:
        earlier = self._seen_earlier.pop(key, None)
        return self._seen.pop(key, earlier)

    def decide(self, plan: Plan, subjects: tuple[str, ...], keys: list[str]) -> Verdict:
        share = self._share_of(plan)
        for charge, subject, key in zip(share.charges, subjects, keys, strict=True):
            if (sighting := self.forget(key)) and charge.rule.algorithm != "slots":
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

    def correct(self, rule: Rule, subject: str, key: str, units: int, charged_at: int) -> None:
        if sighting := self.forget(key):
            self._seen[key] = max(0, sighting[0] + units), 0, 0, sighting[3]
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

"""Adds each finished request to its client's breakdowns and subjects. It calls no store."""

import asyncio
from pathlib import Path

from gateway.config.schema import Settings
from gateway.limiter.decision import Outcome
from gateway.limiter.limiter import LimiterState
from gateway.limiter.settlement import final_cost
from policies.breakdown.tally import Tally, open_breakdowns
from policies.periods import QUARTER_HOUR
from policies.stores.memory import MemoryStore


class ClientRecords:
    def __init__(self, state: LimiterState, file: Path, sweeps: bool) -> None:
        """One process of each gateway `sweeps`."""
        self._tally = Tally(state.store, open_breakdowns(state.store, file), sweeps)
        self._subjects = state.subjects
        self._alone = isinstance(state.store, MemoryStore)
        self._indexes = False

    def configure(self, settings: Settings) -> bool:
        """Returns whether it needs to hear of requests."""
        limits = settings.limits.values()
        if any(limit.billable for limit in limits):  # an earlier file may have left some to sweep
            self._tally.start()
        # `forget` can search this process's own memory, but any client may ask for `usage_path`.
        wanted = bool(settings.server.usage_path) or not self._alone
        self._indexes = wanted and any(limit.is_indexed for limit in limits)
        if self._indexes:
            self._subjects.start()
        return self._indexes or any(limit.breakdown for limit in limits)

    async def close(self) -> None:
        await asyncio.gather(self._tally.close(), self._subjects.close())

    def record(self, outcome: Outcome) -> None:
        decision = outcome.decision
        verdict, limits = decision.verdict, decision.limits
        if not (verdict.subjects and (verdict.allowed or limits.counts_statuses)):
            return
        if self._indexes and decision.caller.client:
            for place in limits.indexed:
                self._subjects.note(limits.met[place].rule, verdict.subjects[place])
        if decision.parts:
            for place, names, values in decision.parts:
                if units := final_cost(outcome, place):
                    self._add(outcome, place, names, values, units)

    def _add(
        self,
        outcome: Outcome,
        place: int,
        names: tuple[str, ...],
        values: tuple[str, ...],
        units: int,
    ) -> None:
        verdict, tally = outcome.decision.verdict, self._tally
        charge, subject, at = verdict.plan.charges[place], verdict.subjects[place], verdict.at
        rule, charged = charge.rule, verdict.plan.lasting_cost(place)
        reset = verdict.reset(place) if verdict.numbers else 0
        end = at + reset if reset else rule.window_end(at)
        if units > charged and (now := tally.clock()) >= end:
            # As in the ledger, what is added later counts in the period that is open by then.
            later = rule, subject, -rule.window_end(now), now // QUARTER_HOUR, names, values
            tally.add(later, units - charged, at)
            units = charged
        if not (reset and (verdict.shared or self._alone)):
            end = -end  # which tells the tally that it is a guess
        if units:
            tally.add((rule, subject, end, at // QUARTER_HOUR, names, values), units, at)

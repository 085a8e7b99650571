"""A memory store's leased charges. Its quota file has their sums, in case the process is killed."""

from policies.model import Verdict
from policies.stores.journal import Journal, Period


class OpenLeases:
    def __init__(self) -> None:
        self._open: dict[str, Verdict] = {}  # by the lease's id
        self._sums: dict[Period, tuple[int, int]] = {}  # the whole charges, and the leased parts

    def begin(self, verdict: Verdict, journal: Journal | None) -> None:
        if verdict.allowed and (lease := verdict.plan.lease):
            self._open[lease.id] = verdict
            self._count(verdict, 1, journal)

    def end(self, id: str, journal: Journal | None) -> Verdict | None:
        """Returns the verdict that began it, if it was open."""
        if verdict := self._open.pop(id, None):
            self._count(verdict, -1, journal)
        return verdict

    def _count(self, verdict: Verdict, sign: int, journal: Journal | None) -> None:
        for index, units in verdict.leased():
            rule, cost = verdict.plan.charges[index]
            if rule.calendar:
                period = verdict.at + verdict.reset(index), rule.family, verdict.subjects[index]
                whole, leased = self._sums.pop(period, (0, 0))
                sums = whole + sign * cost, leased + sign * units
                if sums[0]:
                    self._sums[period] = sums
                if journal is not None:
                    journal.reserved[period] = sums

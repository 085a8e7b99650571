"""Waiting subjects take turns. No operation goes through all who wait."""

from collections import OrderedDict
from itertools import takewhile

from policies.waiting.waiter import Waiter

# Subjects by some number, each set in the order in which they came to have that number.
_Index = dict[int, OrderedDict[str, None]]


class _Lane:
    """One subject's waiters, oldest first."""

    def __init__(self, load: int) -> None:
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.units = 0
        self.load = load

    def add(self, waiter: Waiter) -> None:
        """Ahead of any that came while the store was being asked about it."""
        waiters, later = self.waiters, []
        is_oldest = bool(waiters) and next(iter(waiters)).arrived > waiter.arrived
        if waiters and not is_oldest:
            later = list(takewhile(lambda each: each.arrived > waiter.arrived, reversed(waiters)))
        waiters[waiter] = None
        waiters.move_to_end(waiter, last=not is_oldest)
        for each in reversed(later):
            waiters.move_to_end(each)
        self.units += waiter.cost


def _add(index: _Index, number: int, subject: str) -> None:
    if number not in index:
        index[number] = OrderedDict()
    index[number][subject] = None


def _remove(index: _Index, number: int, subject: str) -> None:
    del index[number][subject]
    if not index[number]:
        del index[number]


class FairQueue:
    """A subject's load is how many requests it has open."""

    def __init__(self) -> None:
        self.size = self.units = 0
        self._lanes: dict[str, _Lane] = {}
        self._turns: OrderedDict[str, None] = OrderedDict()
        self._by_length: _Index = {}
        self._by_load: _Index = {}
        # It goes to the back only at the next turn, behind any who have come since.
        self._served = ""

    def add(self, subject: str, waiter: Waiter, load: int = 0) -> None:
        if lane := self._lanes.get(subject):
            _remove(self._by_length, len(lane.waiters), subject)
        else:
            lane = self._lanes[subject] = _Lane(load)
            self._turns[subject] = None
            _add(self._by_load, load, subject)
        lane.add(waiter)
        _add(self._by_length, len(lane.waiters), subject)
        self.size += 1
        self.units += waiter.cost

    def remove(self, subject: str, waiter: Waiter) -> None:
        lane = self._lanes[subject]
        _remove(self._by_length, len(lane.waiters), subject)
        del lane.waiters[waiter]
        lane.units -= waiter.cost
        if lane.waiters:
            _add(self._by_length, len(lane.waiters), subject)
        else:
            del self._lanes[subject], self._turns[subject]
            _remove(self._by_load, lane.load, subject)
        self.size -= 1
        self.units -= waiter.cost

    def set_load(self, subject: str, load: int) -> None:
        if lane := self._lanes.get(subject):
            _remove(self._by_load, lane.load, subject)
            _add(self._by_load, load, subject)
            lane.load = load

    def next_subject(self, by_load: bool) -> str:
        for subject in self._by_load[min(self._by_load)] if by_load else self._turns:
            if subject != self._served:
                return subject
        return self._served

    def note_turn(self, subject: str) -> None:
        if self._served in self._turns:
            self._turns.move_to_end(self._served)
        self._served = subject

    def give_next_turn(self, subject: str) -> None:
        self._served = ""
        self._turns.move_to_end(subject, last=False)
        self._by_load[self._lanes[subject].load].move_to_end(subject, last=False)

    def longest(self) -> str:
        """The subject with most waiting; of equals, the last to have that many."""
        return next(reversed(self._by_length[max(self._by_length)]))

    def least_deserving(self) -> str:
        """The subject with most waiting; where each has one, the last with the highest load."""
        if len(self._lanes) < self.size:
            return self.longest()
        return next(reversed(self._by_load[max(self._by_load)]))

    def oldest(self, subject: str) -> Waiter:
        return next(iter(self._lanes[subject].waiters))

    def newest(self, subject: str) -> Waiter:
        return next(reversed(self._lanes[subject].waiters))

    def units_ahead(self, subject: str) -> int:
        """About how many would leave before a new waiter of this subject."""
        lane = self._lanes.get(subject)
        own, own_units = (len(lane.waiters), lane.units) if lane else (0, 0)
        if own == self.size:
            return own_units
        rounds = self._by_length.items()
        others = sum([min(length, own + 1) * len(subjects) for length, subjects in rounds]) - own
        return own_units + others * (self.units - own_units) // (self.size - own)

"""Who is next: the best rank, and within it subjects in turn, with all newcomers as one subject.
Among newcomers, visitors go first, by the age of their cookies.

A subject can be demoted: its waiters then leave after all who are waiting at the next departure,
whatever their rank. Demotion does not change who is shed.
"""

import zlib

from policies.waiting.fair_queue import FairQueue
from policies.waiting.waiter import Waiter

NEWCOMERS = " "  # no subject holds a space
# However many subjects wait beside them, newcomers get one turn in this many.
_NEWCOMERS_SHARE = 10
# Far more subjects than have a request open at one moment. Past this, no more are demoted.
MAX_DEMOTED = 10_000

_Group = tuple[bool, int]  # whether it is demoted, and the rank: in the order of service


def fingerprint(subject: str) -> int:
    """Stands for a subject in the store, whose replies hold only numbers."""
    return zlib.crc32(subject.encode())


def _lane(waiter: Waiter) -> str:
    return NEWCOMERS if waiter.newcomer else waiter.subject


class _Rank:
    def __init__(self) -> None:
        self.all = FairQueue()
        # Newcomers take turns among themselves too. A visitor's load is the time of its cookie.
        self._visitors = FairQueue()
        self._strangers = FairQueue()
        self._passed_over = 0  # turns for which they have waited

    def _among(self, newcomer: Waiter) -> FairQueue:
        return self._strangers if newcomer.cookie_issued is None else self._visitors

    def _has_newcomers(self) -> bool:
        return self._visitors.size + self._strangers.size > 0

    def add(self, waiter: Waiter, load: int) -> None:
        self.all.add(_lane(waiter), waiter, load)
        if waiter.newcomer:
            self._among(waiter).add(waiter.subject, waiter, waiter.cookie_issued or 0)

    def remove(self, waiter: Waiter) -> None:
        self.all.remove(_lane(waiter), waiter)
        if waiter.newcomer:
            self._among(waiter).remove(waiter.subject, waiter)

    def owes_newcomers(self) -> bool:
        return self._has_newcomers() and self._passed_over >= _NEWCOMERS_SHARE - 1

    def first(self, by_load: bool) -> Waiter:
        subject = NEWCOMERS if self.owes_newcomers() else self.all.next_subject(by_load)
        if subject == NEWCOMERS:
            newcomers = self._visitors if self._visitors.size else self._strangers
            return newcomers.oldest(newcomers.next_subject(newcomers is self._visitors))
        return self.all.oldest(subject)

    def note_turn(self, waiter: Waiter) -> None:
        if waiter.newcomer:
            self._passed_over = 0
            self._among(waiter).note_turn(waiter.subject)
            self.all.note_turn(NEWCOMERS)
        elif self._has_newcomers():
            self._passed_over += 1
        self.all.note_turn(waiter.subject)

    def give_next_turn(self, waiter: Waiter) -> None:
        self.all.give_next_turn(_lane(waiter))
        if waiter.newcomer:
            self._among(waiter).give_next_turn(waiter.subject)
            self._passed_over = _NEWCOMERS_SHARE

    def excess(self) -> Waiter:
        subject = self.all.longest()
        if subject == NEWCOMERS:
            newcomers = self._strangers if self._strangers.size else self._visitors
            return newcomers.newest(newcomers.least_deserving())
        return self.all.newest(subject)


class Line:
    def __init__(self) -> None:
        self.open: dict[str, int] = {}  # each subject's requests that hold a slot
        self.by_load = False  # whether the next turn goes to the subject with fewest open
        self._groups: dict[_Group, _Rank] = {}
        self._places: dict[Waiter, _Group] = {}  # oldest first
        self._demoted: set[int] = set()
        # The waiters that must leave before the demoted subjects; None until the next departure.
        self._ahead: set[Waiter] | None = None

    def __len__(self) -> int:
        return len(self._places)

    def add(self, waiter: Waiter) -> None:
        self._places[waiter] = group = self._group_for(waiter)
        if group not in self._groups:
            self._groups[group] = _Rank()
        self._groups[group].add(waiter, self.open.get(_lane(waiter), 0))

    def discard(self, waiter: Waiter) -> bool:
        """Returns whether it had a place."""
        if not (group := self._places.pop(waiter, None)):
            return False
        self._groups[group].remove(waiter)
        if self._ahead:
            self._ahead.discard(waiter)
        return True

    def promote(self, waiter: Waiter) -> None:
        group = self._places.get(waiter)
        if group:
            self._groups[group].remove(waiter)
        waiter.newcomer = False
        if group:
            self._groups[group].add(waiter, self.open.get(waiter.subject, 0))

    def count_open(self, waiter: Waiter, change: int) -> None:
        """A newcomer's request counts for the newcomers, and for its own subject."""
        if waiter.newcomer:
            self._count_open(NEWCOMERS, change)
        self._count_open(waiter.subject, change)

    def _count_open(self, subject: str, change: int) -> None:
        if load := self.open.pop(subject, 0) + change:
            self.open[subject] = load
        if self._places:
            for rank in self._groups.values():
                rank.all.set_load(subject, load)

    def next_group(self) -> _Group:
        return min([group for group, rank in self._groups.items() if rank.all.size])

    def size_of(self, group: _Group) -> int:
        return self._groups[group].all.size

    def first(self) -> Waiter:
        return self._groups[self.next_group()].first(self.by_load)

    def load_of_first(self) -> int:
        """By which it compares with the first of another process's line."""
        rank = self._groups[self.next_group()]
        if not self.by_load or rank.owes_newcomers():
            return 0
        return self.open.get(_lane(rank.first(True)), 0)

    def pop(self) -> Waiter:
        if self._demoted:
            self._end_demotion_if_served()
        rank = self._groups[self.next_group()]
        waiter = rank.first(self.by_load)
        rank.note_turn(waiter)
        self.discard(waiter)
        return waiter

    def put_back(self, waiter: Waiter) -> None:
        """It could not use its turn, and keeps it."""
        self.add(waiter)
        self._groups[self._places[waiter]].give_next_turn(waiter)

    def excess(self) -> Waiter:
        """In the lowest rank, the newest waiter of the subject with most."""
        occupied = [group for group, rank in self._groups.items() if rank.all.size]
        return self._groups[max(occupied, key=lambda group: (group[1], group[0]))].excess()

    def units_ahead(self, waiter: Waiter) -> int:
        """About how many would leave before it, were it added."""
        own, units = self._group_for(waiter), 0
        for group, rank in self._groups.items():
            if group <= own:
                units += rank.all.units_ahead(_lane(waiter)) if group == own else rank.all.units
        return units

    def demote(self, subject_fingerprint: int) -> None:
        self._ahead = None
        if subject_fingerprint not in self._demoted and len(self._demoted) < MAX_DEMOTED:
            self._demoted.add(subject_fingerprint)
            self._regroup()

    def _end_demotion_if_served(self) -> None:
        if self._ahead is None:
            self._ahead = {each for each, (demoted, _) in self._places.items() if not demoted}
        if not self._ahead:
            self._demoted.clear()
            self._regroup()

    def _group_for(self, waiter: Waiter) -> _Group:
        return bool(self._demoted) and fingerprint(waiter.subject) in self._demoted, waiter.rank

    def _regroup(self) -> None:
        for waiter, group in list(self._places.items()):
            if group != self._group_for(waiter):
                self.discard(waiter)
                self.add(waiter)

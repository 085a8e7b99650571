"""What has happened to a memory store's quotas since they were last saved."""

from collections import Counter
from dataclasses import dataclass, field, fields

Period = tuple[int, str, str]  # its end, the family and the subject


@dataclass(slots=True)
class Journal:
    counts: dict[Period, tuple[int, int, str]] = field(default_factory=dict)  # time, used, terms
    extras: Counter[Period] = field(default_factory=Counter)  # to be added
    amended: Counter[Period] = field(default_factory=Counter)  # of those, what counts as used
    late: Counter[Period] = field(default_factory=Counter)  # to be added
    restored: dict[tuple[int, str, str, str], int] = field(default_factory=dict)  # with the origin
    accounts: dict[str, tuple[str, int]] = field(default_factory=dict)  # with when each lapses
    merged: set[Period] = field(default_factory=set)  # those whose counts a merge has set
    new_rows: dict[Period, str] = field(default_factory=dict)  # with terms, for any that is missing
    reserved: dict[Period, tuple[int, int]] = field(default_factory=dict)  # see open_leases.py

    def __bool__(self) -> bool:
        return any(getattr(self, part.name) for part in fields(self))

    def clear(self) -> None:
        for part in fields(self):
            getattr(self, part.name).clear()

    def extend(self, later: "Journal") -> None:
        for part in fields(self):
            getattr(self, part.name).update(getattr(later, part.name))

"""What has happened to a memory store's quotas since they were last saved."""

from collections import Counter
from dataclasses import dataclass, field

Period = tuple[int, str, str]  # its end, the family and the subject


@dataclass(slots=True)
class Journal:
    counts: dict[Period, tuple[int, int, str]] = field(default_factory=dict)  # time, used, terms
    extras: Counter[Period] = field(default_factory=Counter)  # to be added
    restored: dict[tuple[int, str, str, str], int] = field(default_factory=dict)  # with the origin
    tiers: dict[str, str] = field(default_factory=dict)
    merged: set[Period] = field(default_factory=set)  # those whose counts a merge has set

    def __bool__(self) -> bool:
        return bool(self.counts or self.extras or self.restored or self.tiers)

    def clear(self) -> None:
        for part in self.counts, self.extras, self.restored, self.tiers, self.merged:
            part.clear()

    def extend(self, later: "Journal") -> None:
        self.counts |= later.counts
        self.extras.update(later.extras)
        self.restored |= later.restored
        self.tiers |= later.tiers
        self.merged |= later.merged

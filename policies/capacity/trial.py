"""What the controller tells every process: the limits to apply, and when."""

import math
from typing import NamedTuple


class Trial(NamedTuple):
    """A spell at a low limit, then one at a high limit. Times are in seconds.

    Before and after these spells the limit is `resting`. Where a limit is 0, requests take no
    slots, and each process only keeps its own under `ceiling`.
    """

    number: int = 0
    ceiling: int = 4
    resting: int = 0
    low: int = 0
    high: int = 0
    start: float = 0.0
    spell: float = 0.0  # how long each of the two lasts
    latency: float = 0.0  # what is expected of one request
    unloaded: float = 0.0  # the typical latency when the upstream last had room, if known

    @property
    def tentative(self) -> bool:
        """The upstream may well have room, so a process gives way sooner than refuse a request."""
        return not self.resting

    @property
    def middle(self) -> float:
        return self.start + self.spell

    @property
    def end(self) -> float:
        return self.start + 2 * self.spell

    def is_like(self, other: "Trial") -> bool:
        """Its start may differ, since each process reckons that on its own clock."""
        return self._replace(start=other.start) == other

    def limit_at(self, now: float) -> int:
        if not self.start <= now < self.end:
            return self.resting
        return self.low if now < self.middle else self.high

    def next_change(self, now: float) -> float:
        return next((at for at in (self.start, self.middle, self.end) if at > now), math.inf)

    def measures_low(self, sent_at: float) -> bool:
        """Leaves out requests that would still be open in the high spell.

        Requests from before a tentative trial hold no slots, so it also waits for them to end.
        """
        first = self.start + self.latency * self.tentative
        return first <= sent_at < self.middle - 0.7 * self.latency

    def measures_high(self, sent_at: float) -> bool:
        """Leaves out the first requests, which found the upstream as the low spell left it."""
        return self.middle + self.latency / 4 <= sent_at < self.end

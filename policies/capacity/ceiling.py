"""Keeps a ceiling ahead of demand while the upstream shows no overload.

A surge is let through in steps, as in TCP's slow start. Sent all at once, it could leave a long
backlog at the upstream, or crowd it so that no answer came back to learn from.
"""

import math

from policies.capacity.onset import NEGLIGIBLE, Backlog
from policies.capacity.samples import Samples
from policies.capacity.trial import Trial

_STEP = 3
_FEWEST_SAMPLES = 3
_EVEN = 0.45  # a standard deviation of log latency. With more, slow answers prove nothing so soon
_SLOW_IN_A_ROW = 8
# In seconds:
_HOLDS = 0.25  # unless the answers allow a step sooner
_NONE_QUICK = 0.15
_TOO_SLOW = 0.5  # answers that take longer are not worth holding a surge for


class Ceiling:
    def __init__(self, now: float, limit: int) -> None:
        self._rest(now, limit)

    def _step(self, now: float, limit: int) -> None:
        self.limit, self._step_began, self._answers = limit, now, Samples()

    def _rest(self, now: float, limit: int) -> None:
        self._step(now, limit)
        self._first = Samples()  # the surge's first answers, which stand for an unloaded upstream
        self._capacity = 0.0  # the most that it has been seen to work on
        self._slow, self._quick_at = 0.0, now  # answers since the last quick one, and its time
        self._unproven = False  # whether a step was taken only because time had passed

    def advance(
        self, now: float, recent: Samples, open_now: float, demand: float, usual: float
    ) -> Backlog | None:
        """Returns the capacity if a surge brought slower answers. `usual` is a latency, or 0."""
        first, answers, length = self._first, self._answers, now - self._step_began
        if usual > _TOO_SLOW or (demand <= self.limit and length >= 2 * first.mean):
            busy = max(demand, self.limit) > Trial().ceiling
            self._rest(now, max(self.limit, round(2 * demand)) if busy else self.limit)
            return None
        answers.merge(recent)
        if first.timed < _FEWEST_SAMPLES and not self._unproven:
            first.merge(recent)
        comparable = first.timed >= _FEWEST_SAMPLES and _is_even(first)
        latency = max((first if comparable else answers).mean, NEGLIGIBLE)
        working = answers.ended * latency / max(length, NEGLIGIBLE)  # by Little's law
        self._capacity = max(self._capacity, min(working, open_now))
        self._slow += recent.timed
        if recent.fastest < 1.5 * latency or not _is_even(recent):
            self._slow, self._quick_at = 0, now
        if demand <= self.limit:
            return None

        held = length >= max(_HOLDS, 2 * latency if comparable else 0)
        # Slots that fill with a few slow requests also go quiet, but after quick answers.
        quiet = answers.ended <= open_now / 3 and answers.typical > 1.3 * latency
        slower = self._slow >= _SLOW_IN_A_ROW or (held and quiet and self._capacity > 2)
        if comparable and slower and now - self._quick_at > _NONE_QUICK:
            return Backlog(self._capacity, first)
        if answers.timed >= _FEWEST_SAMPLES and working > open_now / 2:
            self._step(now, _STEP * self.limit)
        elif held:  # the second time, it lets everything through
            self._step(now, max(_STEP * self.limit, round(2 * demand) if self._unproven else 0))
            self._unproven = True
        return None


def _is_even(samples: Samples) -> bool:
    return samples.error * math.sqrt(samples.timed) < _EVEN

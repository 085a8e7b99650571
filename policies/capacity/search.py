"""Reads a trial's samples, and moves the limits for the next.

If latency rose in proportion to the limit, the extra requests only waited at the upstream, and the
limits fall. If not, they rise. They settle where the low limit just fills the upstream. A
remembered latency sizes a step or puts it off, but it is a trial that gives the direction, so an
upstream that slows down for its own reasons is not starved.
"""

import math

from policies.capacity.onset import NEGLIGIBLE
from policies.capacity.samples import Samples, more_errors, slowdown

MAX_LIMIT = 100_000
SPREAD = 1.5  # the high limit over the low one
# The slope is the rise in log latency over the rise in log limit: 0 with room, and 1 when full.
_FULL = 0.7
# Slow requests last from one spell into the next, which flattens the slope. So less of it is enough
# where even the low limit is slower than unloaded.
_FULL_IF_SLOWER = 0.45
_EMPTY = 0.3
_STEP = 1.2
_PRECISE_LATENCY = 0.1  # a standard error, of its log
_FAILING = 0.05  # of the answers
# While latency stays as it was, a lower limit is tried only after this many trials. The number
# doubles each time that the lower limit finds the same capacity again.
_PATIENCE, _MOST_PATIENCE = 2, 32


class Comparison:
    def __init__(
        self, low: Samples, high: Samples, ratio: float, working: float, unloaded: Samples | None
    ) -> None:
        """`ratio` is that of the limits, and `working` how many were open under the high one."""
        self.low, self.high, self.working = low, high, working
        rise, error = slowdown(low, high)
        error = max(error, 0.7 / max(min(low.timed, high.timed), 1))  # a few may all be alike
        self.slope, self.error = rise / math.log(ratio), error / math.log(ratio)
        rise, error = slowdown(unloaded or Samples(), low)
        self._full = _FULL_IF_SLOWER if rise - 2 * error > 0.1 else _FULL

    @property
    def is_full(self) -> bool:
        return self.slope >= self._full and self.low.mean > NEGLIGIBLE

    @property
    def errors_may_rise(self) -> bool:
        return self.high.errors()[0] > self.low.errors()[0] + 2 * _FAILING

    @property
    def is_noisy(self) -> bool:
        # Room takes more proof, since a slow spell that passed for it would be remembered.
        unclear = -2.5 * self.error < self.slope - self._full < 1.2 * self.error
        return (unclear and self.error > 0.08) or self.errors_may_rise


class Search:
    def __init__(self, level: float, unloaded: Samples | None = None) -> None:
        self.unloaded = unloaded  # from the last time that the upstream had room
        self._measured = False  # by a trial. The first answers of all are mostly the quick ones
        self.fails_when_full = False
        self.settled = False  # whether the last trial found the capacity near the limits
        self._level = level  # the low limit, before rounding
        self._streak = 0  # steps in one direction: up if positive
        self._waited, self._patience = 0, _PATIENCE

    @property
    def low(self) -> int:
        return round(min(max(self._level, 1), MAX_LIMIT / SPREAD))

    @property
    def high(self) -> int:
        return max(self.low + 1, round(self.low * SPREAD))

    def has_room(self, found: Comparison) -> bool:
        """Where the slope is unclear: whether the high limit was little slower than unloaded.

        Too low a limit wastes the upstream, and has few samples, so deep doubt counts as room.
        """
        rise, error = slowdown(self.unloaded or Samples(), found.high)
        doubtful = 0.5 < found.error < math.inf and found.high.timed >= 15
        no_slower = rise + error < 0.2 or (
            doubtful and (rise < (0.3 if self._measured else 0.9) or self.low < 4)
        )
        return found.is_noisy and no_slower and not found.errors_may_rise

    def follow_errors(self, found: Comparison) -> bool:
        """Returns whether errors decided this step.

        An upstream that refuses what it has no room for keeps open just what it can work on.
        """
        failing, before = found.low.errors()[0] > _FAILING, self._level
        if more_errors(found.low, found.high):
            self.fails_when_full = True
            if failing:
                self._level = max(1, self._level / _STEP)
            else:
                self._level = max(self._level, (self._level + found.working) / 2)
        elif failing and self.fails_when_full and found.working < self.high - 1:
            self._level = min(self._level, found.working) / _STEP
        else:
            return False
        # It tries again soon if the limit may now be too low.
        self._streak, self.settled = 0, not failing and self._level < 1.05 * before
        return True

    def follow_latency(self, found: Comparison) -> None:
        if found.error == math.inf:
            if found.high.errors()[0] > 0.5:  # it is too crowded to answer in time
                self._level /= 2
        elif not found.is_full or self.has_room(found):
            self._rise(found)
        else:
            self._fall(found.low)

    def _rise(self, found: Comparison) -> None:
        slope, precise = found.slope if 0 < found.slope < _FULL else 0, found.error < 0.25
        if precise or not (self.unloaded and self._measured):
            self.unloaded, self._measured = found.low, True
        elif self.unloaded.timed < 30 or slowdown(self.unloaded, found.low)[0] < 0.1:
            self.unloaded.merge(found.low)
        same_again = self._streak == -1 and self._waited >= self._patience
        self._patience = min(2 * self._patience, _MOST_PATIENCE) if same_again else _PATIENCE
        self._waited, self.settled = 0, slope > _EMPTY
        self._streak = 0 if self.settled else max(self._streak, 0) + 1
        self.fails_when_full &= self._streak < 2
        # Latency is flat up to the capacity and rises in proportion beyond, so the slope places it.
        factor = 2 if self._streak > 1 and precise else (self.high / self.low) ** (1 - slope)
        self._level = self.low * factor if precise else max(self.low + 1, self.low * _STEP)

    def _fall(self, low: Samples) -> None:
        self.fails_when_full = False
        falls = max(-self._streak, 0)
        step = _STEP * (1.3**falls if low.error < 0.05 else 1)
        rise, error = slowdown(self.unloaded or Samples(), low)
        if self.unloaded and error < math.inf:
            if -0.15 - error < rise < 0.1 + error and self._waited < self._patience * (
                4 if error > 1.5 * _PRECISE_LATENCY else 1
            ):
                self._waited += 1
                self._streak, self.settled = 0, True
                return
            excess = min(math.exp(rise), low.mean / self.unloaded.mean)
            if excess > 1.1:
                step = max(
                    excess / math.exp(2 * error) if error > 1.5 * _PRECISE_LATENCY else excess,
                    _STEP,
                )
        self._streak, self.settled = -falls - 1, False
        self._level = min(self._level / min(step, 4 if falls else 2), self.low - 1)

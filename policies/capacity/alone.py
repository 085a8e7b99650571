"""Steers the limit while Redis is down, and the fleet's processes cannot hear each other.

One that ran trials alone would see little effect from its own change, and raise its limit for
ever. But all see the same latency, so each keeps that near what the fleet's last trials found.
"""

import math

from policies.capacity.samples import Samples, slowdown
from policies.capacity.trial import Trial

_TARGET = 1.4  # times the unloaded latency, as under a trial's high limit
_TOLERANCE = 0.12  # of the log latency
_PLAINLY_SLOWER = 2  # times the target
_FEWEST_SAMPLES = 8
_CUTS_IN_VAIN = 3  # a cut shows little until the other processes have made theirs


class Steering:
    def __init__(self, now: float, trial: Trial, processes: int) -> None:
        self.limit = float(trial.resting)
        self.unloaded = trial.unloaded
        self._processes = processes
        self._samples = Samples()
        self._changed_at = now
        self._before_cuts: tuple[float, Samples] | None = None  # the limit, and its answers
        self._cuts = 0  # since then

    def advance(self, now: float, recent: Samples, open_now: int, reached: bool) -> None:
        if open_now > self.limit + self._processes:  # an earlier backlog is still draining
            self._changed_at = now
        if now - self._changed_at > recent.mean:
            self._samples.merge(recent)
        samples = self._samples
        if samples.timed < _FEWEST_SAMPLES or now - self._changed_at < 3 * samples.mean + 0.3:
            return
        self.unloaded = self.unloaded or samples.typical / _TARGET
        excess = math.log(samples.typical / (_TARGET * self.unloaded))
        doubt = _TOLERANCE + 2 * samples.error
        if excess > doubt:
            self._cut(samples, math.exp(excess))
        elif excess < -doubt and reached:
            self.limit *= min(math.exp(-excess), _TARGET)
            self._before_cuts = None
        elif samples.error > _TOLERANCE / 2:
            return
        else:
            self._before_cuts = None
        self._samples, self._changed_at = Samples(), now

    def _cut(self, samples: Samples, factor: float) -> None:
        """Cuts that leave latency as it was show an upstream that is slower for its own reasons."""
        limit, before = self._before_cuts or (self.limit, Samples())
        rise, error = slowdown(before, samples)
        most_gained = 2 * error - rise  # had load been the cause, it would be the log of the cut
        self._cuts += 1
        if not before.timed or abs(rise) > _TOLERANCE + 2 * error:
            self._before_cuts, self._cuts = (self.limit, samples), 0
        elif self._cuts >= _CUTS_IN_VAIN and most_gained < math.log(limit / self.limit / 1.3) / 2:
            # A small excess may be only another process's higher target. It is matched, not
            # passed, or the processes would outbid each other for ever.
            self.unloaded = samples.typical / (1 if factor > _PLAINLY_SLOWER else _TARGET)
            self.limit, self._before_cuts = limit, None
            return
        self.limit = max(self.limit / min(factor, 2), self._processes)

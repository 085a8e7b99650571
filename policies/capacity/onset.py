"""Watches an upstream that has no limit yet for the first signs of overload."""

import math
from collections import deque
from itertools import combinations
from typing import NamedTuple

from policies.capacity.samples import Samples, more_errors, slowdown

# Latency below this is mostly the gateway's and the network's, and is never taken as overload.
NEGLIGIBLE = 0.01
_FEWEST_SAMPLES = 3
_ENOUGH_SAMPLES = 12
_QUIET = 1.0  # seconds since latency last rose, before a trial
_RISE = 1.25  # from one window to a later one
_RISES = 3  # an upstream that slows down once, for its own reasons, can show two
_WINDOWS_KEPT = 12
_SUSPECT = 1.5  # times the usual latency
_USUAL_SAMPLES = 200
_PRECISE = 0.15  # a standard error, of the log latency


class Window(NamedTuple):
    end: float
    samples: Samples
    rate: float  # successes a second
    open: int


class Backlog(NamedTuple):
    capacity: float  # a first guess
    unloaded: Samples


class Onset:
    def __init__(self, now: float) -> None:
        self.latest = Window(now, Samples(), 0, 0)
        self.usual: Samples | None = None  # as of the last trial that found room, or better
        self.unloaded = Samples()  # the first window, or from when it last plainly had room
        self._filling = Samples()
        self._longer = Samples()  # several windows, for changes that one is too noisy to show
        self._windows: deque[Window] = deque(maxlen=_WINDOWS_KEPT)
        self._rises = 0  # of the latest windows, how many in a row were slower than the last
        self._open: deque[int] = deque(maxlen=100)  # at each step of this window
        self.usually_open = 0.0  # in the latest window
        self._rose_at = now
        self._suspect = False

    def add(self, samples: Samples) -> None:
        self._filling.merge(samples)

    def advance(self, now: float, open_requests: int) -> Backlog | None:
        """Ends the window once it shows that latency has risen, or has had time to."""
        samples, length = self._filling, now - self.latest.end
        self._open.append(open_requests)
        if self._has_stalled(length, open_requests):
            return self._backlog(list(self._windows)[-1 - self._rises :])
        if samples.timed < _FEWEST_SAMPLES or length <= samples.mean / 4:
            return None
        risen = bool(self._windows) and _is_slower(self.latest.samples, samples)
        enough = samples.timed >= _ENOUGH_SAMPLES and length > 1.5 * samples.mean
        if not (
            risen or enough or (not self._windows and samples.error < 0.02 * samples.timed + 0.14)
        ):
            return None
        answers = sum(count for count, _ in samples.answers.values())
        rate = samples.ended * samples.timed / answers / length
        self.latest, self._filling = Window(now, samples, rate, open_requests), Samples()
        self.usually_open = sum(self._open) / len(self._open)
        self._open.clear()
        if not self.unloaded.timed:
            self.unloaded = samples
        if risen or not self._windows:
            self._rose_at = now
        self._rises = min(self._rises + 1, 2 * _RISES) if risen else 0
        self._windows.append(self.latest)
        self._compare_with_usual(samples)
        windows = list(self._windows)
        since = _piling_up(windows) or _ever_slower(windows[-1 - self._rises :])
        # A busy upstream has short backlogs by chance, which clear by themselves.
        if since and open_requests > 3 * rate * (self.usual or since[0].samples).lasting:
            return self._backlog(since)
        return None

    def _has_stalled(self, length: float, open_requests: int) -> bool:
        """Answers had begun to slow, and have now all but stopped, while requests pile up."""
        last = self.latest
        return (
            self._rises > 0
            and length > max(0.5, 3 * last.samples.mean)
            and self._filling.ended < last.rate * length / 8 - 1
            and open_requests > 3 * last.open + 10
        )

    def _backlog(self, since: list[Window]) -> Backlog:
        self._windows.clear()
        self._rises = 0
        first = since[0].samples
        known = self.unloaded.timed > first.timed or _is_slower(self.unloaded, first)
        unloaded = self.unloaded if known else first
        rate = max(window.rate for window in since[1:])
        capacity = rate * max(unloaded.mean, NEGLIGIBLE)
        if unloaded.error > _PRECISE:  # the slow ones among so few may not have ended yet
            capacity = max(capacity * 1.3, min(since[0].open, 4))
        return Backlog(capacity, unloaded)

    def has_shrunk(self, unloaded: Samples, since: float) -> Backlog | None:
        """Under a limit: whether answers have lately been far slower than it should make them."""
        windows = [window for window in self._windows if window.end - window.samples.mean > since]
        for window in windows[-2:]:
            samples = window.samples
            if samples.mean < 3 * unloaded.mean or samples.fastest < 2 * unloaded.typical:
                return None
        # Among mixed requests, a run of slow answers comes by chance.
        if len(windows) < 2 or unloaded.error > _PRECISE:
            return None
        return Backlog(windows[-1].rate * max(unloaded.mean, NEGLIGIBLE), unloaded)

    def accept(self, usual: Samples, has_room: bool) -> None:
        if has_room:
            self.unloaded = usual
        self.usual, self._longer, self._suspect = usual, Samples(), False

    def _compare_with_usual(self, samples: Samples) -> None:
        longer, usual = self._longer, self.usual
        longer.merge(samples)
        if usual is None:
            self._suspect = samples.mean > NEGLIGIBLE
            return
        rise, error = slowdown(usual, longer)
        slower = rise - 2 * error > math.log(_SUSPECT) and longer.mean > NEGLIGIBLE
        self._suspect = slower or more_errors(usual, longer)
        if longer.timed >= _USUAL_SAMPLES:
            self._longer = Samples()
            if rise + 2 * error < 0 or more_errors(longer, usual) or error == math.inf:
                self.usual = self.unloaded = longer

    @property
    def calls_for_trial(self) -> bool:
        """While latency is still rising, a trial would only hide the signs of a backlog."""
        return self._suspect and self.latest.end - self._rose_at > _QUIET


def _piling_up(windows: list[Window]) -> list[Window]:
    """The windows in which open requests and latency rose twice, but answers came no faster."""

    def worse(before: Window, after: Window, growth: float) -> bool:
        more_open = after.open > growth * before.open + 2
        return more_open and _is_slower(before.samples, after.samples)

    last = windows[-1]
    for (start, first), (_, second) in combinations(enumerate(windows[:-1]), 2):
        # An upstream that slows down by degrees still answers nearly as many as it gets.
        behind = last.open - second.open > 0.14 * last.rate * (last.end - second.end)
        if not (behind and worse(first, second, 1.6)):
            continue
        if last.samples.fastest > 2 * first.samples.typical:
            plain = last.rate < 1.3 * second.rate and worse(second, last, 1.15)
        else:  # while some answers are still quick, it may only have slowed down once
            plain = last.open > 6 * first.open + 30
            plain = plain and last.rate < second.rate and worse(second, last, 1.6)
        if plain:
            return windows[start:]
    return []


def _ever_slower(rising: list[Window]) -> list[Window]:
    """These windows, if even the fastest answers kept getting slower, and came no faster.

    That is the sign when callers wait for each answer, so that open requests do not pile up.
    """
    if len(rising) <= _RISES:
        return []
    first, second, *_, last = rising
    slower = last.samples.typical / second.samples.typical
    backlog = (
        last.samples.fastest > max(1.7 * first.samples.typical, second.samples.typical)
        and last.rate < second.rate * math.sqrt(slower)
        and last.open >= 0.9 * max(window.open for window in rising)
    )
    return rising if backlog else []


def _is_slower(before: Samples, after: Samples) -> bool:
    rise, error = slowdown(before, after)
    return rise > max(math.log(_RISE), 2.5 * error) and after.typical > _RISE * NEGLIGIBLE

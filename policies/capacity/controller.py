"""Decides a fleet's limit for one upstream: reports go in, and the next trial comes out.

It is in one of three states. While the upstream shows no sign of overload, the limit is only a
ceiling that keeps ahead of demand. Under overload, trials follow one another. While Redis is down,
each process steers by latency.
"""

from policies.capacity.alone import Steering
from policies.capacity.ceiling import Ceiling
from policies.capacity.onset import Backlog, Onset
from policies.capacity.samples import Report, Samples, slowdown
from policies.capacity.search import MAX_LIMIT, SPREAD, Comparison, Search
from policies.capacity.trial import Trial

# All times are in seconds.
_NOTICE = 0.12  # for every process to hear of a trial, and for its reports to come back
_SHORTEST_SPELL, _LONGEST_SPELL = 0.35, 600.0
_CALM = 5.0  # with the limit never reached, after which it is lifted
_REPORT_LASTS = 1.5
_FEWEST_OPEN = 3  # fewer are not worth a trial
_MAX_REPEATS = 8  # of a trial whose samples are too noisy
_MAX_GIVEN_UP = 2  # tentative trials in a row, with latency higher each time
_MAX_STRETCH = 32


class Controller:
    def __init__(self, now: float, trial: Trial) -> None:
        """It carries on from `trial`, which another process may have made."""
        self.trial = trial
        self._onset, self._ceiling = Onset(now), Ceiling(now, trial.ceiling)
        self._search = Search(trial.low or trial.resting / SPREAD)
        self._steering: Steering | None = None
        self._loads: dict[str, tuple[float, int, int]] = {}  # by process: when, open and waiting
        self._low, self._high, self._recent = Samples(), Samples(), Samples()
        self._before = Samples()  # what led to a tentative trial
        self._open_when_high: list[int] = []
        self._latency = trial.latency
        self._reached_at = self._crowded_at = now
        self._repeats = self._unanswered = self._given_up = self._before_guess = 0
        self._stretch = 1  # of the spells, where long requests leave no slot to a low one
        self._draining = self._guessed = self._lifted = self._backlogged = False

    def add(self, process: str, report: Report, now: float) -> None:
        self._loads[process] = now, report.open, report.waiting
        self._recent.merge(report.recent)
        self._onset.add(report.recent)
        if report.trial == self.trial.number:
            self._low.merge(report.low)
            self._high.merge(report.high)
            self._lifted |= report.lifted and self.trial.low > 0

    def advance(self, now: float, cut_off: int = 0) -> Trial:
        """While Redis is down, `cut_off` is the size of the fleet, of which we hear only a part."""
        trial, scale = self.trial, cut_off or 1
        self._loads = {p: load for p, load in self._loads.items() if now - load[0] < _REPORT_LASTS}
        open_now = scale * sum(load[1] for load in self._loads.values())
        demand = open_now + scale * sum(load[2] for load in self._loads.values())
        if demand > trial.resting:
            self._reached_at = now
        if now < trial.middle:
            self._backlogged |= now >= trial.start and open_now > trial.high
        elif trial.middle + trial.latency < now <= trial.end:
            self._open_when_high.append(open_now)

        if open_now > trial.high:
            self._crowded_at = now

        backlog = self._onset.advance(now, open_now)
        if trial.resting:
            unloaded = None if cut_off or self._guessed else self._search.unloaded
            since = self._crowded_at + self._latency
            backlog = self._onset.has_shrunk(unloaded, since) if unloaded else None
        if backlog:
            self._guess(now, backlog, scale)
        elif not (trial.resting or trial.low):
            self._watch(now, open_now, demand, cut_off)
        elif cut_off and trial.resting:
            self._steer(now, open_now, cut_off)
        elif not trial.low:  # Redis is back
            self._steering, self._search = None, Search(trial.resting / SPREAD)
            self._plan(now)
        elif self._lifted and not self._confirms(self._compare()):
            self._given_up += 1
            self._lift(now, self._before, has_room=False)
        elif self._lifted or self._is_over(now):
            self._conclude(now)
        return self.trial

    # With no overload

    def _watch(self, now: float, open_now: int, demand: int, cut_off: int) -> None:
        onset, scale = self._onset, cut_off or 1
        recent, self._recent = self._recent, Samples()
        usual = onset.unloaded.mean
        if backlog := self._ceiling.advance(now, recent, open_now / scale, demand / scale, usual):
            self._guess(now, backlog, scale)
            return
        self.trial = self.trial._replace(ceiling=min(self._ceiling.limit, MAX_LIMIT))
        # One that refuses what it has no room for never has more open than it can work on.
        failing = onset.latest.samples.errors()[0] > 0.2
        # A trial starts from what is usually open, which is far too few for a surge.
        steady = _FEWEST_OPEN <= demand <= 2 * onset.usually_open + 1
        if not cut_off and onset.calls_for_trial and (failing or steady):
            self._before = onset.latest.samples
            self._latency = self._before.lasting
            self._search = Search(onset.usually_open * (1 if failing else 0.72), onset.unloaded)
            self._plan(now, tentative=self._given_up < _MAX_GIVEN_UP)

    def _guess(self, now: float, backlog: Backlog, scale: int) -> None:
        self._before_guess = self.trial.low if self.trial.resting else 0
        self._search = Search(scale * backlog.capacity, backlog.unloaded)
        self._latency, self._guessed = SPREAD * backlog.unloaded.lasting, True
        self._plan(now)

    def _lift(self, now: float, usual: Samples, has_room: bool = True) -> None:
        self._onset.accept(usual, has_room)
        self._steering, self._lifted = None, False
        demand = sum(load[1] + load[2] for load in self._loads.values())
        ceiling = 2 * max(self.trial.high, self.trial.resting, demand)
        self.trial = Trial(self.trial.number + 1, ceiling=min(ceiling, MAX_LIMIT))
        self._ceiling = Ceiling(now, ceiling)

    # Trials

    def _plan(self, now: float, tentative: bool = False, repeats: bool = False) -> None:
        search = self._search
        if not repeats:
            self._low, self._high = Samples(), Samples()
            self._repeats = self._unanswered = 0
        self._open_when_high, self._lifted, self._backlogged = [], False, False
        spell = max(_SHORTEST_SPELL, (2.5 if tentative else 2) * self._latency)
        spell = min(spell * self._stretch, _LONGEST_SPELL)
        # The low limit may waste a little of the upstream, and the high one may cause errors.
        rest = search.settled * spell * (10 if search.fails_when_full else 2)
        self.trial = Trial(
            number=self.trial.number + 1,
            ceiling=self.trial.ceiling,
            resting=0 if tentative else search.low if search.fails_when_full else search.high,
            low=search.low,
            high=search.high,
            start=now + _NOTICE + rest,
            spell=spell,
            latency=self._latency,
            unloaded=search.unloaded.typical if search.unloaded else 0.0,
        )

    def _is_over(self, now: float) -> bool:
        """Slow requests end last, so a verdict without them would flatter the high limit."""
        trial, high = self.trial, self._high
        answered = high.sent - high.ended <= 0.02 * high.sent + self._unanswered
        return now >= trial.end + (_NOTICE if answered else 2 * trial.spell)

    def _conclude(self, now: float) -> None:
        trial, search, high = self.trial, self._search, self._high
        recent, self._recent = self._recent, Samples()
        if high.timed >= 10:
            self._latency = high.lasting
        elif recent.timed and not (self._backlogged or self._draining):
            self._latency = recent.lasting
        self._draining = self._backlogged  # the next trial still sees the backlog's last answers
        self._unanswered = high.sent - high.ended
        starved = high.sent and not (self._low.sent or self._backlogged)
        self._stretch = min(2 * self._stretch, _MAX_STRETCH) if starved else -(-self._stretch // 2)
        found = self._compare()
        noisy = found.is_noisy and not search.has_room(found)

        if not trial.tentative and now - self._reached_at > max(_CALM, 2 * trial.spell):
            self._lift(now, recent)
        elif self._guessed_wrong(found):
            self._undo_guess(now)
        elif search.follow_errors(found):
            self._plan(now)
        elif self._latency > (1.5 if noisy else 0.8) * trial.spell:  # the spells ran together
            self._plan(now, trial.tentative)
        elif noisy and self._repeats < _MAX_REPEATS:
            self._repeats += 1
            self._plan(now, trial.tentative, repeats=True)
        elif trial.tentative and not self._confirms(found):
            self._given_up = 0
            self._lift(now, recent)
        else:
            search.follow_latency(found)
            self._given_up = 0
            self._latency *= min(1, search.low / trial.low)
            self._plan(now)

    def _compare(self) -> Comparison:
        trial, seen = self.trial, self._open_when_high
        working = sum(seen) / len(seen) if seen else trial.low
        ratio = trial.high / trial.low
        if trial.tentative:  # callers may not have filled the high limit
            ratio = min(ratio, max(working / trial.low, 1.3))
        return Comparison(self._low, self._high, ratio, working, self._search.unloaded)

    def _guessed_wrong(self, found: Comparison) -> bool:
        """If a backlog was what made the upstream slow, the first limit would have cured that."""
        unloaded = self._search.unloaded
        if not (self._guessed and unloaded and self._high.timed >= 8 and self._low.timed >= 3):
            return False
        self._guessed = False
        if found.slope - 2 * found.error > 0.3:  # the guess was only too high
            return False
        rise, error = slowdown(unloaded, self._high)
        slower = rise > 1 + error and self._high.mean > 3.5 * unloaded.lasting / SPREAD
        return slower or self._high.fastest > 2.5 * unloaded.mean

    def _undo_guess(self, now: float) -> None:
        if self._before_guess:
            self._search = Search(self._before_guess, self._high)
            self._plan(now)
        else:
            self._lift(now, self._high)

    def _confirms(self, found: Comparison) -> bool:
        """Latency must also have fallen at the low limit, or it may just be rising with time."""
        fell = found.low.typical < self._before.typical
        return found.is_full and found.slope > 3 * found.error and found.error < 0.35 and fell

    # While Redis is down

    def _steer(self, now: float, open_now: int, processes: int) -> None:
        trial, recent, self._recent = self.trial, self._recent, Samples()
        if now - self._reached_at > _CALM:
            self._lift(now, self._onset.latest.samples)
        elif trial.resting != trial.low:  # otherwise it fails when full, and latency says nothing
            self._steering = self._steering or Steering(now, trial, processes)
            self._steering.advance(now, recent, open_now, reached=self._reached_at == now)
            limit = min(max(round(self._steering.limit), processes), MAX_LIMIT)
            self.trial = Trial(trial.number, resting=limit, unloaded=self._steering.unloaded)

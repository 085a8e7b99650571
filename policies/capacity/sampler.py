"""One process's part: it applies the trial's limits, and sums up what its requests meet."""

import sys

from policies.capacity.samples import Report, Samples
from policies.capacity.trial import Trial

# Once a report has this many samples, further requests are only counted.
_ENOUGH = 64


class Sampler:
    def __init__(self) -> None:
        self.trial = Trial()
        self.open = 0
        self.ceiling = self.trial.ceiling  # for `open`
        self._lifted = False
        self._report = Report(0)

    def follow(self, trial: Trial) -> None:
        if trial.number != self.trial.number:
            self._report = Report(trial.number, recent=self._report.recent)
        if (
            trial.number != self.trial.number
            or trial.ceiling != self.trial.ceiling
            or trial.resting
        ):
            self._lifted = False
        self.trial = trial
        self._set_ceiling()

    @property
    def may_give_way(self) -> bool:
        return self.trial.tentative and not self._lifted

    def give_way(self) -> None:
        """Drop this trial's limits, since a request is about to be refused."""
        self._lifted = True
        self._set_ceiling()

    def _set_ceiling(self) -> None:
        trial = self.trial
        self.ceiling = sys.maxsize if self._lifted or trial.resting or trial.low else trial.ceiling

    def limit(self, now: float) -> int:
        """The fleet's slots, or 0 if requests take none."""
        return 0 if self._lifted else self.trial.limit_at(now)

    def sent(self, now: float) -> None:
        self.open += 1
        if spell := self._spell_of(now):
            spell.sent += 1

    def ended(self, sent_at: float) -> None:
        self.open -= 1
        self._report.recent.ended += 1
        if spell := self._spell_of(sent_at):
            spell.ended += 1

    def wants(self, sent_at: float) -> bool:
        """Whether to call `answer` and `time` for a request that is about to end."""
        return self._report.recent.ended < _ENOUGH or self._spell_of(sent_at) is not None

    def answer(self, sent_at: float, subject: str, overloaded: bool) -> None:
        self._report.recent.answer(subject, overloaded)
        if spell := self._spell_of(sent_at):
            spell.answer(subject, overloaded)

    def time(self, sent_at: float, kind: str, seconds: float, waited: bool) -> None:
        self._report.recent.time(kind, seconds)
        spell = self._spell_of(sent_at)
        # One that did not wait was sent below the limit, and so says nothing about it.
        if spell and (waited or (self.trial.tentative and spell is self._report.high)):
            spell.time(kind, seconds)

    def _spell_of(self, sent_at: float) -> Samples | None:
        trial = self.trial
        if not trial.low:
            return None
        if trial.measures_low(sent_at):
            return self._report.low
        return self._report.high if trial.measures_high(sent_at) else None

    def report(self, waiting: int) -> Report:
        report, self._report = self._report, Report(self.trial.number)
        report.open, report.waiting, report.lifted = self.open, waiting, self._lifted
        return report

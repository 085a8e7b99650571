"""Tells from its statuses when a server is failing, and for how long to leave it out."""

from math import inf

_FAILING = frozenset({502, 503, 504, 529})
_IN_A_ROW = 5
_FIRST_TIME_OUT = 10.0
_LONGEST_TIME_OUT = 300.0  # a server that is back for this long starts again from the first
# For this long, a good answer to one subject outweighs the errors of any single other.
_GOOD_FOR = 10.0


class StatusRecord:
    """One subject's errors may be its own doing, so they count only if nobody else is served."""

    def __init__(self) -> None:
        self.out_until = -inf
        self._time_out = 0.0
        self._errors = 0
        self._only_subject: str | None = None  # of those errors, if they have just one
        self._served = ""
        self._served_at = -inf
        self._another_served_at = -inf

    def add(self, status: int, subject: str, now: float) -> bool:
        """Returns whether the server deserves to be taken out."""
        if status not in _FAILING:
            self._add_success(subject, now)
            return False
        if now < self.out_until:
            return False
        alone = not self._errors or subject == self._only_subject
        self._only_subject = subject if alone else None
        self._errors += 1
        others_served_at = self._another_served_at if subject == self._served else self._served_at
        return self._errors >= _IN_A_ROW and not (alone and now - others_served_at < _GOOD_FOR)

    def _add_success(self, subject: str, now: float) -> None:
        self._errors = 0
        if subject != self._served:
            self._served, self._another_served_at = subject, self._served_at
        self._served_at = now
        # Errors come quickly, and can overtake the answers that show them to be one subject's.
        if now < self.out_until and self._only_subject not in (None, subject):
            self.out_until = now

    def take_out(self, now: float) -> float:
        """Returns for how many seconds."""
        again = now - self.out_until < _LONGEST_TIME_OUT
        self._time_out = min(2 * self._time_out, _LONGEST_TIME_OUT) if again else _FIRST_TIME_OUT
        self.out_until, self._errors = now + self._time_out, 0
        return self._time_out

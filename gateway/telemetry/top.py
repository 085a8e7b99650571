"""The busiest and the most refused subjects of the last minutes, in fixed memory."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from itertools import compress

MINUTES = 5
# For each limit and measure. Past twice this, the lowest are forgotten: a count can be too
# low, never too high, and is exact while there are fewer subjects.
_TRACKED = 1000
_KEPT = 100  # of a minute that is over

Tables = defaultdict[tuple[str, str], Counter[str]]  # by limit or error, and measure


def _heaviest(counts: Counter[str], how_many: int) -> Counter[str]:
    """Without most_common's sorting in Python: under a flood of new subjects this runs often."""
    if len(counts) <= how_many:
        return counts
    weights = sorted(counts.values(), reverse=True)
    if weights[0] == weights[how_many]:
        return Counter(dict(zip(counts, weights[:how_many], strict=False)))
    return Counter(dict(compress(counts.items(), map(weights[how_many].__lt__, counts.values()))))


class Top:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._minute = clock() // 60
        self._current: Tables = defaultdict(Counter)
        self._earlier: deque[Tables] = deque(maxlen=MINUTES - 1)

    def count(self, limit: str, measure: str, subjects: Iterable[str]) -> None:
        self._current[limit, measure].update(subjects)

    def count_refusals(
        self, cause: str, measure: str, counts: Mapping[tuple[str, str], int]
    ) -> None:
        """`counts` is by subject and client.

        A client that was counted as something else, such as its address, goes in a second table
        as "SUBJECT CLIENT". Neither of those holds a space.
        """
        subjects = self._current[cause, measure]
        for (subject, client), count in counts.items():
            subjects[subject] = subjects.get(subject, 0) + count
            if client and client != subject:
                self._current[cause, f"{measure}_clients"][f"{subject} {client}"] += count

    def trim(self) -> None:
        for key, counts in self._current.items():
            if len(counts) > 2 * _TRACKED:
                self._current[key] = _heaviest(counts, _TRACKED)
        minute = self._clock() // 60
        for _ in range(min(MINUTES, int(minute - self._minute))):
            kept = {k: Counter(dict(c.most_common(_KEPT))) for k, c in self._current.items()}
            self._earlier.append(defaultdict(Counter, kept))
            self._current = defaultdict(Counter)
        self._minute = minute

    def report(self) -> dict[tuple[str, str], Counter[str]]:
        total: Tables = defaultdict(Counter)
        for tables in (*self._earlier, self._current):
            for key, counts in tables.items():
                total[key].update(dict(counts.most_common(_KEPT)))
        return dict(total)

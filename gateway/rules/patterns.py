"""The tests on one part of a request. Each distinct pattern is a test, with a number."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from gateway.config.sources import Source
from gateway.http.batch import Item
from gateway.http.body import CONTAINER, NO_BODY, NULL
from gateway.http.errors import ClientError
from gateway.http.letters import CUT
from gateway.http.parameters import query_values
from gateway.http.spelling import FIELD_NAMES, fold_case, fold_value
from gateway.identity.caller import Caller
from gateway.rules import paths
from gateway.rules.model import model_of
from gateway.rules.paths import NONE, Tests
from gateway.rules.readings import is_plain, normalise, readings
from policies.cache import BoundedCache

# What the other readings of a request pass, where that differs from what the usual one does.
Others = frozenset[Tests]
NO_OTHERS: Final[Others] = frozenset()

# In place of a test: the request can be read in more ways than are checked.
ODD_PATH: Final = frozenset([-1])
ODD_HEADERS: Final = frozenset([-2])

_MOST_VALUES: Final = 256  # different ones, of one name
MOST_SEARCHED: Final = 2 * 1024 * 1024  # characters of a header, times the patterns that search it


class _Glob:
    """Searches for its pieces in turn, which is many times as fast as a regular expression."""

    __slots__ = ("_first", "_inner", "_last")

    def __init__(self, pattern: str) -> None:
        self._first, *self._inner, self._last = pattern.split("*")

    def may_match(self, start: str) -> bool:
        return start.startswith(self._first)

    def matches(self, text: str) -> bool:
        at, end = len(self._first), len(text) - len(self._last)
        if at > end or not (text.startswith(self._first) and text.endswith(self._last)):
            return False
        for piece in self._inner:
            if (at := text.find(piece, at, end)) < 0:
                return False
            at += len(piece)
        return True


class Patterns:
    """The tests on one text: exact values, and patterns with `*`."""

    def __init__(self, numbers: Iterator[int], normalise: Callable[[str], str] = str) -> None:
        self.passed = BoundedCache(4096, self._normalised)
        self._normalise = normalise
        self._tests: defaultdict[str, int] = defaultdict(numbers.__next__)
        self._globs: dict[int, _Glob] = {}
        self.searching = 0  # of the globs

    def add(self, patterns: Iterable[str]) -> Tests:
        tests = {self._tests[pattern]: pattern for pattern in map(self._normalise, patterns)}
        for test, pattern in tests.items():
            if "*" in pattern and test not in self._globs:
                self._globs[test] = _Glob(pattern)
                self.searching += pattern.count("*") > 1
        return frozenset(tests)

    def can_search(self, length: int) -> bool:
        return length * self.searching <= MOST_SEARCHED

    def _normalised(self, value: str) -> Tests:
        return (
            self._evaluate(self._normalise(value)) if self.can_search(len(value)) else ODD_HEADERS
        )

    def _evaluate(self, value: str) -> Tests:
        passed = [test for test, glob in self._globs.items() if glob.matches(value)]
        return frozenset([*passed, self._tests[value]] if value in self._tests else passed)


class DeferredPatterns(Patterns):
    """The tests on one value of the query or the body."""

    def __init__(self, numbers: Iterator[int], source: Source) -> None:
        super().__init__(numbers, fold_case)
        self._source = source
        self._by_value = BoundedCache(4096, self._in_either_spelling)
        self.made = frozenset([next(numbers)])  # passed by every request that has been tested

    def passed_by(self, caller: Caller, item: Item) -> tuple[Tests, Tests]:
        """And those that it may pass, if it is cut short or in an array. Raises HttpError."""
        source = self._source
        values: Sequence[str]
        if source.kind == "query":
            values = query_values(caller.request.query, FIELD_NAMES[source.name])
        elif source.kind == "model":
            values = [model_of(caller) or NULL]
        else:
            values = (caller.body or NO_BODY).values(source) or item.get(source, ())
        if source.kind == "form":  # many frameworks take a form's field from the query too
            values = [*values, *query_values(caller.request.query, FIELD_NAMES[source.name])]
        if len(distinct := set(values)) > _MOST_VALUES:
            raise ClientError(f"{source} has over {_MOST_VALUES} values; send fewer")
        results = {self._by_value[value] for value in distinct}
        if len(results) > 1:  # a name may be repeated, so long as it does not matter which counts
            raise ClientError(f"{source} has two different values; send it once")
        return results.pop() if results else (NONE, NONE)

    def _in_either_spelling(self, value: str) -> tuple[Tests, Tests]:
        if value == NULL:
            return NONE, NONE
        if value.startswith(CONTAINER) and (inner := value.lstrip(CONTAINER)):
            certain = self._evaluate(CONTAINER)
            return certain, NONE.union(*self._in_either_spelling(inner)) - certain
        # Only what comes from the query has yet to be folded.
        text = fold_case(value) if self._source.kind in ("query", "form") else value
        passed = NONE.union(*map(self._evaluate, {text, fold_value(text)}))
        if not text.endswith(CUT):
            return passed, NONE
        possible = passed.union(test for test, glob in self._globs.items() if glob.may_match(text))
        certain = self._evaluate(text)
        return certain, possible - certain


class PathPatterns:
    """The tests on a path, in each of its readings."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self._tests: defaultdict[str, int] = defaultdict(numbers.__next__)
        self._as_sent = paths.PathIndex()
        self._normalised = paths.PathIndex()
        self._respelt = paths.PathIndex()  # each pattern's other spellings, if it has any
        self._one_spelling = True
        self._by_path = BoundedCache(4096, self._in_every_reading)

    def add(self, patterns: Iterable[str]) -> Tests:
        return frozenset(map(self._add, map(paths.without_names, patterns)))

    def _add(self, pattern: str) -> int:
        if pattern not in self._tests:
            test = self._tests[pattern]
            normalised, *others = paths.spellings(pattern)
            self._normalised.add(normalised, test)
            self._as_sent.add(paths.as_sent(pattern), test)
            for spelling in others:
                self._respelt.add(spelling, test)
                self._one_spelling = False
        return self._tests[pattern]

    def passed(self, path: str) -> tuple[Tests, Others]:
        """By the normalised path, and by its other readings."""
        if not is_plain(path):
            return self._by_path[path]
        path = path.lower()
        usual = self._normalised.match(path)
        if self._one_spelling or (as_sent := self._as_sent.match(path)) == usual:
            return usual, NO_OTHERS
        return usual, frozenset([as_sent])

    def _in_every_reading(self, path: str) -> tuple[Tests, Others]:
        normalised = normalise(path)
        usual = self._normalised.match(normalised)
        if not (found := readings(path)):
            return usual | ODD_PATH, frozenset([NONE])
        others = {self._as_sent.match(found[0])}
        for reading in found[1:]:
            if reading != normalised:
                others.add(self._normalised.match(reading) | self._respelt.match(reading))
        return usual, frozenset(others - {usual})

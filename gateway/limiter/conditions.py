"""Finds the conditions that hold for a request, at a cost that does not grow with their number.

Each distinct pattern in the file is one test, with a number. A request yields the tests that it
passes, through an index for each field. Equal results mean equal conditions, so the result is a key
under which all that follows from them can be cached.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from multidict import istr

from gateway.addresses import Networks
from gateway.config.limits import Condition
from gateway.http.fields import host_name
from gateway.identity.caller import Caller
from gateway.limiter import paths
from gateway.limiter.paths import NONE, Tests
from policies.cache import BoundedCache

# The tests passed by the path as sent, by the path normalised, and by everything else.
Passed = tuple[Tests, Tests, Tests]


class _Patterns:
    """The tests on one text: exact values, and patterns with `*`."""

    def __init__(self, numbers: Iterator[int], normalise: Callable[[str], str] = str) -> None:
        self.passed = BoundedCache(4096, self._evaluate)
        self._normalise = normalise
        self._tests: defaultdict[str, int] = defaultdict(numbers.__next__)
        self._globs: dict[int, re.Pattern[str]] = {}

    def add(self, patterns: Iterable[str]) -> Tests:
        tests = {self._tests[pattern]: pattern for pattern in map(self._normalise, patterns)}
        for test, pattern in tests.items():
            if "*" in pattern:
                self._globs[test] = re.compile(paths.glob(pattern), re.DOTALL)
        return frozenset(tests)

    def _evaluate(self, value: str) -> Tests:
        value = self._normalise(value)
        passed = [test for test, glob in self._globs.items() if glob.fullmatch(value)]
        return frozenset([*passed, self._tests[value]] if value in self._tests else passed)


class Matcher:
    """Add every condition before the first match."""

    def __init__(self) -> None:
        self._numbers = numbers = count()
        self._methods = _Patterns(numbers)
        self._hosts: _Patterns | None = None
        self._headers: dict[str, _Patterns] = {}
        self._networks: dict[Networks, int] = defaultdict(numbers.__next__)
        self._paths: defaultdict[str, int] = defaultdict(numbers.__next__)
        self._as_sent = paths.PathIndex()
        self._normalised = paths.PathIndex()
        self._readings_differ = False  # whether any pattern has two spellings
        # A condition holds if, of each of its groups, some test is passed.
        self.conditions: list[list[Tests]] = []
        self._by_first_test: defaultdict[int, list[int]] = defaultdict(list)
        self._always: list[int] = []

    def add(self, conditions: Iterable[Condition]) -> frozenset[int]:
        """Returns the conditions' numbers."""
        return frozenset(map(self._add, conditions))

    def _add(self, condition: Condition) -> int:
        number, groups = len(self.conditions), list(self._groups(condition))
        self.conditions.append(groups)
        for test in groups[0] if groups else ():
            self._by_first_test[test].append(number)
        if not groups:
            self._always.append(number)
        return number

    def _groups(self, condition: Condition) -> Iterator[Tests]:
        """The most selective field first: a condition is tried only when that one passes."""
        if condition.path:
            yield frozenset(map(self._add_path, condition.path))
        if condition.host:
            self._hosts = self._hosts or _Patterns(self._numbers, host_name)
            yield self._hosts.add(condition.host)
        for name, patterns in condition.headers.items():
            header = self._headers.setdefault(istr(name.lower()), _Patterns(self._numbers))
            yield header.add(patterns)
        if condition.ip:
            yield frozenset([self._networks[condition.ip]])
        if methods := condition.methods:
            yield self._methods.add([*methods, "HEAD"] if "GET" in methods else methods)

    def _add_path(self, pattern: str) -> int:
        if pattern not in self._paths:
            as_sent, normalised = paths.as_sent(pattern), paths.normalise(pattern)
            self._as_sent.add(as_sent, self._paths[pattern])
            self._normalised.add(normalised, self._paths[pattern])
            self._readings_differ |= as_sent != normalised
        return self._paths[pattern]

    def passed(self, caller: Caller, method: str) -> Passed:
        request = caller.request
        others = self._methods.passed[method]
        if self._hosts:
            others |= self._hosts.passed[request.host]
        if self._headers:
            for name, patterns in self._headers.items():
                for value in request.headers.getall(name, ()):
                    others |= patterns.passed[value]
        if self._networks:
            others |= {test for each, test in self._networks.items() if caller.address in each}
        if not self._paths:
            return NONE, NONE, others
        lowered = request.path.lower()
        normalised = paths.normalise(lowered)
        as_sent = self._as_sent.match(lowered)
        if lowered == normalised and not self._readings_differ:
            return as_sent, as_sent, others
        return as_sent, self._normalised.match(normalised), others

    def holding(self, passed: Passed) -> tuple[set[int], set[int]]:
        """The conditions that hold for the path as sent, and for the path normalised."""
        as_sent, normalised, others = passed
        return self._holding(as_sent | others), self._holding(normalised | others)

    def _holding(self, tests: Tests) -> set[int]:
        candidates = (number for test in tests for number in self._by_first_test.get(test, ()))
        held = (n for n in candidates if not any(map(tests.isdisjoint, self.conditions[n])))
        return {*self._always, *held}

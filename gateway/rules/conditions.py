"""Finds the conditions that hold for a request, at a cost that does not grow with their number.

Each distinct pattern in the file is one test, with a number. A request yields the tests that it
passes, through an index for each field. Equal results mean equal conditions, so the result is a key
under which all that follows from them can be cached.

Tests on the query and the body are deferred: they are made only for a condition that otherwise
holds, since they cost more and can find the request at fault.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from aiohttp.hdrs import USER_AGENT
from multidict import istr

from gateway.addresses import Address, Networks
from gateway.config.limits import Condition
from gateway.config.values import Source
from gateway.http.body import NO_BODY, NULL
from gateway.http.errors import ClientError, HttpError
from gateway.http.fields import host_name
from gateway.http.parameters import query_values
from gateway.http.spelling import FIELD_NAMES, fold_case, fold_value
from gateway.identity.caller import Caller
from gateway.rules import paths
from gateway.rules.paths import NONE, Tests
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


class _DeferredPatterns(_Patterns):
    """The tests on one value of the query or the JSON body."""

    def __init__(self, numbers: Iterator[int], source: Source) -> None:
        super().__init__(numbers, fold_case)
        self._source = source
        self.made = frozenset([next(numbers)])  # passed by every request that has been tested

    def passed_by(self, caller: Caller) -> Tests:
        source = self._source
        if source.kind == "query":
            values = query_values(caller.request.query, FIELD_NAMES[source.name])
        else:
            values = (caller.body or NO_BODY).values(source)
        results = {
            NONE if value == NULL else self.passed[value] | self.passed[fold_value(value)]
            for value in values
        }
        if len(results) > 1:  # a name may be repeated, so long as it does not matter which counts
            raise ClientError(f"{source} has two different values; send it once")
        return results.pop() if results else NONE


class Matcher:
    """Add every condition before the first match."""

    def __init__(self) -> None:
        self._numbers = numbers = count()
        self._methods = _Patterns(numbers)
        self._hosts: _Patterns | None = None
        self._headers: dict[str, _Patterns] = {}
        self._agents: _Patterns | None = None
        self._tiers: _Patterns | None = None
        self._clients: _Patterns | None = None
        self._deferred: dict[Source, _DeferredPatterns] = {}
        self._rare = False  # whether any condition tests more than the method and the path
        self._networks: dict[Networks, int] = defaultdict(numbers.__next__)
        self._by_address = BoundedCache(16_384, self._networks_of)
        self._paths: defaultdict[str, int] = defaultdict(numbers.__next__)
        self._as_sent = paths.PathIndex()
        self._normalised = paths.PathIndex()
        self._readings_differ = False  # whether any pattern has two spellings
        # A condition holds if, of each of its groups, some test is passed.
        self.conditions: list[list[Tests]] = []
        self._deferred_groups: dict[int, dict[Source, Tests]] = {}  # by condition
        self._by_first_test: defaultdict[int, list[int]] = defaultdict(list)
        self._always: list[int] = []

    def add(self, conditions: Iterable[Condition]) -> frozenset[int]:
        """Returns the conditions' numbers."""
        return frozenset(map(self._add, conditions))

    def _add(self, condition: Condition) -> int:
        number, groups = len(self.conditions), list(self._groups(condition))
        self.conditions.append(groups)
        self._rare |= len(groups) > bool(condition.path) + bool(condition.methods)
        for kind, table in (("query", condition.query), ("json", condition.json_body)):
            for name, patterns in table.items():
                source = Source(kind, name)
                tests = self._deferred.setdefault(source, _DeferredPatterns(self._numbers, source))
                self._deferred_groups.setdefault(number, {})[source] = tests.add(patterns)
        for test in groups[0] if groups else ():
            self._by_first_test[test].append(number)
        if not groups:
            self._always.append(number)
        return number

    def _groups(self, condition: Condition) -> Iterator[Tests]:
        """The most selective field first: a condition is tried only when that one passes."""
        if condition.path:
            yield frozenset(map(self._add_path, map(paths.without_names, condition.path)))
        if condition.client:
            self._clients = self._clients or _Patterns(self._numbers)
            yield self._clients.add(condition.client)
        if condition.host:
            self._hosts = self._hosts or _Patterns(self._numbers, host_name)
            yield self._hosts.add(condition.host)
        for name, patterns in condition.headers.items():
            header = self._headers.setdefault(istr(name.lower()), _Patterns(self._numbers))
            yield header.add(patterns)
        if condition.user_agent:
            self._agents = self._agents or _Patterns(self._numbers, str.lower)
            yield self._agents.add(condition.user_agent)
        if condition.tier:
            self._tiers = self._tiers or _Patterns(self._numbers)
            yield self._tiers.add(condition.tier)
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

    def passed(self, caller: Caller, method: str, tier: str) -> Passed:
        """`tier` is the one that the caller's limits follow."""
        request = caller.request
        others = self._methods.passed[method]
        if self._rare:
            others |= self._passed_rare(caller, tier)
        if not self._paths:
            return NONE, NONE, others
        lowered = request.path.lower()
        normalised = paths.normalise(lowered)
        as_sent = self._as_sent.match(lowered)
        if lowered == normalised and not self._readings_differ:
            return as_sent, as_sent, others
        return as_sent, self._normalised.match(normalised), others

    def _passed_rare(self, caller: Caller, tier: str) -> Tests:
        request, client, passed = caller.request, caller.client, NONE
        if self._hosts:
            passed |= self._hosts.passed[request.host]
        for name, patterns in self._headers.items():
            for value in request.headers.getall(name, ()):
                passed |= patterns.passed[value]
        if self._agents:
            for value in request.headers.getall(USER_AGENT, [""]):
                passed |= self._agents.passed[value]
        if self._tiers:
            passed |= self._tiers.passed[tier] | self._tiers.passed[client.tier if client else tier]
        if self._clients and client:
            passed |= self._clients.passed[client.name]
        if self._networks:
            passed |= self._by_address[caller.address]
        return passed

    def _networks_of(self, address: Address) -> Tests:
        return frozenset(test for networks, test in self._networks.items() if address in networks)

    def with_deferred(self, passed: Passed, caller: Caller, source: Source, strict: bool) -> Passed:
        """Make one source's tests too. If it is unclear, and `strict`, sets the caller's error."""
        patterns = self._deferred[source]
        try:
            tests = patterns.passed_by(caller)
        except HttpError as error:
            tests = NONE
            if strict:
                caller.error = caller.error or error.reply
        return passed[0], passed[1], passed[2] | tests | patterns.made

    def holding(self, passed: Passed) -> tuple[set[int], set[int]]:
        """The conditions that hold for the path as sent, and for the path normalised."""
        as_sent, normalised = self._readings(passed)
        return self._holding(as_sent), self._holding(normalised)

    def undecided(self, passed: Passed) -> dict[int, list[Source]]:
        """The conditions that may yet hold, each with the sources that are still to be tested."""
        found = {}
        for tests in self._readings(passed):
            for number in self._deferred_groups.keys() & self._candidates(tests):
                groups = self._deferred_groups[number]
                untested = [each for each in groups if not self._deferred[each].made <= tests]
                if untested and all(s in untested or g & tests for s, g in groups.items()):
                    found[number] = untested
        return found

    def _readings(self, passed: Passed) -> tuple[Tests, Tests]:
        as_sent, normalised, others = passed
        return as_sent | others, normalised | others

    def _holding(self, tests: Tests) -> set[int]:
        deferred = self._deferred_groups
        return {
            number
            for number in self._candidates(tests)
            if number not in deferred or not any(map(tests.isdisjoint, deferred[number].values()))
        }

    def _candidates(self, tests: Tests) -> set[int]:
        """The conditions that hold but for their deferred tests."""
        tried = (number for test in tests for number in self._by_first_test.get(test, ()))
        held = (n for n in tried if not any(map(tests.isdisjoint, self.conditions[n])))
        return {*self._always, *held}

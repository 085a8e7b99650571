"""Finds the conditions that hold for a request, at a cost that does not grow with their number.

Each distinct pattern in the file is one test, with a number. A request yields the tests that it
passes, through an index for each field. Equal results mean equal conditions, so the result is a key
under which all that follows from them can be cached.

Servers differ on what an odd path or a repeated header means, so such a request has several
readings, each with its own results.

Tests on the query and the body are deferred: they are made only for a condition that otherwise
holds, since they cost more and can find the request at fault.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from gateway.addresses import Address, Networks
from gateway.config.conditions import Condition
from gateway.config.geo import NO_GEO, Geo
from gateway.config.sources import Source
from gateway.http.fields import host_name
from gateway.identity.caller import Caller
from gateway.identity.geo import GeoField
from gateway.rules.headers import AgentPatterns, CookiePatterns, HeaderPatterns
from gateway.rules.paths import NONE, Tests
from gateway.rules.patterns import (
    NO_OTHERS,
    ODD_HEADERS,
    DeferredPatterns,
    Others,
    PathPatterns,
    Patterns,
)
from policies.cache import BoundedCache

# The tests passed by the usual reading, by each of the others, and by all alike.
Passed = tuple[Tests, Others, Tests]
# The conditions that hold in each reading, with the usual one first.
Holding = list[set[int]]

_MOST_READINGS = 32  # that differ in their results


class Matcher:
    """Add every condition before the first match."""

    def __init__(self, client_ip_header: str, geo: Geo = NO_GEO) -> None:
        self._geo = geo
        self._client_ip_header = client_ip_header
        self._numbers = numbers = count()
        self._methods = Patterns(numbers)
        self._paths: PathPatterns | None = None
        self._hosts: Patterns | None = None
        self._headers: dict[Source, HeaderPatterns | CookiePatterns] = {}
        self._tiers: Patterns | None = None
        self._clients: Patterns | None = None
        self._visitors: Patterns | None = None
        self.deferred: dict[Source, DeferredPatterns] = {}
        self._rare = False  # whether any condition tests more than the method and the path
        self._networks: dict[Networks, int] = defaultdict(numbers.__next__)
        self._places: dict[str, tuple[GeoField, Patterns]] = {}  # for `asn` and `country`
        self._by_address = BoundedCache(16_384, self._passed_by_address)
        # A condition holds if, of each of its groups, some test is passed.
        self.conditions: list[list[Tests]] = []
        self._deferred_groups: dict[int, dict[Source, Tests]] = {}  # by condition
        self._exceptions: dict[int, frozenset[int]] = {}  # likewise
        self._by_first_test: defaultdict[int, list[int]] = defaultdict(list)
        self._always: list[int] = []

    def add(self, conditions: Iterable[Condition]) -> frozenset[int]:
        """Returns the conditions' numbers."""
        return frozenset(map(self._add, conditions))

    def add_exceptions(self, number: int, conditions: list[Condition]) -> None:
        """That condition then holds only where none of these does."""
        if conditions:
            self._exceptions[number] = self.add(conditions)

    def _add(self, condition: Condition) -> int:
        number, groups = len(self.conditions), list(self._groups(condition))
        self.conditions.append(groups)
        self._rare |= len(groups) > bool(condition.path) + bool(condition.methods)
        query_tests = {Source("query", name): each for name, each in condition.query.items()}
        for source, patterns in (query_tests | condition.body_tests).items():
            tests = self.deferred.setdefault(source, DeferredPatterns(self._numbers, source))
            self._deferred_groups.setdefault(number, {})[source] = tests.add(patterns)
        for test in groups[0] if groups else ():
            self._by_first_test[test].append(number)
        if not groups:
            self._always.append(number)
        return number

    def _groups(self, condition: Condition) -> Iterator[Tests]:
        """The most selective field first: a condition is tried only when that one passes."""
        numbers, headers = self._numbers, self._headers
        if condition.path:
            self._paths = self._paths or PathPatterns(numbers)
            yield self._paths.add(condition.path)
        if condition.client:
            self._clients = self._clients or Patterns(numbers)
            yield self._clients.add(condition.client)
        if condition.host:
            self._hosts = self._hosts or Patterns(numbers, host_name)
            yield self._hosts.add(condition.host)
        for name, patterns in condition.headers.items():
            header = HeaderPatterns(numbers, name.lower(), self._client_ip_header)
            yield headers.setdefault(Source("header", name.lower()), header).add(patterns)
        for name, patterns in condition.cookie.items():
            cookie = CookiePatterns(numbers, name)
            yield headers.setdefault(Source("cookie", name), cookie).add(patterns)
        if agents := condition.user_agent:
            yield headers.setdefault(Source("user_agent"), AgentPatterns(numbers)).add(agents)
        if condition.tier:
            self._tiers = self._tiers or Patterns(numbers)
            yield self._tiers.add(condition.tier)
        if condition.ip:
            yield frozenset([self._networks[condition.ip]])
        for field, places in ("asn", condition.asn), ("country", condition.country):
            if places:
                if field not in self._places:
                    self._places[field] = GeoField(self._geo, field), Patterns(numbers)
                yield self._places[field][1].add(places)
        if condition.visitor is not None:
            self._visitors = self._visitors or Patterns(numbers)
            yield self._visitors.add(["yes" if condition.visitor else "no"])
        if methods := condition.methods:
            yield self._methods.add([*methods, "HEAD"] if "GET" in methods else methods)

    def passed(self, caller: Caller, method: str, tier: str) -> Passed:
        """`tier` is the one that the caller's limits follow."""
        request, common = caller.request, self._methods.passed[method]
        usual, others = self._paths.passed(request.path) if self._paths else (NONE, NO_OTHERS)
        if not self._rare:
            return usual, others, common
        for patterns in self._headers.values():
            results = patterns.results(request)
            if len(results) == 1:
                common |= results[0]
                continue
            combined = {reading | result for reading in (usual, *others) for result in results}
            usual |= results[0]
            others = frozenset(combined - {usual})
            if len(others) >= _MOST_READINGS:
                others, common = frozenset([NONE]), common | ODD_HEADERS
        return usual, others, common | self._passed_rare(caller, tier)

    def _passed_rare(self, caller: Caller, tier: str) -> Tests:
        client, passed = caller.client, NONE
        if self._hosts:
            passed |= self._hosts.passed[caller.request.host]
        if self._tiers:
            passed |= self._tiers.passed[tier] | self._tiers.passed[client.tier if client else tier]
        if self._clients and client:
            passed |= self._clients.passed[client.name]
        if self._visitors:
            passed |= self._visitors.passed["yes" if caller.visitor else "no"]
        if self._networks or self._places:
            passed |= self._by_address[caller.address]
        return passed

    def _passed_by_address(self, address: Address) -> Tests:
        passed = frozenset(test for networks, test in self._networks.items() if address in networks)
        for field, patterns in self._places.values():
            passed |= patterns.passed[field.of[address.text]]
        return passed

    def evaluate(self, passed: Passed) -> tuple[Holding, dict[int, list[Source]]]:
        """The conditions that hold; and those that may yet, with the sources still to be tested."""
        usual, others, common = passed
        holding: Holding = []
        undecided: dict[int, list[Source]] = {}
        for reading in (usual, *others):
            held, waiting = self._evaluate(reading | common)
            holding.append(held)
            for number, sources in waiting.items():
                undecided[number] = list(dict.fromkeys([*undecided.get(number, ()), *sources]))
        return holding, undecided

    def _evaluate(self, tests: Tests) -> tuple[set[int], dict[int, list[Source]]]:
        tried = (number for test in tests for number in self._by_first_test.get(test, ()))
        held = {n for n in tried if not any(map(tests.isdisjoint, self.conditions[n]))}
        held.update(self._always)
        waiting = {}
        for number in self._deferred_groups.keys() & held:
            groups = self._deferred_groups[number]
            failed = [source for source, group in groups.items() if tests.isdisjoint(group)]
            if failed:
                held.remove(number)
                if not any(self.deferred[source].made <= tests for source in failed):
                    waiting[number] = failed
        for number in self._exceptions.keys() & (held | waiting.keys()):
            exceptions = self._exceptions[number]
            if exceptions & held:
                held.discard(number)
                waiting.pop(number, None)
            elif sources := [source for each in exceptions for source in waiting.get(each, ())]:
                held.discard(number)
                waiting[number] = [*waiting.get(number, ()), *sources]
        return held, waiting

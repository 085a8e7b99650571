"""Tests a request against every condition in the file at once.

Each condition is one bit. Each of its fields yields the bits that it does not rule out, and a
request's are the intersection, so the cost barely grows with the number of conditions.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from gateway.config.limits import Condition
from gateway.engine import paths
from gateway.engine.addresses import Address, Networks
from gateway.engine.visit import Visit
from gateway.memo import Memo

Value = TypeVar("Value")


class _Field(Generic[Value]):
    def __init__(self) -> None:
        self.tests: list[tuple[int, Callable[[Value], object]]] = []
        self.free = -1  # the conditions that do not look at this field
        self.bits = Memo(self._evaluate)

    def add(self, bit: int, test: Callable[[Value], object]) -> None:
        self.tests.append((bit, test))
        self.free &= ~bit

    def _evaluate(self, value: Value) -> int:
        return self.free | sum(bit for bit, test in self.tests if test(value))


def _any_glob(patterns: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(paths.glob, patterns)), re.DOTALL).fullmatch


def host_name(host: str) -> str:
    name = host[: host.find("]") + 1] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")


class Matcher:
    """Add every condition before the first match."""

    def __init__(self) -> None:
        self._next_bit = 1
        self._method = _Field[str]()
        self._host = _Field[str]()
        self._address = _Field[Address]()
        self._headers: defaultdict[str, _Field[str]] = defaultdict(_Field)
        self._as_sent = paths.PathIndex()
        self._normalised = paths.PathIndex()
        self._pathless = 0
        self._path_bits = Memo(self._match_path, 16_384)

    def add(self, conditions: Iterable[Condition]) -> int:
        """Returns bits of which at least one is set in a match when any condition holds."""
        return sum(map(self._add, conditions))

    def _add(self, condition: Condition) -> int:
        bit, self._next_bit = self._next_bit, self._next_bit << 1
        if methods := condition.methods:
            self._method.add(bit, {*methods, *(["HEAD"] if "GET" in methods else [])}.__contains__)
        if condition.host:
            matches = _any_glob(map(host_name, condition.host))
            self._host.add(bit, lambda host: matches(host_name(host)))
        if condition.ip:
            self._address.add(bit, Networks(condition.ip).__contains__)
        for name, patterns in condition.headers.items():
            self._headers[name].add(bit, _any_glob(patterns))
        for pattern in condition.path or ():
            self._as_sent.add(paths.as_sent(pattern), bit)
            self._normalised.add(paths.normalise(pattern), bit)
        if not condition.path:
            self._pathless |= bit
        return bit

    def _match_path(self, path: str) -> tuple[int, int]:
        return (
            self._pathless | self._as_sent.match(path.lower()),
            self._pathless | self._normalised.match(paths.normalise(path)),
        )

    def match(self, visit: Visit, method: str) -> tuple[int, int]:
        """The conditions that hold for the path as sent, and for the path normalised."""
        bits = self._method.bits[method]
        if self._host.tests:
            bits &= self._host.bits[visit.host]
        if self._address.tests:
            bits &= self._address.bits[visit.address]
        if self._headers:
            for name, field in self._headers.items():
                allowed = field.free
                for value in visit.headers.getall(name, ()):
                    allowed |= field.bits[value]
                bits &= allowed
        as_sent, normalised = self._path_bits[visit.path]
        return bits & as_sent, bits & normalised

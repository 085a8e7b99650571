"""The patterns that paths are matched against."""

import re
from typing import Final
from urllib.parse import quote

from gateway.rules.readings import normalise, readings

Tests = frozenset[int]  # the numbers of patterns
NONE: Final[Tests] = frozenset()

_CAPTURED: Final = "~captured~"


def as_sent(pattern: str) -> str:
    """A pattern as a client would have to spell it."""
    return quote(pattern, safe="/%*!$&'()+,;=:@[]|^").lower()


def glob(pattern: str, character: str = ".") -> str:
    """A regular expression in which each `*` is any run of `character`.

    Every inner piece is taken at its first place and never tried again, so no input is slow.
    """
    first, *rest = map(re.escape, pattern.split("*"))
    if not rest:
        return first
    inner = "".join(f"(?>{character}*?{piece})" for piece in rest[:-1])
    return f"{first}{inner}{character}*{rest[-1]}"


def spellings(pattern: str) -> list[str]:
    """One for each reading of a path that it stands for, with the normalised one first."""
    sent = as_sent(pattern)
    return list(dict.fromkeys([normalise(pattern), *(readings(sent) or [sent])]))


def without_names(pattern: str) -> str:
    return re.sub(r"\{\w+\}", "*", pattern)


def capturing(pattern: str, name: str) -> list["PathPattern"]:
    """Its spellings, each of which captures the segment `{name}`."""
    marked = without_names(pattern.replace(f"{{{name}}}", _CAPTURED, 1))
    return list(map(PathPattern, spellings(marked)))


def _run(segments: str) -> re.Pattern[str]:
    globs = (glob(segment, "[^/]") for segment in segments.split("/")[1:])
    text = "".join(f"/{each}(?![^/])" for each in globs)
    return re.compile(text.replace(re.escape(_CAPTURED), "([^/]*+)"))


class PathPattern:
    """Runs of segments, with `**` between them.

    The first and the last run have one place each, and every other is taken at its first. So no
    part of a path is tried twice.
    """

    __slots__ = ("_first", "_inner", "_last", "_last_length")

    def __init__(self, pattern: str) -> None:
        first, *rest = pattern.split("/**")
        self._first = _run(first)
        self._inner = [_run(run) for run in rest[:-1]]
        self._last = _run(rest[-1]) if rest else None
        self._last_length = rest[-1].count("/") if rest else 0

    def matches(self, path: str) -> bool:
        return self.captured(path) is not None

    def captured(self, path: str) -> tuple[str, ...] | None:
        """None if it does not match."""
        if not (found := self._first.match(path)):
            return None
        groups, end = found.groups(), len(path)
        if not self._last:
            return groups if found.end() == end else None
        for _ in range(self._last_length):
            if (end := path.rfind("/", found.end(), end)) < 0:
                return None
        if not (last := self._last.fullmatch(path, end)):
            return None
        for run in self._inner:
            if not (found := run.search(path, found.end(), end)):
                return None
            groups += found.groups()
        return groups + last.groups()


class PathIndex:
    """Patterns, filed by their segments, so that a path meets only those that begin as it does."""

    __slots__ = ("_any", "_below", "_children", "_depth", "_ending", "_others")

    def __init__(self) -> None:
        self._children: dict[str, PathIndex] = {}
        self._any: PathIndex | None = None  # for the segment "*"
        self._ending = NONE  # the patterns that end here
        self._below = NONE  # those that end here in "/**"
        self._others: list[tuple[PathPattern, int]] = []  # those that segments cannot file
        self._depth = 0

    def add(self, pattern: str, number: int) -> None:
        segments = pattern.split("/")[1:]
        self._depth = max(self._depth, len(segments))
        node = self
        while segments and ("*" not in segments[0] or segments[0] == "*"):
            if (segment := segments.pop(0)) == "*":
                node._any = node._any or PathIndex()
                node = node._any
            else:
                node = node._children.setdefault(segment, PathIndex())
        if not segments:
            node._ending |= {number}
        elif segments == ["**"]:
            node._below |= {number}
        else:
            node._others.append((PathPattern(pattern), number))

    def match(self, path: str, segments: list[str] | None = None, at: int = 1) -> Tests:
        """The patterns that match. The other arguments are for going on from an inner node."""
        segments = segments or path.split("/", self._depth + 1)
        found = NONE
        node: PathIndex | None = self
        while node:
            if node._below:
                found = found | node._below if found else node._below
            if node._others:
                found |= {number for pattern, number in node._others if pattern.matches(path)}
            if at == len(segments):
                return found | node._ending if node._ending else found
            if node._any:
                found |= node._any.match(path, segments, at + 1)
            node = node._children.get(segments[at])
            at += 1
        return found

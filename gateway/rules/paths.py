"""A path's two readings, and the patterns that they are matched against."""

import re
from collections.abc import Callable
from urllib.parse import quote, unquote

Tests = frozenset[int]  # the numbers of patterns
NONE: Tests = frozenset()


def normalise(path: str) -> str:
    """The path as the most forgiving origin would read it. The root is the empty string."""
    odd = "%" in path or ";" in path or "#" in path or "\\" in path  # thrice as fast as a regex
    if not (odd or "//" in path or "/." in path or path[-1:] == "/"):
        return path.lower()
    kept: list[str] = []
    for segment in _segments(path):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append("/" + segment)
    return "".join(kept).lower()


def has_dot_segment(path: str) -> bool:
    return any(segment in (".", "..") for segment in _segments(path))


def _segments(path: str) -> list[str]:
    decoded = unquote(path.partition("#")[0], errors="surrogateescape")
    # IIS, and any server that parses URLs as browsers do, takes a backslash for a slash.
    return [segment.partition(";")[0] for segment in decoded.replace("\\", "/").split("/")]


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


def _compile(pattern: str) -> re.Pattern[str]:
    """`**` is to segments as `*` is to characters, and is made safe in the same way."""
    first, *rest = (
        "".join(f"/{glob(segment, '[^/]')}(?![^/])" for segment in run.split("/")[1:])
        for run in pattern.split("/**")
    )
    inner = "".join(f"(?>(?:/[^/]*+)*?{run})" for run in rest[:-1])
    return re.compile(first + (f"{inner}(?:/[^/]*+)*{rest[-1]}" if rest else ""))


def without_names(pattern: str) -> str:
    return re.sub(r"\{\w+\}", "*", pattern)


def capturing(pattern: str, name: str, spell: Callable[[str], str]) -> re.Pattern[str]:
    """Its group is the segment `{name}`. `spell` is `normalise` or `as_sent`."""
    mark = "~captured~"
    marked = spell(without_names(pattern.replace(f"{{{name}}}", mark, 1)))
    return re.compile(_compile(marked).pattern.replace(re.escape(mark), "([^/]*+)"))


class PathIndex:
    """Patterns, filed by their segments, so that a path meets only those that begin as it does."""

    __slots__ = ("_any", "_below", "_children", "_depth", "_ending", "_others")

    def __init__(self) -> None:
        self._children: dict[str, PathIndex] = {}
        self._any: PathIndex | None = None  # for the segment "*"
        self._ending = NONE  # the patterns that end here
        self._below = NONE  # those that end here in "/**"
        self._others: list[tuple[re.Pattern[str], int]] = []  # those that only a regex can follow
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
            node._others.append((_compile(pattern), number))

    def match(self, path: str, segments: list[str] | None = None, at: int = 1) -> Tests:
        """The patterns that match. The other arguments are for going on from an inner node."""
        segments = segments or path.split("/", self._depth + 1)
        found = NONE
        node: PathIndex | None = self
        while node:
            if node._below:
                found = found | node._below if found else node._below
            if node._others:
                found |= {number for pattern, number in node._others if pattern.fullmatch(path)}
            if at == len(segments):
                return found | node._ending if node._ending else found
            if node._any:
                found |= node._any.match(path, segments, at + 1)
            node = node._children.get(segments[at])
            at += 1
        return found

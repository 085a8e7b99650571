"""A path's two readings, and the patterns that they are matched against."""

import re
from urllib.parse import quote, unquote

_NEEDS_WORK = re.compile(r"[%;#\\]|/[/.]|/$")


def normalise(path: str) -> str:
    """The path as the most forgiving origin would read it. The root is the empty string."""
    if not _NEEDS_WORK.search(path):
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


class PathIndex:
    """Patterns, filed under their leading literal segments: a path tries only a few of them."""

    def __init__(self) -> None:
        self._children: dict[str, PathIndex] = {}
        self._patterns: list[tuple[re.Pattern[str], int]] = []
        self._below = 0  # patterns that end here in "/**", and so need no trying
        self._depth = 0

    def add(self, pattern: str, bit: int) -> None:
        segments = pattern.split("/")[1:]
        self._depth = max(self._depth, len(segments))
        node = self
        while segments and "*" not in segments[0]:
            node = node._children.setdefault(segments.pop(0), PathIndex())
        if segments == ["**"]:
            node._below |= bit
        else:
            node._patterns.append((_compile(pattern), bit))

    def match(self, path: str) -> int:
        """The bits of all the patterns that match."""
        bits = 0
        segments = iter(path.split("/", self._depth + 1)[1:])
        node: PathIndex | None = self
        while node:
            bits |= node._below
            for pattern, bit in node._patterns:
                if pattern.fullmatch(path):
                    bits |= bit
            node = node._children.get(next(segments, "/"))
        return bits

"""Picks a few values out of JSON of any size, in bounded memory.

A streaming parser would hand Python every number of an embedding, and would hold a long string
whole. Here `json` parses what is small, and what is large is passed over a block at a time.
"""

import json
import re
from array import array
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

Path = tuple[str, ...]

# The largest value that is parsed in one go, and so the largest that can be picked.
LOOKAHEAD = 16 * 1024
_BLOCK = 512
_SHORT = 256  # tried first, so that a small value does not cost a whole lookahead

_SEPARATORS = re.compile(rb"[\s,]*+")
_BETWEEN_DOCUMENTS = re.compile(rb"(?:[][\s,]++|\{\})*+")
_KEY = re.compile(rb'("(?:[^"\\]++|\\.)*+")\s*+:\s*+')
_BLANKED_KEY = re.compile(rb'[\s,]*+("[^"]*+")\s*+:\s*+')
_SCALAR = re.compile(rb"[-+.\w]++")
_STRING_OR_BRACKET = re.compile(rb'"[^"]*+"?|[][{}]')
_CLOSERS = {b"{": b"}", b"[": b"]"}
_ALL_BUT = {
    opener: bytes(set(range(256)) - {*opener, *closer}) for opener, closer in _CLOSERS.items()
}
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
_parse_start = json.JSONDecoder().raw_decode


def value_at(document: Any, path: Path) -> Any:
    """None if there is none."""
    for step in path:
        if isinstance(document, dict):
            document = document.get(step)
        elif isinstance(document, list) and step.isdecimal() and int(step) < len(document):
            document = document[int(step)]
        else:
            return None
    return document


def _parse_at(data: bytes, at: int, room: int = _SHORT) -> tuple[Any, int]:
    """The value that starts here, and its length in bytes."""
    text = data[at : at + room].decode(errors="surrogateescape")
    try:
        value, length = _parse_start(text)
        if length < len(text) - 2 or room == LOOKAHEAD:  # or a number might go on
            return value, len(text[:length].encode(errors="surrogateescape"))
    except ValueError:
        if room == LOOKAHEAD:
            raise
    return _parse_at(data, at, LOOKAHEAD)


def _blank_escapes(data: bytes) -> bytes:
    """So that every quote that is left begins or ends a string."""
    return data.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in data else data


def members(data: bytes) -> Iterator[tuple[str, int, int, int]]:
    """Of a valid object in UTF-8: each member's name, start, value's start, and end."""
    text = _blank_escapes(data)
    at = text.index(b"{") + 1
    while key := _BLANKED_KEY.match(text, at):
        start = key.end()
        scalar = _SCALAR.match(text, start)
        end = scalar.end() if scalar else _Skip(text[start : start + 1]).find_end(text, start + 1)
        at = end or len(text)
        yield json.loads(data[key.start(1) : key.end(1)]), key.start(1), start, at


class _Skip:
    """Finds the end of a string, object or array. Escapes must have been blanked out."""

    def __init__(self, opener: bytes) -> None:
        self._opener = opener
        self._in_string = opener == b'"'
        self._depth = 0 if self._in_string else 1

    def find_end(self, text: bytes, at: int) -> int | None:
        opener = self._opener
        while at < len(text):
            if self._in_string:
                if (quote := text.find(b'"', at)) < 0:
                    return None
                at, self._in_string = quote + 1, False
                if not self._depth:
                    return at
                continue
            # Brackets of the other kind nest within ours, so they need no counting.
            start = min(len(text), at + LOOKAHEAD)
            for mark in b'"', opener, _CLOSERS[opener]:
                if (found := text.find(mark, at, start)) >= 0:
                    start = found
            at = start + _BLOCK
            if not self._passes(text[start:at]):
                return self._end_within(text, start)
        return None

    def _passes(self, block: bytes) -> bool:
        """Whether the value goes on after this block, which is then accounted for."""
        closer = _CLOSERS[self._opener]
        parts = block.split(b'"')
        brackets = b"".join(parts[::2]).translate(None, _ALL_BUT[self._opener])
        changes = array("b", brackets.replace(self._opener + closer, b"").translate(_DEPTH_CHANGES))
        if min(accumulate(changes, initial=self._depth)) <= 0:
            return False
        self._depth += sum(changes)
        self._in_string = len(parts) % 2 == 0
        return True

    def _end_within(self, text: bytes, start: int) -> int:
        steps = {self._opener: 1, _CLOSERS[self._opener]: -1}
        for token in _STRING_OR_BRACKET.finditer(text, start):
            self._depth += steps.get(token[0], 0)
            if not self._depth:
                break
        return token.end()


@dataclass(slots=True)
class _Container:
    """A large object or array on the way to a wanted value."""

    path: Path
    is_array: bool
    length: int = 0
    kept: dict[str, Any] = field(default_factory=dict)


class Scanner:
    """Calls `then` with each whole document. A large one has only what leads to `paths`.

    Documents may follow each other, and with `unwrap` an outer array's items are documents too.
    At the first thing that is not JSON it stops for good.
    """

    def __init__(
        self, paths: Collection[Path], unwrap: bool, then: Callable[[Any], object]
    ) -> None:
        self._wanted = {path[:length] for path in paths for length in range(len(path) + 1)}
        self._unwrap = unwrap
        self._then = then
        self._open: list[_Container] = []
        self._skip: _Skip | None = None
        self._rest: bytes | None = b""  # None once stopped

    def feed(self, data: bytes, last: bool = False) -> None:
        if self._rest is None:
            return
        data = self._rest + data
        try:
            self._rest = data[self._scan(data, len(data) if last else len(data) - LOOKAHEAD) :]
        except ValueError:
            self._rest = None

    def _scan(self, data: bytes, stop: int) -> int:
        """Begins nothing after `stop`. Returns how far it came."""
        blanked = _blank_escapes(data)
        at = 0
        while True:
            if self._skip:
                if (end := self._skip.find_end(blanked, at)) is None:
                    return len(data) - blanked.endswith(b"\\")
                at, self._skip = end, None
            if separators := _SEPARATORS.match(data, at):
                at = separators.end()
            if at >= stop:
                return at
            at = self._step(data, at)

    def _step(self, data: bytes, at: int) -> int:
        byte = data[at : at + 1]
        if not self._open:
            if self._unwrap and (gap := _BETWEEN_DOCUMENTS.match(data, at)) and gap.end() > at:
                return gap.end()
            if byte not in _CLOSERS:
                raise ValueError("not a document")
            return self._value(data, at, ())
        container = self._open[-1]
        if byte in b"]}":
            self._keep(self._open.pop().path, container.kept)
            return at + 1
        if container.is_array:
            step = str(container.length)
            container.length += 1
        elif key := _KEY.match(data, at):
            step, at = json.loads(key[1]) if b"\\" in key[1] else key[1][1:-1].decode(), key.end()
        else:
            raise ValueError("not a key")
        return self._value(data, at, (*container.path, step))

    def _value(self, data: bytes, at: int, path: Path) -> int:
        byte = data[at : at + 1]
        if path not in self._wanted:
            if byte == b'"' or byte in _CLOSERS:
                self._skip = _Skip(byte)
                return at + 1
            if scalar := _SCALAR.match(data, at):
                return scalar.end()
        try:
            value, length = _parse_at(data, at)
        except (ValueError, RecursionError):
            if byte in _CLOSERS:
                self._open.append(_Container(path, byte == b"["))
            elif byte == b'"':
                self._skip = _Skip(byte)
            else:
                raise ValueError("not a value") from None
            return at + 1
        if path in self._wanted:
            self._keep(path, value)
        return at + length

    def _keep(self, path: Path, value: Any) -> None:
        if path:
            self._open[-1].kept[path[-1]] = value
        else:
            self._then(value)

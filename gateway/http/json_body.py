"""Parses a request's JSON within bounds, and finds values in it. Raises ClientError."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Final

import jiter
import msgspec

from gateway.http.large_json import MAX_STRUCTURES, Repeating, parse_slowly
from gateway.http.spelling import fold_case


def parse_json(data: bytes) -> Any:
    if len(data) <= MAX_STRUCTURES:
        # Four times as fast. It never yields to another thread, and refuses what is merely odd.
        try:
            return jiter.from_json(data, catch_duplicate_keys=True, cache_mode="keys")
        except ValueError:
            pass
    return parse_slowly(data)


class _Name:
    """Each is a key of its own, so that a name which appears twice is not lost."""

    def __init__(self, kind: type, text: str) -> None:
        self.folded = fold_member(text)


_MEMBERS: Final = msgspec.json.Decoder(dict[_Name, msgspec.Raw], dec_hook=_Name)


class Outline:
    """An object whose members have been checked, and are each parsed when first asked for."""

    def __init__(self, members: dict[str, Any]) -> None:
        self._members = members

    def find_all(self, steps: Sequence[str]) -> list[Any]:
        """There is at least one step."""
        name = fold_case(steps[0])
        if name not in self._members:
            return []
        if isinstance(value := self._members[name], msgspec.Raw):
            self._members[name] = value = parse_json(bytes(value))
        return find_all(value, steps[1:])


def outline_of(data: bytes) -> Outline | None:
    """None for what only `parse_json` can judge: a large or odd body, or a name that repeats."""
    if len(data) > MAX_STRUCTURES:
        return None
    try:
        data.decode()  # msgspec does not check the text that it passes over
        listed: dict[_Name, Any] = _MEMBERS.decode(data)
    except (ValueError, RecursionError):
        return None
    members = {name.folded: value for name, value in listed.items()}
    return Outline(members) if len(members) == len(listed) else None


def fold_member(name: str) -> str:
    return name.lower() if name.isascii() else fold_case(name)


@cache
def pointer_steps(pointer: str) -> tuple[str, ...]:
    """RFC 6901."""
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])


def find_all(document: Any, steps: Sequence[str]) -> list[Any]:
    """Every value that some parser would find there. Names match in any letter case."""
    found = [document]
    for given in steps:
        step, outers = fold_case(given), found
        found = []
        for outer in outers:
            if isinstance(outer, dict):
                for name, value in pairs_of(outer):
                    if fold_member(name) == step:
                        found.append(value)
            elif isinstance(outer, list) and step.isdecimal() and int(step) < len(outer):
                found.append(outer[int(step)])
    return found


def pairs_of(members: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """With each value of a name that appears twice."""
    return members.pairs if isinstance(members, Repeating) else members.items()

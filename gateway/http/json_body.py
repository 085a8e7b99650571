"""Parses a request's JSON within bounds, and finds values in it. Raises ClientError."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Final

import jiter
import msgspec

from gateway.http.errors import ClientError
from gateway.http.spelling import fold_case

# Parsing holds the interpreter's lock between two objects or numbers, even in a thread.
MAX_VALUES = 500_000
MAX_STRUCTURES = 100_000  # arrays, objects and their members
HUGE_NUMBER = "a number in the JSON body is too large; send it as a string"
_SLICE = 256 * 1024


class _Repeating(dict[str, Any]):
    """An object in which a name appears twice. Parsers differ on which one counts."""

    pairs: list[tuple[str, Any]]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) == len(pairs):
        return members
    repeating = _Repeating(members)
    repeating.pairs = pairs
    return repeating


# The hooks for numbers do nothing but let other threads run.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_int=lambda text: int(text),
    parse_float=lambda text: float(text),
)


def _check_size(text: str) -> None:
    """Counts the punctuation outside strings, a slice at a time."""
    values = structures = 0
    in_string, escape = False, ""
    for start in range(0, len(text), _SLICE):
        piece = (escape + text[start : start + _SLICE]).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if piece.endswith("\\") else ""
        runs = piece.split('"')
        outside = "".join(runs[in_string::2])
        values += outside.count(",")
        structures += sum(map(outside.count, "[{:"))
        if values > MAX_VALUES or structures > MAX_STRUCTURES:
            raise ClientError("the JSON body has too many values; send it in several requests")
        in_string ^= len(runs) % 2 == 0


def parse_json(data: bytes) -> Any:
    if len(data) <= MAX_STRUCTURES:
        # Four times as fast. It never yields to another thread, and refuses what is merely odd.
        try:
            return jiter.from_json(data, catch_duplicate_keys=True, cache_mode="keys")
        except ValueError:
            pass
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_size(text)
        return _DECODER.decode(text)
    except RecursionError:
        raise ClientError("the JSON body is nested too deeply; flatten it") from None
    except (json.JSONDecodeError, UnicodeError):
        raise ClientError("the body is not valid JSON; check its syntax and encoding") from None
    except ValueError:
        raise ClientError(HUGE_NUMBER) from None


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
    return members.pairs if isinstance(members, _Repeating) else members.items()

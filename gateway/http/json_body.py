"""Parses a request's JSON within bounds, and finds values in it. Raises ClientError."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import jiter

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
        with contextlib.suppress(ValueError):
            return jiter.from_json(data, catch_duplicate_keys=True, cache_mode="keys")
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


@cache
def pointer_steps(pointer: str) -> tuple[str, ...]:
    """RFC 6901."""
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])


def find_all(document: Any, steps: Sequence[str]) -> list[Any]:
    """Every value that some parser would find there. Names match in any letter case."""
    found = [document]
    for step in map(fold_case, steps):
        outers, found = found, []
        for outer in outers:
            if isinstance(outer, dict):
                for name, value in pairs_of(outer):
                    if (name.lower() if name.isascii() else fold_case(name)) == step:
                        found.append(value)
            elif isinstance(outer, list) and step.isdecimal() and int(step) < len(outer):
                found.append(outer[int(step)])
    return found


def pairs_of(members: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """With each value of a name that appears twice."""
    return members.pairs if isinstance(members, _Repeating) else members.items()

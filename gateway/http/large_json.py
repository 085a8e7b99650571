"""Parses JSON that is large or odd, within bounds, and lets other threads run meanwhile."""

import json
from typing import Any

from gateway.http.errors import ClientError

# Parsing holds the interpreter's lock between two objects or numbers, even in a thread.
MAX_VALUES = 500_000
MAX_STRUCTURES = 100_000  # arrays, objects and their members
HUGE_NUMBER = "a number in the JSON body is too large; send it as a string"
_SLICE = 256 * 1024


class Repeating(dict[str, Any]):
    """An object in which a name appears twice. Parsers differ on which one counts."""

    pairs: list[tuple[str, Any]]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) == len(pairs):
        return members
    repeating = Repeating(members)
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


def parse_slowly(data: bytes) -> Any:
    """Raises ClientError."""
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

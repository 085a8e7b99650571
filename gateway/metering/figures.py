"""A cost that an upstream states outright, in a header or at a JSON pointer."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from functools import cache
from typing import Any

from gateway.http.json_body import pointer_steps
from gateway.metering.scanner import Path, value_at


def as_figure(value: object) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    # By way of its shortest spelling, so that 0.07 is seven hundredths and no more.
    return Decimal(repr(number)) if 0 <= number < math.inf else None


@cache
def _steps_and_clue(pointer: str) -> tuple[Path, bytes]:
    steps = pointer_steps(pointer)
    names = [step for step in steps if re.fullmatch(r"[A-Za-z_][\w.-]*", step, re.ASCII)]
    return steps, names[-1].encode() if names else b""


class PointerReader:
    """The last document that has a figure at the pointer decides."""

    def __init__(self, pointer: str) -> None:
        self._path, clue = _steps_and_clue(pointer)
        self.paths, self.clues = [self._path], [clue]
        self.unwraps = not (self._path and self._path[0].isdecimal())
        self.figure: Decimal | None = None

    def read(self, from_last: Iterable[Any]) -> None:
        for document in from_last:
            if (figure := as_figure(value_at(document, self._path))) is not None:
                self.figure = figure
                return

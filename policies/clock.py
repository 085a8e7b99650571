"""The time, in whole microseconds since 1970. Tests pass a clock of their own."""

import time
from collections.abc import Callable

Clock = Callable[[], int]


def wall_clock() -> int:
    return time.time_ns() // 1000

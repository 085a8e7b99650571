"""Work on bytes that have been read, and that would hold the loop for too long if done at once.

A connection that is behind stops reading, and leaves its next step here. The steps take turns, and
together get a fixed time in each turn of the loop, however many connections are behind.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from weakref import WeakKeyDictionary

_TIME_A_TURN = 0.002

Step = Callable[[], object]

_waiting: WeakKeyDictionary[asyncio.AbstractEventLoop, deque[Step]] = WeakKeyDictionary()


def add(step: Step) -> None:
    loop = asyncio.get_running_loop()
    if loop not in _waiting:
        _waiting[loop] = deque()
        loop.call_soon(_run, loop)
    _waiting[loop].append(step)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    steps, until = _waiting[loop], monotonic() + _TIME_A_TURN
    try:
        while steps:
            steps.popleft()()
            if monotonic() > until:
                break
    finally:
        if steps:
            loop.call_soon(_run, loop)
        else:
            del _waiting[loop]

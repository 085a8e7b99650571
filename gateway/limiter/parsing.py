"""Parses large bodies in one thread, at which addresses take turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

# More threads would only compete with the loop for the interpreter's lock.
_THREAD = ThreadPoolExecutor(1, "body-parser")
_TURNS: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


async def parse_in_turn(address: str, parse: Callable[[], None]) -> None:
    """An address has one body in the thread's line, so its others delay only itself."""
    turn = _TURNS.setdefault(address, asyncio.Lock())
    async with turn:
        await asyncio.wrap_future(_THREAD.submit(parse))

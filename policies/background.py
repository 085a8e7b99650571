"""Work that goes on beside requests."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine

import structlog

log = structlog.get_logger()


def repeat(step: Callable[[], Awaitable[None] | None], pause: float) -> asyncio.Task[None]:
    """Pause, take a step, and so on until cancelled. A step that fails does not end the rest."""

    async def forever() -> None:
        while True:
            await asyncio.sleep(pause)
            try:
                if unfinished := step():
                    await unfinished
            except Exception:
                log.exception("background_step_failed")

    return asyncio.create_task(forever())


_running: set[asyncio.Task[None]] = set()  # the loop itself holds a task only weakly


def spawn(work: Coroutine[object, object, None]) -> None:
    """Run it to its end, with nobody waiting."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)

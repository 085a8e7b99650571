"""Runs small steps in order, once the event loop has read all its sockets.

A step that one request queues runs after the same earlier step of all the others. So the processor
runs the same code many times in a row, from its cache, which makes each run much cheaper.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Final, TypeVar

import structlog

Argument = TypeVar("Argument")

_steps: Final[list[tuple[Callable[[Any], object], Any]]] = []

log = structlog.get_logger()


def soon(step: Callable[[Argument], object], argument: Argument) -> None:
    """As `call_soon`, but far cheaper, and what a step queues still runs in the same turn."""
    if not _steps:
        asyncio.get_running_loop().call_soon(_run)
    _steps.append((step, argument))


def is_busy() -> bool:
    """Whether any step has yet to run, or is running."""
    return len(_steps) > 0


def _run() -> None:
    try:
        for step, argument in _steps:
            try:
                step(argument)
            except Exception:  # the other requests are waiting too
                log.exception("request_failed")
    finally:
        _steps.clear()

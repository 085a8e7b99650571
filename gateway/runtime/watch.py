"""Notices when the configuration's files change."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import watchfiles

_RECHECK_EVERY_MS = 1000
# An editor may save in several steps.
_SETTLE_MS = 100


async def changes(
    watched: Callable[[], list[Path]], since: int, stop: asyncio.Event
) -> AsyncIterator[None]:
    """Yields when any of these files has changed. They were read at `since`, in nanoseconds.

    Editors rename and Kubernetes swaps a link, so the files are compared, and events only say when.
    """
    seen = _fingerprint(watched())
    if any(status.st_ctime_ns > since for status in _statuses(watched()).values()):
        yield
    async for _ in _times_to_look({path.absolute().parent for path in watched()}, stop):
        if (now := _fingerprint(watched())) != seen:
            seen = now
            yield


async def _times_to_look(folders: set[Path], stop: asyncio.Event) -> AsyncIterator[None]:
    """After each event; and each second, for mounts that send none and files named later."""
    with contextlib.suppress(OSError, RuntimeError):  # as when inotify's limits are reached
        async for _ in watchfiles.awatch(
            *folders,
            watch_filter=None,
            recursive=False,
            step=_SETTLE_MS,
            rust_timeout=_RECHECK_EVERY_MS,
            yield_on_timeout=True,
            stop_event=stop,
        ):
            yield
    while not stop.is_set():
        await asyncio.sleep(_RECHECK_EVERY_MS / 1000)
        yield


def _statuses(paths: list[Path]) -> dict[Path, os.stat_result]:
    statuses = {}
    for path in paths:
        with contextlib.suppress(OSError):
            statuses[path] = path.stat()
    return statuses


def _fingerprint(paths: list[Path]) -> dict[Path, tuple[int, int, int]]:
    return {path: (s.st_ino, s.st_size, s.st_mtime_ns) for path, s in _statuses(paths).items()}

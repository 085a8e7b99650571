"""Reads the file again without stalling requests, and notices when it changes."""

import signal

if __name__ == "__main__":  # before the slow imports: a SIGHUP may be sent to all our processes
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

import asyncio
import contextlib
import pickle
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

import watchfiles

from gateway.config.loading import Config, Overrides, load
from gateway.config.problems import ConfigError

_RECHECK_EVERY_MS = 1000
# An editor may save in several steps.
_SETTLE_MS = 100


async def load_aside(path: Path, overrides: Overrides) -> Config:
    """In another process: in a thread, parsing would hold the interpreter's lock."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "gateway.runtime.reload"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    output, _ = await process.communicate(pickle.dumps((path, overrides)))
    if process.returncode:
        raise ConfigError([f"{path}: reading it ended with status {process.returncode}"])
    outcome: Config | ConfigError = pickle.loads(output)
    if isinstance(outcome, ConfigError):
        raise outcome
    return outcome


def refuse_emptied(running: Config, new: Config) -> None:
    """A file that is rewritten in place is empty for a moment, and would list no clients."""
    if emptied := sorted(new.empty_files - running.empty_files):
        fix = "is empty, perhaps while it is rewritten; to list no clients, leave a comment in it"
        raise ConfigError([f"{name}: {fix}" for name in emptied])


def keep_fixed(running: Config, new: Config) -> tuple[Config, list[str]]:
    """The new configuration with what cannot change left as it runs, and the names of that."""
    old, settings = running.settings, new.settings
    if bool(old.upstreams) != bool(settings.upstreams):
        raise ConfigError(["adding the first upstream, or removing the last, needs a restart"])
    fixed = {
        "server.listen": (old.server.listen, settings.server.listen),
        "server.tls.listen": tuple(s.server.tls and s.server.tls.listen for s in (old, settings)),
        "server.workers": (old.server.workers, settings.server.workers),
        "decide.listen": tuple(s.decide and s.decide.listen for s in (old, settings)),
        "admin.listen": (old.admin.listen, settings.admin.listen),
        **{f"store.{key}": (was, getattr(settings.store, key)) for key, was in old.store},
    }
    changed = [name for name, (was, now) in fixed.items() if was != now]
    server = {"listen": old.server.listen, "workers": old.server.workers}
    if "server.tls.listen" in changed:
        server["tls"] = old.server.tls
    settings = settings.model_copy(
        update={
            "server": settings.server.model_copy(update=server),
            "admin": settings.admin.model_copy(update={"listen": old.admin.listen}),
            "store": old.store,
            "decide": old.decide if "decide.listen" in changed else settings.decide,
        }
    )
    return replace(new, settings=settings), changed


def _fingerprint(paths: list[Path]) -> list[tuple[Path, int, int, int]]:
    marks = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            marks.append((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return marks


async def changes(watched: Callable[[], list[Path]], stop: asyncio.Event) -> AsyncIterator[None]:
    """Yields when what any of these paths leads to has changed.

    Editors rename and Kubernetes swaps a link, so an event in the folder only prompts a look.
    So does each second, for mounts that send no events and files that were named later.
    """
    seen = _fingerprint(watched())
    async for _ in watchfiles.awatch(
        *{path.absolute().parent for path in watched()},
        watch_filter=None,
        recursive=False,
        step=_SETTLE_MS,
        rust_timeout=_RECHECK_EVERY_MS,
        yield_on_timeout=True,
        stop_event=stop,
    ):
        if (now := _fingerprint(watched())) != seen:
            seen = now
            yield


if __name__ == "__main__":
    try:
        result: Config | ConfigError = load(*pickle.load(sys.stdin.buffer))
    except ConfigError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)

"""Reads the file again without stalling requests, and says what a reload cannot change."""

import signal

if __name__ == "__main__":  # before the slow imports: a SIGHUP may be sent to all our processes
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

import asyncio
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from gateway.config.loading import Config, Overrides, load
from gateway.config.problems import ConfigError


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
    """Refuses the loss of all clients, ranges or routes, as when a file is being rewritten."""
    if emptied := sorted(new.empty_files - running.empty_files):
        fix = "is empty, perhaps while it is rewritten; to list no clients, leave a comment in it"
        raise ConfigError([f"{name}: {fix}" for name in emptied])
    had_ranges = {(each.path, each.pointer) for each in running.settings.lists if each.has_ranges}
    bare = (each for each in new.settings.lists if not (each.has_ranges or each.has_comment))
    if lost := sorted(had_ranges & {(each.path, each.pointer) for each in bare}):
        fix = "has lost all its ranges, perhaps in a download; to list none, leave only a # comment"
        raise ConfigError([f"{path}{'#' * bool(part)}{part}: {fix}" for path, part in lost])
    if _denies_by_accident(new) and not _denies_by_accident(running):
        fix = "end with an empty [[routes]] to pass the rest, or with one of only deny = true"
        raise ConfigError([f"every route denies, so no request would pass; {fix}"])


def _denies_by_accident(config: Config) -> bool:
    """The first route in a file takes the place of the default one, which passed everything."""
    return all(route.deny and not route.holds_always for route in config.settings.routes)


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


if __name__ == "__main__":
    try:
        result: Config | ConfigError = load(*pickle.load(sys.stdin.buffer))
    except ConfigError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)

"""What serving from a container needs: where to listen, and warnings of two usual mistakes."""

import os
import re
from contextlib import suppress
from pathlib import Path

import click
import structlog

from gateway.config.endpoints import Endpoint, parse_listen

log = structlog.get_logger()


def default_listen() -> Endpoint | None:
    """The image sets this, so that it holds whatever arguments the container is given."""
    text = os.environ.get("GATEWAY_LISTEN")
    try:
        return parse_listen(text, Path.cwd()) if text else None
    except ValueError as error:
        raise click.UsageError(f"GATEWAY_LISTEN: {error}") from None


def warn_if_unreachable(endpoints: list[Endpoint]) -> None:
    wanted = default_listen()
    only_loopback = endpoints and all(each.is_loopback for each in endpoints)
    if wanted and not wanted.is_loopback and only_loopback:
        log.warning(
            "listening_on_loopback",
            fix="nothing outside this container can connect;"
            f' in the file, change listen to "{wanted}"',
        )


def warn_of_file_mounts(files: list[Path], table: Path = Path("/proc/self/mountinfo")) -> None:
    """A mount of one file keeps showing the old one after an editor has saved by renaming."""
    with suppress(OSError):  # only Linux has the table
        lines = table.read_text(errors="surrogateescape").splitlines()
        mounted = {_unescape(line.split(" ")[4]) for line in lines}
        for file in files:
            if str(file.resolve()) in mounted:
                fix = "a reload may not see edits to a file mounted by itself; mount its folder"
                log.warning("file_mounted_alone", file=str(file), fix=fix)


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)

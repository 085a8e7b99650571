"""Tries a configuration on past traffic."""

import bz2
import contextlib
import gc
import gzip
import heapq
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import click
import structlog
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from gateway.cli.common import config_option, json_option, print_table
from gateway.config.loading import Config, load
from gateway.net.watchdog import raise_descriptor_limit
from gateway.simulation.reading import Log, OutOfOrder, by_time, lines_of
from gateway.simulation.replay import Replay
from policies.model import Overloaded

# By the bytes that such a file begins with.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
_TOP_SHOWN = 3
_LESS = "replay a shorter span, or fewer limits"


@click.command()
@config_option
@json_option
@click.argument(
    "logs",
    metavar="LOG...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
)
def simulate(path: Path, as_json: bool, logs: tuple[str, ...]) -> None:
    """Replay access logs through the limits, and show who would be refused.

    A LOG is in common or combined format, nginx's `main`, AWS ALB's, or the JSON of the gateway,
    Caddy, Traefik or nginx, also inside the logs of Docker or syslog. It may be packed with gzip,
    xz or bzip2; - is standard input. Several are merged by time.
    """
    config = load(path)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # the report says it all
    raise_descriptor_limit()  # an ALB writes a file every five minutes, and all are open at once
    summary = None
    with contextlib.suppress(MemoryError):  # reported below, once the replay's tables are freed
        summary = _replay(config, logs)
    if not summary:
        gc.collect()
        raise click.ClickException(f"these logs need more memory than there is; {_LESS}")
    gc.freeze()  # or the exit would search all that is left for cycles
    if summary["skipped"] and not summary["requests"]:
        raise click.ClickException(
            f"none of the {summary['skipped']:,} lines is a request in a known format, as UTF-8"
            " text; `gateway simulate --help` lists the formats"
        )
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _show(summary)


def _replay(config: Config, logs: tuple[str, ...]) -> dict[str, Any]:
    replay = Replay(config)
    gc.disable()  # a request makes no cycles, and looking for them would take a tenth of the time
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        sources = [
            Log("standard input" if name == "-" else name, _lines(name, progress), replay.reader)
            for name in logs
        ]
        try:
            replay.run(heapq.merge(*sources, key=by_time))
        except Overloaded as bound:
            raise click.ClickException(f"{bound}; {_LESS}") from None
        except OutOfOrder as error:
            raise click.ClickException(str(error)) from None
    return {
        "skipped": sum(source.skipped for source in sources),
        "out_of_order": sum(source.left_out for source in sources),
    } | replay.summary()


def _lines(name: str, progress: Progress) -> Iterator[list[str]]:
    try:
        with click.open_file(name, "rb") as opened:
            source: Any = sys.stdin.buffer if name == "-" else opened
            start = source.peek(8)
            if name != "-" and (size := Path(name).stat().st_size):
                source = progress.wrap_file(source, size, description=escape(Path(name).name))
            else:
                progress.add_task("standard input", total=None)
            for mark, unpack in _UNPACKERS.items():
                if start.startswith(mark):
                    source = unpack(source)
            text: IO[str] = io.TextIOWrapper(source, "utf-8-sig", "replace")
            yield from lines_of(text)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise click.ClickException(f"cannot read {name}: {error}") from None


def _show(summary: dict[str, Any]) -> None:
    requests, refused = summary["requests"], summary["refused"]
    denied = f", {summary['denied']:,} of them by a deny route" if summary["denied"] else ""
    click.echo(
        f"{requests:,} requests, of which {refused:,} ({refused / (requests or 1):.1%}) would be"
        f" refused{denied}. {summary['skipped']:,} other lines were skipped.\n"
    )
    for warning in summary["warnings"]:
        click.echo(f"Warning: {warning}.\n")
    limits = summary["limits"]
    print_table(
        ["limit", "requests", "refused", "subjects affected", "burst for 99%", "most refused"],
        (
            [
                name + " (shadow)" * limit["shadow"],
                limit["requests"],
                limit["refused"],
                f"{limit['subjects_refused']:,} of {'about ' * limit['subjects_estimated']}"
                f"{limit['subjects']:,} ({limit['share_of_subjects']:.1%})",
                limit.get("burst_for_99_percent", ""),
                ", ".join(f"{t['subject']} ({t['refused']:,})" for t in limit["top"][:_TOP_SHOWN]),
            ]
            for name, limit in limits.items()
        ),
    )
    for name, limit in limits.items():
        if banned := limit["subjects_banned"]:
            click.echo(
                f"\n{name} would ban {banned:,} of its subjects, whose requests while banned"
                " count as refused."
            )
    heavy = {name: limit.get("heavy_senders") for name, limit in limits.items()}
    if counts := [f"{count:,} in {name}" for name, count in heavy.items() if count]:
        click.echo(
            "\nThe bursts leave out subjects that sent over ten times the usual, as in an attack:"
            f" {', '.join(counts)}."
        )
    blind: dict[str, list[str]] = {}
    for name, limit in limits.items():
        for spot in limit["cannot_evaluate"] if requests else ():
            blind.setdefault(spot, []).append(name)
    notes = [f"{', '.join(names)}: {spot}" for spot, names in blind.items()]
    notes += summary["cannot_evaluate"] if requests else []
    if late := summary["out_of_order"]:
        notes.append(f"{late:,} lines were too far out of order, and were left out")
    if notes:
        click.echo("\nWhat this log cannot evaluate:\n" + "\n".join(f"  {note}" for note in notes))

"""Tries a configuration on past traffic."""

import contextlib
import gc
import gzip
import heapq
import io
import json
import sys
import zlib
from collections.abc import Iterator
from functools import partial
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
from gateway.simulation.reading import Log, by_time
from gateway.simulation.replay import Replay
from policies.model import Overloaded

_GZIP = b"\x1f\x8b"
# A longer line is read in pieces, and those are skipped.
_LONGEST_LINE = 128 * 1024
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
    Caddy, Traefik or nginx. It may be gzipped; - is standard input. Several are merged by time.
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
        sources = [Log(_lines(name, progress), replay.reader) for name in logs]
        try:
            replay.run(heapq.merge(*sources, key=by_time))
        except Overloaded as bound:
            raise click.ClickException(f"{bound}; {_LESS}") from None
    return {"skipped": sum(source.skipped for source in sources)} | replay.summary()


def _lines(name: str, progress: Progress) -> Iterator[str]:
    try:
        with click.open_file(name, "rb") as opened:
            source: Any = sys.stdin.buffer if name == "-" else opened
            packed = source.peek(2).startswith(_GZIP)
            if name != "-" and (size := Path(name).stat().st_size):
                source = progress.wrap_file(source, size, description=escape(Path(name).name))
            else:
                progress.add_task("standard input", total=None)
            text: IO[str] = io.TextIOWrapper(
                gzip.GzipFile(fileobj=source) if packed else source, "utf-8-sig", "replace"
            )
            yield from iter(partial(text.readline, _LONGEST_LINE), "")
    except (OSError, EOFError, zlib.error) as error:
        raise click.ClickException(f"cannot read {name}: {error}") from None


def _show(summary: dict[str, Any]) -> None:
    requests, refused = summary["requests"], summary["refused"]
    click.echo(
        f"{requests:,} requests, of which {refused:,} ({refused / (requests or 1):.1%}) would be"
        f" refused. {summary['skipped']:,} other lines were skipped.\n"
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
    blind: dict[str, list[str]] = {}
    for name, limit in limits.items():
        for spot in limit["cannot_evaluate"] if requests else ():
            blind.setdefault(spot, []).append(name)
    notes = [f"{', '.join(names)}: {spot}" for spot, names in blind.items()]
    if late := summary["out_of_order"]:
        notes.append(
            f"{late:,} lines were too far out of order, and were replayed in the file's order"
        )
    if notes:
        click.echo("\nWhat this log cannot evaluate:\n" + "\n".join(f"  {note}" for note in notes))

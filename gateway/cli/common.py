"""What the commands share."""

from collections.abc import Iterable
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from policies.rates import DOLLAR, Dollars

config_option = click.option(
    "-c",
    "--config",
    "path",
    type=click.Path(path_type=Path),
    envvar="GATEWAY_CONFIG",
    default="gateway.toml",
    metavar="FILE",
    help="The configuration; by default $GATEWAY_CONFIG, then ./gateway.toml.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_table(headings: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Numbers go to the right. Cells are text, whatever markup or control codes they hold."""
    cells = [list(row) for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        numeric = any(isinstance(row[index], int) for row in cells)
        table.add_column(_text(heading), justify="right" if numeric else "left")
    for row in cells:
        table.add_row(*(_text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    console = Console(width=1000)  # wide, so that only the terminal wraps lines
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def in_dollars(amount: float) -> str:
    return str(Dollars(round(amount * DOLLAR)))


def _text(cell: str) -> Text:
    return Text(printable(cell))

"""Prints the export as it arrives, since it may be too large to hold."""

import csv
import sys
from collections.abc import AsyncIterator, Callable
from urllib.parse import urlencode

import aiohttp
import click

from gateway.admin.export import ROWS_HEADER
from gateway.cli.admin_client import (
    AdminClient,
)
from gateway.cli.progress import progress_bar

_NO_ROWS = (
    "No rows. --period is the month in which a period began, --ended-since gives a period only"
    " from an hour after its end, and a client that used nothing has no row."
)
_TEXT_COLUMNS = 5  # of the export; the numbers follow
_BATCH = 1000  # lines that are written together, so that a table of fewer is aligned throughout


async def print_export(admin: AdminClient, query: dict[str, str], as_csv: bool) -> None:
    query = query | {"format": "json" if admin.as_json else "csv"}
    as_table = not (admin.as_json or as_csv)
    write, written = _table_writer() if as_table else _write_lines, 0
    async with admin.open("GET", f"/api/usage?{urlencode(query)}") as response:
        with progress_bar("Exporting", int(response.headers[ROWS_HEADER]) or None) as update:
            async for lines in _lines(response):
                write(lines)
                update(advance=len(lines))
                written += len(lines)
    if as_table and written == 1:
        click.echo(_NO_ROWS, err=True)


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[list[str]]:
    rest = b""
    batch: list[str] = []
    try:
        async for chunk in response.content.iter_any():
            *lines, rest = (rest + chunk).split(b"\n")
            batch += (line.decode() for line in lines)
            if len(batch) >= _BATCH:
                yield batch
                batch = []
    except aiohttp.ClientError:
        raise click.ClickException("the export was cut short; see the gateway's log") from None
    if batch:
        yield batch


def _write_lines(lines: list[str]) -> None:
    sys.stdout.write("\n".join(lines) + "\n")


def _table_writer() -> Callable[[list[str]], None]:
    """The rows may be too many to hold, so a column widens when a longer cell comes."""
    widths: dict[int, int] = {}

    def write(lines: list[str]) -> None:
        rows = list(csv.reader(lines))
        for index, column in enumerate(zip(*rows, strict=True)):
            widths[index] = max(widths.get(index, 0), *map(len, column))
        aligned = (
            "  ".join(
                cell.ljust(widths[index]) if index < _TEXT_COLUMNS else cell.rjust(widths[index])
                for index, cell in enumerate(row)
            )
            for row in rows
        )
        _write_lines(list(aligned))

    return write

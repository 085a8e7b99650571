"""`gateway audit`."""

import click

from gateway.cli.admin_client import AdminClient, Answer, admin_options, segment
from gateway.cli.common import printable


@click.command()
@click.option("--since", metavar="TIME", help="Such as 7d, or a date; by default all 13 months.")
@admin_options
def audit(admin: AdminClient, since: str | None) -> None:
    """List the changes made through the admin API, oldest first."""
    query = "" if since is None else f"?since={segment(since)}"
    entries = admin.call("GET", f"/api/audit{query}")["audit"]
    if admin.as_json:
        return
    if entries:
        _print([["time", "token", "address", "what", "reason"], *map(_row, entries)])
    else:
        click.echo("No changes.")


def _row(entry: Answer) -> list[str]:
    details = (f"{name}={text}" for name, text in entry["details"].items())
    mark = "" if entry["confirmed"] else "(unconfirmed)"
    what = " ".join(filter(None, (entry["action"], entry["who"], *details, mark)))
    cells = entry["time"], entry["token"], entry["address"], what, entry["reason"]
    return list(map(printable, cells))


def _print(rows: list[list[str]]) -> None:
    """`print_table` would take minutes over a full trail."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))

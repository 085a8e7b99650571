"""`gateway forget`."""

import sys

import click

from gateway.cli.admin_client import AdminClient, Answer, admin_options, reason_option, segment
from gateway.cli.common import in_dollars, print_table

_SHOWN = ("limit", "subject", "period_start", "period_end")


@click.command()
@click.argument("client")
@click.option(
    "--as",
    "meaning",
    type=click.Choice(["client", "claim", "both"]),
    help="What CLIENT is, if a limit per claim has usage under that name.",
)
@click.option("--yes", is_flag=True, help="Do not ask first.")
@reason_option
@admin_options
def forget(admin: AdminClient, client: str, meaning: str | None, yes: bool, reason: str) -> None:
    """Delete all that is stored under the name CLIENT, apart from its bans."""
    if not client.strip():
        raise click.UsageError("CLIENT is empty")
    if not admin.as_json:
        query = f"?as={meaning}" if meaning else ""
        _show(admin.call("GET", f"/api/forget/{segment(client)}{query}"))
    if not yes:
        if admin.as_json or not sys.stdin.isatty():
            raise click.UsageError("nothing was deleted; add --yes, since this cannot be undone")
        click.confirm("Delete it and its history? This cannot be undone", abort=True)
    admin.call("POST", "/api/forget", {"client": client, "as": meaning, "reason": reason})
    if not admin.as_json:
        click.echo("Forgotten.")


def _show(found: Answer) -> None:
    if rows := found["usage"]:
        click.echo("This usage is not yet final, so it may not have been billed:\n")
        print_table([*_SHOWN, "used"], [[*map(row.get, _SHOWN), _used(row)] for row in rows])
        click.echo()
    elif found["known"]:
        click.echo("It has no usage that is not yet final.")
    else:
        click.echo("Warning: no client of that name is listed or was seen lately.", err=True)
    if found["listed"]:
        click.echo("Warning: the file still lists it, so its next request is recorded.", err=True)


def _used(row: Answer) -> object:
    return in_dollars(row["used"]) if row.get("money") else row["used"]

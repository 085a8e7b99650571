"""`gateway usage`, `reset` and `reload`."""

import asyncio

import click

from gateway.cli.admin_client import (
    AdminClient,
    Answer,
    admin_options,
    reason_option,
    reason_query,
    segment,
)
from gateway.cli.common import in_dollars, print_table
from gateway.cli.export import print_export
from gateway.config.problems import ConfigError

_NOBODY = "no client of that name is listed, was seen lately or has used anything"


@click.command()
@click.argument("who", required=False)
@click.option("--all", "everyone", is_flag=True, help="Every client's quotas.")
@click.option("--period", metavar="YYYY-MM", help="The periods that began in that month.")
@click.option("--ended-since", metavar="DATE", help="Final rows that ended on or after it.")
@click.option("--by", metavar="PARTS", help="Split the rows by parts of `breakdown`: day,key.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the rows as CSV.")
@admin_options
def usage(
    admin: AdminClient,
    who: str | None,
    everyone: bool,
    period: str | None,
    ended_since: str | None,
    by: str | None,
    as_csv: bool,
) -> None:
    """Show the allowances of WHO, a client or an address; or export quotas' rows."""
    if everyone == (who is not None):
        raise click.UsageError("give either WHO or --all")
    if as_csv and admin.as_json:
        raise click.UsageError("give either --csv or --json")
    if who is None or period is not None or ended_since is not None or by is not None:
        query = {"client": who, "period": period, "ended_since": ended_since, "by": by}
        asyncio.run(print_export(admin, {k: v for k, v in query.items() if v is not None}, as_csv))
    elif as_csv:
        raise click.UsageError("rows of CSV go with --all, --period, --ended-since or --by")
    else:
        _show(admin, admin.call("GET", _path_of(who)))


@click.command()
@click.argument("who")
@click.option("--limit", metavar="NAME", help="Only this one.")
@reason_option
@admin_options
def reset(admin: AdminClient, who: str, limit: str | None, reason: str) -> None:
    """Restore the full allowances of WHO, across the fleet."""
    query = "" if limit is None else f"?limit={segment(limit)}"
    query += reason_query(reason, "&" if query else "?")
    title = f"Reset {limit} of " if limit else "Reset "
    _show(admin, admin.call("DELETE", _path_of(who) + query), title)


@click.command()
@reason_option
@admin_options
def reload(admin: AdminClient, reason: str) -> None:
    """Have the running gateway read its file again."""
    answer = admin.call("POST", "/api/reload" + reason_query(reason))
    if "errors" in answer:
        raise ConfigError([*answer["errors"], "The gateway keeps its previous configuration."])
    if not admin.as_json:
        click.echo("Reloaded.")
        if answer["needs_restart"]:
            click.echo(f"These change only with a restart: {', '.join(answer['needs_restart'])}")


def _path_of(who: str) -> str:
    if not who:
        raise click.UsageError("WHO is empty")
    return f"/api/usage/{segment(who)}"


def _show(admin: AdminClient, answer: Answer, title: str = "") -> None:
    if not answer["known"]:
        raise click.ClickException(_NOBODY)
    if admin.as_json:
        return
    click.echo(f"{title}{answer['who']}, tier {answer['tier']}\n")
    rows: list[list[object]] = []
    for name, limit in answer["limits"].items():
        name += " (shadow)" * limit.get("shadow", False)
        full_again = limit["resets_at"] if limit["used"] else "now"
        rows.append([name, limit["policy"], *_figures(limit, limit), full_again])
        rows += [
            [f"  {s['subject']}", "", *_figures(limit, s), ""] for s in limit.get("subjects", ())
        ]
    if rows:
        print_table(["limit", "policy", "used", "remaining", "full again"], rows)
    else:
        click.echo("No limit counts by this.")
    if names := answer.get("not_covered"):
        click.echo(f"\nNot covered, as they count by something else: {', '.join(names)}")
    if answer.get("banned"):
        click.echo("\nIt is banned; `gateway unban` ends that.")


def _figures(limit: Answer, subject: Answer) -> list[object]:
    figures = [subject["used"], subject["remaining"]]
    if limit.get("money"):
        figures = [each if each is None else in_dollars(each) for each in figures]
    return ["" if each is None else each for each in figures]

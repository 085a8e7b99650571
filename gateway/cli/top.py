"""`gateway top`: who is refused, and who is busiest."""

from collections.abc import Iterable
from itertools import zip_longest

import click

from gateway.cli.client import AdminClient, Answer, admin_options
from gateway.cli.common import print_table


@click.command()
@admin_options
def top(admin: AdminClient) -> None:
    """Show the most refused and the busiest subjects."""
    answer = admin.call("GET", "/api/top")
    if admin.as_json:
        return
    limits = answer["limits"]
    shadows = {name: lists["shadow_refused"] for name, lists in limits.items()}
    tables = [
        (["limit", "most refused", "refused", "busiest", "requests"], _side_by_side(limits)),
        (["error", "most shed", "shed"], _listed(answer["shed"], "shed")),
        (["error", "most denied", "denied"], _listed(answer["denied"], "denied")),
        (["shadow limit", "subject", "would refuse"], _listed(shadows, "shadow_refused")),
    ]
    tables = [(headings, rows) for headings, rows in tables if rows]
    for headings, rows in tables:
        print_table(headings, rows)
        click.echo()
    click.echo(f"The last {answer['minutes']} minutes." if tables else "No requests lately.")
    _warn_of_drift(admin.call("GET", "/api/fleet"))


def _warn_of_drift(fleet: Answer) -> None:
    if fleet["agree"]:
        return
    click.echo("\nWarning: the fleet's configurations differ. Give each gateway the same file.\n")
    print_table(
        ["gateway", "configuration"],
        (
            [each["name"] + " (this one)" * each["self"], each["config"]]
            for each in fleet["gateways"]
        ),
    )


def _side_by_side(limits: Answer) -> list[list[object]]:
    rows = []
    for name, limit in limits.items():
        pairs: Iterable[tuple[Answer, Answer]] = zip_longest(
            limit["refused"], limit["busiest"], fillvalue={}
        )
        for index, (refused, busy) in enumerate(pairs):
            rows.append(
                ["" if index else name, *_cells(refused, "refused"), *_cells(busy, "requests")]
            )
    return rows


def _listed(causes: Answer, measure: str) -> list[list[object]]:
    return [
        ["" if index else cause, *_cells(row, measure)]
        for cause, rows in causes.items()
        for index, row in enumerate(rows)
    ]


def _cells(row: Answer, measure: str) -> list[object]:
    clients = f" ({', '.join(row['clients'])})" if "clients" in row else ""
    return [row.get("subject", "") + clients, row.get(measure, "")]

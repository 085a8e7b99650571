"""`gateway top`: who is refused, and who is busiest."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import zip_longest
from urllib.parse import urlencode

import click

from gateway.cli.admin_client import AdminClient, Answer, admin_options
from gateway.cli.common import print_table


@click.command()
@click.option(
    "--since", metavar="WHEN", help="Such as 3d or 2027-03-01T22:00Z. Default: 5 minutes."
)
@click.option("--until", metavar="WHEN", help="The end of the span. Default: now.")
@click.option("--gateway", metavar="NAME", help="One gateway alone, in place of the fleet.")
@admin_options
def top(admin: AdminClient, **options: str | None) -> None:
    """Show the fleet's most refused and busiest subjects, paths, networks and user agents."""
    query = urlencode({name: value for name, value in options.items() if value is not None})
    answer = admin.call("GET", f"/api/top?{query}".removesuffix("?"))
    if admin.as_json:
        return
    if "senders" not in answer:
        raise click.ClickException(
            "that gateway is older than this command; upgrade it, or add --json"
        )
    limits = answer["limits"]
    shadows = {name: lists["shadow_refused"] for name, lists in limits.items()}
    tables = [
        (["limit", "most refused", "refused", "busiest", "requests"], _side_by_side(limits)),
        (["error", "most shed", "shed"], _listed(answer["shed"], "shed")),
        (["error", "most denied", "denied"], _listed(answer["denied"], "denied")),
        (["shadow limit", "subject", "would refuse"], _listed(shadows, "shadow_refused")),
        (["busiest of all", "requests"], [_cells(row, "requests") for row in answer["senders"]]),
        (["path", "requests"], _values(answer["paths"])),
        (["network", "requests"], _values(answer["networks"])),
        (["user agent", "requests"], _values(answer["user_agents"])),
    ]
    tables = [(headings, rows) for headings, rows in tables if rows]
    for headings, rows in tables:
        print_table(headings, rows)
        click.echo()
    click.echo(_scope(answer, is_empty=not tables))
    _warn_of_drift(admin.call("GET", "/api/fleet"))


def _scope(answer: Answer, is_empty: bool) -> str:
    since, until = (datetime.fromtimestamp(answer[end], UTC) for end in ("since", "until"))
    names = ", ".join(answer["gateways"]) or "no gateway"
    lines = [f"From {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC, on {names}."]
    if is_empty:
        lines.insert(0, "No requests were recorded.")
    if cause := answer["only_this_gateway"]:
        lines.append(f"This covers only this gateway since its start, because {cause}.")
    elif silent := answer["not_reporting"]:
        lines.append(
            f"Not reporting: {', '.join(silent)}. A gateway needs [admin] listen for that."
        )
    return "\n".join(lines)


def _values(rows: list[Answer]) -> list[list[object]]:
    return [[row["value"], row["requests"]] for row in rows]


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

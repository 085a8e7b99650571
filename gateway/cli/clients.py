"""`gateway client` and `adjust`."""

import click

from gateway.cli.admin_client import (
    AdminClient,
    admin_options,
    reason_option,
    reason_query,
    segment,
)
from gateway.cli.common import in_dollars, print_table


@click.command()
@click.argument("name")
@click.option("--tier", metavar="TIER")
@click.option("--billing-day", "day", metavar="N", help="From 1 to 31, after the open period.")
@click.option("--for", "length", metavar="TIME", help="End the tier then, such as 48h.")
@reason_option
@click.option("--clear", is_flag=True, help="End the stored plan instead.")
@admin_options
def client(
    admin: AdminClient,
    name: str,
    tier: str | None,
    day: str | None,
    length: str | None,
    reason: str,
    clear: bool,
) -> None:
    """Store the plan of the client NAME, or show it."""
    if not name:
        raise click.UsageError("NAME is empty")
    path, body = f"/api/clients/{segment(name)}", {"tier": tier, "billing_day": day, "for": length}
    if any(value is not None for value in body.values()):
        if clear:
            raise click.UsageError("give a plan or --clear, and not both")
        answer = admin.call("PUT", path, body | {"reason": reason})
    else:
        answer = (
            admin.call("DELETE", path + reason_query(reason)) if clear else admin.call("GET", path)
        )
    if not admin.as_json:
        plan = answer["plan"]
        until = f", until {plan['tier_until']}" if plan["tier_until"] else ""
        rows = [
            ["tier", plan["tier"], plan["tier_from"] + until],
            ["billing day", str(plan["billing_day"]), plan["billing_day_from"]],
        ]
        print_table([plan["client"], "is", "from"], rows)
    if warning := answer.get("warning"):
        click.echo(f"Warning: {warning}.", err=True)


@click.command(context_settings={"ignore_unknown_options": True})  # so that -500 is an argument
@click.argument("client")
@click.argument("limit")
@click.argument("units")
@click.option("--reason", required=True, metavar="TEXT", help="Why, for the audit trail.")
@admin_options
def adjust(admin: AdminClient, client: str, limit: str, units: str, reason: str) -> None:
    """Correct what CLIENT has used of the quota LIMIT by UNITS, such as 200 or -500."""
    body = {"client": client, "limit": limit, "units": units, "reason": reason}
    done = admin.call("POST", "/api/adjustments", body)["adjustment"]
    if not admin.as_json:
        used = in_dollars(done["used"]) if done.get("money") else done["used"]
        click.echo(f"{done['subject']} has now used {used} of {limit} in this period.")

"""The commands for bans, overrides and grants."""

import json
import sys
from typing import Any

import click
import jwt

from gateway.cli.admin_client import (
    AdminClient,
    Answer,
    admin_options,
    reason_option,
    reason_query,
    segment,
)
from gateway.cli.common import print_table
from gateway.control.change_list import BadChange
from gateway.control.key_bans import SHORT_HASH, as_hash, read_key, written_hash

_for = click.option(
    "--for", "length", metavar="TIME", help="Such as 1h30m or 2d; by default for ever."
)
_max = click.option(
    "--max", "most", default="1000", metavar="N", help="List at most this many, up to 10000."
)
_key = click.option("--key", is_flag=True, help="Read a key or token from standard input instead.")


def _read_key(who: str | None, key: bool) -> str:
    """Empty if WHO was given instead."""
    if key == bool(who):
        raise click.UsageError("give WHO or --key, and not both; --key reads standard input")
    if who:
        return ""
    try:
        text = click.prompt("Key", hide_input=True) if sys.stdin.isatty() else sys.stdin.read()
        # Bytes that are not text may arrive as surrogates. UTF-16 has a zero in each character.
        if b"\0" not in text.encode():
            written_hash(found := read_key(text))  # which refuses a hash that was cut short
            return found
    except UnicodeError:
        pass
    except BadChange as error:
        raise click.ClickException(f"standard input: {error}") from None
    raise click.ClickException("standard input is not UTF-8 text")


def _token_subject(key: str) -> str | None:
    """Read here, unverified, since the gateway is sent only the token's hash."""
    try:
        subject = jwt.decode(key, options={"verify_signature": False}).get("sub")
    except (jwt.PyJWTError, RecursionError):
        return None
    return None if subject is None else json.dumps(subject)


def _say(admin: AdminClient, answer: Answer, *lines: str) -> None:
    if not admin.as_json:
        click.echo("\n".join(lines))
    if warning := answer.get("warning"):
        click.echo(f"Warning: {warning}.", err=True)


def _until(change: Answer) -> str:
    return f"until {change['until']}" if change["until"] else "with no end"


def _list(total: int, headings: list[str], rows: list[list[Any]], what: str) -> None:
    if rows:
        print_table(headings, rows)
    if total > len(rows):
        click.echo(f"\nAnd {total - len(rows):,} more; name one, or raise --max.")
    elif not rows:
        click.echo(f"No {what}.")


@click.command()
@click.argument("who", required=False)
@_key
@_for
@reason_option
@admin_options
def ban(admin: AdminClient, who: str | None, key: bool, length: str | None, reason: str) -> None:
    """Refuse all requests from WHO: a client, an address or a range."""
    secret = _read_key(who, key)
    # A key is hashed here, so that it is in no shell's history and on no network.
    body = {"who": who or as_hash(secret), "for": length, "reason": reason}
    answer = admin.call("POST", "/api/bans", body)
    new = answer["ban"]
    lines = [f"Banned the {new['type']} {new['who']}, {_until(new)}."]
    if client := answer.get("client"):
        lines.append(f"It is a key of {client}.")
    elif subject := _token_subject(secret):
        lines.append(f"It is a token whose sub is {subject}.")
        answer["warning"] = (answer["warning"] or "").removesuffix(SHORT_HASH).rstrip("; ")
    _say(admin, answer, *lines)


@click.command()
@click.argument("who", required=False)
@_key
@reason_option
@admin_options
def unban(admin: AdminClient, who: str | None, key: bool, reason: str) -> None:
    """End the bans on WHO, automatic ones too."""
    secret = _read_key(who, key)
    answer = admin.call(
        "DELETE", f"/api/bans/{segment(who or as_hash(secret))}{reason_query(reason)}"
    )
    _say(
        admin,
        answer,
        *(f"Ended the ban on {each['who']}." for each in answer["ended"]),
        *(f"The ban on {each['who']} stays." for each in answer["remaining"]),
    )


@click.command()
@click.argument("who", default="")
@_max
@admin_options
def bans(admin: AdminClient, who: str, most: str) -> None:
    """List the bans in force, or those on WHO."""
    answer = admin.call("GET", f"/api/bans?max={segment(most)}&who={segment(who)}")
    if not admin.as_json:
        rows = [
            [b["who"], b["type"], b["limit"] or "(manual)", b["until"] or "never", b["reason"]]
            for b in answer["bans"]
        ]
        _list(answer["total"], ["who", "type", "by", "ends", "reason"], rows, "bans")


@click.command()
@click.argument("client")
@click.argument("limit")
@click.argument("number", required=False)
@click.option("--burst", metavar="N", help="For a token bucket.")
@_for
@reason_option
@click.option("--clear", is_flag=True, help="End the override instead.")
@admin_options
def override(
    admin: AdminClient,
    client: str,
    limit: str,
    number: str | None,
    burst: str | None,
    length: str | None,
    reason: str,
    clear: bool,
) -> None:
    """Give CLIENT its own NUMBER under LIMIT, such as 500/min, or unlimited."""
    if clear == bool(number):
        raise click.UsageError("give NUMBER or --clear, and not both")
    path = f"/api/overrides/{segment(limit)}/{segment(client)}"
    if clear:
        answer = admin.call("DELETE", path + reason_query(reason))
        _say(admin, answer, f"Ended the override of {limit} for {client}.")
        return
    body = {"number": number, "burst": burst, "for": length, "reason": reason}
    answer = admin.call("PUT", path, body)
    new = answer["override"]
    _say(admin, answer, f"For {new['client']}, {limit} is now {_number(new)}, {_until(new)}.")


def _number(change: Answer) -> str:
    if "amount" in change:
        return f"+{change['amount']}"
    return str(change["number"]) + (f", burst {change['burst']}" if change["burst"] else "")


@click.command()
@click.argument("client")
@click.argument("limit")
@click.argument("units", required=False)
@reason_option
@click.option("--clear", is_flag=True, help="Take back this period's grants instead.")
@admin_options
def grant(
    admin: AdminClient, client: str, limit: str, units: str | None, reason: str, clear: bool
) -> None:
    """Add UNITS to the quota LIMIT of CLIENT, for this period only."""
    if clear == bool(units):
        raise click.UsageError("give UNITS or --clear, and not both")
    if clear:
        path = f"/api/overrides/{segment(limit)}/{segment(client)}?grants=1"
        answer = admin.call("DELETE", path + reason_query(reason, "&"))
        _say(admin, answer, f"Took back {answer['ended'][0]['amount']} from {client}.")
        return
    body = {"client": client, "limit": limit, "units": units, "reason": reason}
    answer = admin.call("POST", "/api/grants", body)
    new = answer["grant"]
    _say(admin, answer, f"{new['client']} has {new['amount']} extra under {limit}, {_until(new)}.")


@click.command()
@click.argument("client", default="")
@_max
@admin_options
def overrides(admin: AdminClient, client: str, most: str) -> None:
    """List the overrides and grants in force, or those of CLIENT."""
    answer = admin.call("GET", f"/api/overrides?max={segment(most)}&who={segment(client)}")
    if not admin.as_json:
        rows = [
            [
                *(each["client"], each["limit"]),
                _number(each) + (f" (no effect: {each['problem']})" if each["problem"] else ""),
                *(each["until"] or "never", each["reason"]),
            ]
            for change in (*answer["overrides"], *answer["grants"])
            for each in (change | part for part in change.get("parts", [{}]))
        ]
        headings = ["client", "limit", "number", "ends", "reason"]
        unlisted = answer["total"] - len(answer["overrides"]) - len(answer["grants"])
        _list(len(rows) + unlisted, headings, rows, "overrides or grants")

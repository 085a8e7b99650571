"""Commands that write or check the configuration."""

import json
import os
import re
import secrets
import textwrap
from functools import partial
from importlib.resources import files
from math import inf
from pathlib import Path

import click
import tomli

from gateway.cli.common import config_option, print_table
from gateway.config.advice import may_meet, named_tiers, warnings
from gateway.config.conditions import Condition
from gateway.config.decide import proxied_only
from gateway.config.digests import digest
from gateway.config.json_schema import json_schema
from gateway.config.limits import DEFAULT_TIER, Limit
from gateway.config.loading import STARTER, load

_RECIPES = ("saas", "llm", "website")
_SECRET = "${GATEWAY_VISITOR_SECRET}"
_WIDTH = 100


@click.command()
@config_option
@click.argument("recipe", type=click.Choice(_RECIPES), required=False)
def init(path: Path, recipe: str | None) -> None:
    """Write a commented gateway.toml: the starter, or a recipe.

    The recipes are for an API with plans (saas), budgets for an LLM API (llm), and a website.
    """
    text = (
        (files("gateway") / "recipes" / f"{recipe}.toml").read_text("utf-8") if recipe else STARTER
    )
    has_secret = _SECRET in text
    text = text.replace(_SECRET, secrets.token_hex(32))
    opener = partial(os.open, mode=0o600 if has_secret else 0o666)
    try:
        with open(path, "x", encoding="utf-8", opener=opener) as file:
            file.write(text)
    except FileExistsError:
        raise click.ClickException(f"{path} already exists, and was left as it is") from None
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    upstream = next(iter(tomli.loads(text)["upstreams"]))
    variables = sorted(set(re.findall(r"^[^#\n]*\$\{(\w+)\}", text, re.MULTILINE)))
    setting = f" set {', '.join(variables)}," if variables else ""
    steps = f"Point its [upstreams.{upstream}] at your service,{setting} then: gateway run"
    click.echo(f"Wrote {path}. {steps}")
    if has_secret:
        click.echo("It holds a new secret, so only its owner can read it.")


@click.command()
def schema() -> None:
    """Print the file's JSON Schema, for editors."""
    click.echo(json.dumps(json_schema(), indent=2))


@click.command()
@config_option
@click.option("--strict", is_flag=True, help="Fail on warnings too, with exit status 1.")
def check(path: Path, strict: bool) -> None:
    """Validate the configuration, and show the limits by tier."""
    config = load(path)
    limits = config.settings.limits
    if limits:
        tiers = sorted((named_tiers(config) | config.tiers) - {DEFAULT_TIER})
        _print_limits(limits, [DEFAULT_TIER, *tiers])
    if config.settings.decide:
        for note in proxied_only(config.settings.routes, limits):
            click.echo(f"note: {note}", err=True)
    advice = list(warnings(config))
    for warning in advice:
        click.echo(f"warning: {warning}", err=True)
    if strict and advice:
        raise click.ClickException(f"{path} has warnings, and --strict allows none")
    counts = {
        "upstream": len(config.settings.upstreams),
        "limit": len(limits),
        "listed client": len(config.by_name),
    }
    summary = ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in counts.items())
    click.echo(f"{path} is valid: {summary}")


def _print_limits(limits: dict[str, Limit], tiers: list[str]) -> None:
    print_table(
        ["limit", "per", "algorithm", *tiers],
        (
            [
                name + " (shadow)" * limit.shadow,
                " + ".join(map(str, limit.per)),
                limit.algorithm if limit.rate else limit.kind,
                *(_numbers(limit, tier) for tier in tiers),
            ]
            for name, limit in limits.items()
        ),
    )
    click.echo()
    # Conditions can be of any length, so they are not a column.
    if scopes := [_scope(name, each) for name, each in limits.items() if each.match or each.unless]:
        click.echo("\n".join(scopes) + "\n")


def _numbers(limit: Limit, tier: str) -> str:
    if not may_meet(limit, tier):
        return "-"
    if not (numbers := limit.numbers(tier)):
        return "unlimited"
    overage = limit.overage if numbers.overage is None else numbers.overage
    if not overage:
        return str(numbers)
    return f"{numbers}, overage " + ("unlimited" if overage == inf else f"{float(overage):g}%")


def _scope(name: str, limit: Limit) -> str:
    def listed(conditions: list[Condition]) -> str:
        return " or ".join(str(each).replace(",", ", ") for each in conditions)

    text = f"{name} applies to: {listed(limit.match) if limit.match else 'all'}"
    text += f"; except {listed(limit.unless)}" if limit.unless else ""
    return textwrap.fill(text, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)


@click.command()
@click.argument("name")
@click.option("--tier", help="The client's tier.")
def key(name: str, tier: str | None) -> None:
    """Make a key for a client, and print the lines that list it."""
    if not all(text.strip() and text.isprintable() for text in (name, tier or "default")):
        raise click.BadParameter("a name is one line of text")
    secret = "gw_" + secrets.token_urlsafe(32)
    quoted = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
    # The key goes to standard error, so that `>> gateway.toml` takes only its hash.
    click.echo(f"The key, shown only this once:\n\n    {secret}\n", err=True)
    click.echo("Add this to gateway.toml, or the hash to the keys that the client has:", err=True)
    click.echo(f'\n[clients.{quoted}]\nkeys = ["sha256:{digest(secret).hex()}"]')
    if tier:
        click.echo(f"tier = {json.dumps(tier, ensure_ascii=False)}")

"""Commands that talk to a running gateway's admin listener."""

import asyncio
import json
import os
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import click
from yarl import URL

from gateway.admin.api import SERVER_NAME
from gateway.cli.common import config_option, json_option, print_table
from gateway.config.loading import load_admin
from gateway.config.problems import ConfigError
from gateway.config.values import Endpoint, parse_listen, parse_server_url

# A reload may have a large file to read.
_TIMEOUT = 60
_NOBODY = "no client of that name is listed, was seen lately or has used anything"
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Answer = dict[str, Any]


def _locate(path: Path, url: str | None, token: str | None) -> tuple[Endpoint, str | None]:
    if url:  # the file's token is for the file's listener, and is not sent to any other
        try:
            parse = parse_server_url if "://" in url else parse_listen
            endpoint = parse(url, Path.cwd())
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--admin") from None
    else:
        admin = load_admin(path, with_token=not token)
        if not admin.listen:
            raise click.ClickException(f"{path} has no [admin] listen; set it, or give --admin URL")
        endpoint, token = admin.listen, token or admin.token
    endpoint = endpoint._replace(host=_WILDCARDS.get(endpoint.host, endpoint.host))
    return endpoint, token or os.environ.get("GATEWAY_ADMIN_TOKEN")


async def _request(endpoint: Endpoint, token: str | None, method: str, path: str) -> Answer:
    connector = aiohttp.UnixConnector(endpoint.path) if endpoint.path else None
    url = URL(("http://localhost" if endpoint.path else endpoint.url) + path, encoded=True)
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            session.request(method, url, headers=headers, allow_redirects=False) as response,
        ):
            if response.headers.get("Server") != SERVER_NAME:
                raise click.ClickException(f"{endpoint.url} is not a gateway's admin listener")
            answer: Answer = await response.json()
    except (aiohttp.ClientError, OSError):
        raise click.ClickException(f"no answer from {endpoint.url}; is it running?") from None
    if response.status == 401:
        raise click.ClickException(
            "the token is wrong or missing; give the running one with --token"
        )
    if not response.ok and "errors" not in answer:
        raise click.ClickException(str(answer.get("message", response.reason)))
    return answer


def _admin_command(method: str, route: str) -> Callable[[Callable[[Answer], None]], click.Command]:
    """Makes a command of a function that prints the listener's answer."""

    def decorate(show: Callable[[Answer], None]) -> click.Command:
        @config_option
        @click.option("--admin", "url", metavar="URL", help="Instead of the file's [admin] listen.")
        @click.option("--token", help="Instead of the file's, or of $GATEWAY_ADMIN_TOKEN.")
        @json_option
        @wraps(show)
        def command(
            path: Path, url: str | None, token: str | None, as_json: bool, who: str = ""
        ) -> None:
            target = route.format(who=quote(who, safe="", errors="replace"))
            answer = asyncio.run(_request(*_locate(path, url, token), method, target))
            if as_json:
                click.echo(json.dumps(answer, indent=2))
            if "errors" in answer:
                raise ConfigError([*answer["errors"], "The gateway goes on as it was."])
            if not answer.get("known", True):
                raise click.ClickException(_NOBODY)
            if not as_json:
                show(answer)

        return click.command()(click.argument("who")(command) if "{who}" in route else command)

    return decorate


@_admin_command("GET", "/api/top")
def top(answer: Answer) -> None:
    """Show the most refused and the busiest subjects."""
    rows = []
    for name, limit in answer["limits"].items():
        pairs: Iterable[tuple[Answer, Answer]] = zip_longest(
            limit["refused"], limit["busiest"], fillvalue={}
        )
        for index, (refused, busy) in enumerate(pairs):
            rows.append(
                [
                    "" if index else name,
                    *(refused.get(column, "") for column in ("subject", "refused")),
                    *(busy.get(column, "") for column in ("subject", "requests")),
                ]
            )
    if rows:
        print_table(["limit", "most refused", "refused", "busiest", "requests"], rows)
    click.echo(f"\nThe last {answer['minutes']} minutes." if rows else "No requests lately.")


def _show_usage(answer: Answer) -> None:
    click.echo(f"{answer['who']}, tier {answer['tier']}\n")
    if not answer["limits"]:
        click.echo("No limit counts by this.")
        return
    print_table(
        ["limit", "policy", "used", "remaining", "whole again"],
        (
            [
                name + " (shadow)" * limit.get("shadow", False),
                *(limit[column] for column in ("policy", "used", "remaining")),
                limit["resets_at"] if limit["used"] else "now",
            ]
            for name, limit in answer["limits"].items()
        ),
    )


@_admin_command("GET", "/api/usage/{who}")
def usage(answer: Answer) -> None:
    """Show the allowances of WHO: a client's name or an address."""
    _show_usage(answer)


@_admin_command("DELETE", "/api/usage/{who}")
def reset(answer: Answer) -> None:
    """Make the allowances of WHO whole again, across the fleet."""
    click.echo("Reset ", nl=False)
    _show_usage(answer)


@_admin_command("POST", "/api/reload")
def reload(answer: Answer) -> None:
    """Have the running gateway read its file again."""
    click.echo("Reloaded.")
    if answer["needs_restart"]:
        click.echo(f"These change only with a restart: {', '.join(answer['needs_restart'])}")

"""How a command reaches a running gateway's admin listener."""

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import click
from yarl import URL

from gateway.admin.api import SERVER_NAME
from gateway.admin.calls import KEY_HEADER
from gateway.cli.common import config_option, json_option
from gateway.config.admin import ROLES, Admin
from gateway.config.endpoints import Endpoint, parse_listen, parse_server_url
from gateway.config.loading import load_admin

# A reload may have a large file to read.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=60, sock_read=60)
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TOKEN_VARIABLE = "GATEWAY_ADMIN_TOKEN"
_RETRY_PAUSES = (0.2, 1.0, 2.0)

Answer = dict[str, Any]
Headers = dict[str, str]


class _Unavailable(click.ClickException):
    """The gateway or its store did not answer."""


class _Unconfirmed(_Unavailable):
    """There was no answer, but the call may have taken effect."""


reason_option = click.option("--reason", default="", help="Why. It goes in the audit trail.")


def reason_query(reason: str, start: str = "?") -> str:
    """For a call that has no body in which to give it."""
    return f"{start}reason={segment(reason)}" if reason else ""


def segment(text: str) -> str:
    """The text as one part of a URL."""
    return quote(text, safe="", errors="replace")


@dataclass
class AdminClient:
    endpoint: Endpoint
    token: str | None
    as_json: bool

    def call(self, method: str, path: str, body: object = None) -> Answer:
        """With --json, this also prints the answer."""

        async def exchange(headers: Headers) -> Answer:
            async with self.open(method, path, headers, json=body) as response:
                answer: Answer = await response.json()
                return answer

        answer = asyncio.run(exchange({}) if method == "GET" else self.change(exchange))
        if self.as_json:
            click.echo(json.dumps(answer, indent=2))
        return answer

    async def change(self, attempt: Callable[[Headers], Awaitable[Answer]]) -> Answer:
        """Tries again, with the same Idempotency-Key, while it is unknown whether it was made."""
        headers = {KEY_HEADER: secrets.token_hex(16)}
        try:
            return await attempt(headers)
        except _Unconfirmed as error:
            problem = error.message
        for pause in _RETRY_PAUSES:
            await asyncio.sleep(pause)
            with suppress(_Unavailable):
                if not await self._knows_idempotency_keys():
                    break
                return await attempt(headers)
        raise click.ClickException(
            f"{problem}\nThe change may have been made; `gateway audit` shows whether it was."
        )

    async def _knows_idempotency_keys(self) -> bool:
        """A gateway of 0.2.0 ignores them, and would grant twice. It also lacks /api/token."""
        try:
            async with self.open("GET", "/api/token"):
                return True
        except _Unavailable:
            raise
        except click.ClickException:
            return False

    @asynccontextmanager
    async def open(
        self, method: str, path: str, headers: Headers | None = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A refusal is raised, unless it lists a configuration's `errors`."""
        endpoint = self.endpoint
        connector = aiohttp.UnixConnector(endpoint.path) if endpoint.path else None
        url = URL(("http://localhost" if endpoint.path else endpoint.url) + path, encoded=True)
        bearer = {"Authorization": f"Bearer {self.token.strip()}"} if self.token else {}
        headers = bearer | (headers or {})
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session,
                session.request(
                    method, url, headers=headers, allow_redirects=False, **options
                ) as response,
            ):
                await self._raise_refusal(response)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            unsent = isinstance(
                error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            )
            kind = _Unavailable if unsent else _Unconfirmed
            raise kind(f"no answer from {endpoint.url}; is it running?") from None

    async def _raise_refusal(self, response: aiohttp.ClientResponse) -> None:
        if response.headers.get("Server") != SERVER_NAME:
            raise click.ClickException(f"{self.endpoint.url} is not a gateway's admin listener")
        if response.status == 401:
            raise click.ClickException(
                "the token is wrong or missing; give the running gateway's token with --token"
            )
        if response.ok:
            return
        if response.content_type != "application/json":
            raise click.ClickException(
                f"the gateway answered {response.status} {response.reason};"
                " see its log, and check that it is not older than this command"
            )
        answer = await response.json()
        message = str(answer.get("message", response.reason))
        unchanged = response.method == "GET" or not answer.get("changed", True)
        if response.status == 503 and unchanged:
            advice = "Run this again when the store is back. The gateway's log says more."
            raise _Unavailable(f"{message}\n{advice}")
        if response.status == 503 or answer.get("error") == "in_progress":
            raise _Unconfirmed(message)
        if "errors" not in answer:
            raise click.ClickException(message)


def admin_options(function: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that find the listener, and an AdminClient as `admin`."""

    @config_option
    @click.option("--admin", "url", metavar="URL", help="Instead of the file's [admin] listen.")
    @click.option("--token", help="Instead of the file's, or of $GATEWAY_ADMIN_TOKEN.")
    @json_option
    @wraps(function)
    def command(path: Path, url: str | None, token: str | None, as_json: bool, **more: Any) -> None:
        function(admin=AdminClient(*_locate(path, url, token), as_json), **more)

    return command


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
        endpoint, token = admin.listen, token or _token_for(admin)
    endpoint = endpoint._replace(host=_WILDCARDS.get(endpoint.host, endpoint.host))
    return endpoint, token or os.environ.get(_TOKEN_VARIABLE)


def _token_for(admin: Admin) -> str | None:
    """`admin.token`, then the variable, then the named token of the highest role. No hash."""
    named = sorted(admin.tokens.values(), key=lambda each: -ROLES.index(each.role))
    tokens = admin.token, os.environ.get(_TOKEN_VARIABLE, ""), *(each.token for each in named)
    return next((each for each in tokens if each and not each.lower().startswith("sha256:")), None)

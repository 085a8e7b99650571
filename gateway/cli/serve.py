"""Commands that serve."""

import asyncio
import contextlib
import json
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import structlog
import tomli
import uvloop
from aiohttp import web
from click.core import ParameterSource

from gateway.admin.api import Admin
from gateway.admin.history import HISTORY
from gateway.build import BUILD
from gateway.cli import container
from gateway.cli.common import config_option
from gateway.config.endpoints import parse_listen, parse_server_url
from gateway.config.loading import STARTER, Config, Overrides, build, read
from gateway.config.problems import Document
from gateway.downstream import sockets
from gateway.runtime.supervisor import Supervisor
from gateway.runtime.worker import USAGE_LOST
from gateway.telemetry import logs
from policies.rates import parse_rate

log = structlog.get_logger()


def _checked_by(parse: Callable[[str], object]) -> Callable[..., Any]:
    def check(
        ctx: click.Context, option: click.Parameter, given: str | tuple[str, ...] | None
    ) -> object:
        for text in [given] if isinstance(given, str) else given or ():
            try:
                parse(text)
            except ValueError as error:
                raise click.BadParameter(str(error)) from None
        return given

    return check


def _listen_option(name: str, text: str) -> Callable[..., Any]:
    def parse(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str]:
        try:  # a socket's path starts here, not at the file's folder
            return [str(parse_listen(address, Path.cwd())) for address in given]
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(name, metavar="ADDR", multiple=True, callback=parse, help=text)


@click.command()
@config_option
@_listen_option("--listen", "Instead of [server] listen.")
@click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="Instead of [server] workers."
)
@click.option("--watch", is_flag=True, help="Reload when the file changes.")
@click.option(
    "--upstream",
    metavar="URL",
    callback=_checked_by(lambda url: parse_server_url(url, Path.cwd())),
    help="Serve this one upstream, with no file.",
)
@click.option(
    "--limit",
    metavar="RATE",
    callback=_checked_by(parse_rate),
    help="With --upstream: the limit for each address, such as 100/min.",
)
@click.pass_context
def run(
    ctx: click.Context,
    path: Path,
    listen: list[str],
    workers: int | None,
    watch: bool,
    upstream: str | None,
    limit: str | None,
) -> None:
    """Serve the configuration, or one upstream with one limit."""
    overrides = {
        key: value for key, value in {"listen": listen, "workers": workers}.items() if value
    }
    if not upstream and not limit:
        watch_since = time.time_ns() if watch else None
        document = read(path)
        overrides = _default_listen(document.content) | overrides
        config = build(document, path.absolute().parent, overrides)
        _run(_serve(config, path, overrides, watch_since))
        return
    if not (upstream and limit):
        raise click.UsageError("--upstream and --limit go together")
    if watch or ctx.get_parameter_source("path") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--upstream serves with no file, so it takes neither -c nor --watch")
    content = {
        "upstreams": {"api": {"url": upstream}},
        "limits": {"ip": {"per": "ip", "rate": limit}},
    }
    overrides = _default_listen(content) | overrides
    _run(_serve(build(Document("the command line", content), Path.cwd(), overrides)))


def _default_listen(content: dict[str, Any]) -> Overrides:
    server, listen = content.get("server"), container.default_listen()
    stated = isinstance(server, dict) and "listen" in server
    return {"listen": [str(listen)]} if listen and not stated else {}


def _run(serving: Coroutine[None, None, None]) -> None:
    logs.configure()
    try:
        uvloop.run(serving)
    except sockets.ListenError as error:
        raise click.ClickException(str(error)) from None


async def _serve(
    config: Config,
    path: Path | None = None,
    overrides: Overrides | None = None,
    watch_since: int | None = None,
    on_ready: Callable[[Supervisor], None] | None = None,
) -> None:
    supervisor = Supervisor(config, path, overrides or {})
    log.info("starting", version=version("gateway"), build=BUILD)
    await supervisor.start(watch_since)
    admin = await Admin(supervisor).serve()
    log.info(
        "listening",
        urls=[endpoint.url for endpoint in supervisor.endpoints],
        admin=next((endpoint.url for endpoint in supervisor.admin_endpoints), None),
        workers=config.settings.server.workers,
        store="redis" if config.settings.store.url else "memory",
    )
    container.warn_if_unreachable(supervisor.endpoints)
    container.warn_of_file_mounts([path, *config.settings.files] if path else [])
    if on_ready:
        on_ready(supervisor)
    await supervisor.stopping.wait()
    saved = await supervisor.drain(admin.app[HISTORY].save)
    await admin.cleanup()
    if not saved:
        raise click.exceptions.Exit(USAGE_LOST)


@click.command()
@_listen_option("--listen", "Instead of 127.0.0.1:8080.")
def demo(listen: list[str]) -> None:
    """Serve the starter limits in front of a built-in origin."""
    _run(_demo(listen))


class _DemoOrigin:
    """It says what it saw. For /slow it has only four workers, and each needs 100 ms."""

    def __init__(self) -> None:
        self._workers = asyncio.Semaphore(4)

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        seen: dict[str, object] = {
            "method": request.method,
            "path": request.path,
            "client": request.headers.get("X-Gateway-Client"),
            "tier": request.headers.get("X-Gateway-Tier", "anonymous"),
        }
        if request.path == "/slow":
            arrived = time.monotonic()
            async with self._workers:
                await asyncio.sleep(0.1)
            seen["ms_at_origin"] = round((time.monotonic() - arrived) * 1000)
        return web.Response(text=json.dumps(seen) + "\n", content_type="application/json")


async def _demo(listen: list[str]) -> None:
    origin = web.ServerRunner(web.Server(_DemoOrigin(), access_log=None), shutdown_timeout=0.5)
    await origin.setup()
    await web.TCPSite(origin, "127.0.0.1", 0).start()
    token = secrets.token_urlsafe(12)
    content = tomli.loads(STARTER)
    content["upstreams"]["api"]["url"] = f"http://127.0.0.1:{origin.addresses[0][1]}"
    folder = tempfile.TemporaryDirectory()  # so that the demo leaves no file behind
    content |= {
        "store": {"file": f"{folder.name}/gateway.db"},
        "admin": {"listen": _free_port(9090), "token": token},
        "clients": {"startup": {"keys": "demo-free"}, "acme": {"keys": "demo-pro", "tier": "pro"}},
    }
    overrides: Overrides = {"usage_path": "/rate_limit"} | ({"listen": listen} if listen else {})

    def introduce(supervisor: Supervisor) -> None:
        url = supervisor.endpoints[0].url
        click.echo(_TOUR.format(url=url, admin=supervisor.admin_endpoints[0].url, token=token))

    try:
        await _serve(
            build(Document("the demo", content), Path.cwd(), overrides), on_ready=introduce
        )
    finally:
        await origin.cleanup()
        folder.cleanup()


def _free_port(preferred: int) -> int:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", preferred)):
        return preferred
    return 0


_TOUR = """
The starter limits are serving at {url}. In another terminal, try:

  # A request, and the fields that say where you stand
  curl -i {url}/hello

  # Without a key: a burst of 15, then 429s
  for i in $(seq 20); do curl -s {url}/hello; done

  # A pro key has its own, larger allowance (demo-free is a key too)
  curl -i -H 'X-API-Key: demo-pro' {url}/hello

  # An expensive endpoint: three a minute
  for i in 1 2 3 4; do curl -si -X POST -H 'X-API-Key: demo-pro' {url}/exports; done

  # What is left, without spending any
  curl -H 'X-API-Key: demo-pro' {url}/rate_limit

  # 40 callers crowd an origin with 4 workers. The queue finds its limit, and ms_at_origin falls
  curl -sZ --parallel-immediate --parallel-max 40 -H 'X-API-Key: demo-pro' '{url}/slow?[1-240]'

Watch it live at {admin}/#token={token}
Ctrl-C stops it.
"""

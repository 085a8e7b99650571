"""`gateway run`."""

import time
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import structlog
import uvloop
from click.core import ParameterSource

from gateway.admin.api import Admin
from gateway.admin.history import HISTORY
from gateway.build import BUILD
from gateway.cli import container
from gateway.cli.common import config_option
from gateway.config.endpoints import parse_listen, parse_server_url
from gateway.config.loading import Config, Overrides, build, read
from gateway.config.problems import Document
from gateway.downstream import sockets
from gateway.runtime.supervisor import Supervisor
from gateway.runtime.worker import USAGE_LOST
from gateway.telemetry import logs
from policies.rates import parse_rate

log = structlog.get_logger()


def _checked_by(parse: Callable[[str], object]) -> Callable[..., Any]:
    def check(ctx: click.Context, option: click.Parameter, given: str | None) -> str | None:
        if given is not None:
            try:
                parse(given)
            except ValueError as error:
                raise click.BadParameter(str(error)) from None
        return given

    return check


def listen_option(name: str, text: str) -> Callable[..., Any]:
    def parse(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str]:
        try:  # a socket's path starts here, not at the file's folder
            return [str(parse_listen(address, Path.cwd())) for address in given]
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(name, metavar="ADDR", multiple=True, callback=parse, help=text)


@click.command()
@config_option
@listen_option("--listen", "Instead of [server] listen.")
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
        run_loop(serve(config, path, overrides, watch_since))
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
    run_loop(serve(build(Document("the command line", content), Path.cwd(), overrides)))


def _default_listen(content: dict[str, Any]) -> Overrides:
    server, listen = content.get("server"), container.default_listen()
    stated = isinstance(server, dict) and "listen" in server
    return {"listen": [str(listen)]} if listen and not stated else {}


def run_loop(serving: Coroutine[None, None, None]) -> None:
    logs.configure()
    try:
        uvloop.run(serving)
    except sockets.ListenError as error:
        raise click.ClickException(str(error)) from None


async def serve(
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

"""`gateway demo`: the starter limits in front of a built-in origin."""

import asyncio
import contextlib
import json
import secrets
import socket
import tempfile
import time
from pathlib import Path

import click
import tomli
from aiohttp import web

from gateway.cli.serve import listen_option, run_loop, serve
from gateway.config.loading import STARTER, Overrides, build
from gateway.config.problems import Document
from gateway.runtime.supervisor import Supervisor


@click.command()
@listen_option("--listen", "Instead of 127.0.0.1:8080.")
def demo(listen: list[str]) -> None:
    """Serve the starter limits in front of a built-in origin."""
    run_loop(_demo(listen))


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
        await serve(build(Document("the demo", content), Path.cwd(), overrides), on_ready=introduce)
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

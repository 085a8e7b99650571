"""The Dockerfile's own ENV, ENTRYPOINT, CMD and HEALTHCHECK lines, run without a container."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from structlog.testing import capture_logs

from gateway.cli import container
from gateway.config.loading import STARTER
from tests.support.gateway import ADMIN, COMMAND
from tests.support.waiting import free_port, until
from tests.support.wire import Wire, request_bytes

DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text()
PROXY_PROTOCOL = 'server = { proxy_protocol = true, trusted_proxies = "private" }\n'
V2 = b"\r\n\r\n\x00\r\nQUIT\n"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")


class Image:
    """A free port of 127.0.0.2 stands for port 8080 of every address."""

    def __init__(self):
        self.port = free_port()
        text = DOCKERFILE.replace("0.0.0.0:8080", f"127.0.0.2:{self.port}")
        self.env = dict(re.findall(r"^ENV (GATEWAY_\w+)=(\S+)", text, re.MULTILINE))
        self.check, entrypoint, self.cmd = map(json.loads, re.findall(r"[DT] (\[.*\])", text))
        assert entrypoint == [Path(COMMAND).name] and self.check[0] == "python"

    def is_healthy(self):
        env = os.environ | {"GATEWAY_LISTEN": f"0.0.0.0:{self.port}"}
        check = subprocess.run([sys.executable, *self.check[1:]], env=env, capture_output=True)
        return check.returncode == 0


@pytest.fixture
def image():
    return Image()


@pytest.mark.parametrize(
    "toml, arguments",
    [
        ('server.listen = "127.0.0.1:0"', None),
        (STARTER, ["run", "--watch"]),
        ("", ["run", "--watch"]),
        ("", ["run", "--upstream", "$ORIGIN", "--limit", "5/s"]),
    ],
    ids=["default command", "starter", "no listen", "no file"],
)
async def test_it_serves_whatever_the_arguments(start_gateway, origin, image, toml, arguments):
    arguments = [each.replace("$ORIGIN", origin.url) for each in arguments or image.cmd]
    env = image.env | {"GATEWAY_UPSTREAM": origin.url}
    gateway = await start_gateway(toml, arguments=arguments, env=env)
    assert gateway.urls == [f"http://127.0.0.2:{image.port}"] and image.is_healthy()
    with await gateway.connect(host="127.0.0.2") as wire:
        assert (await wire.request()).status == 200
    assert await gateway.stop() == 0
    assert not image.is_healthy()


async def test_one_that_nobody_can_reach_is_unhealthy_and_says_why(start_gateway, image):
    toml = f'server.listen = "127.0.0.1:{image.port}"'
    env = {"GATEWAY_LISTEN": f"0.0.0.0:{image.port}"}
    gateway = await start_gateway(toml, arguments=["run"], env=env)
    assert not image.is_healthy()
    assert (
        'listen to "0.0.0.0:'
        in (await until(lambda: gateway.events("listening_on_loopback")))[0]["fix"]
    )


async def test_a_frozen_gateway_is_unhealthy(start_gateway, image):
    gateway = await start_gateway(arguments=image.cmd, env=image.env)
    gateway.process.send_signal(signal.SIGSTOP)
    try:
        assert not image.is_healthy()
    finally:
        gateway.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("server", ["", PROXY_PROTOCOL], ids=["plain", "proxy_protocol"])
async def test_the_health_check_leaves_no_trace(start_gateway, origin, image, server):
    toml = f"{ADMIN}{server}log.access = true"
    gateway = await start_gateway(toml, arguments=image.cmd, env=image.env)
    assert image.is_healthy()
    assert not any(await gateway.samples("gateway_errors_total"))
    assert not any(await gateway.samples("gateway_responses_total"))
    await gateway.stop()
    assert not origin.requests and not gateway.events("request", "proxy_protocol_refused")


async def test_readiness_is_answered_with_or_without_a_proxy_header(start_gateway):
    gateway = await start_gateway(ADMIN + PROXY_PROTOCOL)
    headers = [
        b"",
        b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n",
        V2 + b"\x20\x00\x00\x00",
        V2 + b"\x21\x11\x00\x54" + bytes(0x54),  # as an NLB's, with its padding
    ]
    for header in headers:
        data = header + request_bytes("/readyz")
        for cut in 3, 14, len(header), len(data):
            with await Wire.to(urlsplit(gateway.admin_url).port) as wire:
                wire.send(data[:cut])
                await asyncio.sleep(0.01)
                wire.send(data[cut:])
                assert (await wire.response()).status == 200
                assert (await wire.request("/healthz")).status == 200


def test_a_file_that_is_mounted_by_itself_is_pointed_out(tmp_path):
    alone, in_folder = tmp_path / "my gateway.toml", tmp_path / "clients.toml"
    points = tmp_path, str(alone).replace(" ", r"\040")
    table = tmp_path / "mountinfo"
    table.write_text("".join(f"30 20 8:1 /a {point} ro - ext4 /dev/sda1 rw\n" for point in points))
    with capture_logs() as logged:
        container.warn_of_file_mounts([alone, in_folder], table)
    assert [(line["event"], line["file"]) for line in logged] == [
        ("file_mounted_alone", str(alone))
    ]

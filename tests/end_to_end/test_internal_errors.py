"""A fault in our own code costs one request, and is counted as ours."""

import pytest

from tests.end_to_end.test_decide import about, decide, decide_port
from tests.support.gateway import ADMIN, ANY_KEY, Gateway
from tests.support.wire import Wire

# Python imports sitecustomize as it starts, so this breaks one step of the real command.
# Calls within compiled code cannot be redirected, so each fault is in something that it calls.
FAULT = """
import {module} as module

def fails_once(*_, **__):
    module.{step} = working
    raise RuntimeError("a planted fault")

working, module.{step} = module.{step}, fails_once
"""


@pytest.fixture
async def start_faulty(origin, tmp_path):
    """The fault must be logged, once."""
    gateway = Gateway(tmp_path)
    gateway.env["PYTHONPATH"] = f"{tmp_path}:{gateway.env.get('PYTHONPATH', '')}"

    async def start(module, step, toml=""):
        (tmp_path / "sitecustomize.py").write_text(FAULT.format(module=module, step=step))
        gateway.file.write_text(f'{ADMIN}upstreams.api.url = "{origin.url}"\n{toml}')
        return await gateway.start("run", "--listen", "127.0.0.1:0")

    yield start
    await gateway.stop()
    assert len(gateway.events("request_failed")) == 1 and "a planted fault" in gateway.log


@pytest.mark.parametrize(
    ("module", "step"),
    [
        ("gateway.downstream.request_head", "HttpRequestParser"),
        ("gateway.identity.authenticator", "digest"),
        ("gateway.handlers.proxy", "monotonic"),
        ("gateway.http.fields", "formatdate"),  # while the response is relayed, as it has no Date
    ],
)
async def test_an_internal_error_is_a_500(start_faulty, module, step):
    gateway = await start_faulty(module, step, ANY_KEY)
    response = await gateway.request(key="k")
    assert (response.status, response.json["error"]) == (500, "internal_error")
    assert await gateway.statuses(1) == [200]
    await gateway.metric_reaches(1, "gateway_responses_total", status="500")
    await gateway.metric_reaches(0, "gateway_upstream_open_requests")


async def test_an_internal_error_in_a_call_to_decide_is_a_500(start_faulty):
    gateway = await start_faulty("gateway.http.fields", "formatdate", decide())
    for status in 500, 200:
        with await Wire.to(decide_port(gateway)) as wire:
            assert (await wire.request(headers=about())).status == status


async def test_a_refusal_is_sent_even_if_its_ban_fails(start_faulty):
    limit = 'limits.a = { per = "ip", rate = "1/day", ban = "1h" }\n'
    limit += 'server.trusted_proxies = "127.0.0.1"'
    gateway = await start_faulty("policies.changes.copy", "Changes.ban", limit)
    assert await gateway.statuses(2, ip="192.0.2.1") == [200, 429]


async def test_an_internal_error_while_finishing_ends_the_connection(start_faulty):
    gateway = await start_faulty("gateway.telemetry.access_log", "quoted", "log.access = true")
    with await gateway.begin() as wire:
        assert await wire.closed()
    assert await gateway.statuses(1) == [200]

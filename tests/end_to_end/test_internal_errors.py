"""A fault in our own code costs one request, and is counted as ours."""

import pytest

from tests.support.gateway import ADMIN, Gateway

# Python imports sitecustomize as it starts, so this breaks one step of the real command.
FAULT = """
import {module} as module

def fails_once(*_):
    module.{step} = working
    raise RuntimeError("a planted fault")

working, module.{step} = module.{step}, fails_once
"""


@pytest.mark.parametrize(
    ("module", "step"),
    [
        ("gateway.downstream.connection", "parse_head"),
        ("gateway.limiter.limiter", "Limiter.check"),
        ("gateway.upstream.pool", "Pool.take_idle"),
        ("gateway.upstream.connection", "ResponseHead"),
    ],
)
async def test_an_internal_error_is_a_500(origin, tmp_path, module, step):
    (tmp_path / "sitecustomize.py").write_text(FAULT.format(module=module, step=step))
    gateway = Gateway(tmp_path)
    gateway.env["PYTHONPATH"] = f"{tmp_path}:{gateway.env.get('PYTHONPATH', '')}"
    gateway.file.write_text(f'{ADMIN}upstreams.api.url = "{origin.url}"')
    await gateway.start("run", "--listen", "127.0.0.1:0")
    try:
        response = await gateway.request()
        assert (response.status, response.json["error"]) == (500, "internal_error")
        assert await gateway.statuses(1) == [200]
        await gateway.metric_reaches(1, "gateway_responses_total", status="500")
        await gateway.metric_reaches(0, "gateway_upstream_open_requests")
    finally:
        await gateway.stop()
    assert len(gateway.events("request_failed")) == 1 and "a planted fault" in gateway.log

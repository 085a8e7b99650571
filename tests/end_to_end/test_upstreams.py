"""Pools: how servers are reached, chosen, taken out and brought back."""

import ssl

import pytest
import trustme

from tests.support.origin import always, response_bytes
from tests.support.waiting import until


def pool(*origins, more=""):
    return f"[upstreams.api]\nurl = {[origin.url for origin in origins]}\n{more}"


@pytest.mark.parametrize(
    ("name", "ca", "status"),
    [
        ("127.0.0.1", 'ca = "ca.pem"', 200),
        ("127.0.0.1", "", 502),
        ("other.test", 'ca = "ca.pem"', 502),
    ],
)
async def test_https_is_verified(start_gateway, start_origin, name, ca, status):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    origin = await start_origin(always(response_bytes(bytes(3_000_000))), ssl=context)
    gateway = await start_gateway(
        pool(origin, more=ca), files={"ca.pem": authority.cert_pem.bytes().decode()}
    )
    assert await gateway.statuses(2) == [status] * 2
    if status == 502:
        (logged,) = await until(lambda: gateway.events("upstream_down"))
        assert "certificate" in logged["cause"]


async def test_a_unix_socket(start_gateway, start_origin, short_tmp):
    origin = await start_origin(path=short_tmp / "app.sock")
    assert await (await start_gateway(pool(origin))).statuses(2) == [200, 200]
    assert origin.connections == 1


async def test_the_server_with_fewest_open_requests_is_chosen(start_gateway, start_origin, gate):
    origins = [await start_origin(gate) for _ in range(2)]
    gateway = await start_gateway(pool(*origins))
    await gateway.statuses(4)
    assert [len(origin.requests) for origin in origins] == [2, 2]
    with await gateway.begin("/hold"):
        await until(lambda: gate.held)
        await gateway.statuses(6)
    assert sorted(len(origin.requests) for origin in origins) == [3, 8]


async def test_a_dead_server_costs_no_request_and_comes_back(start_gateway, start_origin):
    live, dead = await start_origin(), await start_origin()
    await dead.stop()
    gateway = await start_gateway(pool(live, dead))
    assert await gateway.statuses(6, "/", "POST", body=b"once") == [200] * 6
    assert [request.body for request in live.requests] == [b"once"] * 6
    revived = await start_origin(port=dead.port)
    await until(lambda: gateway.events("upstream_recovered"))
    await gateway.statuses(2)
    assert len(revived.requests) == len(gateway.events("upstream_down")) == 1


async def test_three_failed_exchanges_take_a_server_out(start_gateway, start_origin):
    well, broken = await start_origin(), await start_origin(always(b"this is not HTTP\r\n\r\n"))
    gateway = await start_gateway(pool(well, broken))
    while len(broken.requests) < 2:
        await gateway.request("/", "POST")
    assert not gateway.events("upstream_down")
    assert (await gateway.statuses(2, "/", "POST")).count(502) == 1
    (logged,) = await until(lambda: gateway.events("upstream_down"))
    assert logged["url"] == broken.url


async def test_health_path_takes_a_server_out_and_back(start_gateway, start_origin):
    well, ill = await start_origin(), await start_origin(always(response_bytes(status="503 Ill")))
    gateway = await start_gateway(pool(well, ill, more='health_path = "/healthz"'))
    await until(lambda: gateway.events("upstream_down"))
    assert await gateway.statuses(4) == [200] * 4
    assert {request.target for request in ill.requests} == {"/healthz"}
    ill.answer = None
    await until(lambda: gateway.events("upstream_recovered"))
    await gateway.statuses(2)
    assert "/" in {request.target for request in ill.requests}


async def test_a_base_path_goes_before_the_requests_own(start_gateway, origin):
    gateway = await start_gateway("""
        routes = [{ path = "/llm/**", strip_prefix = "/llm" }, {}]
        upstreams.api.url = "$ORIGIN/openai/"
    """)
    for target in "/v1/models?a=b", "/llm/v1/models", "/":
        await gateway.request(target)
    seen = [request.target for request in origin.requests]
    assert seen == ["/openai/v1/models?a=b", "/openai/v1/models", "/openai/"]

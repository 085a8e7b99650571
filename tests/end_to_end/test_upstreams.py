"""Pools: how servers are reached, chosen, taken out and brought back."""

import ssl

import pytest
import trustme

from tests.support.origin import always, response_bytes
from tests.support.waiting import free_port, until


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
    live, dead = await start_origin(), await start_origin(port=free_port())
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


async def test_no_path_leads_out_of_a_base_path(start_gateway, origin):
    gateway = await start_gateway('upstreams.api.url = "$ORIGIN/openai"')
    for target in "/../admin", "/v1/%2e%2e/%2E%2E/admin", "/..;/admin", "/..\\admin":
        assert await gateway.statuses(1, target) == [400]
    assert not origin.requests


@pytest.mark.parametrize("base", ["", "/site"])
async def test_restore_prefix_keeps_an_app_under_its_prefix(start_gateway, origin, base):
    gateway = await start_gateway(f"""
        server.trusted_proxies = "192.0.2.1"
        routes = [{{ path = "/app/**", strip_prefix = "/app", restore_prefix = true }}, {{}}]
        upstreams.api.url = "$ORIGIN{base}"
    """)

    async def relayed(location, target="/app/a"):
        origin.answer = always(response_bytes(status="302 Found", headers={"location": location}))
        response = await gateway.request(target, headers={"X-Forwarded-Prefix": "/outer"})
        return response.headers["Location"]

    for location, expected in {
        f"{base}/login?next=/a": "/app/login?next=/a",
        f"{base}/": "/app/",
        f"{base}/apple": "/app/apple",
        f"https://gateway.test{base}/login": "https://gateway.test/app/login",
        f"{origin.url}{base}/login": "/app/login",
    }.items():
        assert await relayed(location) == expected
    for same in "/app/login", "login", "?page=2", "//other.test/a", "http://gateway.test:81/a":
        assert await relayed(same) == same
    assert origin.requests[0].target == f"{base}/a"
    assert origin.requests[0].headers.getall("X-Forwarded-Prefix") == ["/app"]

    assert await relayed(f"{base}/login", "/elsewhere") == "/login"
    assert "X-Forwarded-Prefix" not in origin.requests[-1].headers
    if base:
        assert await relayed(f"{base}//other.test", "/elsewhere") == "/other.test"

    await gateway.reload("192.0.2.1", "127.0.0.1")
    assert await relayed("/outer/app/login") == "/outer/app/login"
    assert origin.requests[-1].headers.getall("X-Forwarded-Prefix") == ["/outer/app"]


@pytest.mark.parametrize("source", ["header:X-User", "cookie:user", "json:/user"])
async def test_a_sticky_value_stays_on_its_server_on_every_gateway(
    start_gateway, start_origin, source
):
    answers = [always(response_bytes(b"%d" % number)) for number in range(3)]
    origins = [await start_origin(answer, port=free_port()) for answer in answers]
    first, second = [
        await start_gateway(pool(*order, more=f'sticky = "{source}"'))
        for order in (origins, origins[::-1])
    ]

    async def places(gateway):
        return [
            (await gateway.request("/", "POST", headers=headers, body=b'{"user": %d}' % user)).body
            for user in range(48)
            for headers in [{"X-User": user, "Cookie": f"user={user}"}]
        ]

    before = await places(first)
    assert set(before) == {b"0", b"1", b"2"}
    assert before == await places(first) == await places(second)
    await origins[0].stop()
    during = await places(first)
    assert {old for old, new in zip(before, during, strict=True) if old != new} == {b"0"}
    await start_origin(origins[0].answer, port=origins[0].port)
    await until(lambda: first.events("upstream_recovered"))
    assert await places(first) == before

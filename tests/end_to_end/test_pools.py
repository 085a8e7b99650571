"""Servers with their own headers, and servers that fail."""

from tests.support.gateway import ADMIN, ANY_KEY
from tests.support.origin import always, response_bytes
from tests.support.waiting import until


def pool(*servers, more=""):
    return f"{ADMIN}[upstreams.api]\nurl = [{', '.join(servers)}]\n{more}"


async def test_each_server_gets_its_own_headers_and_none_is_shown(start_gateway, origin):
    east = f'{{ url = "{origin.url}/east", set_headers = {{ api-key = "secret-e", X-All = "" }} }}'
    west = f'{{ url = "{origin.url}/west", set_headers = {{ Api-Key = "secret-w", Host = "w" }} }}'
    shared = 'set_headers = { Api-Key = "secret-all", X-All = "1" }\nhealth_path = "/up"'
    gateway = await start_gateway(pool(east, west, f'"{origin.url}"', more=shared))

    def seen(target):
        sent = [request.headers for request in origin.requests if request.target == target]
        return {(*each.getall("Api-Key"), each.get("X-All"), each["Host"] == "w") for each in sent}

    await gateway.statuses(6, "/x", headers={"Api-Key": "theirs", "X-All": "theirs"})
    expected = ("secret-e", None, False), ("secret-w", "1", True), ("secret-all", "1", False)
    assert [seen(target) for target in ("/east/x", "/west/x", "/x")] == [{e} for e in expected]
    await until(lambda: seen("/up") == {*expected})
    assert await gateway.samples("gateway_upstream_up") == [1, 1, 1]

    await gateway.reload("secret-e", "secret-new")
    await gateway.statuses(3, "/y")
    assert seen("/east/y") == {("secret-new", None, False)}
    for old, new in ("api-key", '"api key"'), ("set_headers", "set_header"):
        assert (await gateway.reload(old, new))["event"] == "reload_failed"
    shown = [await gateway.admin(path, token="sesame") for path in ("/api/status", "/metrics")]
    assert shown[0].json["upstreams"]["api"]["healthy"] == 3
    assert "secret-" not in gateway.log + str([answer.body for answer in shown])
    assert 'url[0].set_header: unknown key; did you mean \\"set_headers' in gateway.log


async def test_a_server_that_answers_503_at_once_is_taken_out(start_gateway, start_origin, origin):
    async def answer(request, wire):
        return response_bytes(status="200 OK" if request.target == "/up" else "503 Busy")

    broken = await start_origin(answer)
    servers = f'"{broken.url}"', f'"{origin.url}"'
    gateway = await start_gateway(pool(*servers, more='health_path = "/up"'))
    assert (await gateway.statuses(20)).count(503) == 5
    checks = len(broken.requests)
    await until(lambda: len(broken.requests) > checks)
    await gateway.reload("[upstreams.api]", "[upstreams.api]\nread_timeout = '9s'")
    assert await gateway.statuses(4) == [200] * 4
    assert await gateway.samples("gateway_upstream_up") in ([0, 1], [1, 0])
    assert [event["url"] for event in gateway.events("upstream_down")] == [broken.url]


async def test_one_clients_errors_take_no_server_out(start_gateway, origin):
    async def answer(request, wire):
        return response_bytes(status="503 Busy" if request.target == "/poison" else "200 OK")

    origin.answer = answer
    gateway = await start_gateway(ANY_KEY + pool(f'"{origin.url}"', f'"{origin.url}"'))
    await gateway.statuses(2, key="reader")
    assert await gateway.statuses(12, "/poison", key="other") == [503] * 12
    assert await gateway.samples("gateway_upstream_up") == [1, 1]


async def test_a_pause_holds_only_the_server_that_asked(start_gateway, start_origin, origin, store):
    full = await start_origin(always(response_bytes(b"", "429 Full", {"Retry-After": 60})))
    queue = 'queue = { in_flight = 4, pause_on = [429], max_wait = "1s" }'
    gateway = await start_gateway(store + pool(f'"{full.url}"', f'"{origin.url}"', more=queue))
    assert await gateway.statuses(6) == [429] + [200] * 5
    origin.answer = full.answer
    assert await gateway.statuses(2) == [429, 503]

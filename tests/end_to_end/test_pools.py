"""Servers with their own headers, and servers that fail."""

from tests.support.gateway import ADMIN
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

"""Headers that never reach the origin, and batches."""

import json

from tests.support.waiting import free_port
from tests.support.wire import Wire

JSON = {"Content-Type": "application/json"}


async def test_a_request_is_decided_on_the_headers_that_the_origin_gets(start_gateway, origin):
    port = free_port()
    gateway = await start_gateway(f"""
        server = {{ trusted_proxies = "127.0.0.1", client_ip_header = "Fly-Client-IP" }}
        decide = {{ listen = "127.0.0.1:{port}", proxy = "envoy" }}
        routes = [
            {{ ip = "192.0.2.1", deny = true }},
            {{ path = "/pay", unless.headers.X-Dry-Run = "1", deny = true }},
            {{ headers.X-Mode = "drop", deny = true }},
            {{}},
        ]
        limits.login = {{ per = "form:user", rate = "1/day", match.path = "/login" }}
    """)
    dry, banned = {"X-Dry-Run": "1"}, {"Fly-Client-IP": "192.0.2.1"}
    for listener in gateway.port, port:
        for target, headers, status in [
            ("/pay", dry, 200),
            ("/pay", dry | {"Connection": "x-dry-run"}, 403),
            ("/", banned | {"Connection": "fly-client-ip"}, 403),
        ]:
            with await Wire.to(listener) as wire:
                assert (await wire.request(target, headers=headers)).status == status

    aliases = {"X_Mode": "drop", "X.Mode": "drop", "Content_Type": "text/plain"}
    assert await gateway.statuses(1, headers=aliases) == [200]
    assert not any(name in origin.requests[-1].headers for name in aliases)
    with await Wire.to(port) as wire:
        assert (await wire.request(headers=aliases)).status == 400

    login = {"method": "POST", "body": b'{"user": "pat"}'}
    assert await gateway.statuses(1, "/login", headers=JSON, **login) == [200]
    hidden = {"Content-Type": "text/plain", "Connection": "content-type"}
    assert await gateway.statuses(1, "/login", headers=hidden, **login) == [429]


async def test_limits_charge_a_batch_to_different_subjects(start_gateway, store, origin):
    gateway = await start_gateway(f"""{store}
        routes = [{{ json."/method" = "drop", deny = true }}, {{}}]
        limits.send = {{ per = "json:/user", rate = "2/day", match.json."/method" = "send" }}
        limits.read = {{ per = "json:/user", quota = "2/month", match.json."/method" = "read" }}
    """)

    async def call(*items, padding=0):
        batch = [dict(zip(("method", "user"), item.split(), strict=True)) for item in items]
        body = json.dumps(batch).encode() + b" " * padding
        response = await gateway.request("/", "POST", body=body)
        assert response.status != 200 or origin.requests[-1].body == body
        return response

    assert (await call("send a", "drop a")).status == 403
    assert (await call("send a", "send a", "send a")).status == 413
    assert (await call("send a", "read b", "read b", padding=100_000)).status == 200
    assert (await call("read b")).json["limit"] == "read"
    assert (await call("read a", "send b", "read a", "send b")).status == 200
    assert (await call("send c", "send a", "send a")).json["limit"] == "send"
    assert (await call("send c", "send c", "send a")).status == 200
    hundred = await call(*(f"{method} u{n}" for n in range(100) for method in ("send", "read")))
    assert hundred.status == 200 and len(hundred.head) < 1000


async def test_a_batch_is_held_and_settled_by_its_items(start_gateway, store):
    gateway = await start_gateway(f"""{store}
        [limits]
        held = {{ per = "json:/u", rate = "10/s", burst = 3, max_wait = "9s", match.path = "/a" }}
        after = {{ per = "json:/u", rate = "3/day", count_status = 200, match.path = "/b" }}
        back = {{ per = "json:/u", rate = "3/day", refund_status = 200, match.path = "/c" }}
    """)
    body = json.dumps([{"u": user} for user in "abbb"]).encode()
    for target, second in ("/a", 200), ("/b", 429), ("/c", 200):
        assert await gateway.statuses(2, target, "POST", body=body) == [200, second], target


async def test_no_charset_hides_a_value_in_json(start_gateway):
    gateway = await start_gateway('routes = [{ json."/method" = "drop", deny = true }, {}]')
    body = b'{"method": "+AGQ-rop"}'
    assert json.loads(body.decode("utf-7")) == {"method": "drop"}
    for charset, status in {"utf-7": 415, '"UTF_7"': 415, "UTF-8": 200, "gbk": 200}.items():
        headers = {"Content-Type": f"application/json; charset={charset}"}
        assert await gateway.statuses(1, "/", "POST", headers=headers, body=body) == [status]

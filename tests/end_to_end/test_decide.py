"""The listener that decides for another proxy, called as each of them would."""

import asyncio
import json
from contextlib import nullcontext
from importlib.resources import files

import jwt
import pytest

from gateway.addresses import parse_address
from gateway.config.loading import load
from gateway.config.problems import ConfigError
from gateway.downstream.request_head import parse_head
from gateway.handlers.decide import Decider
from gateway.handlers.recorder import Recorder
from gateway.http.errors import ClientError
from gateway.limiter.offline import OfflineLimiter
from gateway.telemetry.stats import Stats
from tests.support.connections import client_side
from tests.support.gateway import ADMIN, command
from tests.support.origin import always, response_bytes
from tests.support.receiver import SECRET
from tests.support.waiting import until
from tests.support.wire import Wire, request_bytes

LIMITS = """
clients.acme = { keys = "acme-key", tier = "pro" }
limits.plan = { per = "client", rate = "2/hour", tiers.pro = "3/hour" }
"""


def decide(proxy="caddy", listen="127.0.0.1:0"):
    return f'decide = {{ listen = "{listen}", proxy = "{proxy}" }}\n'


@pytest.fixture
def start_decider(start_gateway):
    """With no upstream: `start_gateway` adds none to a file that has this word."""
    return lambda toml, **options: start_gateway(f"# no upstreams.\n{toml}", **options)


def decide_port(gateway):
    return int(gateway.urls[-1].rpartition(":")[2])


def about(target="/", method="GET", host="api.test", **more):
    return {
        "X-Forwarded-Method": method,
        "X-Forwarded-Uri": target,
        "X-Forwarded-Host": host,
    } | more


async def test_yes_and_no_with_the_usual_fields_logs_and_metrics(start_decider, store):
    gateway = await start_decider(decide() + ADMIN + store + "log.access = true" + LIMITS)
    assert len(gateway.urls) == 1
    with await gateway.connect() as wire:
        question = {"headers": about("/a?b=c", "HEAD"), "ip": "198.51.100.9, 192.0.2.1"}
        yes, _, no = [await wire.request(**question) for _ in range(3)]
        keyed = await wire.request(key="acme-key", **question)
    assert (yes.status, yes.body, yes.headers["RateLimit-Remaining"]) == (200, b"", "1")
    assert (yes.headers["X-Gateway-Client"], yes.headers["X-Gateway-Tier"]) == ("", "anonymous")
    assert yes.headers["Cache-Control"] == no.headers["Cache-Control"] == "no-store"
    assert (no.status, no.json["limit"], no.headers["RateLimit-Remaining"]) == (429, "plan", "0")
    assert 1700 < int(no.headers["Retry-After"]) <= 1800
    assert (keyed.headers["X-Gateway-Client"], keyed.headers["X-Gateway-Tier"]) == ("acme", "pro")
    assert await gateway.statuses(1, headers=about(), ip="192.0.2.2") == [200]

    await gateway.metric_reaches(4, "gateway_decisions_total", outcome="allowed")
    assert await gateway.metric("gateway_responses_total") == 5
    line = (await until(lambda: gateway.events("request")[2:]))[0]
    expected = {
        "ip": "192.0.2.1",
        "method": "HEAD",
        "host": "api.test",
        "path": "/a",
        "status": 429,
    }
    assert expected.items() <= line.items()


async def test_nginx_gets_the_true_status_and_body_in_headers(start_decider):
    gateway = await start_decider(decide("nginx") + LIMITS)
    await gateway.statuses(2, headers=about())
    for question, status in (about(), "429"), (about(method="post"), "400"):
        no = await gateway.request(headers=question)
        assert (no.status, no.body, no.headers["X-Gateway-Status"]) == (403, b"", status)
        assert json.loads(no.headers["X-Gateway-Body"])["error"]
    assert await gateway.statuses(1) == [400]


async def test_for_envoy_the_request_is_the_one_that_arrives(start_decider):
    gateway = await start_decider(decide("envoy") + 'routes = [{ path = "/a", deny = true }, {}]')
    with await gateway.connect() as wire:
        assert (await wire.request("/a", "HEAD", headers=about("/b"))).status == 403
        assert (await wire.request("/b", "POST", headers=about("/a"), body=b"x")).status == 200
        assert (await wire.request("/a")).status == 403


async def test_a_call_that_does_not_describe_one_request_is_refused_uncharged(start_decider):
    gateway = await start_decider(decide() + LIMITS)
    calls = [
        *([field for field in about().items() if field[0] != name] for name in about()),
        [*about().items(), ("X-Forwarded-Uri", "/other")],
        about(method="post"),
        about(target="a"),
        about(host='a"b'),
        about(X_Gateway_Client="acme"),
        about(**{"x-api_key": "acme-key"}),
        about(**{"X.Gateway.Tier": "pro"}),
    ]
    assert [(await gateway.request(headers=call)).status for call in calls] == [400] * len(calls)
    assert await gateway.statuses(3, headers=about(X_Other="a_b")) == [200, 200, 429]


async def test_a_refused_preflight_is_never_a_yes(start_decider):
    gateway = await start_decider(
        decide() + 'server.cors_origins = "*"\nlimits.ip = { per = "ip", rate = "1/hour" }'
    )
    preflight = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    assert await gateway.statuses(2, headers=about("/", "OPTIONS", **preflight)) == [200, 429]


@pytest.mark.parametrize(
    ("peer", "trusted", "may_ask"),
    [
        ("127.0.0.2", False, True),
        ("::1", False, True),
        ("10.0.0.1", True, True),
        ("10.0.0.1", False, False),
    ],
)
async def test_only_loopback_or_a_trusted_proxy_may_ask(tmp_path, peer, trusted, may_ask):
    (tmp_path / "gateway.toml").write_text(decide("envoy"))
    limiter = OfflineLimiter(load(tmp_path / "gateway.toml"))
    decider = Decider(limiter, Recorder(limiter.settings, Stats(), None))
    call = parse_head(request_bytes(), parse_address(peer), trusted, False)
    with nullcontext() if may_ask else pytest.raises(ClientError) as raised:
        decider.handler(client_side().connection, call)
    assert may_ask or decider.reject(raised.value.reply).startswith(b"HTTP/1.1 403")


async def test_the_proxy_protocol_is_not_expected_of_a_caller(start_gateway):
    gateway = await start_gateway(
        decide() + 'server = { proxy_protocol = true, trusted_proxies = "127.0.0.1" }'
    )
    with await Wire.to(decide_port(gateway)) as wire:
        assert (await wire.request(headers=about())).status == 200


async def test_beside_an_upstream_it_shares_limits_and_skips_those_it_cannot_settle(
    start_gateway, origin, short_tmp
):
    path = short_tmp / "decide.sock"
    gateway = await start_gateway(
        decide(listen=f"unix:{path}")
        + """
        server = { usage_path = "/usage" }
        clients.acme = { keys = "acme-key", limits.plan = "1/hour" }
        limits.plan = { per = "client", rate = "2/hour", count_status = 500 }
        limits.ip = { per = "ip", rate = "4/hour" }
        limits.tokens = { per = "ip", rate = "1/hour", cost_from = "header:X-Cost" }
        limits.model = { per = "json:/model", rate = "1/hour", match.path = "/chat" }
        """
    )
    assert await gateway.statuses(2) == [200, 429]
    with Wire(*await asyncio.open_unix_connection(path)) as wire:
        targets = "/usage", "/chat", "/chat", "/chat"
        statuses = [(await wire.request(headers=about(t), key="acme-key")).status for t in targets]
    assert statuses == [404, 200, 200, 429] and len(origin.requests) == 1

    checked = command("check", "--strict", cwd=gateway.folder)
    noted = [line.split()[2] for line in checked.stderr.splitlines() if "only to proxied" in line]
    assert (checked.returncode, noted) == (0, ["plan", "tokens", "model"])


async def test_a_limit_with_refunds_is_charged_without_them(start_gateway, store):
    limit = 'limits.monthly = { per = "ip", quota = "2/month", refund_status = ["2xx", "5xx"] }'
    gateway = await start_gateway(decide() + store + limit)
    assert await gateway.statuses(1) == [200]  # proxied, and so refunded
    with await Wire.to(decide_port(gateway)) as wire:
        assert [(await wire.request(headers=about())).status for _ in range(3)] == [200, 200, 429]
    assert await gateway.statuses(1) == [429]


def test_check_says_what_becomes_of_the_saas_recipe(tmp_path):
    recipe = (files("gateway") / "recipes/saas.toml").read_text()
    (tmp_path / "gateway.toml").write_text(
        decide() + recipe.replace("${GATEWAY_EVENTS_SECRET}", SECRET)
    )
    notes = command("check", cwd=tmp_path).stderr
    assert "limit monthly is charged without refunds" in notes
    assert "limit parallel applies only to proxied requests" in notes


@pytest.mark.parametrize(
    ("toml", "key", "cause"),
    [
        ("limits.a = { per = 'ip', in_flight = 1 }", "limits.a.in_flight", "response"),
        ("limits.a = { per = 'form:a', rate = '1/s' }", "limits.a.per", "body"),
        ("limits.a = { per = 'ip', rate = '1/s', count_status = 404 }", "count_status", "response"),
        ("limits.a = { per = 'ip', rate = '1/s', unless.json.'/a' = 'b' }", "a.unless", "body"),
        ("routes = [{ max_body = '1MB' }]", "routes[0].max_body", "body"),
        ("routes = [{ json.'/a' = 'b' }]", "routes[0].json", "body"),
        ("routes = [{ strip_prefix = '/a' }]", "routes[0].strip_prefix", "forwards nothing"),
        ("server.usage_path = '/usage'", "server.usage_path", "forwards nothing"),
    ],
)
def test_without_an_upstream_what_needs_one_is_an_error(tmp_path, toml, key, cause):
    (tmp_path / "gateway.toml").write_text(decide() + toml)
    with pytest.raises(ConfigError) as raised:
        load(tmp_path / "gateway.toml")
    (problem,) = raised.value.problems
    assert key in problem and cause in problem and "needs an upstream" in problem


async def test_a_ban_holds_even_if_its_limit_sees_only_proxied_requests(start_gateway, origin):
    origin.answer = always(response_bytes(status="404 Not Found"))
    gateway = await start_gateway(
        decide()
        + """
        server.trusted_proxies = "127.0.0.1"
        limits.scans = { per = "ip", rate = "1/hour", count_status = 404, ban = "10min" }
        """
    )
    assert await gateway.statuses(2, ip="192.0.2.1") == [404, 429]
    with await Wire.to(decide_port(gateway)) as wire:
        assert (await wire.request(headers=about(), ip="192.0.2.1")).json["error"] == "banned"
        assert (await wire.request(headers=about(), ip="192.0.2.2")).status == 200


async def test_max_wait_holds_a_call_and_one_that_is_given_up_costs_nothing(start_decider):
    gateway = await start_decider(
        decide()
        + """log.access = true
        responses.request_id = "X-Id"
        limits.ip = { per = "ip", rate = "60/min", burst = 1, max_wait = "1500ms" }
        """
    )
    assert (await gateway.request(headers=about(**{"X-Id": "a1"}))).headers["X-Id"] == "a1"
    with await gateway.begin(headers=about()):
        pass
    await until(lambda: gateway.events("request")[1:])
    assert await gateway.statuses(1, headers=about()) == [200]
    lines = await until(lambda: gateway.events("request")[2:] and gateway.events("request"))
    assert [line["status"] for line in lines][::2] == [200, 200]
    assert lines[1]["status"] in (429, 499)  # it may leave before it is held


async def test_workers_reload_and_drain(start_decider, redis):
    gateway = await start_decider(
        decide() + f'store = {{ url = "{redis.url}", timeout = "5s" }}\nserver.workers = 2' + LIMITS
    )
    assert await gateway.statuses(3, headers=about()) == [200, 200, 429]
    with await gateway.connect() as kept:
        await gateway.reload('"caddy"', '"nginx"')
        assert (await kept.request(headers=about())).status == 403
        await gateway.reload("127.0.0.1:0", "127.0.0.2:0")
        (logged,) = gateway.events("restart_needed")
        assert logged["settings"] == ["decide.listen"]
        assert await gateway.stop() == 0 and await kept.closed()
    assert not gateway.events("drain_timed_out")


async def test_proxied_requests_keep_the_claims_that_no_decision_needs(start_gateway, origin):
    secret = "s" * 32
    gateway = await start_gateway(f"""{decide()}
        keys.jwt = {{ secret = "{secret}", tier_claim = "roles" }}
        limits.org = {{ per = "claim:org", rate = "1/day", cost_from = "header:X-Cost" }}
        limits.own = {{ per = "client", in_flight = 1, tiers.gold = 9 }}
    """)
    for org, status in ("a", 200), ("b", 200), ("a", 429):
        token = jwt.encode({"sub": "user", "org": org, "roles": ["staff", "gold"]}, secret)
        assert await gateway.statuses(1, key=token) == [status]
    assert origin.requests[0].headers["X-Gateway-Tier"] == "gold"

"""Which bucket a request is charged to, and what is forwarded."""

import asyncio

import pytest

from gateway.config.loading import STARTER
from tests.support.gateway import ADMIN, ANY_KEY
from tests.support.origin import response_bytes

PROXIED = 'server.trusted_proxies = ["private"]\n'
ONE_AN_ADDRESS = 'limits.edge = { per = "ip", rate = "1/hour" }\n'
PREFLIGHT = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}


async def test_a_page_load_passes_under_the_starter_file(start_gateway, origin):
    starter = STARTER.replace("${GATEWAY_UPSTREAM:-http://127.0.0.1:9000}", "$ORIGIN")
    gateway = await start_gateway(starter + '[clients.acme]\nkeys = "k"')
    for key in None, "k":
        responses = await asyncio.gather(*(gateway.request(key=key) for _ in range(12)))
        assert {response.status for response in responses} == {200}


async def test_layers_are_all_or_nothing(start_gateway, store):
    gateway = await start_gateway(f"""{store}{ANY_KEY}
        limits.plan = {{ per = "client", rate = "10/hour" }}
        limits.export = {{ per = "client", rate = "3/hour", match.path = "/export" }}
    """)
    assert await gateway.statuses(6, "/export", key="k") == [200] * 3 + [429] * 3
    assert await gateway.statuses(8, "/other", key="k") == [200] * 7 + [429]
    assert await gateway.statuses(1, "/export", key="another") == [200]


async def test_a_bucket_spans_routes_and_equal_limits_count_apart(start_gateway):
    gateway = await start_gateway(f"""{ANY_KEY}
        routes = [{{ path = "/a" }}, {{ path = "/b" }}, {{ path = "/c" }}]
        limits.one = {{ per = "client", rate = "3/hour", match.path = ["/a", "/b"] }}
        limits.two = {{ per = "client", rate = "3/hour", match.path = "/c" }}
    """)
    statuses = [(await gateway.request(f"/{path}", key="k")).status for path in "ababcccc"]
    assert statuses == [200, 200, 200, 429, 200, 200, 200, 429]


async def test_every_spelling_of_a_path_is_one_bucket(start_gateway):
    gateway = await start_gateway("""
        limits.login = { per = "ip", rate = "1/hour", match.path = "/login" }
        limits.users = { per = "ip", rate = "1/hour", match.path = "/users/*" }
    """)
    assert await gateway.statuses(1, "/login") == await gateway.statuses(1, "/users/1") == [200]
    spellings = ["/login/", "//login", "/%6cogin", "/a/../login", "/LOGIN", "/login;x", "/login#x"]
    for path in [*spellings, "/users/2"]:
        assert await gateway.statuses(1, path) == [429], path
    assert await gateway.statuses(1, "http://gateway.test/login?a") == [429]


async def test_made_up_keys_are_one_anonymous_address(start_gateway):
    gateway = await start_gateway("""
        clients.acme = { keys = ["one", "two"], tier = "pro" }
        limits.plan = { per = "client", rate = "2/hour", tiers.pro = "3/hour" }
    """)
    assert [(await gateway.request(key=f"fake{n}")).status for n in range(3)] == [200, 200, 429]
    assert await gateway.statuses(2, key="one") == [200, 200]
    assert await gateway.statuses(2, headers={"Authorization": "bearer two"}) == [200, 429]


async def test_ambiguous_keys_are_a_400(start_gateway, origin):
    gateway = await start_gateway("""
        keys.from = ["header:X-API-Key", "bearer", "query:key", "cookie:key"]
        clients = { acme.keys = "a", globex.keys = "g" }
    """)
    for target, headers in [
        ("/", [("X-API-Key", "a"), ("X-API-Key", "a")]),
        ("/", [("X-API-Key", "a"), ("Authorization", "Bearer g")]),
        ("/?key=g", [("Cookie", "x=1; key=a")]),
        ("/?key=g&key=a", []),
    ]:
        assert (await gateway.request(target, headers=headers)).json["error"] == "bad_request"
    await gateway.request("/?key=a", key="unknown", headers={"Cookie": "key=a"})
    assert [request.headers["X-Gateway-Client"] for request in origin.requests] == ["acme"]


@pytest.mark.parametrize(
    ("addresses", "statuses"),
    [
        (["203.0.113.7:50001", "203.0.113.7:50002", "[2001:db8::1]:443"], [200, 429, 200]),
        (["::ffff:192.0.2.1", "::ffff:192.0.2.2", "2001:db8::1", "2001:db8::5"], [200] * 3 + [429]),
        (["192.0.2.1", "64:ff9b::192.0.2.1", "198.51.100.1, 192.0.2.1, 10.0.0.1"], [200, 429, 429]),
    ],
)
async def test_addresses_behind_a_trusted_proxy(start_gateway, addresses, statuses):
    gateway = await start_gateway(PROXIED + ONE_AN_ADDRESS)
    assert [(await gateway.request(ip=address)).status for address in addresses] == statuses


async def test_a_trusted_proxys_lines_are_one_list_and_are_passed_on(start_gateway, origin):
    gateway = await start_gateway(PROXIED + ONE_AN_ADDRESS)
    lines = [("X-Forwarded-For", "198.51.100.1"), ("X-Forwarded-For", "192.0.2.1, 10.0.0.1")]
    await gateway.request(headers=[*lines, ("X-Forwarded-Proto", "https")])
    assert await gateway.statuses(1, ip="192.0.2.1") == [429]
    seen = origin.requests[0].headers
    assert seen.getall("X-Forwarded-For") == ["198.51.100.1, 192.0.2.1, 10.0.0.1, 127.0.0.1"]
    assert seen.getall("X-Forwarded-Proto") == ["https"]


async def test_an_untrusted_peer_is_not_believed(start_gateway, origin):
    gateway = await start_gateway(ONE_AN_ADDRESS)
    claims = "Forwarded X-Real-IP X-Forwarded-Host X-Gateway-Client X_Gateway_Tier X_Forwarded_For"
    forged = dict.fromkeys(claims.split(), "forged")
    assert [(await gateway.request(ip=ip, headers=forged)).status for ip in "ab"] == [200, 429]
    assert b"forged" not in origin.requests[0].head
    await gateway.stop()
    (warning,) = gateway.events("forwarding_header_ignored")
    assert "trusted_proxies" in warning["fix"]


async def test_a_preflight_needs_no_key_and_spends_none(start_gateway, origin):
    gateway = await start_gateway(f"""{ANY_KEY}
        routes = [{{ methods = "POST", require_key = true }}]
        limits.plan = {{ per = "client", rate = "2/min" }}
    """)
    for _ in range(2):
        assert (await gateway.request("/", "OPTIONS", headers=PREFLIGHT)).status == 200
        assert (await gateway.request("/", "POST", key="k")).status == 200
    assert len(origin.requests) == 4


async def test_routes(start_gateway, start_origin, origin):
    billing = await start_origin()
    keyed_and_stripped = 'require_key = true, strip_prefix = "/billing"'
    gateway = await start_gateway(f"""
        clients."Müller & Co" = {{ keys = "k", tier = "pro" }}
        routes = [
            {{ path = "/billing/**", upstream = "billing", {keyed_and_stripped} }},
            {{ path = "/**/*.php", deny = true }},
            {{ host = "*.test", upstream = "api" }},
        ]
        upstreams.api.url = "$ORIGIN"
        [upstreams.billing]
        url = "{billing.url}"
        preserve_host = false
        set_headers = {{ X-Secret = "s", X-API-Key = "", Via = "" }}
    """)
    expected = {
        "/billing/a": 401,
        "/x/../billing/a": 401,
        "/billing/../a": 401,
        "/a/b.PHP": 403,
        "/a.php;x/": 403,
    }
    assert {path: (await gateway.request(path)).status for path in expected} == expected
    assert (await gateway.request(headers={"Host": "other"})).json["error"] == "no_route"
    for path in "/BILLING/a", "//billing/a", "/billing/a/%2e%2e/b", "/billing%2Fa":
        assert await gateway.statuses(1, path, key="k") == [400], path
    for path in "/billing/a%20b?c", "/billing?c", "/other":
        await gateway.request(path, key="k", headers={"X-Secret": "forged"})
    assert [request.target for request in billing.requests] == ["/a%20b?c", "/?c"]
    seen = billing.requests[0].headers
    assert (seen["Host"], seen.getall("X-Secret")) == (f"127.0.0.1:{billing.port}", ["s"])
    assert (seen["X-Gateway-Client"], seen["X-Gateway-Tier"]) == ("M%C3%BCller & Co", "pro")
    assert "X-API-Key" not in seen and "Via" not in seen
    assert origin.requests[0].headers["Host"] == "gateway.test"


async def test_our_own_errors_cost_only_the_address_and_exempt_costs_nothing(start_gateway):
    gateway = await start_gateway(f"""{ANY_KEY}
        routes = [{{ path = "/hook", exempt = true }}, {{ path = "/key", require_key = true }}]
        limits.edge = {{ per = "ip", rate = "3/hour" }}
        limits.all = {{ per = "global", rate = "1/hour" }}
    """)
    assert await gateway.statuses(1, "/key") + await gateway.statuses(1, "/none") == [401, 404]
    assert await gateway.statuses(2, "/key", key="k") == [200, 429]
    assert await gateway.statuses(1, "/none") + await gateway.statuses(1, "/a/../hook") == [429] * 2
    assert "RateLimit" not in (await gateway.request("/hook")).headers


async def test_header_and_compound_subjects(start_gateway):
    gateway = await start_gateway(f"""{ANY_KEY}
        limits.tenant = {{ per = ["client", "header:X-Tenant"], rate = "1/hour" }}
    """)
    visits = [
        ("k", "a"),
        ("k", "b"),
        ("j", "a"),
        ("k", "a"),
        ("k", ""),
        ("k", "127.0.0.1"),
        ("k", ""),
    ]
    statuses = [(await gateway.request(key=k, headers={"X-Tenant": t})).status for k, t in visits]
    assert statuses == [200, 200, 200, 429, 200, 200, 429]
    assert await gateway.statuses(1, headers=[("X-Tenant", "new"), ("X-Tenant", "a")]) == [400]


async def test_a_header_named_like_a_compound_is_its_own_subject(start_gateway, store):
    gateway = await start_gateway(f"""{store}
        limits.compound = {{ per = ["header:x", "ip"], rate = "9/hour" }}
        limits.alike = {{ per = "header:x+ip", rate = "1/hour" }}
    """)
    statuses = [(await gateway.request(headers={"x": x, "x+ip": "same"})).status for x in "ab"]
    assert statuses == [200, 429]


async def test_a_key_appears_nowhere(start_gateway, origin, redis):
    async def answer(request, wire):
        return b"nonsense\r\n\r\n" if request.target.startswith("/broken") else response_bytes()

    origin.answer = answer
    for place, options in ("header:X-API-Key", {"key": "MARKER"}), ("query:key", {}):
        gateway = await start_gateway(f"""{ADMIN}
            store = {{ url = "{redis.url}", timeout = "5s" }}
            log.access = true
            keys = {{ unlisted = "accept", from = "{place}" }}
            limits.plan = {{ per = "client", rate = "2/hour" }}
            limits.raw = {{ per = "header:X-API-Key", rate = "9/hour" }}
        """)
        redis.call("FLUSHALL")
        paths = ("/", "/broken", "/")
        responses = [await gateway.request(f"{path}?key=MARKER", **options) for path in paths]
        assert [response.status for response in responses] == [200, 502, 429]
        responses += [await gateway.admin(p, token="sesame") for p in ("/metrics", "/api/top")]
        await gateway.stop()
        everything = [gateway.log, redis.call("KEYS", "*"), *((r.head, r.body) for r in responses)]
        assert "key-" in gateway.log and "MARKER" not in str(everything)


async def test_a_look_alike_of_a_counted_header_is_dropped(start_gateway, origin):
    gateway = await start_gateway(ANY_KEY + 'limits.a = { per = "header:X_Tenant", rate = "9/s" }')
    await gateway.request(
        headers={"X_API_Key": "a", "X-Tenant": "b", "X_Tenant": "c", "X_Own": "d"}
    )
    assert {"X_API_Key", "X-Tenant", "X_Tenant", "X_Own"} & set(origin.requests[0].headers) == {
        "X_Tenant",
        "X_Own",
    }


async def test_a_backslash_does_not_get_past_a_denied_route(start_gateway, origin):
    gateway = await start_gateway('routes = [{ path = "/admin/**", deny = true }, {}]')
    for target in r"/admin\x", r"/a/..\admin/x", r"/\admin", "/admin%5cx":
        assert await gateway.statuses(1, target) == [403]
    assert await gateway.statuses(1, r"/a\b") == [200] and origin.requests[0].target == r"/a\b"


@pytest.mark.parametrize("header", ["Host", "X-Forwarded-Host"])
async def test_every_spelling_of_a_host_is_one_subject(start_gateway, header):
    gateway = await start_gateway(f"""
        server.trusted_proxies = "127.0.0.1"
        limits.a = {{ per = "header:{header}", rate = "1/day" }}
    """)
    hosts = "API.example", "api.example:80", "api.example.", "other.example"
    responses = [await gateway.request(headers={header: host}) for host in hosts]
    assert [response.status for response in responses] == [200, 429, 429, 200]


async def test_a_target_that_names_its_host_counts_by_that(start_gateway):
    gateway = await start_gateway('limits.a = { per = "header:Host", rate = "1/day" }')
    target = "http://gateway.test/"
    responses = [await gateway.request(target, headers={"Host": host}) for host in "ab"]
    assert [response.status for response in responses] == [200, 429]

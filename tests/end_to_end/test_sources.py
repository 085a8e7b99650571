"""What a limit counts by, and what a condition tests."""

import asyncio
import json

import jwt
import pytest

from tests.support.gateway import ADMIN, command
from tests.support.origin import always, response_bytes
from tests.support.waiting import until

SECRET = "a secret of at least thirty-two bytes"
JWT = f'keys.jwt = {{ secret = "{SECRET}", client_claim = "org", tier_claim = "plan" }}\n'
BEHIND_PROXY = 'server.trusted_proxies = "127.0.0.1"\n'
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def bearer(**claims):
    token = jwt.encode(claims, SECRET)  # with no end, since some are made as tests are collected
    return {"headers": {"Authorization": f"Bearer {token}"}}


def post(body, target="/", headers=()):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return {"target": target, "method": "POST", "body": data, "headers": headers}


async def statuses(gateway, *requests):
    return [(await gateway.request(**request)).status for request in requests]


@pytest.mark.parametrize(
    ("per", "first", "same", "other"),
    [
        ("ip/24", {"ip": "192.0.2.1"}, {"ip": "192.0.2.200"}, {"ip": "192.0.3.1"}),
        ("ip/24", {"ip": "2001:db8:1:1::1"}, {"ip": "2001:db8:1:2::1"}, {"ip": "2001:db8:2::1"}),
        (
            "host",
            {"headers": {"Host": "a.test"}},
            {"headers": {"Host": "A.test.:80"}},
            {"headers": {"Host": "b.test"}},
        ),
        ("query:u", {"target": "/?u=Admin"}, {"target": "/?x&U=+%61dmin"}, {"target": "/?u=b"}),
        (
            "cookie:sid",
            {"headers": {"Cookie": "sid=abc"}},
            {"headers": {"Cookie": 'x=1; sid="%61bc"'}},
            {"headers": {"Cookie": "sid=ABC"}},
        ),
        ("form:u", post(b"u=ann", headers=FORM), {"target": "/?u=ANN"}, post(b"u=b", headers=FORM)),
        ("json:/a/0", post({"a": [7]}), post({"A": ["007"]}), post({"a": [8]})),
        ("claim:team.id", bearer(org="a", team={"id": 1}), bearer(org="b", team={"id": 1}), {}),
        ("key", bearer(org="a", sub="u"), bearer(org="a", sub="u", n=2), bearer(org="a", sub="v")),
    ],
)
async def test_a_source_names_one_subject(start_gateway, per, first, same, other):
    gateway = await start_gateway(
        BEHIND_PROXY + JWT + f'limits.one = {{ per = "{per}", rate = "1/hour" }}'
    )
    assert await statuses(gateway, first, same, other) == [200, 429, 200]


async def test_each_limit_takes_its_own_path_segment(start_gateway, store):
    gateway = await start_gateway(f"""{store}
        limits.org = {{ per = "path:id", rate = "3/hour", match.path = "/{{id}}/**" }}
        limits.repo = {{ per = "path:id", rate = "1/hour", match.path = "/*/{{id}}/build" }}
    """)
    targets = ["/a/1/build", "/b/x/../%31/build/", "/a/2/build", "/A/3/build", "/a/4/build"]
    refused_by = [(await gateway.request(t)).body for t in targets]
    assert [body != b"ok" and json.loads(body)["limit"] for body in refused_by] == [
        *(False, "repo", False, False, "org")
    ]


async def test_users_share_their_organisation_all_or_nothing(start_gateway, store):
    gateway = await start_gateway(f"""{store}{JWT}
        limits.org = {{ per = "client", rate = "4/hour" }}
        limits.user = {{ per = "key", rate = "1/hour", tiers.pro = "2/hour" }}
    """)
    ann, bob, cy = (bearer(org="acme", sub=user, plan="pro") for user in ("ann", "bob", "cy"))
    assert await statuses(gateway, ann, ann, ann, bob, bob, cy) == [200, 200, 429, 200, 200, 429]


async def test_a_listed_client_has_its_own_numbers_and_a_bucket_for_each_key(start_gateway):
    gateway = await start_gateway("""
        clients.big = { keys = ["k1", "k2"], limits.each = "2/hour" }
        clients.free = { keys = "k3", limits.each = "unlimited" }
        clients.small.keys = "k4"
        limits.each = { per = "key", rate = "1/hour" }
    """)
    passed = [(await gateway.statuses(3, key=f"k{n}")).count(200) for n in range(1, 5)]
    assert passed == [2, 2, 3, 1]


async def test_a_field_of_the_lookup_answer_is_a_claim(start_gateway, start_origin):
    async def answer(request, wire):
        return response_bytes(json.dumps({"client": request.json["key"], "team": "t"}).encode())

    service = await start_origin(answer)
    gateway = await start_gateway(f"""
        keys.lookup = "{service.url}"
        limits.team = {{ per = ["claim:team", "json:/model"], rate = "1/hour" }}
    """)
    calls = [post({"model": m}) | {"key": key} for key, m in [("a", "x"), ("b", "x"), ("c", "y")]]
    assert await statuses(gateway, *calls) == [200, 429, 200]


async def test_two_values_for_one_name_are_refused_unless_the_limit_is_a_shadow(start_gateway):
    gateway = await start_gateway("""
        limits.real = { per = "form:u", rate = "9/hour", match.path = "/real" }
        limits.trial = { per = ["query:u", "json:/u"], rate = "9/hour", shadow = true }
    """)
    assert await statuses(
        gateway,
        post(b"u=a&U=b", "/real", FORM),
        post(b"u=a", "/real?u=b", FORM),
        post(b'{"u": "a", "u": "b"}', "/real", {"Content-Type": "application/json"}),
        post(b"u=a&u=A", "/real?u=a", FORM),
        post(b"{broken", "/?u=a&u=b"),
    ) == [400, 400, 400, 200, 200]


@pytest.mark.parametrize(
    ("condition", "meets", "misses"),
    [
        ('query.s = "*"', {"target": "/?S=1&s=2"}, {"target": "/?t=1"}),
        ('json."/model" = "gpt-4*"', post({"Model": "GPT-4o"}), post({"model": "o3"})),
        ('json."/stream" = true', post({"stream": True}), post({"stream": None})),
        ('user_agent = "*gptbot*"', {"headers": {"User-Agent": "x GPTBot/1"}}, {}),
        ('tier = "pro"', bearer(org="a", plan="pro"), bearer(org="a")),
        ('client = "acme"', bearer(org="acme"), bearer(org="other")),
    ],
)
async def test_a_condition_works_in_each_place(start_gateway, condition, meets, misses):
    gateway = await start_gateway(f"""{JWT}
        routes = [{{ host = "denied.test", {condition}, deny = true }}, {{}}]
        limits.a = {{ per = "ip", rate = "9/hour", match = {{ {condition} }} }}
        limits.b = {{ per = "ip", rate = "9/hour", unless = {{ {condition} }} }}
        limits.c = {{ per = "ip", rate = "99/hour", costs = {{ {condition}, cost = 10 }} }}
    """)
    seen = [(await gateway.request(**each)).headers["RateLimit"] for each in (meets, misses)]
    assert ['"a"' in each for each in seen] == [True, False]
    assert ['"b"' in each for each in seen] == [False, True]
    assert '"c";r=89' in seen[0] and '"c";r=88' in seen[1]
    denied = [
        each | {"headers": {**dict(each.get("headers", ())), "Host": "denied.test"}}
        for each in (meets, misses)
    ]
    assert await statuses(gateway, *denied) == [403, 200]


async def test_a_repeated_name_cannot_choose_its_condition(start_gateway):
    gateway = await start_gateway("""
        [limits.search]
        per = "ip"
        rate = "9/hour"
        match.path = "/search"
        unless.query.mode = "cheap"
    """)
    assert await gateway.statuses(1, "/search?mode=cheap&mode=full") == [400]
    assert await gateway.statuses(1, "/other?mode=cheap&mode=full") == [200]


async def test_only_the_statuses_named_are_counted(start_gateway, origin, store):
    gateway = await start_gateway(f"""{store}
        routes = [{{ path = "/admin", deny = true }}, {{}}]
        limits.scans = {{ per = "ip", rate = "3/hour", count_status = "4xx" }}
    """)
    assert await gateway.statuses(5) == [200] * 5
    assert await gateway.statuses(1, "/admin") == [403]
    origin.answer = always(response_bytes(status="404 Not Found"))
    assert await gateway.statuses(4) == [404, 404, 429, 429]
    assert 1100 < int((await gateway.request()).headers["Retry-After"]) <= 1200


async def test_a_class_of_statuses_is_refunded(start_gateway, origin):
    gateway = await start_gateway('limits.a = { per = "ip", rate = "1/h", refund_status = "5xx" }')
    origin.answer = always(response_bytes(status="599 Odd"))
    assert await gateway.statuses(3) == [599] * 3


async def test_a_new_source_can_be_reset(start_gateway):
    gateway = await start_gateway(ADMIN + 'limits.a = { per = "query:u", rate = "1/hour" }')
    assert await gateway.statuses(2, "/?u=ann") == [200, 429]
    arguments = "reset", "Ann", "--admin", gateway.admin_url, "--token", "sesame"
    assert (await asyncio.to_thread(command, *arguments)).returncode == 0
    assert await gateway.statuses(1, "/?u=ann") == [200]


async def test_a_list_of_ranges_is_watched(start_gateway):
    gateway = await start_gateway(
        BEHIND_PROXY + 'routes = [{ ip = "file:blocked.txt", deny = true }, {}]',
        files={"blocked.txt": "\ufeff# scanners\r\n\r\n192.0.2.0/24  # all of it\r\n2001:db8::1"},
        arguments=["run", "--listen", "127.0.0.1:0", "--watch"],
    )
    callers = [{"ip": ip} for ip in ("192.0.2.9", "2001:db8::1", "198.51.100.1")]
    assert await statuses(gateway, *callers) == [403, 403, 200]
    (gateway.folder / "blocked.txt").write_text("198.51.100.1\n")
    await until(lambda: gateway.events("reloaded"))
    assert await statuses(gateway, *callers) == [200, 200, 403]


async def test_only_limits_per_address_keep_the_charge_of_an_unsent_request(start_gateway, origin):
    gateway = await start_gateway("""
        limits.address = { per = "ip", rate = "9/day" }
        limits.network = { per = "ip/24", rate = "9/day" }
        limits.compound = { per = ["ip", "host"], rate = "9/day" }
    """)
    await origin.stop()
    response = await gateway.request()
    assert response.status == 502
    for left in '"address";r=8', '"network";r=8', '"compound";r=9':
        assert left in response.headers["RateLimit"]

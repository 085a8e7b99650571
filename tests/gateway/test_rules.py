"""What a request meets, when it can be read in several ways or is a batch."""

import json

import pytest

from gateway.addresses import parse_address
from gateway.config.advice import warnings
from gateway.config.loading import load
from gateway.downstream.request_head import parse_head
from gateway.limiter.offline import OfflineLimiter
from tests.support.wire import request_bytes

ADDRESS = parse_address("192.0.2.1")
UPSTREAM = 'upstreams.a.url = "http://a"\n'
SEND, PING = {"method": "send"}, {"method": "ping"}


@pytest.fixture
def rules(tmp_path):
    """Returns a function that decides a request under these settings."""

    def rules(settings):
        (tmp_path / "g.toml").write_text(UPSTREAM + settings)
        limiter = OfflineLimiter(load(tmp_path / "g.toml"))

        def decide(target="/", headers=(), document=None, trusted=False):
            body = b"" if document is None else json.dumps(document).encode()
            head = request_bytes(target, "POST", headers, body).removesuffix(body)
            request = parse_head(head, ADDRESS, trusted, False)
            return limiter.decide(request, body=body)

        decide.config = limiter.config
        return decide

    return rules


def status(decision):
    return decision.error.status if decision.error else 429 if decision.refused_by else 200


def charges(decision):
    verdict = decision.verdict
    pairs = zip(verdict.plan.charges, verdict.subjects, strict=True)
    return [(rule.limit, subject.lstrip("="), cost) for (rule, cost), subject in pairs]


def costs(decision):
    return {rule.limit: cost for rule, cost in decision.verdict.plan.charges}


def both_ways(condition):
    return "\n".join(
        f'limits.{key} = {{ per = "ip", rate = "999/s", {key} = {condition} }}'
        for key in ("match", "unless")
    )


@pytest.mark.parametrize(
    "target",
    [
        *("/x%5Cy/../admin/s", "/%61dmin/..;/../s", "/%61dmin/..\\x", "/%61dmin/../x"),
        *("/x;%2Fy/../admin/s", "//host/admin/s", "/admin%00.css", "/admin.", "/x#/../admin"),
    ],
)
def test_any_reading_of_a_path_is_denied(rules, target):
    assert status(rules('routes = [{ path = "/admin/**", deny = true }, {}]')(target)) == 403


def test_a_path_of_too_many_readings_is_refused_only_where_paths_matter(rules):
    target = "/%61;b//%2e%2e\\c%2Fd%5Ce%3B/../f/#g."
    assert status(rules('routes = [{ path = "/**", exempt = true }]')(target)) == 400
    assert status(rules("")(target)) == 200


def test_no_fragment_hides_a_way_out_of_a_base_path(rules):
    decide = rules('routes = [{ path = "/a/**", strip_prefix = "/a" }]')
    assert [status(decide(t)) for t in ("/a/b#/../../c", "/a/..%0A", "/a/..b")] == [400, 400, 200]


def test_a_path_is_charged_to_each_segment_that_it_might_name(rules):
    decide = rules('limits.a = { per = "path:id", rate = "1/day", match.path = "/r/{id}/**" }')
    assert charges(decide("/r/%61/x/")) == [("a", "a", 1)]
    assert status(decide("/r/a/../b/x")) == 429


@pytest.mark.parametrize(
    ("condition", "headers", "met"),
    [
        ("X-Dry = '1'", {"X-Dry": "1"}, {"match"}),
        ("X-Dry = '1'", {"X-Dry": "1", "Connection": "keep-alive, X-DRY"}, {"unless"}),
        ("X-Dry = '1'", [("X-Dry", "0"), ("X-Dry", "1")], {"match", "unless"}),
        ("X-Dry = '1'", [("X-Dry", "1"), ("X-Dry", "1")], {"match", "unless"}),
        ("X-Dry = '*'", [("X-Dry", "0"), ("X-Dry", "1")], {"match"}),
        ("Upgrade = 'websocket'", {"Upgrade": "websocket", "Connection": "Upgrade"}, {"match"}),
        ("Upgrade = 'websocket'", {"Upgrade": "websocket"}, {"match", "unless"}),
        ("X-Real-IP = '10.*'", {"X-Real-IP": "10.0.0.1"}, {"match", "unless"}),
        ("X-Forwarded-Proto = 'https'", {"X-Forwarded-Proto": "https"}, {"match", "unless"}),
        ("X-Forwarded-Proto = 'http'", {"X-Forwarded-Proto": "http"}, {"match"}),
        ("Host = 'gateway.test'", {"Connection": "host"}, {"match"}),
    ],
)
def test_only_a_header_that_the_origin_surely_gets_exempts(rules, condition, headers, met):
    decide = rules(both_ways(f"{{ headers = {{ {condition} }} }}"))
    assert costs(decide(headers=headers)).keys() == met


def test_a_header_too_long_for_its_patterns_is_refused_unsearched(rules):
    decide = rules(both_ways(f"{{ user_agent = {[f'*bot{n}*' for n in range(500)]} }}"))
    assert [status(decide(headers={"User-Agent": "bot" * n})) for n in (999, 9999)] == [200, 400]


def test_headers_that_are_rewritten(rules):
    decide = rules(both_ways("{ headers.X-Real-IP = '10.*' }"))
    assert costs(decide(headers={"X-Real-IP": "10.0.0.1"}, trusted=True)).keys() == {"match"}
    assert status(decide(headers=[("X-Real-IP", str(n)) for n in range(20)])) == 400
    decide = rules(both_ways("{ headers.Host = 'gateway.test' }"))
    assert costs(decide("http://other.test/")).keys() == {"unless"}
    decide = rules('limits.a = { per = "header:X-Forwarded-Host", rate = "1/day" }')
    assert [status(decide(headers={"X-Forwarded-Host": name})) for name in "ab"] == [200, 429]


@pytest.mark.parametrize(
    ("cookies", "met"),
    [
        ("", {"unless"}),
        ("a=1; plan=pro-2", {"match"}),
        ('plan="%70ro"', {"match"}),
        ("plan=PRO; myplan=pro", {"unless"}),
        ("plan=free; plan=pro", {"match", "unless"}),
    ],
)
def test_the_cookie_condition(rules, cookies, met):
    decide = rules(both_ways("{ cookie.plan = 'pro*' }"))
    assert costs(decide(headers={"Cookie": cookies})).keys() == met


@pytest.mark.parametrize("padding", [" ", "\u00e9"])
def test_no_padding_hides_the_end_of_a_value(rules, padding):
    long = f"query{padding * 70_000}mutation"
    for pattern, met in [
        ("*mutation*", {"match", "unless"}),
        ("query*", {"match"}),
        ("other*", {"unless"}),
    ]:
        decide = rules(both_ways(f'{{ json."/q" = "{pattern}" }}'))
        assert costs(decide(document={"q": long})).keys() == met


def test_a_route_is_passed_over_where_its_unless_holds(rules):
    decide = rules("""
        [[routes]]
        path = "/admin/**"
        deny = true
        unless = [{ path = "/admin/open/**" }, { cookie.s = "*" }, { query.a = 1, json."/b" = 2 }]
        [[routes]]
        path = "/admin/**"
    """)
    assert not list(warnings(decide.config))
    expected = {"/admin/x": 403, "/admin/open/x": 200, "/admin/x/../open/x": 403, "/other": 404}
    assert {target: status(decide(target)) for target in expected} == expected
    assert status(decide("/admin/x", {"Cookie": "s=1"})) == 200
    for query, document, answer in [
        ("a=1", {"b": 2}, 200),
        ("a=1", {"b": 3}, 403),
        ("a=2", {"b": 2}, 403),
        ("a=1", [{"b": 2}] * 2, 200),
        ("a=1", [{"b": 2}, {}], 403),
    ]:
        assert status(decide(f"/admin/x?{query}", document=document)) == answer


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (UPSTREAM + "routes = [{ unless = {} }]", "always holds"),
        (
            'decide = { listen = "127.0.0.1:1", proxy = "nginx" }\n'
            'routes = [{ unless.json."/a" = 1 }]',
            "never sees the body",
        ),
    ],
)
def test_an_unless_that_cannot_work_is_an_error(tmp_path, settings, problem):
    (tmp_path / "g.toml").write_text(settings)
    with pytest.raises(Exception, match=problem):
        load(tmp_path / "g.toml")


@pytest.mark.parametrize("test", ['json."/a" = 1', "form.a = 1", 'model = "a"'])
def test_a_route_that_reads_the_body_under_decide_is_reported_by_its_key(tmp_path, test):
    decide = 'decide = { listen = "127.0.0.1:1", proxy = "nginx" }\n'
    (tmp_path / "g.toml").write_text(f"{decide}routes = [{{ {test} }}]")
    key = test.split()[0].partition(".")[0]
    with pytest.raises(Exception, match=rf"routes\[0\]\.{key}\b.*never sees the body"):
        load(tmp_path / "g.toml")


def test_a_breakdown_by_visitor_needs_visitors(tmp_path):
    limit = 'limits.a = { per = "client", quota = "9/day", breakdown = "visitor" }'
    (tmp_path / "g.toml").write_text(f'{UPSTREAM}keys.unlisted = "anonymous"\n{limit}')
    with pytest.raises(Exception, match=r"breakdown.*add \[visitors\]"):
        load(tmp_path / "g.toml")


def test_a_batch_is_charged_for_each_item_by_the_limits_that_read_it(rules):
    decide = rules("""
        [limits]
        all = { per = "ip", rate = "99/day" }
        send = { per = "ip", rate = "99/day", match.json."/method" = "send" }
        rest = { per = "ip", rate = "99/day", unless.json."/method" = "send" }
        dear = { per = "ip", rate = "99/day", costs = { json."/method" = "send", cost = 5 } }
        open = { per = "ip", in_flight = 9, match.json."/method" = "send" }
        first = { per = "json:/0/method", rate = "99/day" }
        other = { per = "ip", rate = "99/day", match = [{}, { path = "/b", json."/id" = 1 }] }
    """)
    once = {"all": 1, "first": 1, "other": 1}
    batch = [SEND, PING, {"Method": " SEND", "id": 1}, 7]
    assert costs(decide(document=batch)) == once | {"send": 2, "rest": 2, "dear": 12, "open": 1}
    assert costs(decide(document=[PING])) == once | {"rest": 1, "dear": 1}
    assert costs(decide(document=[])) == once | {"rest": 1, "dear": 1}


@pytest.mark.parametrize("per", ["json:/user", "form:user"])
def test_each_item_is_charged_to_its_own_subject(rules, per):
    decide = rules(f'limits.a = {{ per = "{per}", rate = "3/day" }}')

    def send(*users):
        batch = [{"user": user} for user in users]
        return decide(headers={"Content-Type": "application/json"}, document=batch)

    first = send("a", "b", "A", None)
    assert charges(first) == [("a", "a", 2), ("a", "b", 1), ("a", ADDRESS.subject, 1)]
    assert first.limits.headers.render(first.verdict).count(b'"a";r=') == 1
    assert b"RateLimit-Remaining: 1\r\n" in first.limits.headers.render(first.verdict)
    assert status(send("b", "a", "a")) == 429
    assert status(send("b", "b", "a")) == 200
    assert status(send(*"cccc")) == status(send(*range(101))) == status(send(*range(999))) == 413
    assert status(send(*range(100))) == 200
    assert status(send("d", ["e"])) == 400


def test_a_shadow_limit_refuses_no_batch(rules):
    decide = rules("""
        limits.real = { per = "ip", rate = "9999/day", match.json."/method" = "send" }
        limits.shadow = { per = "json:/user", rate = "1/day", shadow = true }
    """)
    for users in [1, 1, 1], range(200), range(999), [[1]]:
        decision = decide(document=[SEND | {"user": user} for user in users])
        assert (status(decision), costs(decision)["real"]) == (200, len(users))


@pytest.mark.parametrize("send", [lambda call: call, lambda call: [PING, call]])
def test_a_value_alone_in_an_array_restricts_and_does_not_exempt(rules, send):
    decide = rules("""
        limits.calls = { per = "ip", rate = "99/day" }
        routes = [
            { json."/method" = "drop*", deny = true },
            { json."/method" = "ping", exempt = true },
            {},
        ]
    """)
    for method in ["drop"], [["DROP_all"]]:
        assert status(decide(document=send({"method": method}))) == 403
    for method in ["ping"], ["drop", "x"], [], [None], [{}]:
        decision = decide(document=send({"method": method}))
        assert (status(decision), costs(decision)) == (200, {"calls": 1})


def test_any_item_restricts_a_batch_and_only_all_exempt_it(rules):
    decide = rules("""
        upstreams.b = { url = "http://b", sticky = "json:/user" }
        clients.acme.keys = "k"
        limits.calls = { per = "ip", rate = "99/day", match.json."/method" = "*" }
        routes = [
            { json."/method" = "drop", deny = true },
            { json."/method" = "ping", exempt = true, upstream = "a" },
            { json."/method" = "pay", require_key = true, upstream = "a" },
            { json."/method" = "note", max_body = "50B", upstream = "a" },
            { json."/method" = "send", upstream = "b" },
        ]
    """)

    def send(*methods):
        return decide(document=[{"method": method, "user": method} for method in methods])

    refused = {"drop": 403, "pay": 401, "note": 413, "other": 404}
    assert {method: status(send("ping", method)) for method in refused} == refused
    assert status(send()) == 404
    assert costs(send("ping", "ping")) == {}
    assert costs(send("ping", "send")) == {"calls": 2}
    assert [send(*m).route.upstream for m in (["ping", "send"], ["send", "ping"])] == ["a", "b"]
    mixed = send("send", "ping")
    assert mixed.route.sticky.subject(mixed.caller).endswith("send")


@pytest.mark.parametrize("rest", ["", ', { upstream = "b" }'])
def test_no_dot_segment_leads_an_upstream_off_its_routes(rules, rest):
    routes = f'routes = [{{ path = "/api/**", upstream = "a" }}{rest}]'
    decide = rules(f'upstreams.b.url = "http://b"\n{routes}')
    for target in "/api/x%5Cy/../../admin", "/api/x%2Fy/../../admin", "/admin/..;/api/x":
        assert status(decide(target)) == 400, target
    for target in "/x/../api/y", "/api/x/../a%20b", "//api/x", "/%61pi/x", "/api/a%2Fb;c":
        assert status(decide(target)) == 200, target


def test_many_patterns_search_no_more_of_a_batch_than_of_one_request(rules):
    def denying(count):
        patterns = [f"*word{number}*" for number in range(count)]
        return rules(f'routes = [{{ json."/p" = {patterns}, deny = true }}, {{}}]')

    batch, few, many = [{"p": letter * 60_000} for letter in "abc"], denying(3), denying(100)
    assert status(few(document=batch)) == status(many(document=batch[:1])) == 200
    assert status(many(document=batch)) == 413

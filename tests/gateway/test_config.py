import pytest

from gateway.config.advice import warnings
from gateway.config.endpoints import Endpoint
from gateway.config.loading import STARTER, load
from gateway.config.problems import ConfigError

UPSTREAM = 'upstreams.api.url = "http://127.0.0.1:9000"\n'


@pytest.fixture
def loaded(tmp_path):
    def load_text(text):
        (tmp_path / "gateway.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "gateway.toml")

    return load_text


@pytest.fixture
def problems(loaded):
    def problems_of(text):
        with pytest.raises(ConfigError) as error:
            loaded(text)
        return [problem.partition(".toml: ")[2] for problem in error.value.problems]

    return problems_of


def limit(text):
    return f"{UPSTREAM}keys.unlisted = 'anonymous'\nlimits.a = {{ {text} }}"


def test_a_file_saved_on_windows_is_the_same_file(loaded):
    assert (
        loaded(STARTER.replace("\n", "\r\n").encode("utf-8-sig")).settings
        == loaded(STARTER).settings
    )


def test_one_upstream_is_a_whole_file(loaded, tmp_path):
    settings = loaded(UPSTREAM).settings
    assert settings.server.listen == [Endpoint("127.0.0.1", 8080)]
    assert [route.upstream for route in settings.routes] == ["api"]
    assert settings.store.file == tmp_path / "gateway.db"


def test_the_environment_fills_strings(loaded, monkeypatch):
    monkeypatch.setenv("PORT", "81")
    monkeypatch.setenv("EMPTY", "")
    settings = loaded("""
        server.workers = "${EMPTY:-1}"
        upstreams.api = { url = "http://${UNSET_HOST:-a}:${PORT}", set_headers.X = "$${PORT} $5" }
    """).settings
    assert settings.upstreams["api"].url == [Endpoint("a", 81)]
    assert settings.upstreams["api"].set_headers == {"X": "${PORT} $5"}


@pytest.mark.parametrize(
    ("text", "size"), [("'10MiB'", 10 << 20), ("'1.5 kb'", 1500), ("'2m'", 2 << 20), ("7", 7)]
)
def test_sizes(loaded, text, size):
    assert (
        loaded(UPSTREAM + f"routes = [{{ max_body = {text} }}]").settings.routes[0].max_body == size
    )


@pytest.mark.parametrize(
    ("text", "start", "fix"),
    [
        ("", "upstreams", "add your service"),
        ("a = \n", "is not valid TOML", "line 1"),
        (UPSTREAM.encode("utf-16"), "is not UTF-8", "save it"),
        (UPSTREAM + "[limit.a]", "limit", 'did you mean "limits"'),
        (UPSTREAM + "[routes]\npath = '/'", "routes", "[[routes]]"),
        (UPSTREAM + "server.listen = 'a:b'", 'server.listen = "a:b"', "HOST:PORT"),
        (UPSTREAM + "server.idle_timeout = 30", "server.idle_timeout = 30", '"10s"'),
        (UPSTREAM + "server.workers = true", "server.workers = true", "whole number"),
        (UPSTREAM + "server.workers = 2", "server.workers = 2", "the whole limit"),
        (UPSTREAM + "server.proxy_protocol = true", "server.proxy_protocol", "trusted_proxies"),
        (
            UPSTREAM + "server.trusted_proxies = ['private', 'x']",
            'server.trusted_proxies[1] = "x"',
            "range",
        ),
        (UPSTREAM + "store.on_failure = 'alow'", 'store.on_failure = "alow"', 'mean "allow"'),
        (
            UPSTREAM + "admin.token = '${UNSET_TOKEN}'",
            'admin.token = "${UNSET_TOKEN}"',
            "set UNSET_TOKEN",
        ),
        ("upstreams.api.url = '${UNSET_URL}'", "upstreams.api.url", "set UNSET_URL"),
        ("upstreams.api.url = 'localhost:9000'", "upstreams.api.url", "whole URL"),
        (UPSTREAM + "upstreams.api.queue.sise = 5", "upstreams.api.queue.sise = 5", 'mean "size"'),
        (UPSTREAM + "upstreams.b.url = 'http://b'", "routes", "several upstreams"),
        (UPSTREAM + "routes = [{ upstream = 'apo' }]", 'routes[0].upstream = "apo"', 'mean "api"'),
        (UPSTREAM + "routes = [{ path = '/a**' }]", 'routes[0].path = "/a**"', "whole segment"),
        (UPSTREAM + "routes = [{ path = '/a/x{id}' }]", "routes[0].path", '"/users/{id}"'),
        (
            UPSTREAM + "routes = [{ require_key = true }]",
            "routes[0].require_key = true",
            "keys.unlisted",
        ),
        (UPSTREAM + "keys.unlisted = 'accept'", "keys.from", "one place"),
        (UPSTREAM + "keys.file = 'absent.toml'", 'keys.file = "absent.toml"', "cannot read"),
        (UPSTREAM + "keys.file = '~no-such-user/c.toml'", "keys.file", "cannot read"),
        (UPSTREAM + "clients = { a.keys = 'k', b.keys = 'k' }", "clients.b.keys", "client a"),
        (UPSTREAM + "limits.a = { per = 'client', rate = '1/s' }", "limits.a.per", "keys.lookup"),
        (UPSTREAM + "admin.token = '$TOKEN'", "admin.token", "needs braces"),
        (UPSTREAM + "listen = 80", "listen = 80", "under [server]"),
        (UPSTREAM + "log.access = True", "is not valid TOML", "look at log.access"),
        (UPSTREAM + "routes = [{ ip = '10.0.0.0/33' }]", "routes[0].ip", "a range such as"),
        (UPSTREAM + "routes = [{ ip = 'file:none' }]", "routes[0].ip", "cannot read"),
        (UPSTREAM + "routes = [{ json.model = 'a' }]", "routes[0].json.model", 'begins with "/"'),
        (UPSTREAM + "limits.a = { per = 'ip/7', rate = '1/s' }", "limits.a.per", '"ip/8"'),
        (UPSTREAM + "limits.a = { per = 'path:id', rate = '1/s' }", "limits.a.per", "{id}"),
        ("upstreams.a = { url = 'http://a', sticky = 'path:id' }", "upstreams.a.sticky", "{id}"),
        ("upstreams.a = { url = 'http://a', sticky = 'claim:x' }", "upstreams.a.sticky", "jwt"),
        (UPSTREAM + "limits.a = { per = 'claim:x', rate = '1/s' }", "limits.a.per", "keys.jwt"),
        (
            UPSTREAM + "limits.a = { per = 'form:u', rate = '1/s', ban = '1h' }",
            "limits.a.ban",
            "a stranger",
        ),
        (
            UPSTREAM + "limits.a = { per = 'ip', rate = '$1/s', cost = 5 }",
            "limits.a.cost",
            "in dollars",
        ),
        (
            UPSTREAM + "limits.a = { per = 'ip', rate = '1/s' }\nclients.c.limits.b = '2/s'",
            "clients.c.limits.b",
            "the limits are a",
        ),
        (UPSTREAM + "routes = [{ path = '/a/:id' }]", "routes[0].path", '"/users/{id}"'),
        (UPSTREAM + "routes = [{ path = '/a, /b' }]", "routes[0].path", "as a list"),
        (UPSTREAM + "routes = [{ methods = 'PSOT' }]", "routes[0].methods", 'mean "POST"'),
        ("upstreams.api.url = 'http://localhost:8080'", "upstreams.api.url", "own address"),
        (limit("per = 'ip', rate = '1/s', unless = {}"), "limits.a.unless", "always holds"),
        (limit("per = 'ip', rate = '1/s', match = '/a'"), "limits.a.match", "{ path = "),
        (UPSTREAM + "keys.jwt.jwks_url = 'http://127.0.0.1:1'", "keys.jwt.audience", "required"),
        (
            UPSTREAM + "keys.jwt = { jwks_url = 'http://127.0.0.1:1', audience = '${UNSET:-}' }",
            "keys.jwt.audience",
            "empty",
        ),
        (
            UPSTREAM + "keys.jwt = { jwks_url = 'http://127.0.0.1:1', audience = ['*', 'api'] }",
            "keys.jwt.audience",
            "list nothing beside it",
        ),
        (UPSTREAM + "store.url = 'memory '\nserver.workers = 2", "server.workers", "whole limit"),
        (UPSTREAM + "store.url = '${UNSET:-}'", "store.url", 'write "memory"'),
        (UPSTREAM + "store.url = ' '", "store.url", 'write "memory"'),
        (
            limit("per = 'ip', rate = '1/s', match.headers.X-Gateway-Tier = 'pro'"),
            "limits.a.match.headers.X-Gateway-Tier",
            "after matching",
        ),
        (
            UPSTREAM + "routes = [{ headers.x_gateway_client = 'acme' }]",
            "routes[0].headers.x_gateway_client",
            "after matching",
        ),
        (limit("rate = '1/s'"), "limits.a.per", "required"),
        (limit("per = 'ip'"), "limits.a", "exactly one"),
        (limit("per = 'ip', rate = '1/s', in_flight = 1"), "limits.a", "exactly one"),
        (limit("per = 'ip', rate = '1/s', brust = 2"), "limits.a.brust = 2", 'mean "burst"'),
        (
            limit("per = 'ip', rate = '1/s', match.method = 'GET'"),
            'limits.a.match.method = "GET"',
            '"methods"',
        ),
        (limit("per = 'ip', rate = '1/s', slices = 2"), "limits.a.slices = 2", "sliding_window"),
        (limit("per = 'ip', quota = '1/day', burst = 2"), "limits.a.burst = 2", "token_bucket"),
        (
            limit("per = 'ip', quota = '1/day', timezone = 'Europe/Berln'"),
            "limits.a.timezone",
            "Europe/Berlin",
        ),
        (
            limit("per = 'ip', rate = '1/s', tiers.pro = '9/s'"),
            'limits.a.tiers.pro = "9/s"',
            "unlimited",
        ),
        (
            limit("per = 'client', rate = '1/s', tiers.pro.burst = 9"),
            "limits.a.tiers.pro",
            "own rate",
        ),
        (
            limit("per = 'client', rate = '1/s', tiers.pro.rat = '9/s'"),
            "limits.a.tiers.pro.rat",
            '"rate"',
        ),
        (
            limit("per = 'client', rate = '9/s', cost = 5, tiers.free = '4/s'"),
            "limits.a.cost = 5",
            "tier free",
        ),
    ],
)
def test_a_mistake_is_named_with_its_fix(problems, text, start, fix):
    (problem,) = problems(text)
    assert problem.startswith(start) and fix in problem


def test_no_error_shows_a_secret(problems):
    found = problems("""
        store.url = "redis://:MARKER@host:port"
        admin = { token = ["MARKER"], tokn = "MARKER" }
        keys = { jwt.secret = "MARKER", lookup = "ftp://u:MARKER@h?token=MARKER" }
        clients.a.keys = ["sha256:MARKER"]
        clients.b = "MARKER"
        clients.c = { kyes = ["MARKER"], keys = "k" }
        upstreams.api = { url = "http://u:MARKER@h", set_headers.X = "MARKER\\nB", auth = "MARKER" }
    """)
    assert len(found) == 11 and "MARKER" not in str(found)


def test_warnings(loaded):
    assert not list(warnings(loaded(STARTER)))
    text = STARTER.replace('tiers.pro = "unlimited"', "") + '[clients.a]\nkeys = "k"\ntier = "proo"'
    unnamed, capped = warnings(loaded(text))
    assert 'tier "proo"; did you mean "pro"' in unnamed
    assert "tier pro 50/s" in capped and "only 1200/min" in capped


@pytest.mark.parametrize(
    "url", ["redis://:MARKER", "redis://h?pasword=MARKER", "u:MARKER@h", "redis://:a/MARKER@h"]
)
def test_no_broken_url_shows_its_password(problems, url):
    assert "MARKER" not in str(problems(f"{UPSTREAM}store.url = '{url}'"))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            UPSTREAM + "routes = [{ path = '/a/**' }, { path = '/a/b', deny = true }]",
            "routes[1] is never",
        ),
        (UPSTREAM + "routes = [{ path = '/health', exempt = true }]", "gets a 404"),
        (UPSTREAM + "server.client_ip_header = 'X-Real-IP'", "trusted_proxies"),
        (limit("per = 'client', rate = '9/s', tiers.anonymus = '1/s'"), 'mean "anonymous"'),
        (limit("per = 'ip', rate = '50000/day', algorithm = 'sliding_log'"), "sliding_window"),
        (limit("per = 'header:X-Gateway-Client', rate = '1/s'"), 'per = "client"'),
        (UPSTREAM + "clients.acme.billing_day = 15", "no listed client has keys"),
    ],
)
def test_what_is_valid_but_probably_not_meant(loaded, text, advice):
    (warning,) = warnings(loaded(text))
    assert advice in warning


def test_a_tier_or_client_that_nothing_names_is_pointed_out(loaded):
    text = f"""{UPSTREAM}
        clients.acme = {{ keys = "k", tier = "pro" }}
        limits.a = {{ per = "ip", rate = "9/s", tiers.pro = "unlimited" }}
        routes = [{{ tier = "proo", deny = true }}, {{ client = "acne", deny = true }}, {{}}]
    """
    tier, client = warnings(loaded(text))
    assert 'tier "proo"; did you mean "pro"' in tier and 'client "acne"' in client


def test_a_list_names_its_wrong_line(problems, tmp_path):
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf# note\r\n\r\n10.0.0.0/8\r\n10.0.0\r\n")
    (problem,) = problems(UPSTREAM + "server.trusted_proxies = 'file:list.txt'")
    assert "line 4 of" in problem


def test_one_string_may_hold_several_ranges(loaded):
    def trusted(value):
        return loaded(f"{UPSTREAM}server.trusted_proxies = {value}").settings.server.trusted_proxies

    assert trusted("'10.0.0.9/8, ::1 1.2.3.4/255.255.255.0'") == trusted(
        "['10.0.0.0/8', '::1/128', '1.2.3.0/24']"
    )

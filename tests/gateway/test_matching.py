import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import parse_address
from gateway.config.loading import load
from gateway.http.request import describe_request
from gateway.limiter.offline import OfflineLimiter
from gateway.rules import paths, readings


def matches(pattern, path):
    index = paths.PathIndex()
    index.add(pattern, 1)
    return bool(index.match(path))


@pytest.mark.parametrize(
    ("path", "normalised"),
    [
        ("/", ""),
        ("/A//b/./c/../D/", "/a/b/d"),
        ("/../..;x/a;jsessionid=1", "/a"),
        ("/a%2Fb/%2e%2E/%2541", "/a/%41"),
        ("/a/..\\b%5Cc\\", "/b/c"),
        ("/%C3%9C/%zz", "/ü/%zz"),
    ],
)
def test_normalising(path, normalised):
    assert readings.normalise(path) == normalised


@given(st.text(alphabet="/.;%2eEfFa#\\é") | st.text())
def test_a_normalised_path_has_nothing_left_to_resolve(path):
    assert not {"", ".", ".."} & set(readings.normalise("/" + path).split("/")[1:])


def joined(*segments):
    return st.lists(st.sampled_from(segments), max_size=5).map(
        lambda s: "".join(f"/{x}" for x in s)
    )


@given(joined("a", "b", "*", "**", "a*", "*b", "*a*b"), joined("a", "b", "ab", "aab", "ba", ""))
def test_patterns_mean_what_a_plain_regex_would(pattern, path):
    plain = pattern.replace("/**", "\0").replace("*", "[^/]*").replace("\0", "(/[^/]*)*")
    assert matches(pattern, path) == bool(re.fullmatch(plain, path))


def test_a_path_built_to_backtrack_still_ends():
    assert not matches("/**/a/**/a/**/a/**/b", "/a" * 16_000)
    assert not matches("/*a*a*a*a*b", "/" + "a" * 32_000)


@pytest.fixture
def costs(tmp_path):
    """The costs that a request meets, under one limit with these settings."""

    def costs(settings, target="/", method="GET", host="api.test", ip="192.0.2.1", headers=()):
        (tmp_path / "g.toml").write_text(
            f'upstreams.a.url = "http://a"\n[limits.a]\nper = "ip"\nrate = "99/s"\n{settings}'
        )
        request = describe_request(
            method, target, host, CIMultiDictProxy(CIMultiDict(headers)), parse_address(ip)
        )
        decision = OfflineLimiter(load(tmp_path / "g.toml")).decide(request)
        return [cost for _, cost in decision.limits.plan.charges]

    return costs


@pytest.mark.parametrize(
    ("condition", "holds", "fails"),
    [
        ('{ methods = "get" }', {"method": "HEAD"}, {"method": "POST"}),
        ('{ host = "*.Test" }', {"host": "API.test.:8080"}, {"host": "test"}),
        ('{ ip = ["10.0.0.0/8", "2001:db8::/32"] }', {"ip": "2001:db8::1"}, {"ip": "11.0.0.0"}),
        ('{ headers.user-agent = "*bot*" }', {"headers": {"User-Agent": "a bot"}}, {}),
        ('{ methods = "PUT", path = "/a" }', {"method": "PUT", "target": "/a?x"}, {"target": "/a"}),
        ('[{ methods = "PUT" }, { path = "/a/**" }]', {"target": "/a"}, {"target": "/ab"}),
        ('{ path = "/café/" }', {"target": "/caf%C3%A9/"}, {"target": "/cafe"}),
    ],
)
def test_conditions(costs, condition, holds, fails):
    assert (costs(f"match = {condition}", **holds), costs(f"match = {condition}", **fails)) == (
        [1],
        [],
    )
    assert (costs(f"unless = {condition}", **holds), costs(f"unless = {condition}", **fails)) == (
        [],
        [1],
    )


@pytest.mark.parametrize("target", ["/free/../x", "/x/../free/y"])
def test_one_reading_restricts_and_only_both_exempt(costs, target):
    assert (
        costs('match.path = "/free/**"', target) == costs('unless.path = "/free/**"', target) == [1]
    )
    assert costs('cost = 2\ncosts = [{ path = "/free/**", cost = 0 }]', target) == [2]
    assert costs(
        'costs = [{ path = "/**", cost = 3 }, { path = "/free/**", cost = 5 }]', target
    ) == [5]

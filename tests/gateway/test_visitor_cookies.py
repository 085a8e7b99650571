"""The visitors' cookie, and the settings that depend on it."""

import pytest
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import parse_address
from gateway.config.loading import load
from gateway.config.problems import ConfigError
from gateway.config.visitors import Visitors
from gateway.http.request import describe_request
from gateway.identity.visitors import VisitorCookies, without_cookie

OLD, NEW = "o" * 32, "n" * 32
ADDRESS = parse_address("203.0.113.7")


def cookies(secret=OLD, now=1_000_000):
    return VisitorCookies(Visitors(secret=secret, lifetime="1h"), lambda: now)


def issued(by, address=ADDRESS):
    return by.issue(address, False).partition(";")[0]


def read(by, *lines):
    headers = CIMultiDictProxy(CIMultiDict([("Cookie", line) for line in lines]))
    return by.read(describe_request("GET", "/", "", headers, ADDRESS))


def test_a_cookie_is_found_among_others_until_its_lifetime_ends():
    cookie = issued(cookies())
    assert "203.0.113.7" not in cookie
    for lines in [cookie], [f"a=b; {cookie} ;c=d"], ["gateway-visitor=stale", f"a=b;{cookie}"]:
        assert read(cookies(now=1_003_599), *lines).issued == 1_000_000_000
    assert read(cookies(now=1_003_600), cookie) is None


def test_no_change_to_a_cookie_passes():
    cookie = issued(signer := cookies())
    changed = [cookie[:at] + "x" + cookie[at + 1 :] for at in range(len(cookie))]
    for text in (*changed, cookie + "0", cookie[:-1], cookie + "\udcff", "gateway-visitor=", ""):
        assert read(signer, text) is None, text


def test_the_first_secret_signs_and_all_verify():
    both = cookies([NEW, OLD])
    assert read(both, issued(cookies(OLD))) and read(cookies(NEW), issued(both))
    assert read(cookies(OLD), issued(both)) is None


def test_cookies_of_one_address_differ_in_their_ids_alone():
    signer = cookies()
    addresses = map(parse_address, ("2001:db8::1", "2001:db8::2", "2001:db8:1::1"))
    first, second, other = (read(signer, issued(signer, each)) for each in addresses)
    assert first.id != second.id
    assert first.address_hash == second.address_hash != other.address_hash


@pytest.mark.parametrize(
    ("sent", "forwarded"),
    [
        (["Cookie: gateway-visitor=1"], []),
        (["cookie:gateway-visitor=1; a=b"], ["cookie: a=b"]),
        (["COOKIE: a=b; gateway-visitor=1; c=d; gateway-visitor=2"], ["COOKIE: a=b; c=d"]),
        (["Cookie: gateway-visitor=1", "Cookie: gateway-visitor=2", "A: b"], ["A: b"]),
        (["Cookie: my_gateway-visitor=1; a=gateway-visitor=2"], None),
        (["Referer: /?gateway-visitor=1"], None),
    ],
)
def test_only_our_cookie_is_taken_out_of_a_head(sent, forwarded):
    def head(lines):
        return "\r\n".join(["GET /?gateway-visitor=1 HTTP/1.1", *lines, "", ""]).encode()

    assert without_cookie(head(sent)) == head(sent if forwarded is None else forwarded)


SECRET = f'visitors.secret = "{OLD}"\n'
LIMIT = '[limits.a]\nrate = "1/s"\n'


@pytest.mark.parametrize(
    ("toml", "fix"),
    [
        ('visitors.secret = "hunter2"', "32 or more"),
        (SECRET + 'visitors.lifetime = "1s"', "5 s or more"),
        (LIMIT + 'per = "ip"\nchallenge = true', "add [visitors]"),
        (LIMIT + 'per = ["ip", "visitor"]', "add [visitors]"),
        (LIMIT + 'per = "ip"\nunless.visitor = false', "add [visitors]"),
        (SECRET + LIMIT + 'per = "visitor"\nchallenge = true', "skips visitors"),
        (SECRET + LIMIT + 'per = "ip"\nchallenge = true\nban = "1h"', "would ban them"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(toml, fix, tmp_path):
    (path := tmp_path / "gateway.toml").write_text(
        f'upstreams.site.url = "http://127.0.0.1:9000"\n{toml}'
    )
    with pytest.raises(ConfigError) as raised:
        load(path)
    assert fix in str(raised.value) and "hunter2" not in str(raised.value)

"""Values as people type or paste them: read as they were meant, or refused with the cause."""

import pickle

import pytest

from gateway.config.digests import digest
from gateway.config.slips import bare_key, cut_prefix, probable_ranges
from gateway.control.change_list import BadChange
from gateway.control.key_bans import read_key
from gateway.rules.overrides import numbers_of
from policies.changes.model import FOREVER, Change
from policies.model import SECOND
from policies.rates import parse_amount, parse_duration, parse_rate
from tests.gateway.test_config import UPSTREAM, limit
from tests.gateway.test_config import loaded as loaded
from tests.gateway.test_config import problems as problems


@pytest.mark.parametrize("text", ["1000", "1,000", "1_000", "1 000", "1\u202f000", " 1000.0 "])
def test_a_thousand(text, loaded):
    assert parse_amount(text) == parse_rate(f"{text}/min").units == 1000
    assert parse_amount(f"${text}") == 1000 * 10**6
    assert parse_duration(f"{text}ms") == SECOND
    numbers = f"per = 'ip', rate = '1/s', burst = '{text}', cost = '{text}'"
    settings = loaded(limit(numbers) + f"\nroutes = [{{ max_body = '{text} B' }}]").settings
    assert settings.limits["a"].burst == settings.limits["a"].cost == 1000
    assert settings.routes[0].max_body == 1000


@pytest.mark.parametrize("text", ["2,50", "1.000", "12.345", "0,500", "1.000,50", "1.000.000"])
@pytest.mark.parametrize(
    ("parse", "form"),
    [
        *((parse_amount, form) for form in ("{}", "${}")),
        *((parse_rate, form) for form in ("{}/min", "${}/month", "5/{}s")),
        (parse_duration, "{}s"),
    ],
)
def test_a_number_that_is_read_in_two_ways_is_refused(parse, form, text):
    with pytest.raises(ValueError, match="ambiguous"):
        parse(form.format(text))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1h30m", 5400), ("1 H 30 MIN", 5400), ("1d12h", 129_600), ("0.125s", 0.125), ("3m", 180)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == parse_rate(f"1 per {text}").period == seconds * SECOND


@pytest.mark.parametrize("text", ["3M", "1h30", "30m1h", "1h1h", "1h m", "1:30", "-1h", "1y"])
def test_what_is_not_a_duration(text):
    for parse, form in (parse_duration, "{}"), (parse_rate, "5/{}"):
        with pytest.raises(ValueError, match=r"write|must"):
            parse(form.format(text))


def test_prices_and_stored_overrides_may_have_three_decimals(loaded):
    prices = "\nprices.m = { input = 3.125, output = '1.250' }"
    config = pickle.loads(pickle.dumps(loaded(limit("per = 'client', rate = '$9/s'") + prices)))
    price, dollars = config.settings.prices["m"], config.settings.limits["a"]
    assert (price.input, price.output) == (3_125_000, 1_250_000)
    stored = Change("override", "a", "@acme", 0, FOREVER, "", 2_125_000, "$1.125/min")
    assert str(numbers_of(stored, dollars)) == "$1.125/min, burst $2.125"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limits.a = { per = 'ip', rate = '1/s', burst = 1.000 }", "burst = 1.000: a dot before"),
        ("limits.a = { per = 'ip', in_flight = 2.000 }", "ambiguous"),
        ("limits.a = { per = 'ip', quota = '$1.000/month' }", "ambiguous"),
        ("limits.a = { per = 'ip', rate = '100/M' }", '"M" is ambiguous'),
        ("limits.a = { per = 'ip', rate = '1/s', ban = '3M' }", '"M" is ambiguous'),
        ("limits.a = { per = 'ip', rate = '100' }", "lacks a period"),
        ("limits.a = { per = 'ip', rate = 100 }", "lacks a unit"),
        ("routes = [{ max_body = 1.000 }]", "ambiguous"),
        ("routes = [{ max_body = '1.000 KB' }]", "ambiguous"),
        ("routes = [{ path = '/admin\u200b', deny = true }]", "zero width space (U+200B)"),
        ("routes = [{ ip = '203.0.113.0/2' }]", "did you mean 203.0.113.0/24?"),
        ("clients.a.keys = 'MARKER, k2'", "as a list"),
        (f"clients.a.keys = 'sha256:{'a' * 64},sha256:{'b' * 64}'", "as a list"),
        ("clients.a.keys = 'MARKER k2'", "in a list"),
        ("clients.a.keys = 'Bearer MARKER'", 'leave out "Bearer "'),
        ("clients.a.keys = 'MARKER\u200b'", "zero width space"),
        ("clients.a.keys = 'MAR\u00a0KER'", "non-breaking space"),
        ("clients.a.keys = '\"MARKER\"'", "the key alone"),
        ("clients.a.keys = 'API_KEY=MARKER'", "the key alone"),
        (f"clients.a.keys = 'sha256-{'a' * 64}'", 'as "sha256:"'),
        ('store.file = "C:\\Users\\me\\a.db"', "Windows path"),
        ('store.file = "C:\\data\\a.db"', "Windows path"),
        ('store.file = "C:\\temp\\new.db"', "Windows path"),
        ('store.file = "C:\\temp\\"\n', "Windows path"),
        (f"keys.jwt = {{ secret = '{'s' * 32}', client_claim = '' }}", "it is empty"),
        (f"keys.jwt = {{ secret = '{'s' * 32}', issuer = 'me ' }}", "ends with a space"),
        ("server.workers = 1,000", "no commas"),
        ("clients.a.billing_day = 05", "no 0 in front"),
        ("server.workers: 2", "not a colon"),
        ("// workers", "begins with #"),
        ('admin.token = "MARKER\n', "closing quote"),
        ("admin.token = \u201cMARKER\u201d", "curly"),
        ('clients.a.keys = "MARKER", "k2"', "in brackets"),
        ('clients.a.keys = ["MARKER" "k2"]', "a comma"),
        ('clients.a.keys = ["MARKER"\n[log]', "closing bracket"),
        ('admin.token = "MARKER",', "no comma"),
        ("[clients.Acme Inc]", "a name with a space"),
        ("[limits.a]\nrate = 100/min", "straight"),
    ],
)
def test_a_slip_in_the_file_is_named(problems, text, cause):
    (problem,) = problems(UPSTREAM + text)
    assert cause in problem and "MARKER" not in problem


@pytest.mark.parametrize(
    "key", ["k1", "QUJD_KEY==", "a+b/c=", "user:pass", "sk-a_b.c", "12|abc", "ab=cd", "clé"]
)
def test_a_key_is_found_in_what_is_copied_with_it(key, loaded):
    assert loaded(f"{UPSTREAM}clients.a.keys = '{key}'").by_key.get(digest(key))
    for form in [
        *("{}", "\ufeff{}\r\n", "{}\u200b", '"{}"', "'{}',", "\u201c{}\u201d", "`{}`", "<{}>"),
        *("API_KEY={}", 'export API_KEY="{}"', '"api_key": "{}",', 'keys = ["{}"]'),
        *("bearer  {}", "X-API-Key:{}", "'Authorization: Bearer {}'"),
    ]:
        assert bare_key(form.format(key)) == key, form


def test_a_pasted_url_is_not_taken_for_the_key_in_it():
    with pytest.raises(BadChange, match="that is a URL"):
        read_key('"https://api.example.com/v1?key=k1&page=2"')


def test_a_whole_authorization_header_may_be_the_key(loaded):
    text = f"{UPSTREAM}keys.from = 'header:Authorization'\nclients.a.keys = 'Token k1'"
    assert loaded(text).by_key.get(digest("Token k1"))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *((text, "203.0.113.7") for text in ("203.0.113.7,", '"203.0.113.7"', "203.000.113.007")),
        *((text, "203.0.113.7") for text in ("203[.]0[.]113[.]7", "http://203.0.113.7/x")),
        *((f"203.0.113{end}", "203.0.113.0/24") for end in ("", ".x", ".*", ".0/24;", ".0-255")),
        ("203.0.113.0 255.255.255.0", "203.0.113.0/24"),
        ("203.0.113.0 - 203.0.113.15", "203.0.113.0/28"),
        ("203.0.X.X", "203.0.0.0/16"),
        ("203.0.113.7, 203.0.113.9", "203.0.113.7 203.0.113.9"),
        ("2001:db8::/32,", "2001:db8::/32"),
        *((name, "") for name in ("acme", "v1.2.3", "app-1.2.3", "org::dead", "1f2e3d4c")),
    ],
)
def test_the_range_that_was_probably_meant(text, meant):
    assert probable_ranges(text) == meant.split()


def test_a_prefix_that_lost_a_digit():
    for text, meant in ("203.0.113.7/3", "/32"), ("10.1.0.0/1", "/16"), ("2001:db8:1::/4", "/48"):
        assert f"did you mean {text.partition('/')[0]}{meant}?" in cut_prefix(text)
    assert not any(map(cut_prefix, ["127.0.0.1/8", "224.0.0.0/4", "0.0.0.0/0", "fc00::/7"]))


def test_a_file_in_another_encoding_names_the_line(problems):
    assert "from line 2" in problems(f"{UPSTREAM}# café".encode("cp1252"))[0]

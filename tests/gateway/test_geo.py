"""`asn` and `country`, from each publisher's databases."""

import gzip
import pickle
import subprocess
import sys

import pytest

from gateway.addresses import parse_address
from gateway.config.loading import load
from gateway.config.problems import ConfigError
from gateway.http.request import NO_HEADERS, describe_request
from gateway.limiter.offline import OfflineLimiter
from tests.support.geo import ipinfo_lite, maxmind_asn, maxmind_country, write_database

UPSTREAM = 'upstreams.api.url = "http://127.0.0.1:9000"\n'
LIMITS = """
    limits.asn = { per = "asn", rate = "99/s" }
    limits.country = { per = "country", rate = "99/s" }
    limits.both = { per = "global", rate = "99/s", match = { country = ["nl", "DE"], asn = 64500 } }
    limits.abroad = { per = "global", rate = "99/s", unless.country = ["NL", "BE"] }
"""


@pytest.fixture
def loaded(tmp_path):
    def load_with(toml, *records, **options):
        names = [
            write_database(tmp_path / f"{n}.mmdb", record, **options).name
            for n, record in enumerate(records)
        ]
        geo = f"geo.files = {names}\n" if names else ""
        (tmp_path / "gateway.toml").write_text(UPSTREAM + geo + toml)
        return load(tmp_path / "gateway.toml")

    return load_with


def met(limiter, ip):
    decision = limiter.decide(describe_request("GET", "/", "h", NO_HEADERS, parse_address(ip)))
    names = [each.rule.limit for each in decision.limits.met]
    return [*decision.verdict.subjects[:2], *names[2:]]


PUBLISHERS = {
    "MaxMind, DB-IP": [maxmind_asn, maxmind_country],
    "only where it is registered": [
        lambda asn, country: {"registered_country": {"iso_code": country}},
        maxmind_asn,
    ],
    "enterprise": [lambda *place: maxmind_country(*place) | {"traits": maxmind_asn(*place)}],
    "IPinfo Lite": [ipinfo_lite],
    "IPinfo": [lambda asn, country: {"asn": f"AS{asn}", "country": country}],
}


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_every_publishers_records_give_the_same_subjects_and_matches(loaded, publisher):
    as_a_worker_gets_it = pickle.loads(pickle.dumps(loaded(LIMITS, *PUBLISHERS[publisher])))
    limiter = OfflineLimiter(as_a_worker_gets_it)
    assert met(limiter, "192.0.2.1") == ["=AS64500", "=NL", "both"]
    assert met(limiter, "::ffff:192.0.2.2") == ["=AS64500", "=NL", "both"]
    assert met(limiter, "198.51.100.1") == ["=AS64501", "=DE", "abroad"]
    assert met(limiter, "2001:db8::1") == ["=AS64500", "=BE"]
    assert met(limiter, "203.0.113.1") == ["203.0.113.1", "203.0.113.1", "abroad"]


def test_a_database_without_ipv6_knows_no_such_address(loaded):
    places = {"192.0.2.0/24": (64500, "NL")}
    limiter = OfflineLimiter(loaded(LIMITS, ipinfo_lite, places=places, ip_version=4))
    assert met(limiter, "2001:db8::1") == ["2001:db8::/64", "2001:db8::/64", "abroad"]


def test_a_download_over_the_file_changes_nothing_until_a_reload(loaded, tmp_path):
    limiter = OfflineLimiter(loaded(LIMITS, ipinfo_lite))
    (tmp_path / "0.mmdb").write_bytes(b"\xff" * 100)
    assert met(limiter, "192.0.2.1") == ["=AS64500", "=NL", "both"]


def test_an_operator_names_a_subject_in_any_spelling(loaded):
    extractors = OfflineLimiter(loaded(LIMITS, ipinfo_lite)).router.extractors
    for who in "AS64500", "as64500", "64500":
        assert extractors["asn"].named(who, None) == ["=AS64500"]
    assert extractors["country"].named("nl", None) == ["=NL"]
    assert extractors["country"].named("203.0.113.1", None) == ["203.0.113.1"]


@pytest.mark.parametrize(
    "toml, records, cause",
    [
        ('limits.a = { per = "asn", rate = "1/s" }', [], "no database has asn"),
        ('upstreams.api.sticky = "country"', [], "no database has country"),
        ("routes = [{ country = 'NL' }, {}]", [maxmind_asn], "no database has country"),
        ("routes = [{ country = 'UK' }]", [ipinfo_lite], 'did you mean "GB"'),
        ("routes = [{ country = 'belgium' }]", [ipinfo_lite], 'did you mean "BE"'),
        ("routes = [{ country = 'NL, BE' }]", [ipinfo_lite], "two-letter"),
        ("routes = [{ asn = 'Example' }]", [ipinfo_lite], "such as 64500"),
        ("routes = [{ asn = true }]", [ipinfo_lite], "such as 64500"),
        ("", [lambda *_: {"is_vpn": True}], "neither AS numbers nor countries"),
        ("geo.files = 'none.mmdb'", [], "cannot read"),
    ],
)
def test_what_could_never_match_is_an_error(loaded, toml, records, cause):
    with pytest.raises(ConfigError, match=cause):
        loaded(toml, *records)


@pytest.mark.parametrize("spoil", [gzip.compress, lambda data: data[:500], lambda data: b""])
def test_a_packed_or_partial_database_is_an_error(loaded, tmp_path, spoil):
    path = write_database(tmp_path / "asn.mmdb", maxmind_asn)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ConfigError, match=r"asn\.mmdb is not a whole \.mmdb database"):
        loaded("geo.files = 'asn.mmdb'")


def test_the_reader_is_imported_only_for_a_database():
    code = "import sys, gateway.runtime.worker; sys.exit('maxminddb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

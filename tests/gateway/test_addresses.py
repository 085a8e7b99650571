"""Forwarding headers and the PROXY protocol."""

import contextlib
from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict, CIMultiDictProxy
from structlog.testing import capture_logs

from gateway.config.loading import load
from gateway.engine.addresses import LOOPBACK, Networks, behind_proxies, parse_address
from gateway.engine.engine import Engine
from gateway.engine.visit import Visit
from gateway.server import proxy_protocol

TRUSTED = Networks([[ip_network("10.0.0.0/8"), ip_network("10.1.0.0/16")]])
SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"


@pytest.mark.parametrize(
    ("text", "rfc7239", "client"),
    [
        ("10.2.0.1, 10.0.0.2", False, "10.2.0.1"),
        ("192.0.2.1, unknown, 10.0.0.2", False, "10.0.0.2"),
        ("192.0.2.1,,", False, "192.0.2.1"),
        ("2001:db8:1:2:3:4:5:6:50001", False, "2001:db8:1:2:3:4:5:6"),
        ("2001:db8::1:443", False, "2001:db8::1:443"),
        ("", False, "127.0.0.1"),
        ('for=192.0.2.1, For="[2001:DB8::1]:80";proto=https, for=10.0.0.1', True, "2001:db8::1"),
        ('host="a;for=192.0.2.9,for=192.0.2.8";for=192.0.2.1', True, "192.0.2.1"),
        ("for=192.0.2.1, for=_hidden", True, "127.0.0.1"),
    ],
)
def test_the_client_behind_proxies(text, rfc7239, client):
    assert behind_proxies(LOOPBACK, [text], rfc7239, TRUSTED).text == client


@given(st.text() | st.text(alphabet='for=";,\\[]:.01 '), st.booleans())
def test_nothing_that_a_client_writes_hides_what_our_proxy_appended(text, rfc7239):
    behind_proxies(LOOPBACK, [text], rfc7239, TRUSTED)
    appended = 'for="192.0.2.1:9"' if rfc7239 else "192.0.2.1"
    assert behind_proxies(LOOPBACK, [text, appended], rfc7239, TRUSTED).text == "192.0.2.1"


@given(st.ip_addresses(v=6))
def test_every_spelling_of_an_address_is_one_subject(address):
    spellings = str(address), address.exploded.upper(), f"[{address}]:443"
    assert len({parse_address(text).subject for text in spellings}) == 1


@pytest.fixture
def address_behind(tmp_path):
    """Makes a function from a peer and its header's value to the client's address."""

    def trusting_private(header):
        (tmp_path / "g.toml").write_text(f"""
            upstreams.api.url = "http://127.0.0.1:9000"
            server = {{ trusted_proxies = "private", client_ip_header = "{header}" }}
        """)
        engine = Engine(load(tmp_path / "g.toml"))

        def address(peer, value):
            headers = CIMultiDictProxy(CIMultiDict({header: value}))
            visit = Visit("GET", "/", "a", headers, parse_address(peer))
            engine.identify(visit, visit.address in engine.trusted)
            return visit.address.text

        return address

    return trusting_private


@pytest.mark.parametrize(
    "viewer", ["2001:db8:1:2:3:4:5:6", "2001:db8::1", "2001::3:4:5:6:7", "2001:db8::", "192.0.2.1"]
)
@pytest.mark.parametrize("port", [443, 50001])
def test_cloudfronts_header_always_ends_in_a_port(address_behind, viewer, port):
    address = address_behind("CloudFront-Viewer-Address")
    assert address("10.0.0.1", f"{viewer}:{port}") == parse_address(viewer).text


@pytest.mark.parametrize(
    ("peer", "value"), [("100.64.3.4", "192.0.2.1"), ("10.0.0.1", "192.0.2.1, 100.64.3.4")]
)
def test_an_untrusted_balancer_is_named_once_with_its_range(address_behind, peer, value):
    address = address_behind("X-Forwarded-For")
    with capture_logs() as logged:
        address("198.51.100.1", "192.0.2.1")  # anyone may send the header
        address("10.0.0.1", "100.64.9.9")  # a client in that range is no balancer
        assert address(peer, value) == address(peer, value) == "100.64.3.4"
    (warning,) = logged
    assert warning["peer"] == "100.64.3.4" and "100.64.0.0/10" in warning["fix"]


def read_header(stream):
    header = b""
    while (missing := proxy_protocol.bytes_missing(header)) and len(header) < len(stream):
        header = stream[: len(header) + missing]
    return header


@given(
    st.sampled_from([b"", b"PROXY ", b"PROXY TCP4 ", SIGNATURE, SIGNATURE + b"\x21\x11\x00"]),
    st.binary(),
)
def test_any_bytes_are_a_header_or_its_own_error(start, rest):
    with contextlib.suppress(proxy_protocol.BadHeader):
        address = proxy_protocol.parse(read_header(start + rest))
        assert address is None or parse_address(address.text)


@given(st.ip_addresses(v=4), st.binary(max_size=20), st.binary(min_size=1))
def test_exactly_the_header_is_read(address, extensions, following):
    v2 = address.packed + bytes(8) + extensions
    for header in (
        f"PROXY TCP4 {address} 192.0.2.1 1 80\r\n".encode(),
        SIGNATURE + b"\x21\x11" + len(v2).to_bytes(2) + v2,
    ):
        assert read_header(header + following) == header
        assert proxy_protocol.parse(header).text == str(address)

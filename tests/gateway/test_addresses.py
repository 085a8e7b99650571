"""Forwarding headers and the PROXY protocol."""

import contextlib
from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from gateway.addresses import LOOPBACK, Networks, parse_address, span_of
from gateway.config.schema import Server
from gateway.downstream import proxy_protocol
from gateway.http.request import NO_HEADERS, describe_request
from gateway.identity.proxies import Proxies

TRUSTED = Networks(span_of(ip_network(text)) for text in ("10.0.0.0/8", "10.1.0.0/16"))
SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"


def proxies(header):
    return Proxies(Server.model_construct(trusted_proxies=TRUSTED, client_ip_header=header))


def address(proxies, peer, *lines):
    trusted = peer is LOOPBACK or peer in TRUSTED
    request = describe_request("GET", "/", "a", NO_HEADERS, peer, trusted)
    return proxies.client_address(request, list(lines)).text


def behind_proxies(rfc7239, *lines):
    return address(proxies("Forwarded" if rfc7239 else "X-Forwarded-For"), LOOPBACK, *lines)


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
    assert behind_proxies(rfc7239, text) == client


@given(st.text() | st.text(alphabet='for=";,\\[]:.01 '), st.booleans())
def test_nothing_that_a_client_writes_hides_what_our_proxy_appended(text, rfc7239):
    behind_proxies(rfc7239, text)
    appended = 'for="192.0.2.1:9"' if rfc7239 else "192.0.2.1"
    assert behind_proxies(rfc7239, text, appended) == "192.0.2.1"


@given(st.ip_addresses(v=6))
def test_every_spelling_of_an_address_is_one_subject(address):
    spellings = str(address), address.exploded.upper(), f"[{address}]:443"
    assert len({parse_address(text).subject for text in spellings}) == 1


@pytest.fixture
def address_behind():
    """Makes a function from a peer and its header's value to the client's address."""

    def reading(header):
        reader = proxies(header)
        return lambda peer, value: address(reader, parse_address(peer), value)

    return reading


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


@given(
    st.lists(st.tuples(st.ip_addresses(), st.integers(0, 128)), max_size=6),
    st.lists(st.ip_addresses(), max_size=3),
)
def test_networks_hold_what_their_ranges_do(ranges, others):
    networks = [
        ip_network((ip, bits % (ip.max_prefixlen + 1)), strict=False) for ip, bits in ranges
    ]
    spans = [span_of(network) for network in networks]
    edges = [network[at] for network in networks for at in (0, -1)]
    for each in map(parse_address, map(str, [*edges, *others])):
        assert (each in Networks(spans)) == any(a <= each.number < b for a, b in spans)

"""Whose address a request comes from."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from gateway.memo import Memo

_MAPPED = 0xFFFF << 32
# RFC 4291's IPv4-mapped prefix, and RFC 6052's for NAT64.
_IPV4_PREFIXES = (inet_pton(AF_INET6, "::ffff:0:0")[:12], inet_pton(AF_INET6, "64:ff9b::")[:12])
# Far more proxies than any request passes.
_MAX_HOPS = 32

# Forwarded is split from the right, on its reversed text, so that a quote that the client
# left open cannot swallow what our own proxies appended.
_ELEMENT_REVERSED = re.compile(r'(?:"(?:[^"]|"(?=\\))*+"|[^",])++')
_PAIR = re.compile(r'(?:^|;)\s*+(\w++)=("(?:\\.|[^"\\])*+"|[^;]*+)')


class Address:
    __slots__ = ("number", "subject", "text")

    def __init__(self, text: str, subject: str, number: int) -> None:
        self.text = text
        self.subject = subject  # an IPv6 user has a whole /64 to choose from
        self.number = number  # as IPv6, so that one comparison serves both families


def parse_address(text: str) -> Address | None:
    """Reads an address, with or without a port. None if it is not one."""
    text = text.strip()
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    return _parse_bare(text) or _before_port(text)


def _before_port(text: str) -> Address | None:
    """For IPv6 with a port and no brackets."""
    address, _, port = text.rpartition(":")
    return _parse_bare(address) if port.isdecimal() else None


def without_port(text: str) -> str:
    """For a header that always has a port: "2001:db8::1:443" would also read as an address."""
    address = _before_port(text.strip())
    return address.text if address else text


def _parse_bare(text: str) -> Address | None:
    try:
        if ":" not in text:
            return Address(text, text, _MAPPED | int.from_bytes(inet_pton(AF_INET, text)))
        packed = inet_pton(AF_INET6, text.partition("%")[0])
    except (OSError, ValueError):
        return None
    if packed[:12] in _IPV4_PREFIXES:
        return _parse_bare(inet_ntop(AF_INET, packed[12:]))
    subject = inet_ntop(AF_INET6, packed[:8] + bytes(8)) + "/64"
    return Address(inet_ntop(AF_INET6, packed), subject, int.from_bytes(packed))


LOOPBACK = Address("127.0.0.1", "127.0.0.1", _MAPPED | 0x7F000001)
ADDRESSES = Memo(parse_address, 16_384)


class Networks:
    def __init__(self, groups: Iterable[Iterable[IPv4Network | IPv6Network]]) -> None:
        spans = []
        for group in groups:
            for network in group:
                first = int(network.network_address) | (_MAPPED if network.version == 4 else 0)
                spans.append((first, first + network.num_addresses))
        self._edges: list[int] = []  # where each run of members begins and ends
        for first, end in sorted(spans):
            if self._edges and first <= self._edges[-1]:
                self._edges[-1] = max(end, self._edges[-1])
            else:
                self._edges += (first, end)

    def __contains__(self, address: Address) -> bool:
        return bisect_right(self._edges, address.number) % 2 == 1


def behind_proxies(peer: Address, lines: list[str], rfc7239: bool, trusted: Networks) -> Address:
    """The rightmost address that is not a trusted proxy. What is left of it, anyone may write."""
    text = ",".join(lines)
    hops = _forwarded_hops(text) if rfc7239 else reversed(text.rsplit(",", _MAX_HOPS))
    for hop in hops:
        address = ADDRESSES[hop]
        if address:
            peer = address
            if address not in trusted:
                break
        elif hop.strip():
            break
    return peer


def _forwarded_hops(text: str) -> Iterator[str]:
    for element, _ in zip(_ELEMENT_REVERSED.finditer(text[::-1]), range(_MAX_HOPS), strict=False):
        pairs = {name.lower(): value for name, value in _PAIR.findall(element[0][::-1])}
        yield pairs.get("for", "unknown").strip().strip('"')

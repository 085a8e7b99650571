"""Addresses, and sets of ranges of them."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import Final, NamedTuple

from policies.cache import BoundedCache

Span = tuple[int, int]  # the number of a range's first address, and of the one after its last

_MAPPED: Final = 0xFFFF << 32
# RFC 4291's IPv4-mapped prefix, and RFC 6052's for NAT64.
_IPV4_PREFIXES: Final = (
    inet_pton(AF_INET6, "::ffff:0:0")[:12],
    inet_pton(AF_INET6, "64:ff9b::")[:12],
)
_HALF: Final = 2**64
_PREFIX_LENGTHS: Final = {str(bits): bits for bits in range(129)}


class Address:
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


LOOPBACK: Final = Address("127.0.0.1", "127.0.0.1", _MAPPED | 0x7F000001)
ADDRESSES: Final = BoundedCache(16_384, parse_address)


def span_of(network: IPv4Network | IPv6Network) -> Span:
    first = int(network.network_address) | (_MAPPED if network.version == 4 else 0)
    return first, first + network.num_addresses


def parse_span(text: str) -> Span:
    """An address or a range. Raises ValueError."""
    address, slash, bits = text.partition("/")
    family, width, base = (AF_INET6, 128, 0) if ":" in address else (AF_INET, 32, _MAPPED)
    try:  # five times as fast as ipaddress, which matters for lists of half a million
        number = base | int.from_bytes(inet_pton(family, address))
        size = 1 << width - _PREFIX_LENGTHS[bits] if slash else 1
    except (OSError, LookupError, ValueError):
        return span_of(ip_network(text, strict=False))  # which also reads netmasks and zones
    return number & -size, (number & -size) + size


def network_subject(address: Address, bits: int) -> str:
    """The network of an IPv4 address's first `bits`. IPv6 takes twice as many."""
    if address.number >> 32 == _MAPPED >> 32:
        first = address.number & 0xFFFFFFFF & -(1 << 32 - bits)
        return f"{inet_ntop(AF_INET, first.to_bytes(4))}/{bits}"
    first = address.number & -(1 << 128 - 2 * bits)
    return f"{inet_ntop(AF_INET6, first.to_bytes(16))}/{2 * bits}"


class ListFile(NamedTuple):
    """A file that ranges were read from, or the part of it at a JSON pointer."""

    path: Path
    pointer: str
    needs_pointer: bool  # to grant anything: it is JSON, and no part was picked
    has_ranges: bool
    has_comment: bool


class Networks:
    """Held in two arrays, so that a reload hands a worker any number of ranges without a pause."""

    def __init__(
        self, spans: Iterable[Span] = (), text: str = "", lists: Iterable[ListFile] = ()
    ) -> None:
        self.lists = list(lists)
        edges: list[int] = []  # where each run of members begins and ends
        for first, end in sorted(spans):
            if edges and first <= edges[-1]:
                edges[-1] = max(end, edges[-1])
            else:
                edges += (first, end)
        self._high = array("Q", (edge // _HALF for edge in edges if edge < _HALF**2))
        self._low = array("Q", (edge % _HALF for edge in edges if edge < _HALF**2))
        self._ipv4_end = bisect_right(self._high, 0)
        self._text = text

    def __contains__(self, address: Address) -> bool:
        if address.number < _HALF:
            return bisect_right(self._low, address.number, 0, self._ipv4_end) % 2 == 1
        high, low = divmod(address.number, _HALF)
        start, end = bisect_left(self._high, high), bisect_right(self._high, high)
        return bisect_right(self._low, low, start, end) % 2 == 1

    def __bool__(self) -> bool:
        return bool(self._text or self._low)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Networks) and (self._high, self._low) == (other._high, other._low)

    def __hash__(self) -> int:
        return hash((len(self._low), *self._low[:4]))

    def __str__(self) -> str:
        return self._text

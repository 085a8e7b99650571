"""The PROXY protocol's header, versions 1 and 2, by which a balancer names the real client."""

import asyncio
import re
import socket

from gateway.addresses import Address, parse_address

_V2_SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"
_V2_FIXED = 16
_V1_SHORTEST = len(b"PROXY UNKNOWN\r\n")
_V1_LONGEST = 107
_V1 = re.compile(rb"PROXY (?:UNKNOWN.*|TCP[46] ([0-9A-Fa-f:.]+) [0-9A-Fa-f:.]+ \d+ \d+)\r\n")
_FAMILIES = {1: (socket.AF_INET, 4), 2: (socket.AF_INET6, 16)}


class BadHeader(ValueError):
    pass


def bytes_missing(header: bytes) -> int:
    """How many more bytes certainly belong to the header. None of what follows it may be read."""
    if _V2_SIGNATURE.startswith(header[:12]):
        if len(header) < _V2_FIXED:
            return (_V2_FIXED if header else _V1_SHORTEST) - len(header)
        return _V2_FIXED + int.from_bytes(header[14:16]) - len(header)
    if not b"PROXY ".startswith(header[:6]):
        raise BadHeader("no PROXY header")
    if header.endswith(b"\n"):
        return 0
    if len(header) >= _V1_LONGEST:
        raise BadHeader("the header does not end")
    return 1 if header.endswith(b"\r") else 2


def parse(header: bytes) -> Address | None:
    """The client's address; None if the balancer speaks for itself, as in a health check."""
    if header.startswith(_V2_SIGNATURE) and len(header) >= _V2_FIXED:
        if header[12] not in (0x20, 0x21):
            raise BadHeader("unknown version or command")
        if header[12] == 0x20 or header[13] >> 4 not in _FAMILIES:
            return None
        family, size = _FAMILIES[header[13] >> 4]
        if len(header) < _V2_FIXED + 2 * size + 4:
            raise BadHeader("the addresses are cut short")
        return parse_address(socket.inet_ntop(family, header[_V2_FIXED : _V2_FIXED + size]))
    line = _V1.fullmatch(header)
    address = parse_address(line[1].decode()) if line and line[1] else None
    if not line or (line[1] and not address):
        raise BadHeader("the header is malformed")
    return address


async def read(client: socket.socket) -> Address | None:
    client.setblocking(False)
    header = b""
    while missing := bytes_missing(header):
        piece = await asyncio.get_running_loop().sock_recv(client, missing)
        if not piece:
            raise ConnectionResetError
        header += piece
    return parse(header)

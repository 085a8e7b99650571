"""Reads one whole response head.

The few fields that end at this hop are taken out, and the rest is relayed as the bytes that came.
"""

import re
import string
from dataclasses import dataclass
from math import inf
from typing import Final

from gateway.http.errors import UpstreamError
from gateway.http.fields import HOP_BY_HOP, connection_options, without_fields
from policies.cache import BoundedCache

_STATUS_LINE: Final = re.compile(rb"HTTP/1\.[01] ([1-9]\d\d)(?: .*)?\r")
_TIMEOUT: Final = re.compile(rb"\btimeout=(\d{1,9})")
_COLON: Final = 0x3A
_CR: Final = 0x0D

# A head's punctuation is what is left without the bytes that a name may have (RFC 9110, 5.6.2).
# Names, numbers and ids are gone, so few differ, and each is checked only once.
_TOKEN_BYTES: Final = f"!#$%&'*+-.^_`|~{string.digits}{string.ascii_letters}".encode()
_PUNCTUATION: Final = re.compile(rb"%b(?::%b)*+\r\n" % ((rb"[\t -~\x80-\xff]*+\r\n",) * 2))
_IS_WELL_PUNCTUATED: Final = BoundedCache[bytes, bool](
    1024, lambda punctuation: bool(_PUNCTUATION.fullmatch(punctuation)), longest_key=1024
)

_LENGTH: Final = b"content-length"
_MOST_DIGITS: Final = 19
_RATELIMIT: Final = ["ratelimit" + end for end in ("", "-policy", "-limit", "-remaining", "-reset")]
_TAKEN_OUT: Final = {name.encode() for name in [*HOP_BY_HOP, *_RATELIMIT]}
# By a line's first byte, the lengths of the names that we act on and that begin so.
_NAME_LENGTHS: Final = [
    sorted({len(name) for name in [*_TAKEN_OUT, _LENGTH] if name[0] == first | 0x20})
    for first in range(256)
]


@dataclass(frozen=True)
class _TakenOut:
    """What the status line and the fields that are not relayed say."""

    status: int
    keep_alive: float  # for how long the upstream keeps the connection open; 0 if it does not
    chunked: bool
    upgrade: bool
    named: set[bytes]  # further fields that end at this hop
    ratelimit: list[tuple[bytes, bytes]]  # the upstream's own fields


def _interpret(text: bytes) -> _TakenOut:
    first, *lines = text.split(b"\n")
    if not (line := _STATUS_LINE.fullmatch(first)):
        raise UpstreamError("the status line is malformed")
    version, status = text[:8], int(line[1])
    values: dict[bytes, list[bytes]] = {}
    ratelimit = []
    for name, _, value in (each.partition(b":") for each in lines):
        values.setdefault(lowered := name.lower(), []).append(value.strip())
        if lowered.startswith(b"ratelimit"):
            ratelimit.append((name, value.strip()))
    joined = {name: b",".join(each).lower() for name, each in values.items()}
    # Any other coding would be relayed with nothing to say that it was applied.
    if (coding := joined.get(b"transfer-encoding")) not in (None, b"chunked"):
        raise UpstreamError("its Transfer-Encoding is not chunked")
    options = connection_options(joined.get(b"connection", b""))
    timeout = _TIMEOUT.search(joined.get(b"keep-alive", b""))
    stays_open = b"close" not in options and (version == b"HTTP/1.1" or b"keep-alive" in options)
    if status == 204 or status < 200:  # RFC 9110, section 8.6
        options.add(b"content-length")
    return _TakenOut(
        status=status,
        keep_alive=(int(timeout[1]) if timeout else inf) if stays_open else 0,
        chunked=bool(coding),
        upgrade=bool(joined.get(b"upgrade")),
        named=options - {b"close", b"keep-alive", b"upgrade"},
        ratelimit=ratelimit,
    )


# A server says the same about its connections in every response, and has few status lines.
_INTERPRETED: Final = BoundedCache(1024, _interpret)


class ResponseHead:
    def __init__(self, head: bytes) -> None:
        """Raises UpstreamError."""
        lines = _lines(head) or _lines(_repaired(head))
        if not lines:
            raise UpstreamError("its head has a line that is not a field")
        length: int | None = None
        relayed, taken = [lines[0][8:]], [lines[0]]
        for index in range(1, len(lines) - 1):
            name = _known_name(line := lines[index])
            (taken if name in _TAKEN_OUT else relayed).append(line)
            if name == _LENGTH:
                if length is not None:
                    raise UpstreamError("it has Content-Length twice")
                length = _length(line)
        taken_out = _INTERPRETED[b"\n".join(taken)]
        if taken_out.chunked and length is not None:
            raise UpstreamError("it has both Content-Length and Transfer-Encoding")
        self.length = length
        self.status = taken_out.status
        self.keep_alive = taken_out.keep_alive
        self.chunked = taken_out.chunked
        self.upgrade = taken_out.upgrade
        self.ratelimit = taken_out.ratelimit
        # From the space before the status to the end of the last field that is relayed.
        relayed.append(b"")
        self.lines = b"\n".join(relayed)
        if taken_out.named:
            self.lines = without_fields(self.lines, taken_out.named)

    def get(self, name: str) -> str | None:
        """A field's first value."""
        start = self.lines.lower().find(b"\n%b:" % name.lower().encode())
        if start < 0:
            return None
        value = self.lines[start + len(name) + 2 : self.lines.index(b"\r", start)]
        return value.strip().decode(errors="surrogateescape")


def _lines(head: bytes) -> list[bytes]:
    """Each with its CR, the empty one too. There are none if the head is not well formed."""
    if not _IS_WELL_PUNCTUATED[head.translate(None, _TOKEN_BYTES)]:
        return []
    lines = head.split(b"\n")
    lines.pop()
    for line in lines:
        if line[0] == _COLON or line[-1] != _CR:  # which the punctuation cannot show
            return []
    return lines


def _known_name(line: bytes) -> bytes:
    """The field's name in lower case, if it may be one that we act on. Most lines cost no call."""
    for length in _NAME_LENGTHS[line[0]]:
        if length < len(line) and line[length] == _COLON:
            return line[:length].lower()
    return b""


def _length(line: bytes) -> int:
    value = line[len(_LENGTH) + 1 :].strip()
    if not value.isdigit() or len(value) > _MOST_DIGITS:
        raise UpstreamError("its Content-Length is not a valid length")
    return int(value)


def _repaired(head: bytes) -> bytes:
    """Mends what RFC 9112 lets a proxy mend: line ends, folds, spaces and control characters."""
    head = re.sub(rb"\r?\n", b"\r\n", head)
    head = re.sub(rb"\r\n[ \t]+|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)", b" ", head)
    return re.sub(rb"(\n[^\s:]++)[ \t]++:", rb"\1:", head)

"""Reads one whole response head.

httptools checks it. One expression then takes out the few fields that the gateway acts on, and the
rest is relayed as the bytes that came.
"""

import contextlib
import re
from dataclasses import dataclass
from math import inf
from typing import Final

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from gateway.http.errors import UpstreamError
from gateway.http.fields import HOP_BY_HOP, any_name, connection_options, without_fields
from policies.cache import BoundedCache

# httptools would let control characters through in the reason.
_STATUS_LINE: Final = re.compile(rb"HTTP/1\.[01] ([1-9]\d\d)(?: [\t -~\x80-\xff]*+)?\r")
_RATELIMIT: Final = "ratelimit(?:-policy|-limit|-remaining|-reset)?"
_split_at_taken_out: Final = re.compile(rb"\n(%b:.*)" % any_name([*HOP_BY_HOP, _RATELIMIT])).split
_find_length: Final = re.compile(rb"\n%b:[ \t]*+0*(\d+)" % any_name(["content-length"])).search
_TIMEOUT: Final = re.compile(rb"\btimeout=(\d{1,9})")


@dataclass(frozen=True)
class _TakenOut:
    """What the status line and the fields that are not relayed say."""

    status: int
    keep_alive: float  # for how long the upstream keeps the connection open; 0 if it does not
    chunked: bool
    upgrade: bool
    named: set[bytes]  # further fields that end at this hop
    ratelimit: list[tuple[bytes, bytes]]  # the upstream's own fields


def _interpret(text: bytes) -> _TakenOut | None:
    """None if the status line is malformed."""
    if not (line := _STATUS_LINE.match(text)):
        return None
    version, status, lines = text[:8], int(line[1]), text[line.end() :].split(b"\r")[:-1]
    fields = [(name, value.strip()) for name, _, value in (x.partition(b":") for x in lines)]

    def joined(wanted: bytes) -> bytes:
        return b",".join(value for name, value in fields if name.lower() == wanted).lower()

    # Any other coding would be relayed with nothing to say that it was applied.
    if (coding := joined(b"transfer-encoding")) not in (b"", b"chunked"):
        raise UpstreamError("its Transfer-Encoding is not chunked")
    options, timeout = (
        connection_options(joined(b"connection")),
        _TIMEOUT.search(joined(b"keep-alive")),
    )
    stays_open = b"close" not in options and (version == b"HTTP/1.1" or b"keep-alive" in options)
    if status == 204 or status < 200:  # RFC 9110, section 8.6
        options.add(b"content-length")
    return _TakenOut(
        status=status,
        keep_alive=(int(timeout[1]) if timeout else inf) if stays_open else 0,
        chunked=bool(coding),
        upgrade=bool(joined(b"upgrade")),
        named=options - {b"close", b"keep-alive", b"upgrade"},
        ratelimit=[field for field in fields if field[0].lower().startswith(b"ratelimit")],
    )


# A server says the same about its connections in every response, and has few status lines.
_INTERPRETED: Final = BoundedCache(1024, _interpret)


class ResponseHead:
    def __init__(self, head: bytes) -> None:
        """Raises UpstreamError."""
        try:
            HttpResponseParser(None).feed_data(head)
        except (HttpParserError, HttpParserUpgrade):
            head = _repaired(head)
        parts: list[bytes] = _split_at_taken_out(head)
        while not (taken_out := _INTERPRETED[head[: head.find(b"\n")] + b"".join(parts[1::2])]):
            parts = _split_at_taken_out(head := _repaired(head))
        self.status = taken_out.status
        self.keep_alive = taken_out.keep_alive
        self.chunked = taken_out.chunked
        self.upgrade = taken_out.upgrade
        self.ratelimit = taken_out.ratelimit
        length = _find_length(head)
        self.length = int(length[1]) if length else None
        # From the space before the status to the end of the last field that is relayed.
        self.lines = b"".join(parts[::2])[8:-2]
        if taken_out.named:
            self.lines = without_fields(self.lines, taken_out.named)

    def get(self, name: str) -> str | None:
        """A field's first value."""
        start = self.lines.lower().find(b"\n%b:" % name.lower().encode())
        if start < 0:
            return None
        value = self.lines[start + len(name) + 2 : self.lines.index(b"\r", start)]
        return value.strip().decode(errors="surrogateescape")


def _repaired(head: bytes) -> bytes:
    """Mends what RFC 9112 lets a proxy mend: line ends, folds, spaces and control characters."""
    head = re.sub(rb"\r?\n", b"\r\n", head)
    head = re.sub(rb"\r\n[ \t]+|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)", b" ", head)
    head = re.sub(rb"(\n[^\s:]++)[ \t]++:", rb"\1:", head)
    if not _STATUS_LINE.match(head):
        raise UpstreamError("the status line is malformed")
    try:
        with contextlib.suppress(HttpParserUpgrade):
            HttpResponseParser(None).feed_data(head)
    except HttpParserError as error:
        raise UpstreamError(f"its head is malformed: {error}") from None
    return head

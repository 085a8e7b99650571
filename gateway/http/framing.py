"""Where a body ends (RFC 9112, sections 6 and 7), for requests and responses alike.

A decoder's `feed` takes bytes as they arrive, and returns the body's bytes among them and the rest.
Once it is `done`, the rest follows the body. Until then, the rest is what it had no time for, and
must be fed again. Bodies are always framed afresh for the next hop, and trailers are dropped.
"""

import re
from typing import Final

from gateway.buffers import cut
from gateway.http.fields import MAX_HEAD

LAST_CHUNK: Final = b"0\r\n\r\n"

_MAX_SIZE_LINE: Final = 4096
# Decoding takes time for each byte of a size line, and next to none for a chunk's content.
_SIZE_LINES_A_FEED: Final = 2048
_USUAL_SIZE_LINE: Final = 8  # with the line end before it
_TOKEN: Final = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
_QUOTED: Final = rb'"(?:[\t !#-\[\]-~\x80-\xff]|\\[\t -~\x80-\xff])*+"'
_EXTENSION: Final = rb";[ \t]*+%b(?:=(?:%b|%b))?" % (_TOKEN, _TOKEN, _QUOTED)
_FIELD: Final = _TOKEN + rb":[\t -~\x80-\xff]*+"
# A size line is matched together with the line end that follows the chunk before it.
_SIZE_LINE: Final = re.compile(rb"\r\n(?>0*([0-9A-Fa-f]{1,15}))(?:%b)*+\r\n" % _EXTENSION)
_TRAILER: Final = re.compile(rb"(%b)?\r\n" % _FIELD)
_LENIENT_SIZE_LINE: Final = re.compile(
    rb"\r?\n(?>0*([0-9A-Fa-f]{1,15}))[ \t]*+(?:;[^\r\n]*+)?\r?\n"
)
_LENIENT_TRAILER: Final = re.compile(rb"([^\r\n]++)?\r?\n")


class FramingError(ValueError):
    pass


class Decoder:
    done = False

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the body that these bytes hold, and those that are left."""
        raise NotImplementedError


class LengthDecoder(Decoder):
    def __init__(self, length: int) -> None:
        self.left = length

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        left = self.left
        self.left = left - len(data)
        self.done = self.left <= 0
        return cut(data, left)


class UntilCloseDecoder(Decoder):
    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""


class ChunkedDecoder(Decoder):
    """Strict: a proxy in front that ended the body elsewhere would let a request be smuggled."""

    def __init__(
        self, size_line: re.Pattern[bytes] = _SIZE_LINE, trailer: re.Pattern[bytes] = _TRAILER
    ) -> None:
        self._size_line = size_line
        self._trailer_line = trailer
        self._left = 0  # of the present chunk
        self._unfinished = b"\r\n"  # the start of a line
        self._trailer_room: int | None = None  # set once the last chunk has come

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Raises FramingError."""
        data, self._unfinished = self._unfinished + data, b""
        pieces, at, left, allowance = [], 0, self._left, _SIZE_LINES_A_FEED
        # A stream's chunks have few sizes. Each line's length and size, by the bytes at its start.
        known: dict[bytes, tuple[int, int]] = {}
        while self._trailer_room is None:
            if left:
                pieces.append(data[at : at + left])
                at += left
                if at > len(data):
                    self._left = at - len(data)
                    return b"".join(pieces), b""
            if allowance <= 0:
                self._left = 0
                return b"".join(pieces), data[at:]
            start = data[at : at + _USUAL_SIZE_LINE]
            if (seen := known.get(start)) is not None:
                length, left = seen
            elif line := self._size_line.match(data, at, at + _MAX_SIZE_LINE):
                length, left = line.end() - at, int(line[1], 16)
                if length <= _USUAL_SIZE_LINE:
                    known[start] = length, left
            else:
                self._left = 0
                self._keep_size_line(data[at:])
                return b"".join(pieces), b""
            at, allowance = at + length, allowance - length
            if not left:
                self._trailer_room = MAX_HEAD
        return b"".join(pieces), self._skip_trailers(data, at, self._trailer_room)

    def _keep_size_line(self, start: bytes) -> None:
        size = start[1:] if start.startswith(b"\n") else start[2:]
        after_chunk = start[: len(start) - len(size)]
        if after_chunk not in (b"", b"\r", b"\n", b"\r\n"):
            raise FramingError("a chunk is longer than its size says")
        if b"\n" in size or len(start) >= _MAX_SIZE_LINE:
            raise FramingError("a chunk's size is malformed")
        self._unfinished = start

    def _skip_trailers(self, data: bytes, at: int, room: int) -> bytes:
        end = at + room
        while line := self._trailer_line.match(data, at, end):
            at = line.end()
            if not line[1]:
                self.done = True
                return data[at:]
        if b"\n" in data[at:] or len(data) >= end:
            raise FramingError("the trailer is malformed or too large")
        self._unfinished, self._trailer_room = data[at:], end - at
        return b""


class LenientChunkedDecoder(ChunkedDecoder):
    """For responses: some servers pad a size with spaces, or end lines with a bare newline."""

    def __init__(self) -> None:
        super().__init__(_LENIENT_SIZE_LINE, _LENIENT_TRAILER)


def chunk(data: bytes, last: bool) -> bytes:
    ending = LAST_CHUNK if last else b""
    return b"%x\r\n%b\r\n%b" % (len(data), data, ending) if data else ending

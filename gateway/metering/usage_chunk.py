"""Asks a chat stream for its usage, and keeps the chunk that answers from a client that did not.

Such a client may well read `choices[0]` of every chunk, and that chunk has no choices.
"""

import json
import re
from collections.abc import Callable

from gateway.metering.bodies import parsed
from gateway.metering.scanner import members

# The chunk is a few hundred bytes. A longer event is passed on without waiting for its end.
MAX_HELD = 8 * 1024

# It ends its stream, so only the last few events that mention tokens are looked at.
_EVENTS_TRIED = 16

_CLUE = b'_tokens"'
_ENDS = (b"\n\n", b"\n\r\n")
_EVENT_END = re.compile(rb"\n\r?\n")
_ASKING = b'{"include_usage":true}'


def asking_for_usage(body: bytes, has_options: bool) -> bytes:
    """`body` is a valid JSON object. In UTF-8, all but its options stays as it came."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        body = body.decode(encoding, "surrogatepass").encode(errors="backslashreplace")
    if not has_options:
        return _with_member(body, b'"stream_options":' + _ASKING)
    return _with_value(body, "stream_options", _asking_options)


def _asking_options(given: bytes) -> bytes:
    if not given.startswith(b"{"):
        return _ASKING
    return _with_value(given, "include_usage", lambda _: b"true")


def _with_value(text: bytes, name: str, change: Callable[[bytes], bytes]) -> bytes:
    """Changes the member, in whatever letter case it has, or else adds it."""
    key, pieces, at = b'"%b":' % name.encode(), list[bytes](), 0
    for spelling, start, value_start, end in members(text):
        if spelling.casefold() == name:
            pieces += text[at:start], key, change(text[value_start:end])
            at = end
    return b"".join([*pieces, text[at:]]) if pieces else _with_member(text, key + change(b""))


def _with_member(text: bytes, member: bytes) -> bytes:
    end = text.rindex(b"}")
    comma = b"," if b'"' in text else b""
    return b"".join([memoryview(text)[:end], comma, member, text[end:]])


def _is_usage_chunk(event: bytes) -> bool:
    if b'"usage"' not in event:
        return False
    chunk = parsed(event.partition(b"data:")[2])
    return isinstance(chunk, dict) and bool(chunk.get("usage")) and not chunk.get("choices")


def _after_last_event(text: bytes, before: int) -> int:
    """0 if none has ended by then."""
    start = 0
    for end in _ENDS:
        if (at := text.rfind(end, max(0, start - 1), before)) >= 0:
            start = at + len(end)
    return start


class UsageChunkFilter:
    """Holds only the start of an event, which a client could not act on anyway."""

    def __init__(self) -> None:
        self._held = b""

    def filter(self, data: bytes, last: bool) -> bytes:
        if self._held:
            data, self._held = self._held + data, b""
        if not (last or data.endswith(_ENDS)):
            whole = _after_last_event(data, len(data))
            if len(data) - whole <= MAX_HELD:
                data, self._held = data[:whole], data[whole:]
        start = len(data)
        for _ in range(_EVENTS_TRIED):
            if (clue := data.rfind(_CLUE, 0, start)) < 0:
                break
            start, ending = _after_last_event(data, clue), _EVENT_END.search(data, clue)
            end = ending.end() if ending else len(data)
            if _is_usage_chunk(data[start:end]):
                return data[:start] + data[end:]
        return data

"""Asks a chat stream for its usage, and keeps the chunk that answers from a client that did not.

Such a client may well read `choices[0]` of every chunk, and that chunk has no choices.
"""

import json
import re

from gateway.http.errors import ClientError

# The chunk is a few hundred bytes. A longer event is passed on without waiting for its end.
MAX_HELD = 8 * 1024

_CLUE = b'_tokens"'
_ENDS = (b"\n\n", b"\r\n\r\n")
_EVENT = re.compile(rb"(?:[^\n]*+\n)+?\r?\n")
_ASKING = b',"stream_options":{"include_usage":true}}'


def asking_for_usage(body: bytes, has_options: bool) -> bytes:
    """`body` is a JSON object with at least one member. Raises ClientError."""
    if not has_options and body.rstrip().endswith(b"}") and b"\0" not in body[:4]:
        return body.rstrip()[:-1] + _ASKING
    try:
        return json.dumps(_with_usage_asked(json.loads(body))).encode()
    except RecursionError:
        raise ClientError("the JSON body is nested too deeply; flatten it") from None


def _with_usage_asked(fields: dict[str, object]) -> dict[str, object]:
    options: dict[str, object] = {}
    for name in [name for name in fields if name.casefold() == "stream_options"]:
        if isinstance(given := fields.pop(name), dict):
            options |= {key: given[key] for key in given if key.casefold() != "include_usage"}
    return fields | {"stream_options": options | {"include_usage": True}}


def _is_usage_chunk(event: bytes) -> bool:
    try:
        chunk = json.loads(event.partition(b"data:")[2])
    except (ValueError, RecursionError):
        return False
    return isinstance(chunk, dict) and bool(chunk.get("usage")) and not chunk.get("choices")


def _after_last_event(text: bytes, before: int) -> int:
    """Where the last event that ends before this place does so; 0 if none does."""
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
        before = len(data)
        while (at := data.rfind(_CLUE, 0, before)) >= 0:
            before = _after_last_event(data, at)
            event = _EVENT.match(data, before)
            end = event.end() if event else len(data)
            if _is_usage_chunk(data[before:end]):
                return data[:before] + data[end:]
        return data

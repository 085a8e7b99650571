"""Reads a request's true cost from its response, as the bytes go by."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from gateway.config.values import Source
from gateway.upstream.response_head import ResponseHead
from policies.model import MAX_UNITS

# Of a JSON body, or of one event.
MAX_DOCUMENT = 1 << 20


def _as_cost(value: object) -> int | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return min(math.ceil(number), MAX_UNITS) if 0 <= number < math.inf else None


class Pointer:
    """RFC 6901."""

    def __init__(self, text: str) -> None:
        self._steps = [step.replace("~1", "/").replace("~0", "~") for step in text.split("/")[1:]]
        names = [step for step in self._steps if re.fullmatch(r"[A-Za-z_][\w.-]*", step, re.ASCII)]
        # Text without this cannot hold the cost, and need not be parsed.
        self.clue = names[-1].encode() if names else b""

    def find(self, text: bytes) -> int | None:
        try:
            value: Any = json.loads(text)
            for step in self._steps:
                value = value[int(step) if isinstance(value, list) and step.isdecimal() else step]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        return _as_cost(value)


_pointer = cache(Pointer)


class JsonBody:
    def __init__(self, pointer: Pointer) -> None:
        self._pointer = pointer
        self._body = bytearray()

    def feed(self, chunk: bytes) -> None:
        if len(self._body) <= MAX_DOCUMENT:
            self._body += chunk

    def cost(self) -> int | None:
        return self._pointer.find(bytes(self._body)) if len(self._body) <= MAX_DOCUMENT else None


class EventStream:
    """Keeps the text that may hold the cost, and parses it late and from the end."""

    def __init__(self, pointer: Pointer) -> None:
        self._pointer = pointer
        self._unfinished = bytearray()
        self._oversized = False
        self._after_cr = False
        self._candidates = bytearray()
        self._cost: int | None = None

    def feed(self, chunk: bytes) -> None:
        if self._after_cr or b"\r" in chunk:
            text = chunk.removeprefix(b"\n") if self._after_cr else chunk
            self._after_cr = chunk.endswith(b"\r")
            chunk = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        unfinished = self._unfinished
        if not unfinished and chunk.endswith(b"\n\n"):  # whole events, as they usually come
            self._consider(chunk)
            return
        searched = max(0, len(unfinished) - 1)
        unfinished += chunk
        if (end := unfinished.rfind(b"\n\n", searched)) >= 0:
            start = unfinished.find(b"\n\n", searched) if self._oversized else 0
            self._consider(unfinished[start : end + 2])
            del unfinished[: end + 2]
            self._oversized = False
        elif len(unfinished) > MAX_DOCUMENT:
            del unfinished[:-1]
            self._oversized = True

    def _consider(self, events: bytes | bytearray) -> None:
        if (first := events.find(self._pointer.clue)) >= 0:
            self._candidates += events[max(0, events.rfind(b"\n\n", 0, first)) :]
            if len(self._candidates) > MAX_DOCUMENT // 16:
                self._resolve()

    def _resolve(self) -> None:
        for data in _data_from_last(bytes(self._candidates), self._pointer.clue):
            if (cost := self._pointer.find(data)) is not None:
                self._cost = cost
                break
        self._candidates.clear()

    def cost(self) -> int | None:
        if not self._oversized:
            self._consider(self._unfinished)  # some servers leave out the last blank line
        self._resolve()
        return self._cost


def _data_from_last(events: bytes, clue: bytes) -> Iterator[bytes]:
    for event in reversed(events.removeprefix(b"\xef\xbb\xbf").split(b"\n\n")):
        if clue in event:
            yield b"\n".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:"))


class Meter:
    """Follows one response, for each `cost_from` that its request met."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._costs: dict[Source, int | None] = dict.fromkeys(sources)
        self._readers: dict[Source, JsonBody | EventStream] = {}

    def begin(self, head: ResponseHead) -> None:
        streamed = (head.get("Content-Type") or "").lower().startswith("text/event-stream")
        for source in self._costs:
            if source.kind == "header":
                self._costs[source] = _as_cost(head.get(source.name))
            else:
                self._readers[source] = (EventStream if streamed else JsonBody)(
                    _pointer(source.name)
                )

    def feed(self, chunk: bytes) -> None:
        for reader in self._readers.values():
            reader.feed(chunk)

    def costs(self) -> dict[Source, int | None]:
        return self._costs | {source: each.cost() for source, each in self._readers.items()}

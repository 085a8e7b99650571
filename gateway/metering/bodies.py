"""Finds the JSON documents in a response's body: one, an array, lines, or server-sent events.

The body comes in batches. A figure is nearly always in the last document that has its name, so a
stream's batch is searched from the end, and little else of it is parsed.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Protocol

import jiter

from gateway.metering.scanner import Path, Scanner

# A longer line or event is scanned as it comes, and not kept.
MAX_RECORD = 64 * 1024

_BOM = b"\xef\xbb\xbf"
_DATA_FIELD = re.compile(rb"^data:", re.MULTILINE)


class Reader(Protocol):
    """Looks for one thing in a body's documents."""

    @property
    def paths(self) -> Collection[Path]: ...

    @property
    def clues(self) -> Collection[bytes]:
        """A document with none of these cannot hold it."""

    @property
    def unwraps(self) -> bool:
        """Whether an outer array's items are the documents."""

    def read(self, from_last: Iterable[Any]) -> None:
        """Takes the body's next documents, the latest first, for as long as it needs them."""


def parsed(text: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return jiter.from_json(text, cache_mode="keys")
    except ValueError:  # it also refuses what is merely odd, such as half a surrogate pair
        pass
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _scanner(reader: Reader) -> Scanner:
    return Scanner(reader.paths, reader.unwraps, lambda document: reader.read([document]))


def _documents(reader: Reader, value: Any) -> list[Any]:
    """The last first."""
    return value[::-1] if reader.unwraps and isinstance(value, list) else [value]


class JsonBody:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._scanner: Scanner | None = None

    def feed(self, batch: bytes, last: bool) -> None:
        if not self._scanner:
            if last and (whole := parsed(batch)) is not None:
                self._reader.read(_documents(self._reader, whole))
                return
            self._scanner, batch = _scanner(self._reader), batch.removeprefix(_BOM)
        self._scanner.feed(batch, last)


class JsonLines:
    _END = b"\n"

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._unfinished = b""
        self._scanner: Scanner | None = None  # within a long record

    def feed(self, batch: bytes, last: bool) -> None:
        text = self._unfinished + batch
        if last and not text.endswith(self._END):
            text += self._END  # some servers leave it out
        if self._scanner:
            record, end, rest = text.partition(self._END)
            if not end:
                self._scan(self._scanner, text)
                return
            self._scanner.feed(self._continued(record), last=True)
            self._scanner, text = None, rest
        records, _, self._unfinished = text.removeprefix(_BOM).rpartition(self._END)
        self._reader.read(self._from_last(records))
        if len(self._unfinished) > MAX_RECORD:
            self._scanner = _scanner(self._reader)
            self._scan(self._scanner, self._unfinished[self._content_start(self._unfinished) :])

    def _scan(self, scanner: Scanner, text: bytes) -> None:
        # A line's first bytes wait, since they may be the record's end or a field's name.
        line_start = text.find(b"\n", -len(b"\ndata:"))
        ready = line_start if line_start >= 0 else len(text)
        scanner.feed(self._continued(text[:ready]))
        self._unfinished = text[ready:]

    def _from_last(self, records: bytes) -> Iterator[Any]:
        for clue in self._reader.clues:
            before = len(records)
            while before > 0 and (at := records.rfind(clue, 0, before)) >= 0:
                before, end = records.rfind(self._END, 0, at), records.find(self._END, at)
                content = self._content(records[max(before, 0) : end if end >= 0 else None])
                yield from _documents(self._reader, parsed(content))

    def _content(self, record: bytes) -> bytes:
        return record

    def _content_start(self, record: bytes) -> int:
        return 0

    def _continued(self, part: bytes) -> bytes:
        return part


class EventStream(JsonLines):
    _END = b"\n\n"
    _after_cr = False

    def feed(self, batch: bytes, last: bool) -> None:
        if self._after_cr:
            batch = batch.removeprefix(b"\n")
        self._after_cr = batch.endswith(b"\r")
        if b"\r" in batch:
            batch = batch.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        super().feed(batch, last)

    def _content(self, record: bytes) -> bytes:
        return b"\n".join([line[5:] for line in record.split(b"\n") if line.startswith(b"data:")])

    def _content_start(self, record: bytes) -> int:
        field = _DATA_FIELD.search(record)
        return field.end() if field else 0

    def _continued(self, part: bytes) -> bytes:
        return part.replace(b"\ndata:", b"\n")


Body = JsonBody | JsonLines


def body_format(content_type: str) -> type[Body]:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "text/event-stream":
        return EventStream
    return JsonLines if media_type.endswith(("ndjson", "jsonl", "jsonlines")) else JsonBody

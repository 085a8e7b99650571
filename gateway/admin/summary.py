"""What happened in a span of time, at one gateway or several. Summaries add up."""

import hashlib
import json
import re
import zlib
from collections import Counter
from typing import NamedTuple, Self

from gateway.subjects import client_subject
from gateway.telemetry.top import Top

# A stored summary sheds rows until it fits. It keeps all its counts, so hundreds of busy limits
# make it larger.
_MOST_BYTES = 1750
_ROWS_TRIED = (100, 50, 30, 20, 14, 10, 7, 5, 3)
_MOST_EVENTS = 40  # in a stored summary: the longest

Counts = Counter[tuple[str, str, str]]  # by group, name and outcome


class Run(NamedTuple):
    """One gateway, from its start to its end."""

    gateway: str
    place: str  # its host and listener, which a restart keeps
    started: int


class Event(NamedTuple):
    gateway: str
    kind: str
    name: str  # of the upstream, if it is about one
    start: int


def hashed_name(client: str) -> str:
    return _hashed(client_subject(client)[1:])


def _hashed(escaped: str) -> str:
    return hashlib.sha256(escaped.encode()).hexdigest()[:32]


def _names_any(row: str, hashes: set[str]) -> bool:
    """As a subject, a part of one, a key's owner, the client behind one, or a path's segment."""
    parts = re.split(r"[ |/]", row)
    return any(_hashed(part[1:] if part[:1] in "@=" else part) in hashes for part in parts)


class Summary:
    def __init__(self) -> None:
        self.counts = Counts()
        self.top = Top()
        self.events: dict[Event, int] = {}  # each with its end
        self.runs: dict[Run, tuple[int, bool]] = {}  # when last heard, and if it was stopping

    def add(self, other: "Summary", with_subjects: bool = True) -> None:
        self.counts.update(other.counts)
        if with_subjects:
            self.top.add(other.top)
        for event, end in other.events.items():
            self.events[event] = max(end, self.events.get(event, end))
        for run, heard in other.runs.items():
            self.runs[run] = max(heard, self.runs.get(run, heard))

    def forget(self, hashes: set[str]) -> bool:
        """Removes the rows that name these clients. Returns whether there were any."""
        tables = self.top.tables.values()
        found = [(table, row) for table in tables for row in table if _names_any(row, hashes)]
        for table, row in found:
            del table[row]
        return bool(found)

    def encode(self) -> bytes:
        """Its parts, in this order, are the stored format. New ones go last."""
        counts = [[*key, count] for key, count in self.counts.items()]
        longest = sorted(self.events.items(), key=lambda pair: pair[0].start - pair[1])
        events, runs = longest[:_MOST_EVENTS], list(self.runs.items())
        top = self.top
        for rows in _ROWS_TRIED:
            top = top.leading(rows)
            tables = [
                [*key, key in top.partial, list(table), list(table.values())]
                for key, table in top.tables.items()
            ]
            text = json.dumps([counts, tables, events, runs], separators=(",", ":"))
            if len(data := zlib.compress(text.encode())) <= _MOST_BYTES:
                break
        return data

    @classmethod
    def decode(cls, data: bytes) -> Self:
        counts, tables, events, runs, *_ = json.loads(zlib.decompress(data))
        summary = cls()
        summary.counts = Counts({(group, name, outcome): n for group, name, outcome, n in counts})
        for cause, measure, partial, rows, numbers in tables:
            summary.top.tables[cause, measure] = Counter(dict(zip(rows, numbers, strict=True)))
            if partial:
                summary.top.partial.add((cause, measure))
        summary.events = {Event(*event): end for event, end in events}
        summary.runs = {Run(*run): (heard, stopping) for run, (heard, stopping) in runs}
        return summary

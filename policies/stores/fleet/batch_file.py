"""A batch as a file. Everything here blocks.

Format 2 is lines of JSON: a header, and then each window's units by subject, a few to a line.
Format 1 is the header alone, with the units in it.
"""

import json
from collections import Counter
from dataclasses import fields
from itertools import islice
from typing import IO, Any

from policies.model import Rule
from policies.periods import Calendar
from policies.stores.fleet.batch import Adjustment, Batch, Unconfirmed
from policies.stores.redis.channel import CallId

FORMAT_VERSION = 2
_SUBJECTS_TO_A_LINE = 5000  # encoding one holds the interpreter's lock


class Snapshot:
    """A batch as it stands, for a thread to write while requests go on."""

    def __init__(self, batch: Batch, prefix: str) -> None:
        self._id = batch.id
        self._began = batch.began
        self._prefix = prefix
        self._unconfirmed = batch.unconfirmed.copy()
        self._windows = list(batch.numbers)
        self._units = {batch.numbers[w]: dict.copy(units) for w, units in batch.units.items()}

    def write(self, file: IO[str]) -> None:
        rules = [each.adjustment.rule for each in self._unconfirmed]
        rules += [rule for rule, _ in self._windows]
        places = {rule: place for place, rule in enumerate(dict.fromkeys(rules))}
        header = {
            "format": FORMAT_VERSION,
            "prefix": self._prefix,
            "id": self._id,
            "began": self._began,
            "rules": [{f.name: getattr(r, f.name) for f in fields(r) if f.init} for r in places],
            "unconfirmed": [
                [[places[each.adjustment.rule], *each.adjustment[1:]], *each[1:]]
                for each in self._unconfirmed
            ],
            "windows": [[places[rule], at] for rule, at in self._windows],
        }
        print(json.dumps(header), file=file)
        for number, units in self._units.items():
            subjects = iter(units.items())
            while some := dict(islice(subjects, _SUBJECTS_TO_A_LINE)):
                print(json.dumps([number, some]), file=file)


def read(file: IO[str], prefix: str) -> tuple[Batch, int] | None:
    """The batch and the file's format, unless it belongs to another fleet."""
    header = json.loads(file.readline())
    if header["format"] > FORMAT_VERSION:
        raise ValueError(f"it has format {header['format']}, from a newer gateway")
    if header["prefix"] != prefix:
        return None
    batch = Batch(str(header["id"]))
    rules = [
        Rule(**rule | {"calendar": rule["calendar"] and Calendar(*rule["calendar"])})
        for rule in header["rules"]
    ]

    def adjustment(row: list[Any]) -> Adjustment:
        found = Adjustment(rules[row[0]], *row[1:])
        if header["format"] == 1:  # which summed by whole periods, whatever the billing day
            return found._replace(at=found.rule.window_end(found.at) - 1)
        return found

    for row in header.get("pending", ()):
        batch.add(adjustment(row))
    windows = [(rules[place], at) for place, at in header.get("windows", ())]
    batch.numbers |= {window: number for number, window in enumerate(windows)}
    for number, units in map(json.loads, file):
        dict.update(batch.units.setdefault(windows[number], Counter()), units)
        batch.size += len(units)
    for row, call, *offsets in header["unconfirmed"]:
        batch.add_unconfirmed(Unconfirmed(adjustment(row), CallId(*call), *offsets))
    batch.began = int(header.get("began", 0))
    return batch, header["format"]

"""Who and what leads the traffic: subjects, paths, networks and user agents, in fixed memory."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from ipaddress import IPv6Network
from itertools import compress
from typing import Self

from gateway.addresses import Address
from gateway.identity.caller import Caller

# For each table. Past twice this, the lowest are forgotten: a count can be too low, never too
# high, and is exact while there are fewer subjects.
_TRACKED = 1000
SAMPLED = ("senders", "paths", "networks", "user_agents")  # these tables have no cause

_LONGEST_SEGMENT = 24
_MOST_SEGMENTS = 6
_LONGEST_AGENT = 120
_WORD = r"(?:[A-Z]?[a-z]{1,15}(?:[A-Z][a-z]{2,15}){0,4}\d?|v\d\d|[A-Z]{1,4})"
_WORDS = re.compile(rf"[._]?(?:{_WORD}(?:[-_.:]{_WORD})*)?", re.ASCII)
_UNPRONOUNCEABLE = re.compile(r"[b-df-hj-np-tv-xz]{6}|[a-f]{8}")


def masked_path(path: str) -> str:
    """Only segments that read as words stay, since any other may be an id or a secret."""
    segments = path.split("/", _MOST_SEGMENTS + 1)
    shown = [each if _is_plain(each) else "*" for each in segments[: _MOST_SEGMENTS + 1]]
    return "/".join(shown) + "/**" * (len(segments) > len(shown))


def _is_plain(segment: str) -> bool:
    return len(segment) <= _LONGEST_SEGMENT and _reads_as_words(segment)


@lru_cache(1024)
def _reads_as_words(segment: str) -> bool:
    return bool(_WORDS.fullmatch(segment)) and not _UNPRONOUNCEABLE.search(segment)


def _network(address: Address) -> str:
    if ":" in address.text:
        return str(IPv6Network((address.number >> 80 << 80, 48)))
    return address.text.rpartition(".")[0] + ".0/24"


def _user_agent(caller: Caller) -> str:
    agent = caller.request.headers.get("User-Agent", "")[:_LONGEST_AGENT]
    return (agent if agent.isprintable() else ascii(agent)[1:-1][:_LONGEST_AGENT]) or "(none)"


def _heaviest(counts: Counter[str], how_many: int) -> Counter[str]:
    """Without most_common's sorting in Python: under a flood of new subjects this runs often."""
    weights = sorted(counts.values(), reverse=True)
    if weights[0] == weights[how_many]:
        return Counter(dict(zip(counts, weights[:how_many], strict=False)))
    return Counter(dict(compress(counts.items(), map(weights[how_many].__lt__, counts.values()))))


class Top:
    def __init__(self) -> None:
        # By limit or error, and measure.
        self.tables = defaultdict[tuple[str, str], Counter[str]](Counter)
        self.partial: set[tuple[str, str]] = set()  # the tables that have lost rows

    def count(self, limit: str, measure: str, subjects: Iterable[str]) -> None:
        self.tables[limit, measure].update(subjects)

    def count_refusals(
        self, cause: str, measure: str, counts: Mapping[tuple[str, str], int]
    ) -> None:
        """`counts` is by subject and client.

        A client that was counted as something else, such as its address, goes in a second table
        as "SUBJECT CLIENT". Neither of those holds a space.
        """
        subjects = self.tables[cause, measure]
        for (subject, client), count in counts.items():
            subjects[subject] = subjects.get(subject, 0) + count
            if client and client != subject:
                self.tables[cause, f"{measure}_clients"][f"{subject} {client}"] += count

    def count_sample(self, caller: Caller, requests: int) -> None:
        """This request stands for that many."""
        path, network = masked_path(caller.request.path), _network(caller.address)
        values = caller.subject, path, network, _user_agent(caller)
        for measure, value in zip(SAMPLED, values, strict=True):
            self.tables["", measure][value] += requests

    def add(self, other: Self) -> None:
        for key, counts in other.tables.items():
            self.tables[key].update(counts)
        self.partial |= other.partial

    def trim(self) -> None:
        for key, counts in self.tables.items():
            if len(counts) > 2 * _TRACKED:
                self.tables[key] = _heaviest(counts, _TRACKED)
                self.partial.add(key)

    def leading(self, rows: int) -> "Top":
        """A copy, with at most that many rows in each table."""
        top = Top()
        for key, counts in self.tables.items():
            top.tables[key] = Counter(dict(counts.most_common(rows)))
        top.partial = self.partial | {k for k, counts in self.tables.items() if len(counts) > rows}
        return top

    def take(self) -> "Top":
        """All that was counted since the last time."""
        taken = Top()
        taken.tables, self.tables = self.tables, taken.tables
        taken.partial, self.partial = self.partial, taken.partial
        return taken

"""Access logs, as a stream of requests in the order of their times."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from operator import itemgetter
from typing import NamedTuple

from gateway.addresses import ADDRESSES, Address
from policies.cache import BoundedCache
from policies.model import SECOND

# Servers log a request when it ends, stamped with when it began.
_DISORDER = 60 * SECOND
_MAX_HELD = 200_000
_SORT_EVERY = 1024

LOGGED_HEADERS = ("referer", "user-agent")
_OWN_FIELDS = itemgetter("ip", "timestamp", "method", "path", "status", "host")
by_time = itemgetter(0)

# Common or combined, perhaps after the virtual host that Apache can put first.
_LINE = re.compile(
    r"(?:([^\s:]++:\d++) )?([^ ]++) [^ ]++ [^\[]++\[([^\]]*+)\]"
    r' "([A-Z-]++) ([^ ]+)(?: HTTP/[\d.]++)?" (\d{3}) (.*)'
)
_QUOTED = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_COMBINED = re.compile(rf"\S+ {_QUOTED} {_QUOTED}")
_ABSOLUTE = re.compile(r"https?://([^/?]*)/?", re.IGNORECASE)
_MONTHS = {
    name: f"{n:02}"
    for n, name in enumerate(
        ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"], 1
    )
}


class Entry(NamedTuple):
    time: int
    address: Address
    method: str
    target: str
    status: str
    host: str | None
    rest: str  # of a common or combined line, which few limits need read
    client: tuple[str, str] | tuple[()] | None  # name and tier; None if the format has no clients

    @property
    def headers(self) -> dict[str, str] | None:
        """None if the format has none."""
        if not (found := _COMBINED.match(self.rest)):
            return None
        logged = zip(LOGGED_HEADERS, found.groups(), strict=True)
        return {name: value for name, value in logged if value != "-"}


def _microseconds(iso: str) -> int:
    moment = datetime.fromisoformat(iso)
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * SECOND)


def _common_time(text: str) -> int:
    """Reads 29/Jan/2025:00:00:13 +0000, in any locale."""
    if text[2:3] == "/":
        text = f"{text[7:11]}-{_MONTHS.get(text[3:6])}-{text[:2]}T{text[12:20]}{text[21:]}"
    return _microseconds(text)


_COMMON_TIMES = BoundedCache(4096, _common_time)


def _common(line: str) -> Entry | None:
    found = _LINE.match(line)
    if not found:
        return None
    host, peer, time, method, target, status, rest = found.groups()
    if target[0] != "/" and (absolute := _ABSOLUTE.match(target)):
        host, target = absolute[1], "/" + target[absolute.end() :]
    address = ADDRESSES[peer]
    if not address:
        return None
    return Entry(_COMMON_TIMES[time], address, method, target, status, host, rest, None)


def _own(record: dict[str, object]) -> Entry | None:
    peer, time, method, path, status, host = map(str, _OWN_FIELDS(record))
    client = (str(record["client"]), str(record["tier"])) if "client" in record else ()
    address = ADDRESSES[peer]
    if not address:
        return None
    return Entry(_microseconds(time), address, method, path, status, host, "", client)


class Log:
    def __init__(self, lines: Iterable[str]) -> None:
        self.skipped = 0
        self._lines = lines

    def __iter__(self) -> Iterator[Entry]:
        held: list[Entry] = []
        sort_at = _SORT_EVERY
        for line in self._lines:
            try:
                if line[:1] != "{":
                    entry = _common(line)
                elif (record := json.loads(line)).get("event", "request") == "request":
                    entry = _own(record)
                else:
                    continue  # the gateway's log holds more than requests
            except (ValueError, KeyError, OverflowError, RecursionError):
                entry = None
            if not entry:
                self.skipped += not line.isspace()
                continue
            held.append(entry)
            if len(held) >= sort_at:
                held.sort(key=by_time)
                settled = bisect_left(held, entry.time - _DISORDER, key=by_time)
                settled = max(settled, len(held) - _MAX_HELD)
                yield from held[:settled]
                del held[:settled]
                sort_at = len(held) + max(_SORT_EVERY, len(held) // 4)
        yield from sorted(held, key=by_time)

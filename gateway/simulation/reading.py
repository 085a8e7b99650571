"""Access logs, as a stream of requests in the order of their times."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from gateway.engine.addresses import ADDRESSES, Address
from gateway.memo import Memo
from policies.model import SECOND

# Servers log a request when it ends, stamped with when it began.
_DISORDER = 60 * SECOND
_MAX_HELD = 200_000

_QUOTED = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
# Common or combined, perhaps after the virtual host that Apache can put first.
_LINE = re.compile(
    r"(?:([^\s:]++:\d+) )?(\S++) \S++ [^\[]++\[([^\]]*+)\]"
    r' "([A-Z-]+) (\S+?)(?: HTTP/[\d.]+)?" (\d{3}) \S+'
    rf"(?: {_QUOTED} {_QUOTED})?"
)
_ABSOLUTE = re.compile(r"https?://([^/?]*)/?", re.IGNORECASE)
_MONTHS = {
    name: f"{n:02}"
    for n, name in enumerate(
        ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"], 1
    )
}


class Entry(NamedTuple):
    time: int
    order: int  # breaks ties, so that sorting looks no further
    address: Address
    method: str
    target: str
    status: int
    host: str | None
    referer: str | None
    agent: str | None
    client: str | None
    tier: str | None
    own: bool  # from the gateway's access log, which names clients


def _microseconds(iso: str) -> int:
    moment = datetime.fromisoformat(iso)
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * SECOND)


def _common_time(text: str) -> int:
    """Reads 29/Jan/2025:00:00:13 +0000, in any locale."""
    if text[2:3] == "/":
        text = f"{text[7:11]}-{_MONTHS.get(text[3:6])}-{text[:2]}T{text[12:20]}{text[21:]}"
    return _microseconds(text)


_COMMON_TIMES = Memo(_common_time)


def _common(line: str, order: int) -> Entry | None:
    found = _LINE.match(line)
    if not found:
        return None
    host, peer, time, method, target, status, referer, agent = found.groups()
    if target[0] != "/" and (absolute := _ABSOLUTE.match(target)):
        host, target = absolute[1], "/" + target[absolute.end() :]
    address = ADDRESSES[peer]
    if not address:
        return None
    when = _COMMON_TIMES[time]
    return Entry(
        when, order, address, method, target, int(status), host, referer, agent, None, None, False
    )


def _own(record: dict[str, object], order: int) -> Entry | None:
    address = ADDRESSES[str(record["ip"])]
    if not address:
        return None
    client, tier = record.get("client"), record.get("tier")
    return Entry(
        _microseconds(str(record["timestamp"])),
        order,
        address,
        str(record["method"]),
        str(record["path"]),
        int(str(record["status"])),
        str(record["host"]),
        None,
        None,
        str(client) if client else None,
        str(tier) if tier else None,
        True,
    )


class Log:
    def __init__(self, lines: Iterable[str]) -> None:
        self.skipped = 0
        self._lines = lines

    def __iter__(self) -> Iterator[Entry]:
        held: list[Entry] = []
        for order, line in enumerate(self._lines):
            try:
                if line[:1] != "{":
                    entry = _common(line, order)
                elif (record := json.loads(line)).get("event", "request") == "request":
                    entry = _own(record, order)
                else:
                    continue  # the gateway's log holds more than requests
            except (ValueError, KeyError, OverflowError, RecursionError):
                entry = None
            if not entry:
                self.skipped += not line.isspace()
                continue
            heapq.heappush(held, entry)
            while held[0].time < entry.time - _DISORDER or len(held) > _MAX_HELD:
                yield heapq.heappop(held)
        yield from sorted(held)

"""Reads one line of an access log. Each line's format is told from the line itself."""

import json
import re
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any, Final

from gateway.addresses import ADDRESSES, Address, Networks
from gateway.simulation.forwarding import ForwardedLists
from gateway.simulation.wrappers import LINE_KEYS, without_prefixes
from policies.cache import BoundedCache
from policies.model import SECOND

FORWARDED_FOR: Final = "x-forwarded-for"

_QUOTED: Final = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_REQUEST: Final = r'"([A-Z_-]++) ([^ ]+)(?: HTTP/[\d.]++)?"'
# Common or combined. The first two words are the address and "-", or a host and the address.
_COMMON: Final = re.compile(rf"([^ ]++) ([^ ]++) [^\[]++\[([^\]]*+)\] {_REQUEST} (\d{{3}}) ")
# X-Forwarded-For in place of the address, perhaps after a host or the peer, or before the peer.
_FORWARDED: Final = re.compile(
    r'(?:([^ ,"]++) )?(?:"([^"]++)"|([^ ,]++(?:, ?[^ ,]++)++))(?: ([\da-fA-F.:]{3,}+))?(?= )'
)
_COMBINED: Final = re.compile(rf"\S+ {_QUOTED} {_QUOTED}")
_ADDRESS_LIST: Final = re.compile(
    r' "((?:[^"]*, ?)?(?:[\d.]{7,15}|[\da-fA-F]*:[\da-fA-F]*:[\w:.]*))"'
)
_ALB: Final = re.compile(
    r"(?:https?|h2|grpcs?|wss?) (\S++) \S++ (\S++)(?: \S++){4} (\d{3}|-)(?: \S++){3}"
    rf" {_REQUEST} {_QUOTED}"
)
_ABSOLUTE: Final = re.compile(r"https?://([^/?]*)/?", re.IGNORECASE)
_ESCAPE: Final = re.compile(rb'\\x([0-9A-Fa-f]{2})|\\(["\\])')
_MONTH_NAMES: Final = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"
_MONTHS: Final = {name: f"{n:02}" for n, name in enumerate(_MONTH_NAMES.split(), 1)}
_NGINX_TIMES: Final = ("msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp")
_YEAR_10000: Final = 253_402_300_800

_NO_HEADERS: Final[dict[str, str]] = {}

Record = dict[str, Any]


class Entry:
    def __init__(
        self, time: int, peer: Address, method: str, target: str, status: int, host: str
    ) -> None:
        self.time = time
        self.peer = peer
        self.method = method
        self.target = target
        self.status = status  # 0 if the request got no response
        self.host = host  # empty if the format has none
        # The wanted ones that the format records; empty text if not sent.
        self.headers: dict[str, str] = _NO_HEADERS
        # Its name and tier, or nothing. None if the format has no clients.
        self.client: tuple[str, ...] | None = None


class Unreadable(ValueError):
    pass


class LineReader:
    def __init__(self, wanted: Collection[str], trusted: Networks) -> None:
        """`wanted` are the headers to keep, in lower case. Most files need none."""
        self._wanted = wanted
        self._trusted = trusted
        self._keeps_headers = bool(wanted or trusted)
        self.forwarded = ForwardedLists(trusted)

    def read(self, line: str) -> Entry | None:
        """None for a line that logs something other than a request. Raises Unreadable."""
        try:
            return self._read(line)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise Unreadable from None

    def _read(self, line: str) -> Entry | None:
        if line.startswith("{"):
            return self._json(json.loads(line))
        found = _COMMON.match(line)
        if found and found[2] == "-" and "," not in found[1] and ADDRESSES[found[1]]:
            return self._common(found, "", found[1])
        if len(inner := without_prefixes(line)) < len(line):
            return self._read(inner)
        if alb := _ALB.match(line):
            return self._alb(*alb.groups())
        if (listed := _FORWARDED.match(line)) and (
            rest := _COMMON.match("-" + line[listed.end() :])
        ):
            before, hops = listed[1] or "", listed[2] or listed[3]
            peer = listed[4] or (before if ADDRESSES[before] else "")
            host = "" if peer == before else before
            return self._common(rest, host, self.forwarded.visitor(f"{hops},{peer}"))
        if found:
            return self._after_first_word(found, found[1], found[2])
        if line.strip():
            raise Unreadable
        return None

    def _after_first_word(self, found: re.Match[str], first: str, peer: str) -> Entry:
        """That word is the host, unless it is an address that a trusted proxy forwarded."""
        address = ADDRESSES[peer]
        if not address:
            return self._common(found, "", first)
        if address in self._trusted and first.count(":") != 1 and ADDRESSES[first]:
            return self._common(found, "", first)
        return self._common(found, "" if first == "-" else first, peer)

    def _common(self, found: re.Match[str], host: str, peer: str) -> Entry:
        time, method, target, status = found.group(3, 4, 5, 6)
        entry = _entry(time, peer, method, _unescape(target), int(status), host)
        if self._keeps_headers and (names := self._header_names(entry.peer)):
            entry.headers = _combined_headers(found.string, found.end(), names)
        return entry

    def _header_names(self, peer: Address) -> Collection[str]:
        return (*self._wanted, FORWARDED_FOR) if peer in self._trusted else self._wanted

    def _alb(self, time: str, peer: str, status: str, method: str, url: str, agent: str) -> Entry:
        headers = {"user-agent": _unescape(agent)}
        peer = peer.rpartition(":")[0]
        return self._from_fields(time, peer, method, _unescape(url), status, "", headers.get)

    def _json(self, record: Record) -> Entry | None:
        if "ClientHost" in record or "ClientAddr" in record:
            return self._traefik(record)
        if isinstance(record.get("request"), dict):
            # Caddy's error log describes requests too, which its access log has again.
            is_access = record.get("logger", "http.log.access").startswith("http.log.access")
            return self._caddy(record) if is_access else None
        if "remote_addr" in record:
            return self._nginx(record)
        for key in LINE_KEYS:
            if isinstance(line := record.get(key), str):
                return self._read(line)
        if record.get("event", "request") != "request" or "msg" in record:
            return None
        return self._own(record)

    def _own(self, record: Record) -> Entry:
        fields = (record[name] for name in ("timestamp", "ip", "method", "path", "status", "host"))
        time, peer, method, path, status, host = fields
        headers = {"user-agent": record.get("user_agent")}
        entry = self._from_fields(time, peer, method, path, status, host, headers.get)
        entry.client = (str(record["client"]), str(record["tier"])) if "client" in record else ()
        return entry

    def _caddy(self, record: Record) -> Entry:
        request = record["request"]
        peer = request.get("client_ip") or request.get("remote_ip") or request["remote_addr"]

        def header(name: str) -> object:
            values = request.get("headers", {}).get(name.title(), [""])
            return None if values in ([], ["REDACTED"]) else ", ".join(values)

        method, target, host = request["method"], request["uri"], request.get("host")
        return self._from_fields(record["ts"], peer, method, target, record["status"], host, header)

    def _traefik(self, record: Record) -> Entry:
        # Behind a proxy that Traefik trusts, ClientHost is the whole of X-Forwarded-For.
        hops = record.get("ClientHost") or record["ClientAddr"]

        def header(name: str) -> object:
            value = record.get(f"request_{name.title()}", hops if name == FORWARDED_FOR else None)
            return None if value == "REDACTED" else value

        return self._from_fields(
            _first(record, "StartUTC", "StartLocal", "time"),
            hops.rpartition(",")[2],
            record["RequestMethod"],
            record["RequestPath"],
            record["DownstreamStatus"],
            record.get("RequestHost"),
            header,
        )

    def _nginx(self, record: Record) -> Entry:
        """Its keys are named after nginx's variables."""
        line = record.get("request", "").split(" ")
        target = record.get("request_uri") or (line[1] if len(line) > 1 else None)
        if not target:
            query = _first(record, "args", "query_string")
            target = record["uri"] + (f"?{query}" if query else "")
        return self._from_fields(
            _first(record, *_NGINX_TIMES),
            record["remote_addr"],
            _first(record, "request_method", "method") or line[0],
            target,
            record["status"],
            _first(record, "host", "http_host", "server_name"),
            lambda name: record.get("http_" + name.replace("-", "_")),
        )

    def _from_fields(
        self,
        time: object,
        peer: object,
        method: object,
        target: object,
        status: object,
        host: object,
        header: Callable[[str], object],
    ) -> Entry:
        if not (isinstance(peer, str) and isinstance(method, str) and isinstance(target, str)):
            raise Unreadable
        if not method.isupper():
            raise Unreadable
        code = 0 if status == "-" else int(str(status))
        entry = _entry(str(time), peer, method, target, code, str(host or ""))
        if self._keeps_headers:
            entry.headers = {
                name: "" if value == "-" else str(value)
                for name in self._header_names(entry.peer)
                if (value := header(name)) is not None
            }
        return entry


def _entry(time: str, peer: str, method: str, target: str, status: int, host: str) -> Entry:
    address = ADDRESSES[peer]
    if not (address and target):
        raise Unreadable
    if not target.startswith("/") and (absolute := _ABSOLUTE.match(target)):
        host, target = absolute[1], "/" + target[absolute.end() :]
    return Entry(_TIMES[time], address, method, target, status, host)


def _combined_headers(line: str, start: int, names: Collection[str]) -> dict[str, str]:
    if not (combined := _COMBINED.match(line, start)):
        return _NO_HEADERS
    headers: dict[str, str] = {}
    for name in names:
        if name == FORWARDED_FOR:  # where nginx's `main` format has it
            if lists := _ADDRESS_LIST.findall(line, combined.end()):
                headers[name] = lists[-1]
        elif name in ("referer", "user-agent"):
            value = combined[1 if name == "referer" else 2]
            headers[name] = "" if value == "-" else _unescape(value)
    return headers


def _first(record: Record, *names: str) -> Any:
    return next((record[name] for name in names if record.get(name) not in (None, "", "-")), None)


def _unescape(text: str) -> str:
    """nginx writes a quote as \\x22, and Apache as \\"."""
    if "\\" not in text:
        return text
    raw = _ESCAPE.sub(lambda found: found[2] or bytes([int(found[1], 16)]), text.encode())
    return raw.decode(errors="surrogateescape")


def _microseconds(text: str) -> int:
    """From 29/Jan/2025:00:00:13 +0000 in any locale, ISO 8601, or a number since the epoch."""
    if text.replace(".", "", 1).isdecimal():
        seconds = float(text)
        while _YEAR_10000 <= seconds < 1e21:  # it is in milliseconds, or a finer unit
            seconds /= 1000
        return round(datetime.fromtimestamp(seconds, UTC).timestamp() * SECOND)
    if text[2:3] == "/":
        text = f"{text[7:11]}-{_MONTHS.get(text[3:6])}-{text[:2]}T{text[12:20]}{text[21:]}"
    moment = datetime.fromisoformat(text.replace("/", "-"))
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * SECOND)


_TIMES: Final = BoundedCache(4096, _microseconds)

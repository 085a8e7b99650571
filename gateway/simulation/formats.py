"""Reads one line of an access log. Each line's format is told from the line itself."""

import json
import re
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gateway.addresses import ADDRESSES, Address, Networks
from policies.cache import BoundedCache
from policies.model import SECOND

FORWARDED_FOR = "x-forwarded-for"

_QUOTED = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_REQUEST = r'"([A-Z_-]++) ([^ ]+)(?: HTTP/[\d.]++)?"'
# Common or combined. The first two words are the address and "-", or a host and the address.
_COMMON = re.compile(rf"([^ ]++) ([^ ]++) [^\[]++\[([^\]]*+)\] {_REQUEST} (\d{{3}}) (.*)")
_COMBINED = re.compile(rf"\S+ {_QUOTED} {_QUOTED}")
_ADDRESS_LIST = re.compile(r' "((?:[^"]*, ?)?(?:[\d.]{7,15}|[\da-fA-F]*:[\da-fA-F]*:[\w:.]*))"')
_ALB = re.compile(
    r"(?:https?|h2|grpcs?|wss?) (\S++) \S++ (\S++)(?: \S++){4} (\d{3}|-)(?: \S++){3}"
    rf" {_REQUEST} {_QUOTED}"
)
_ABSOLUTE = re.compile(r"https?://([^/?]*)/?", re.IGNORECASE)
_ESCAPE = re.compile(rb'\\x([0-9A-Fa-f]{2})|\\(["\\])')
_MONTH_NAMES = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"
_MONTHS = {name: f"{n:02}" for n, name in enumerate(_MONTH_NAMES.split(), 1)}
_NGINX_TIMES = ("msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp")
_YEAR_10000 = 253_402_300_800

Record = dict[str, Any]


class Entry(NamedTuple):
    time: int
    peer: Address
    method: str
    target: str
    status: int  # 0 if the request got no response
    host: str  # empty if the format has none
    headers: dict[str, str]  # the wanted ones that the format records; empty text if not sent
    client: tuple[str, str] | tuple[()] | None  # name and tier; None if the format has no clients


class Unreadable(ValueError):
    pass


class LineReader:
    def __init__(self, wanted: Collection[str], trusted: Networks) -> None:
        """`wanted` are the headers to keep, in lower case. Most files need none."""
        self._wanted = wanted
        self._trusted = trusted

    def read(self, line: str) -> Entry | None:
        """None for a line that logs something other than a request. Raises Unreadable."""
        try:
            if line[:1] == "{":
                return self._json(json.loads(line))
            if found := _COMMON.match(line):
                return self._common(*found.groups())
            if found := _ALB.match(line):
                return self._alb(*found.groups())
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise Unreadable from None
        if not line.isspace():
            raise Unreadable
        return None

    def _common(
        self, first: str, second: str, time: str, method: str, target: str, status: str, rest: str
    ) -> Entry:
        host, peer = (first, second) if second != "-" and ADDRESSES[second] else ("", first)

        def header(name: str) -> str | None:
            if not (combined := _COMBINED.match(rest)):
                return None
            if name == FORWARDED_FOR:  # where nginx's `main` format has it
                lists = _ADDRESS_LIST.findall(rest, combined.end())
                return str(lists[-1]) if lists else None
            value = {"referer": combined[1], "user-agent": combined[2]}.get(name)
            return value and _unescape(value)

        return self._entry(time, peer, method, _unescape(target), status, host, header)

    def _alb(self, time: str, peer: str, status: str, method: str, url: str, agent: str) -> Entry:
        headers = {"user-agent": _unescape(agent)}
        peer = peer.rpartition(":")[0]
        return self._entry(time, peer, method, _unescape(url), status, "", headers.get)

    def _json(self, record: Record) -> Entry | None:
        if "ClientHost" in record or "ClientAddr" in record:
            return self._traefik(record)
        if isinstance(record.get("request"), dict):
            # Caddy's error log describes requests too, which its access log has again.
            is_access = record.get("logger", "http.log.access").startswith("http.log.access")
            return self._caddy(record) if is_access else None
        if "remote_addr" in record:
            return self._nginx(record)
        if record.get("event", "request") != "request" or "msg" in record:
            return None
        return self._own(record)

    def _own(self, record: Record) -> Entry:
        fields = (record[name] for name in ("timestamp", "ip", "method", "path", "status", "host"))
        time, peer, method, path, status, host = fields
        headers = {"user-agent": record.get("user_agent")}
        client = (str(record["client"]), str(record["tier"])) if "client" in record else ()
        return self._entry(time, peer, method, path, status, host, headers.get, client)

    def _caddy(self, record: Record) -> Entry:
        request = record["request"]
        peer = request.get("client_ip") or request.get("remote_ip") or request["remote_addr"]

        def header(name: str) -> str | None:
            values = request.get("headers", {}).get(name.title(), [""])
            return None if values in ([], ["REDACTED"]) else ", ".join(values)

        method, target, host = request["method"], request["uri"], request.get("host")
        return self._entry(record["ts"], peer, method, target, record["status"], host, header)

    def _traefik(self, record: Record) -> Entry:
        # Behind a proxy that Traefik trusts, ClientHost is the whole of X-Forwarded-For.
        hops = record.get("ClientHost") or record["ClientAddr"]

        def header(name: str) -> str | None:
            value = record.get(f"request_{name.title()}", hops if name == FORWARDED_FOR else None)
            return None if value == "REDACTED" else value

        return self._entry(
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
        return self._entry(
            _first(record, *_NGINX_TIMES),
            record["remote_addr"],
            _first(record, "request_method", "method") or line[0],
            target,
            record["status"],
            _first(record, "host", "http_host", "server_name"),
            lambda name: record.get("http_" + name.replace("-", "_")),
        )

    def _entry(
        self,
        time: object,
        peer: str,
        method: str,
        target: str,
        status: object,
        host: str | None,
        header: Callable[[str], str | None],
        client: tuple[str, str] | tuple[()] | None = None,
    ) -> Entry:
        address = ADDRESSES[peer]
        if not (address and method.isupper() and isinstance(target, str)):
            raise Unreadable
        if target[0] != "/" and (absolute := _ABSOLUTE.match(target)):
            host, target = absolute[1], "/" + target[absolute.end() :]
        names = self._wanted
        if self._trusted and address in self._trusted:
            names = (*names, FORWARDED_FOR)
        headers = {}
        for name in names:
            if (value := header(name)) is not None:
                headers[name] = "" if value == "-" else str(value)
        code = 0 if status == "-" else int(str(status))
        return Entry(
            _TIMES[str(time)], address, method, target, code, str(host or ""), headers, client
        )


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


_TIMES = BoundedCache(4096, _microseconds)

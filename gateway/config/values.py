"""The kinds of value in the file, each read from the way people write it.

A ValueError raised here says how to fix the value. It never quotes it, as it may be secret.
"""

import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from http import HTTPMethod
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, TypeVar
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    PlainValidator,
    ValidationInfo,
    WrapValidator,
)
from pydantic_core import CoreSchema

from gateway.config.syntax import BACKSLASH
from policies import rates
from policies.model import MAX_UNITS, MILLISECOND, SECOND

Item = TypeVar("Item")

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PRIVATE = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 127.0.0.0/8 fc00::/7 ::1/128"
PRIVATE_NETWORKS = [ip_network(network) for network in _PRIVATE.split()]
_METHODS = (
    *HTTPMethod.__members__,
    *("QUERY", "PURGE", "SEARCH", "REPORT", "LINK", "UNLINK"),
    *("PROPFIND", "PROPPATCH", "MKCOL", "MKCALENDAR", "COPY", "MOVE", "LOCK", "UNLOCK", "ACL"),
    *("BIND", "REBIND", "UNBIND", "ORDERPATCH", "MKREDIRECTREF", "UPDATEREDIRECTREF"),
    *("VERSION-CONTROL", "CHECKIN", "CHECKOUT", "UNCHECKOUT", "MKWORKSPACE", "MKACTIVITY"),
    *("BASELINE-CONTROL", "LABEL", "MERGE", "UPDATE", "BAN"),
)
# Without the colon and bar that separate the parts of store keys and subjects.
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


@dataclass
class Surroundings:
    """What a value's check needs to know of the rest of the file, which may itself be wrong."""

    folder: Path
    upstreams: list[str] = field(default_factory=list)
    has_redis: bool = False
    knows_clients: bool = False
    has_claims: bool = False
    has_visitors: bool = False
    keys_have_scheme: bool = False  # all of Authorization is taken for the key


class WrittenFloat(float):
    """Keeps its spelling, since 1.000 may have been meant as a thousand."""

    text: str


def written_float(text: str) -> WrittenFloat:
    number = WrittenFloat(text)
    number.text = text
    return number


def as_written(value: object) -> str:
    return value.text if isinstance(value, WrittenFloat) else str(value)


def surroundings(info: ValidationInfo) -> Surroundings:
    assert isinstance(info.context, Surroundings)
    return info.context


def suggest(word: str, choices: Iterable[str]) -> str:
    spellings = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower().replace("-", "_"), spellings, n=1)
    return f'did you mean "{spellings[close[0]]}"? ' if close else ""


def as_text(value: object, example: str) -> str:
    if not isinstance(value, str):
        has_unit = type(value) in (int, WrittenFloat) and re.fullmatch(r"\d+[/a-z%]+", example)
        cause = "it lacks a unit; " if has_unit else ""
        raise ValueError(f'{cause}write it as text in quotes, such as "{example}"')
    return value.strip()


def from_text(parse: Callable[[str], Any], example: str) -> PlainValidator:
    return PlainValidator(lambda value: parse(as_text(value, example)))


def as_list(value: object) -> object:
    if value == []:
        raise ValueError("give at least one value, or leave the key out")
    return value if isinstance(value, list) else [value]


def _whole(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a whole number")
    text = " ".join(as_written(value).split()) if isinstance(value, str | float) else ""
    return rates.parse_count(text) if re.fullmatch(rates.NUMERAL, text) else value


def _or_dollars(value: object, as_number: Callable[[object], int]) -> int:
    if isinstance(value, str) and "$" in value:
        value = rates.parse_amount(value)
    number = as_number(value)
    return value if isinstance(value, rates.Dollars) else number


def _statuses(value: object) -> range:
    status = re.fullmatch(r"([1-5])([0-9]{2}|xx)", str(value).strip().lower())
    if not status:
        raise ValueError('write a status from 100 to 599, or a class such as "5xx"')
    first = int(status[0].replace("x", "0"))
    return range(first, first + (100 if status[2] == "xx" else 1))


def _percent(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,2})? ?%", text):
        raise ValueError('write a percentage, such as "80%"')
    return float(text[:-1])


def _overage(text: str) -> float:
    return math.inf if text.lower() == "unlimited" else _percent(text)


def _seconds(value: object) -> float:
    duration = 0 if value in (0, "0") else rates.parse_duration(as_text(value, "10s"))
    if duration > rates.MAX_PERIOD:
        raise ValueError("the longest is 366 days")
    return duration / SECOND


def _at_least_a_millisecond(seconds: float) -> float:
    if seconds < MILLISECOND / SECOND:
        raise ValueError("the shortest is 1ms")
    return seconds


def _size(value: object) -> int:
    text = " ".join(as_written(value).lower().split())
    size = re.fullmatch(rf"({rates.NUMERAL}) ?(?:([kmgt])(i?b)?|b)?", text)
    if not size:
        raise ValueError('write a size such as "512KiB", "10MiB" or "1GB"')
    base: int = 1000 if size[3] == "b" else 1024  # a bare "10m" is nginx's, and binary
    return int(rates.parse_number(size[1]) * base ** " kmgt".index(size[2] or " "))


def file_in(folder: Path, name: str) -> Path:
    """A "~" that names no known home is left as it is, where Path.expanduser would raise."""
    return folder / os.path.expanduser(name.strip())


def as_file(value: object, info: ValidationInfo) -> Path:
    name = as_text(value, "name.ext")
    if re.search(r"[\x00-\x1f]", str(value).rstrip()):
        raise ValueError(f"it holds a tab, a line break or the like: {BACKSLASH}")
    return file_in(surroundings(info).folder, name)


def readable(path: Path) -> Path:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return path


def is_gateway_header(name: str) -> bool:
    return name.lower().replace("_", "-").startswith("x-gateway-")


def _sent_by_clients(name: str) -> str:
    if is_gateway_header(name):
        raise ValueError(
            "the gateway adds X-Gateway-* headers after matching, so only a forged one could"
            " match; to treat a tier differently, use tiers.NAME in the limit"
        )
    return name


@dataclass(frozen=True)
class ReadAs:
    """For a value that is joined from a list or a table, so that an error names the part."""

    parts: Any
    join: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return handler(Annotated[self.parts, AfterValidator(self.join)])


def _matching(pattern: str | re.Pattern[str], fix: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text.strip()):
            raise ValueError(fix)
        return text.strip()

    return AfterValidator(check)


def _method(text: str) -> str:
    if text.upper() not in _METHODS:
        hint = suggest(text, _METHODS)
        raise ValueError(f'{hint}write a method or a list, such as ["GET", "PUT"]; none means all')
    return text.upper()


def _timezone(text: str) -> str:
    try:
        return ZoneInfo(text).key
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
    if text.lower() in zones:
        return zones[text.lower()]
    raise ValueError(f'{suggest(text, zones.values())}write a name such as "Europe/Berlin"')


def _origin(text: str) -> str:
    origin = text.lower().rstrip("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise ValueError('write a scheme and host, such as "https://app.example.com", or "*"')
    return re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", origin)


Many = Annotated[list[Item], BeforeValidator(as_list)]
ManyOrNone = Annotated[list[Item], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]

Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1, le=MAX_UNITS)]
Cost = Annotated[Whole, Field(ge=0, le=MAX_UNITS), WrapValidator(_or_dollars)]
Burst = Annotated[Count, WrapValidator(_or_dollars)]
Percent = Annotated[float, from_text(_percent, "80%")]
Overage = Annotated[float, from_text(_overage, "20%")]  # a percentage, or infinity
Statuses = Annotated[
    frozenset[int],
    ReadAs(
        ManyOrNone[Annotated[range, PlainValidator(_statuses)]],
        lambda ranges: frozenset().union(*ranges),
    ),
]
Delay = Annotated[float, PlainValidator(_seconds)]
Timeout = Annotated[Delay, AfterValidator(_at_least_a_millisecond)]
Size = Annotated[int, PlainValidator(_size)]
Rate = Annotated[rates.Rate, from_text(rates.parse_rate, "100/min")]
Quota = Annotated[rates.Quota, from_text(rates.parse_quota, "100000/month")]
Timezone = Annotated[str, from_text(_timezone, "Europe/Berlin")]

File = Annotated[Path, PlainValidator(as_file)]
ReadableFile = Annotated[File, AfterValidator(readable)]
Origin = Annotated[str, from_text(_origin, "https://app.example.com")]

Name = Annotated[str, _matching(_NAME, "use up to 64 letters, digits, dots, dashes or underscores")]
Label = Annotated[str, _matching(r".{1,200}", "use 1 to 200 characters on one line")]
HeaderName = Annotated[str, _matching(TOKEN, "write a header's name alone, such as X-Tenant")]
ConditionHeader = Annotated[HeaderName, AfterValidator(_sent_by_clients)]
HeaderValue = Annotated[
    str, _matching(r"[^\x00-\x08\x0a-\x1f\x7f]*", "a header's value must be one line of text")
]
Method = Annotated[str, from_text(_method, "GET")]
HostPattern = Annotated[
    str,
    _matching(
        r"[A-Za-z0-9_.*-]+|\[[0-9A-Fa-f:.]+\]",
        'write an ASCII host name with no scheme or port, such as "*.example.com"',
    ),
]
PathPattern = Annotated[
    str,
    _matching(r"/[^?#]*", 'begin with "/", and leave out the query: it is never matched'),
    _matching(r"(?!.*, ?/).*", 'write several paths as a list, such as ["/a", "/b"]'),
    _matching(
        r"(/(\{\w+\}|(?!:\w)[^/{}<>]*))+",
        'write "*" or "{NAME}" for a whole segment that varies, as in "/users/{id}"',
    ),
    _matching(
        r"(/(\*\*|([^/*]|\*(?!\*))*))+",
        '"**" must be a whole segment, as in "/api/**" or "/**/*.php"',
    ),
]
PlainPath = Annotated[
    str, _matching(r"/[!-\"$-)+-~]*", 'write an ASCII path that begins with "/", with no "*"')
]

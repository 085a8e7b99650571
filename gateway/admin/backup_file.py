"""A backup's format: lines of JSON, compressed with gzip, whose checksum shows any damage.

The first line is a Header. Each other is an object with one list: of "accounts", which come first,
"quotas", "breakdown", "changes", "audit" or "forgotten". Format 3 lacks the breakdown, the
forgotten and its time. Format 2 has no accounts, late usage or fixed terms either. Format 1 also
has no audit trail, and its grants have no parts.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from gateway.addresses import parse_span
from gateway.admin.bodies import first_problem
from gateway.config import values
from gateway.control.audit import Record
from gateway.limiter.bans import is_address
from policies.accounts import Account
from policies.breakdown.model import Share
from policies.changes.model import FOREVER, PLAN_DAY, Change
from policies.model import MAX_UNITS, SECOND, UNLIMITED
from policies.stores.ledger import Entry

FORMAT_VERSION = 4
_MARK = "gateway_backup"
_LONGEST_LINE = 16 * 2**20
_ID = re.compile(r"[\w.]{0,64}", re.ASCII)
_FOREIGN = "it is not a gateway's backup; `gateway backup FILE` makes one"


class BadBackup(Exception):
    """The message is the cause."""


class Header(NamedTuple):
    origin: str  # the id of the store that it came from; empty if that keeps no quotas
    includes: list[str]  # those of the stores whose usage had been restored into that one
    made_at: int = 0  # when it was begun, on the store's clock


_Units = Annotated[int, Field(ge=0, le=UNLIMITED)]
_Signed = Annotated[int, Field(ge=-UNLIMITED, le=UNLIMITED)]
_Day = Annotated[int, Field(ge=0, le=31)]
_YEAR_2200 = 7_258_118_400
_Seconds = Annotated[int, Field(ge=0, le=_YEAR_2200)]
_Time = Annotated[int, Field(gt=0, le=_YEAR_2200 * SECOND)]
_Subject = Annotated[str, Field(pattern=r"^\S+$")]
_Family = Annotated[str, Field(pattern=r"^[^\s:]+:\S+:quota-(day|week|month)$")]


class _Terms(NamedTuple):
    tier: str
    allowance: _Units | None
    in_dollars: bool
    timezone: values.Timezone
    billing_day: _Day
    start: _Time = 1
    shadow: bool = False
    announced: bool = False


_TERMS = TypeAdapter(_Terms)


@lru_cache(maxsize=1024)
def _checked_terms(text: str) -> str:
    return text and _TERMS.validate_python(list(json.loads(text))) and text


class _Entry(NamedTuple):
    family: _Family
    subject: _Subject
    end: _Time
    used: _Units
    extra: _Signed
    terms: Annotated[str, AfterValidator(_checked_terms)]
    late: _Signed = 0


_ENTRIES = TypeAdapter(list[_Entry])
_Tiers = tuple[tuple[_Seconds, Annotated[str, Field(min_length=1)]], ...]
_Days = tuple[tuple[_Seconds, Annotated[int, Field(ge=1, le=31)]], ...]
_ACCOUNTS = TypeAdapter(list[tuple[_Subject, tuple[_Seconds, _Tiers, _Day, _Days, _Seconds]]])

_Combination = Annotated[str, Field(pattern=r"^[a-z]\S*( \S+)*$")]
_SHARES = TypeAdapter(list[tuple[_Subject, _Family, _Time, _Combination, _Units]])
_HASHES = TypeAdapter(list[tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")], _Time]])

_CHANGE = TypeAdapter(Change)
_RECORD = TypeAdapter(Record)
_AUDIT = TypeAdapter(
    list[
        tuple[
            Annotated[str, Field(pattern=r"^[0-9]{16}-[0-9a-f]{12}$")],
            Annotated[str, AfterValidator(lambda text: _RECORD.validate_json(text).encode())],
        ]
    ]
)

Kind = Literal["accounts", "quotas", "breakdown", "changes", "audit", "forgotten"]


def _checked_change(record: object) -> Change:
    """Raises ValueError, with the cause, if no gateway could have saved this."""
    try:
        change = _CHANGE.validate_python(record)
    except ValidationError as error:
        raise ValueError(first_problem(error)) from None
    times = change.start, change.end, change.refused_until, *(part.time for part in change.parts)
    if not all(time == FOREVER or 0 <= time < _YEAR_2200 * SECOND for time in times):
        raise ValueError("a time is out of range")
    if not 0 <= change.amount <= MAX_UNITS or change.start == FOREVER:
        raise ValueError("a number is out of range")
    if not change.subject or " " in change.subject + change.limit:
        raise ValueError("a name is malformed")
    if change.limit == PLAN_DAY and not 1 <= change.amount <= 31:
        raise ValueError("a billing day is out of range")
    if is_address(change.subject):
        parse_span(change.subject)
    return change


def _changes(records: list[object]) -> list[Change]:
    try:
        return list(map(_checked_change, records))
    except ValueError as cause:
        raise BadBackup(f"it is damaged: {cause}") from None


class Writer:
    """Each method returns the next bytes of the file, if there are any yet."""

    def __init__(self) -> None:
        self._compressor = zlib.compressobj(3, wbits=31)

    def header(self, header: Header) -> bytes:
        return self._line({_MARK: FORMAT_VERSION, **header._asdict()})

    def page(self, kind: Kind, items: list[Any]) -> bytes:
        return self._line({kind: items}) if items else b""

    def end(self) -> bytes:
        return self._compressor.flush()

    def _line(self, content: object) -> bytes:
        line = json.dumps(content, separators=(",", ":")).encode() + b"\n"
        return self._compressor.compress(line) + self._compressor.flush(zlib.Z_SYNC_FLUSH)


class Reader:
    """Raises BadBackup. A file is sound only once all its pages have been read."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        start = file.read(16)
        if start == b"SQLite format 3\0":
            raise BadBackup("it is a quota file; start a gateway on it, and run `gateway backup`")
        if not start.startswith(b"\x1f\x8b"):
            raise BadBackup(_FOREIGN if start else "it is empty")
        file.seek(0)
        self._file = gzip.GzipFile(fileobj=file, mode="rb")
        self.header = self._header(self._line())

    def _line(self) -> bytes:
        try:
            return self._file.readline(_LONGEST_LINE)
        except EOFError:
            raise BadBackup("it is damaged: its end is missing") from None
        except (OSError, zlib.error) as error:
            raise BadBackup(f"it is damaged: {error}") from None

    @staticmethod
    def _header(line: bytes) -> Header:
        try:
            fields = json.loads(line)
            if fields[_MARK] not in range(1, FORMAT_VERSION + 1):
                raise BadBackup("it is from a newer gateway; upgrade this one")
            header = Header(
                fields["origin"], list(fields["includes"]), int(fields.get("made_at", 0))
            )
            if all(map(_ID.fullmatch, (header.origin, *header.includes))):
                return header
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            pass
        raise BadBackup(_FOREIGN)

    def pages(self) -> Iterator[tuple[Kind, list[Any]]]:
        number = 1
        while line := self._line():
            number += 1
            try:
                match json.loads(line):
                    case {"accounts": accounts}:
                        checked = _ACCOUNTS.validate_python(accounts)
                        yield "accounts", [(client, Account(*each)) for client, each in checked]
                    case {"quotas": entries}:
                        yield "quotas", [Entry(*e) for e in _ENTRIES.validate_python(entries)]
                    case {"breakdown": shares}:
                        yield "breakdown", [Share(*s) for s in _SHARES.validate_python(shares)]
                    case {"forgotten": hashes}:
                        yield "forgotten", _HASHES.validate_python(hashes)
                    case {"changes": list(changes)}:
                        yield "changes", _changes(changes)
                    case {"audit": entries}:
                        yield "audit", _AUDIT.validate_python(entries)
                    case _:
                        raise ValueError
            except (ValueError, TypeError, ValidationError, RecursionError):
                raise BadBackup(f"it is damaged: line {number} cannot be read") from None

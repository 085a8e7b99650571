"""The shape of [geo]: databases that give an address's autonomous system and country."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache, cached_property
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PlainValidator, ValidationInfo

from gateway.config import values
from gateway.config.section import Section

if TYPE_CHECKING:
    from maxminddb import Reader

_SAMPLED = 2000  # records, to see what a database holds
_NOT_IN_ISO_3166 = {"XK"}  # Kosovo, as the databases have it
_NOWHERE = "ZZ"  # DB-IP's
# What the reader raises for a damaged file. Its own InvalidDatabaseError is a RuntimeError.
READ_ERRORS = (RuntimeError, ValueError, TypeError)


def asn_name(value: object) -> str:
    """Such as AS64500, from 64500 or "as64500". Empty if it is no such number."""
    number = re.fullmatch(r"(?:AS ?)?0*([1-9][0-9]{0,9})", str(value).strip().upper())
    return f"AS{number[1]}" if number and int(number[1]) < 2**32 else ""


def _asn_in(record: dict[str, Any]) -> str:
    """MaxMind and DB-IP use the long name, within `traits` in their largest databases."""
    number = record.get("traits", record).get("autonomous_system_number")
    return f"AS{number}" if number else asn_name(record.get("asn"))


def _country_in(record: dict[str, Any]) -> str:
    """IPinfo has a code, and the others a table."""
    found = record.get("country_code") or record.get("country") or record.get("registered_country")
    code = found.get("iso_code") if isinstance(found, dict) else found
    return code.upper() if isinstance(code, str) and len(code) == 2 and code != _NOWHERE else ""


FIELDS: dict[str, Callable[[dict[str, Any]], str]] = {"asn": _asn_in, "country": _country_in}


class Database:
    def __init__(self, path: Path, fields: frozenset[str] | None = None) -> None:
        """Without `fields`, it reads the file to learn which it has. Raises OSError."""
        self.path = path
        self.fields = fields or self._sampled_fields()

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.path, self.fields)  # each process opens its own reader

    @cached_property
    def reader(self) -> "Reader":
        """Reads a copy: the file is memory-mapped, and overwriting it would crash the process."""
        import maxminddb

        with (
            self.path.open("rb") as original,
            open(os.memfd_create("geo"), "wb")  # which needs no writable disk
            if sys.platform == "linux"
            else tempfile.TemporaryFile() as copy,
        ):
            shutil.copyfileobj(original, copy)
            copy.flush()
            try:
                return maxminddb.open_database(f"/dev/fd/{copy.fileno()}")
            except (*READ_ERRORS, OSError):
                raise OSError(
                    f"{self.path} is not a whole .mmdb database; if it is an archive, unpack it"
                ) from None

    def _sampled_fields(self) -> frozenset[str]:
        try:
            sample = [each for _, each in islice(self.reader, _SAMPLED) if isinstance(each, dict)]
        except READ_ERRORS:
            raise OSError(f"{self.path} is damaged; download it again") from None
        return frozenset(name for name, read in FIELDS.items() if any(map(read, sample)))


def _database(value: object, info: ValidationInfo) -> Database:
    path = values.as_file(value, info)
    try:
        database = Database(path)
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}" if error.strerror else str(error)
        raise ValueError(problem) from None
    if not database.fields:
        raise ValueError(f"{path} has neither AS numbers nor countries")
    return database


class Geo(Section):
    files: values.ManyOrNone[Annotated[Database, PlainValidator(_database)]] = Field(
        default_factory=list
    )

    def with_field(self, field: str) -> list[Database]:
        return [each for each in self.files if field in each.fields]

    def open(self) -> list["Reader"]:
        """Copying takes a while, so a running gateway does it in a thread. Raises OSError."""
        return [each.reader for each in self.files]


NO_GEO = Geo()


def _asn(value: object) -> str:
    if not (name := asn_name(value)):
        raise ValueError('write the number of an autonomous system, such as 64500 or "AS64500"')
    return name


@cache
def _countries() -> dict[str, str]:
    """Their names, by code."""
    lines = files("tzdata").joinpath("zoneinfo/iso3166.tab").read_text("utf-8").splitlines()
    return {line[:2]: line[3:] for line in lines if not line.startswith("#")}


def _country(text: str) -> str:
    if text.upper() in _countries() or text.upper() in _NOT_IN_ISO_3166:
        return text.upper()
    named = (code for code, name in _countries().items() if text.lower() == name.lower())
    meant = "GB" if text.upper() == "UK" else next(named, "")
    hint = f'did you mean "{meant}"? ' if meant else ""
    raise ValueError(f'{hint}write a two-letter ISO 3166 code or a list, such as ["NL", "BE"]')


Asn = Annotated[str, PlainValidator(_asn)]
Country = Annotated[str, values.from_text(_country, "NL")]

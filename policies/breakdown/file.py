"""Breakdowns in the SQLite file, for a gateway without Redis."""

import json
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from policies import forgotten
from policies.accounts import owner_of
from policies.breakdown.model import MAX_COMBINATIONS, READ_AT_ONCE, RowId, Share
from policies.stores.ledger import KEPT_FOR, PAGE_SIZE, Cursor
from policies.stores.sqlite import Tables, select, table_names

# With an `origin`, the units are those that restores from there have added.
_SCHEMA = {
    "breakdown": """
        CREATE TABLE breakdown (
            owner TEXT, ends_us INTEGER, family TEXT, origin TEXT, subject TEXT, combination TEXT,
            units INTEGER, PRIMARY KEY (owner, ends_us, family, origin, subject, combination)
        ) WITHOUT ROWID;
        CREATE INDEX breakdown_by_end ON breakdown (ends_us)
    """
}
_KEY = ("owner", "ends_us", "family", "origin", "subject", "combination")
_COLUMNS = ", ".join(_KEY)
_DELETED_AT_ONCE = 20_000

_Key = tuple[str, int, str, str, str, str]


class FileBreakdowns:
    def __init__(self, path: Path) -> None:
        self._tables = Tables(path, _SCHEMA)

    async def add(self, shares: Sequence[Share], sender: str, number: int, since: int) -> None:
        """A write that fails has changed nothing, so a repeat needs no number."""
        await self._tables.write(_add, shares, since)

    async def read(self, rows: Sequence[RowId]) -> list[dict[str, int]]:
        return await self._tables.if_present(_read, rows) or [{} for _ in rows]

    async def rows(self, cursor: Cursor) -> tuple[list[RowId], Cursor]:
        return await self._tables.if_present(_rows, cursor or ("", 0, "", "", "")) or ([], None)

    async def merge(self, shares: Sequence[Share], origin: str) -> None:
        await self._tables.write(_merge, shares, origin)

    async def sweep(self, now: int) -> bool:
        return bool(await self._tables.if_present(_sweep, now))

    async def forget(self, client: str) -> None:
        while await self._tables.if_present(_delete, "owner = ?", client):
            pass


def _key(share: Share, origin: str = "") -> _Key:
    subject, family, end, combination, _ = share
    return owner_of(subject), end, family, origin, subject, combination


def _item(index: int) -> str:
    return f"json_extract(value, '$[{index}]')"


def _matching(count: int) -> str:
    """The rows whose keys begin as an item of a JSON array does. Each is looked up."""
    same = " AND ".join(f"{column} = {_item(index)}" for index, column in enumerate(_KEY[:count]))
    return f"json_each(?) CROSS JOIN breakdown ON {same}"


def _stored(database: Connection, keys: Sequence[_Key]) -> dict[tuple[Any, ...], int]:
    query = f"SELECT key, units FROM {_matching(len(_KEY))}"
    return {
        keys[at]: units for at, units in select(database, "key, units", query, json.dumps(keys))
    }


def _store(database: Connection, units: dict[_Key, int]) -> None:
    items = ", ".join(map(_item, range(len(_KEY) + 1)))
    rows = json.dumps([(*key, count) for key, count in units.items()])
    database.execute(f"REPLACE INTO breakdown SELECT {items} FROM json_each(?)", [rows])


def _units_if_room(database: Connection, keys: list[_Key]) -> dict[_Key, int]:
    """The units so far by key, leaving out new keys that would pass MAX_COMBINATIONS."""
    stored = _stored(database, keys)
    owners = list({key[:4] for key in keys if key not in stored})
    query = f"SELECT key, count(*) AS size FROM {_matching(4)} GROUP BY key"
    counts = {owners[at]: n for at, n in select(database, "key, size", query, json.dumps(owners))}
    units = {}
    for key in keys:
        if key in stored:
            units[key] = stored[key]
        elif key not in units and (count := counts.get(key[:4], 0)) < MAX_COMBINATIONS:
            units[key], counts[key[:4]] = 0, count + 1
    return units


def _add(database: Connection, shares: Sequence[Share], since: int) -> None:
    keys = list(map(_key, shares))
    gone = forgotten.in_file(database, {key[0] for key in keys}, since)
    units = _units_if_room(database, [key for key in keys if key[0] not in gone])
    for key, share in zip(keys, shares, strict=True):
        if key in units:
            units[key] += share.units
    _store(database, units)


def _merge(database: Connection, shares: Sequence[Share], origin: str) -> None:
    units = _units_if_room(database, list(map(_key, shares)))
    restored = _stored(database, [_key(share, origin) for share in shares]) if origin else {}
    for share in shares:
        if (key := _key(share)) in units:
            source = _key(share, origin)
            if unseen := max(0, share.units - restored.get(source, 0)) if origin else 0:
                units[source] = restored[source] = share.units
            units[key] = max(units[key] + unseen, share.units)
    _store(database, units)


def _read(database: Connection, rows: Sequence[RowId]) -> list[dict[str, int]]:
    keys = [_key(Share(*row, "", 0))[:5] for row in rows]
    # No row has more than the bound, so only the last one that is read can be cut short.
    most = READ_AT_ONCE + MAX_COMBINATIONS
    query = f"SELECT key, combination, units FROM {_matching(5)} LIMIT {most}"
    read = select(database, "key, combination, units", query, json.dumps(keys))
    found: list[dict[str, int]] = [{} for _ in rows]
    for at, combination, units in read:
        found[at][combination] = units
    return found[: max(each[0] for each in read)] if len(read) == most else found


def _rows(database: Connection, after: tuple[object, ...]) -> tuple[list[RowId], Cursor]:
    columns = ", ".join(_KEY[:5])
    query = (
        f"SELECT DISTINCT {columns} FROM breakdown WHERE ({columns}) > (?, ?, ?, ?, ?)"
        f" AND origin = '' ORDER BY {columns} LIMIT {PAGE_SIZE}"
    )
    keys = sorted(select(database, columns, query, *after))
    rows = [RowId(subject, family, end) for _, end, family, _, subject in keys]
    return rows, tuple(keys[-1]) if len(keys) == PAGE_SIZE else None


def _sweep(database: Connection, now: int) -> int:
    """It follows the ledger's settled time, so a clock that jumps ahead deletes nothing."""
    if "marks" not in table_names(database):
        return 0
    settled = "min(?, (SELECT time_us FROM marks WHERE name = 'settled'))"
    return _delete(database, f"ends_us <= {settled} - {KEPT_FOR}", now)


def _delete(database: Connection, where: str, value: object) -> int:
    some = f"SELECT {_COLUMNS} FROM breakdown WHERE {where} LIMIT {_DELETED_AT_ONCE}"
    return database.execute(
        f"DELETE FROM breakdown WHERE ({_COLUMNS}) IN ({some})", [value]
    ).rowcount

"""The statements on the quota file. Everything here blocks, so it is called in a thread."""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from policies.rates import DAY
from policies.stores import row_bound
from policies.stores.journal import Journal, Period
from policies.stores.ledger import (
    KEPT_FOR,
    PAGE_SIZE,
    SETTLES_BY,
    SMALL_STEP,
    Entry,
    Marks,
    Origins,
)
from policies.stores.quota_format import FROM_CLIENT, IN_USE, explain, format_of, upgrade
from policies.stores.sqlite import (
    Result,
    connect,
    select,
    try_lock,
    write_lock,
)

# Many rows to a statement: SQLite gives up the interpreter's lock at each one, and winning it back
# from a busy event loop is slow.
_ROWS_AT_ONCE = 2000
_SWEPT_AT_ONCE = 20_000

_EMPTY = "used + extra = 0 AND late = 0 AND (used = 0 OR ends_us <= ?)"
_PERIOD = "ends_us, family, subject"
_ENTRY = "family, subject, ends_us, used, extra, terms, late"
# A table's rows for the periods in a JSON array. CROSS JOIN has SQLite look each one up.
_FOR_PERIODS = (
    "SELECT {0}.* FROM json_each(?) CROSS JOIN {0} ON ends_us = json_extract(value, '$[0]')"
    " AND family = json_extract(value, '$[1]') AND subject = json_extract(value, '$[2]')"
)


class Database:
    def __init__(self, path: Path, now: int) -> None:
        """Open and lock the file, and bring it to the present format."""
        self._lock: int | None = None
        self._path = path
        self._reserved: dict[Period, int] = {}  # units in the file that open reservations hold
        try:
            with write_lock(path):
                self._connection = connect(path)
                self._execute = self._connection.execute
                self._open(now)
        except (sqlite3.Error, ValueError, OSError) as error:
            raise explain(path, error) from None

    def _open(self, now: int) -> None:
        try:
            version = format_of(self._connection)
            self._lock = os.open(f"{self._path.resolve()}-lock", os.O_RDONLY | os.O_CREAT, 0o666)
            if not try_lock(self._lock):
                raise ValueError(IN_USE)
            upgrade(self._connection, version, now)
            self.marks: Marks = dict(self._execute("SELECT name, time_us FROM marks"))
            self.settled = self.marks["settled"]
            self.migrated = "migrated" in self.marks
        except BaseException:
            self.close()
            raise

    def locked(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Call one of the methods that write. Raises sqlite3.Error."""
        try:
            with write_lock(self._path):
                return work(*arguments)
        except OSError as error:
            raise sqlite3.OperationalError(error) from None

    def close(self) -> None:
        self._connection.close()
        if self._lock is not None:
            os.close(self._lock)

    def checkpoint(self) -> None:
        self._execute("PRAGMA wal_checkpoint")

    def live(self, now: int) -> Iterator[tuple[int, str, str, int, int]]:
        """The quotas in use, except those that `ahead` returns."""
        query = f"SELECT {_PERIOD}, updated_us, used FROM usage WHERE ends_us > ? AND used > 0"
        return self._execute(
            f"{query} AND updated_us <= ? ORDER BY ends_us", (now, now + SMALL_STEP)
        )

    def ahead(self, now: int) -> list[Entry]:
        """Quotas whose last use is in the future, as after a clock step. Earliest period first."""
        query = f"SELECT {_ENTRY} FROM usage WHERE ends_us > ? AND updated_us > ? ORDER BY ends_us"
        return [Entry(*row) for row in self._execute(query, (now, now + SMALL_STEP))]

    def write(self, changes: Journal, now: int) -> None:
        """Empties the journal, so that nothing is written twice."""
        with self._connection:
            journal = self._bounded(changes, now)
            self._insert(
                f"INSERT INTO usage ({_PERIOD}, updated_us, used, terms) VALUES {{}}"
                f" ON CONFLICT ({_PERIOD}) DO UPDATE SET updated_us = excluded.updated_us,"
                " used = excluded.used, terms = coalesce(nullif(excluded.terms, ''), terms)",
                [period + count for period, count in journal.counts.items()],
            )
            self._insert(
                f"INSERT INTO usage ({_PERIOD}, extra) VALUES {{}}"
                f" ON CONFLICT ({_PERIOD}) DO UPDATE SET extra = extra + excluded.extra",
                [(*period, units) for period, units in journal.extras.items()],
            )
            self._write_corrections(journal)
            restored = [(*key, units) for key, units in journal.restored.items()]
            self._insert("REPLACE INTO restored VALUES {}", restored)
            self._insert(
                "REPLACE INTO accounts VALUES {}",
                [(client, *each) for client, each in journal.accounts.items()],
            )
            emptied = [period for period, (_, used, _) in journal.counts.items() if not used]
            self._delete("usage", [*emptied, *journal.extras, *journal.late], _EMPTY, now)
            self._insert(
                "REPLACE INTO leased VALUES {}",
                [(*period, units) for period, (_, units) in changes.reserved.items()],
            )
            if changes.reserved:
                self._execute("DELETE FROM leased WHERE units = 0")
        for period, (whole, _) in changes.reserved.items():
            self._reserved[period] = whole
            if not whole:
                del self._reserved[period]
        changes.clear()

    def _without_reserved(self, entries: list[Entry]) -> list[Entry]:
        if not self._reserved:
            return entries
        return [entry.less(self._reserved.get(period_of(entry), 0)) for entry in entries]

    def _write_corrections(self, journal: Journal) -> None:
        upsert = f"INSERT INTO usage ({_PERIOD}, %s) VALUES {{}} ON CONFLICT ({_PERIOD}) DO UPDATE"
        self._insert(
            upsert % "terms" + " SET terms = excluded.terms WHERE terms = ''",
            [(*period, terms) for period, terms in journal.new_rows.items()],
        )
        self._insert(
            upsert % "late" + " SET late = late + excluded.late",
            [(*period, units) for period, units in journal.late.items()],
        )
        self._insert(  # each of these has a row by now, with the units in `extra`
            upsert % "used" + " SET used = used + max(excluded.used, -used),"
            " extra = extra - max(excluded.used, -used)",
            [(*period, units) for period, units in journal.amended.items()],
        )

    def _bounded(self, journal: Journal, now: int) -> Journal:
        changed = {*journal.counts, *journal.extras, *journal.late}
        periods = [p for p in changed if row_bound.is_bounded(p[2])]
        if not periods:
            return journal
        rows = self._row_counts(periods)
        journal = row_bound.bound(journal, self.entries(periods), rows, now)
        self._insert("REPLACE INTO row_counts VALUES {}", [(*p, n) for p, n in rows.items() if n])
        self._delete("row_counts", [owner for owner, count in rows.items() if not count])
        return journal

    def _row_counts(self, periods: list[Period]) -> Counter[Period]:
        """How many rows the owners of these subjects have in these periods."""
        owners = json.dumps(list(set(map(row_bound.owner_of, periods))))
        rows = self._rows(f"{_PERIOD}, rows", _FOR_PERIODS.format("row_counts"), owners)
        return Counter({(end, family, owner): count for end, family, owner, count in rows})

    def _delete(self, table: str, periods: list[Period], where: str = "1", *values: int) -> None:
        rows = f"SELECT {_PERIOD} FROM ({_FOR_PERIODS.format(table)}) WHERE {where}"
        for start in range(0, len(periods), _ROWS_AT_ONCE):
            some = json.dumps(periods[start : start + _ROWS_AT_ONCE])
            self._execute(f"DELETE FROM {table} WHERE ({_PERIOD}) IN ({rows})", (some, *values))

    def mark_migrated(self, now: int) -> None:
        with self._connection:
            self._execute(f"DELETE FROM usage WHERE {_EMPTY}", (now,))  # which 0.2.0 kept
            self._execute("REPLACE INTO marks VALUES ('migrated', ?)", (now,))
        self.migrated = True

    def _insert(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self._execute(statement.format(places), [value for row in some for value in row])

    def settle(self, now: int) -> None:
        settled = max(self.settled, min(now, self.settled + SETTLES_BY))
        with self._connection:
            self._execute("REPLACE INTO marks VALUES ('settled', ?)", (settled,))
        self.settled = settled

    def sweep(self, now: int) -> bool:
        """Delete some of what is no longer kept. Returns whether there was any."""
        now = min(now, self.settled)
        lapsed = [
            # Not at once, in case the clock steps back into the period.
            (
                "usage",
                _PERIOD,
                "INDEXED BY unrecorded WHERE terms = '' AND ends_us <= ?",
                now - DAY,
            ),
            ("usage", _PERIOD, "WHERE ends_us <= ?", now - KEPT_FOR),
            ("restored", f"{_PERIOD}, origin", "WHERE ends_us <= ?", now - KEPT_FOR),
            ("row_counts", _PERIOD, "WHERE ends_us <= ?", now - KEPT_FOR),
            ("accounts", "client", "WHERE lapses_us <= ?", now),
        ]
        deleted = 0
        with self._connection:
            for table, key, where, time in lapsed:
                some = f"SELECT {key} FROM {table} {where} LIMIT {_SWEPT_AT_ONCE}"
                statement = f"DELETE FROM {table} WHERE ({key}) IN ({some})"
                deleted += self._execute(statement, (time,)).rowcount
        return deleted > 0

    def count(self, after: int, until: int) -> int:
        query = "SELECT count(*) FROM usage WHERE ends_us > ? AND ends_us <= ?"
        return int(self._execute(query, (after, until)).fetchone()[0])

    def _rows(self, columns: str, query: str, *parameters: object) -> list[list[Any]]:
        return select(self._connection, columns, query, *parameters)

    def read(self, after: Period, until: int) -> list[Entry]:
        query = (
            f"SELECT * FROM usage WHERE ({_PERIOD}) > (?, ?, ?) AND ends_us <= ?"
            f" ORDER BY {_PERIOD} LIMIT {PAGE_SIZE}"
        )
        entries = [Entry(*row) for row in self._rows(_ENTRY, query, *after, until)]
        return sorted(self._without_reserved(entries), key=period_of)

    def reportable(self, entries: list[Entry], now: int) -> list[Entry]:
        """Leaves out rows with no terms that have ended, or whose units are in "(other)"."""
        unrecorded = [period_of(e) for e in entries if not e.terms and "|" in e.subject]
        rows = self._row_counts(unrecorded)
        folded = {p for p in unrecorded if rows[row_bound.owner_of(p)] >= row_bound.MAX_ROWS}
        return [e for e in entries if e.terms or (e.end > now and period_of(e) not in folded)]

    def entries(self, periods: list[Period]) -> dict[Period, Entry]:
        query = _FOR_PERIODS.format("usage")
        entries = (Entry(*row) for row in self._rows(_ENTRY, query, json.dumps(periods)))
        return {period_of(entry): entry for entry in entries}

    def restored(self, periods: list[Period], origin: str) -> dict[Period, int]:
        """The units of each that backups from this origin have added."""
        query = _FOR_PERIODS.format("restored") + " AND origin = ?"
        rows = self._rows(f"{_PERIOD}, units", query, json.dumps(periods), origin)
        return {(end, family, subject): units for end, family, subject, units in rows}

    def origins(self, more: Origins) -> Origins:
        with self._connection:
            self._insert("INSERT OR IGNORE INTO origins VALUES {}", list(more.items()))
        return dict(self._execute("SELECT id, kind FROM origins"))

    def accounts(self) -> Iterator[tuple[str, str, int, int]]:
        """Each one's client, text, end, and number of billing days."""
        return self._execute("SELECT *, json_array_length(account, '$[3]') FROM accounts")

    def read_accounts(self, after: str) -> list[list[str]]:
        query = f"SELECT * FROM accounts WHERE client > ? ORDER BY client LIMIT {PAGE_SIZE}"
        return sorted(self._rows("client, account", query, after))

    def entries_of(self, client: str) -> list[Entry]:
        """With those of its keys, which follow "/", and of its compound subjects."""
        query = f"SELECT * FROM usage WHERE {FROM_CLIENT} >= ? AND {FROM_CLIENT} < ?"
        ranges = [(client + first, client + last) for first, last in (("", " "), "/0", "|}")]
        rows = (row for each in ranges for row in self._rows(_ENTRY, query, *each))
        return self._without_reserved([Entry(*row) for row in rows])

    def erase(self, client: str, periods: list[Period]) -> None:
        with self._connection:
            self._delete("usage", periods)
            self._delete("restored", periods)
            self._delete("row_counts", list(set(map(row_bound.owner_of, periods))))
            self._execute("DELETE FROM accounts WHERE client = ?", (client,))

    def set_marks(self, marks: Marks) -> None:
        with self._connection:
            self._insert("REPLACE INTO marks VALUES {}", list(marks.items()))
        self.marks = self.marks | marks

    def last_end(self, until: int) -> int:
        query = "SELECT ends_us FROM usage WHERE ends_us <= ? ORDER BY ends_us DESC"
        return int((self._execute(f"{query} LIMIT 1", (until,)).fetchone() or [0])[0])

    def set_terms(self, entries: list[Entry], terms: list[str]) -> list[Entry]:
        stored = self.entries(list(map(period_of, entries)))
        standing, rows = [], []
        for entry, new in zip(entries, terms, strict=True):
            found = stored.get(period_of(entry))
            if found and found.terms == entry.terms != new:
                rows.append((*period_of(entry), new))
            stands = found.terms if found and found.terms != entry.terms else new
            standing.append(entry._replace(terms=stands))
        with self._connection:
            self._insert(
                f"INSERT INTO usage ({_PERIOD}, terms) VALUES {{}}"
                f" ON CONFLICT ({_PERIOD}) DO UPDATE SET terms = excluded.terms",
                rows,
            )
        return standing


def period_of(entry: Entry) -> Period:
    return entry.end, entry.family, entry.subject

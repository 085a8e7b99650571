"""The file's format and statements. Everything here blocks, so it is called in a thread."""

import json
import os
import secrets
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from policies.accounts import TIER_KEPT_FOR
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
from policies.stores.sqlite import (
    APPLICATION_ID,
    ForeignFile,
    Result,
    connect,
    table_names,
    try_lock,
    write_lock,
)

FORMAT_VERSION = 3
# Many rows to a statement: SQLite gives up the interpreter's lock at each one, and winning it back
# from a busy event loop is slow.
_ROWS_AT_ONCE = 2000
_SWEPT_AT_ONCE = 20_000
_IN_USE = "is in use by another process; give each gateway its own, or use Redis"

_SCHEMA = """
    CREATE TABLE usage (
        ends_us INTEGER, family TEXT, subject TEXT, updated_us INTEGER DEFAULT 0,
        used INTEGER DEFAULT 0, extra INTEGER DEFAULT 0, terms TEXT DEFAULT '',
        PRIMARY KEY (ends_us, family, subject)
    ) WITHOUT ROWID;
    CREATE INDEX unrecorded ON usage (ends_us) WHERE terms = '';
    CREATE TABLE restored (
        ends_us INTEGER, family TEXT, subject TEXT, origin TEXT, units INTEGER,
        PRIMARY KEY (ends_us, family, subject, origin)
    ) WITHOUT ROWID;
    CREATE TABLE origins (id TEXT PRIMARY KEY, kind TEXT) WITHOUT ROWID;
    CREATE TABLE tiers (subject TEXT PRIMARY KEY, tier TEXT, seen_us INTEGER) WITHOUT ROWID;
    CREATE INDEX tiers_by_age ON tiers (seen_us);
"""
# A subject, from its client's part onwards.
_FROM_CLIENT = "substr(subject, max(1, instr('|' || subject, '|@')))"
_FROM_FORMAT_2 = f"""
    CREATE TABLE IF NOT EXISTS marks (name TEXT PRIMARY KEY, time_us INTEGER) WITHOUT ROWID;
    {row_bound.SCHEMA}
    ALTER TABLE usage ADD COLUMN late INTEGER DEFAULT 0;
    CREATE INDEX usage_by_client ON usage ({_FROM_CLIENT});
    CREATE TABLE accounts (client TEXT PRIMARY KEY, account TEXT, lapses_us INTEGER) WITHOUT ROWID;
    CREATE INDEX accounts_by_age ON accounts (lapses_us);
    INSERT INTO accounts SELECT subject,
        json_array(0, json_array(json_array(0, tier)), 0, json_array(), 0),
        seen_us + {TIER_KEPT_FOR} FROM tiers;
    DROP TABLE tiers;
"""
# What a killed process had on lease goes back when the file is next opened.
_END_LEASES = """
    CREATE TABLE IF NOT EXISTS leased (
        ends_us INTEGER, family TEXT, subject TEXT, units INTEGER,
        PRIMARY KEY (ends_us, family, subject)
    ) WITHOUT ROWID;
    INSERT INTO usage (ends_us, family, subject, used)
    SELECT ends_us, family, subject, units FROM leased
    CROSS JOIN usage USING (ends_us, family, subject) WHERE true
    ON CONFLICT (ends_us, family, subject) DO UPDATE
    SET used = max(0, used - excluded.used), extra = extra - max(0, excluded.used - used);
    DELETE FROM leased;
"""
_FROM_FORMAT_1 = """
    INSERT INTO usage (ends_us, family, subject, updated_us, used)
    SELECT ends_us, family, subject, updated_us, used FROM quotas;
    DROP TABLE quotas;
"""
_EMPTY = "used + extra = 0 AND late = 0 AND (used = 0 OR ends_us <= ?)"
_PERIOD = "ends_us, family, subject"
_ENTRY = "family, subject, ends_us, used, extra, terms, late"
# A table's rows for the periods in a JSON array. CROSS JOIN has SQLite look each one up.
_FOR_PERIODS = (
    "SELECT {0}.* FROM json_each(?) CROSS JOIN {0} ON ends_us = json_extract(value, '$[0]')"
    " AND family = json_extract(value, '$[1]') AND subject = json_extract(value, '$[2]')"
)


class QuotaFileError(Exception):
    """The file cannot be used. It has been left as it was."""


class Database:
    def __init__(self, path: Path, now: int) -> None:
        """Open and lock the file, and bring it to the present format."""
        self._lock: int | None = None
        self._path = path
        self._reserved: dict[Period, int] = {}  # what open reservations are of the rows as written
        try:
            with write_lock(path):
                self._connection = connect(path)
                self._execute = self._connection.execute
                self._open(now)
        except (sqlite3.Error, ValueError, OSError) as error:
            raise _explain(path, error) from None

    def _open(self, now: int) -> None:
        try:
            version = self._check()
            self._lock = os.open(f"{self._path.resolve()}-lock", os.O_RDONLY | os.O_CREAT, 0o666)
            if not try_lock(self._lock):
                raise ValueError(_IN_USE)
            self._prepare(version, now)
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

    def _check(self) -> int:
        """Returns the file's format, which is 0 if it has never held quotas."""
        if self._execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it fails SQLite's integrity check")
        if not table_names(self._connection):
            return 0
        version: int = self._execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise ValueError(f"has format {version}, from a newer gateway; upgrade this one")
        return version

    def _prepare(self, version: int, now: int) -> None:
        self._execute("PRAGMA journal_mode = WAL")
        steps = ""
        if version < 2:
            steps = f"{_SCHEMA} INSERT INTO origins VALUES ('{secrets.token_hex(8)}', 'self');"
        self._connection.executescript(f"""
            BEGIN EXCLUSIVE;
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {FORMAT_VERSION};
            {steps} {_FROM_FORMAT_1 if version == 1 else ""}
            {_FROM_FORMAT_2 if version < FORMAT_VERSION else ""}
            {_END_LEASES}
            INSERT OR IGNORE INTO marks VALUES ('settled', {now});
            COMMIT;
            PRAGMA wal_checkpoint;
        """)
        self.marks: Marks = dict(self._execute("SELECT name, time_us FROM marks"))
        self.settled = self.marks["settled"]
        self.migrated = "migrated" in self.marks

    def close(self) -> None:
        self._connection.close()
        if self._lock is not None:
            os.close(self._lock)

    def checkpoint(self) -> None:
        self._execute("PRAGMA wal_checkpoint")

    def live(self, now: int) -> Iterator[tuple[int, str, str, int, int]]:
        """The quotas in use, but for those that `ahead` gives."""
        query = f"SELECT {_PERIOD}, updated_us, used FROM usage WHERE ends_us > ? AND used > 0"
        return self._execute(
            f"{query} AND updated_us <= ? ORDER BY ends_us", (now, now + SMALL_STEP)
        )

    def ahead(self, now: int) -> list[Entry]:
        """Those that were last used at a time that has yet to come, earliest period first."""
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
        """By their owners."""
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
        """As one value, since SQLite also gives up the interpreter's lock for each row."""
        gathered = f"SELECT json_group_array(json_array({columns})) FROM ({query})"
        rows: list[list[Any]] = json.loads(self._execute(gathered, parameters).fetchone()[0])
        return rows

    def read(self, after: Period, until: int) -> list[Entry]:
        query = (
            f"SELECT * FROM usage WHERE ({_PERIOD}) > (?, ?, ?) AND ends_us <= ?"
            f" ORDER BY {_PERIOD} LIMIT {PAGE_SIZE}"
        )
        entries = [Entry(*row) for row in self._rows(_ENTRY, query, *after, until)]
        return sorted(self._without_reserved(entries), key=period_of)

    def reportable(self, entries: list[Entry], now: int) -> list[Entry]:
        """One with no terms is left out once it has ended, or if an "(other)" row has its units."""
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
        """Its subject is followed by nothing, "/" or "|"."""
        query = f"SELECT * FROM usage WHERE {_FROM_CLIENT} >= ? AND {_FROM_CLIENT} < ?"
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


def live_usage(path: Path, now: int) -> tuple[int, str | None]:
    """How many of a file's quotas are in use, and its id if it has one. Changes nothing."""
    with suppress(sqlite3.Error), closing(connect(path, read_only=True)) as file:
        is_format_1 = file.execute("PRAGMA user_version").fetchone() == (1,)
        query = f"SELECT count(*) FROM {'quotas' if is_format_1 else 'usage'}"
        (count,) = file.execute(f"{query} WHERE ends_us > ? AND used > 0", (now,)).fetchone()
        if is_format_1:
            return count, None
        return count, file.execute("SELECT id FROM origins WHERE kind = 'self'").fetchone()[0]
    return 0, None


def _explain(path: Path, error: Exception) -> QuotaFileError:
    code = getattr(error, "sqlite_errorname", "")
    unwritable = ("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_FULL")
    if isinstance(error, ValueError):
        problem = str(error)
    elif isinstance(error, ForeignFile):
        problem = str(error).removeprefix("it ")
    elif isinstance(error, TimeoutError) or code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        problem = _IN_USE
    elif isinstance(error, OSError) or code.startswith(unwritable):
        problem = f"cannot be written ({error}); it and its folder must be writable"
    else:
        problem = f"is damaged ({error}); restore it, or move it away to restart all quotas"
    return QuotaFileError(f"the quota file {path} {problem}")

"""The quota file's tables, the upgrades from earlier formats, and why a file cannot be opened."""

import secrets
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from policies.accounts import TIER_KEPT_FOR
from policies.stores import row_bound
from policies.stores.sqlite import (
    APPLICATION_ID,
    ForeignFile,
    connect,
    table_names,
)

FORMAT_VERSION = 3
IN_USE = "is in use by another process; give each gateway its own, or use Redis"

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
FROM_CLIENT = "substr(subject, max(1, instr('|' || subject, '|@')))"
_FROM_FORMAT_2 = f"""
    CREATE TABLE IF NOT EXISTS marks (name TEXT PRIMARY KEY, time_us INTEGER) WITHOUT ROWID;
    {row_bound.SCHEMA}
    ALTER TABLE usage ADD COLUMN late INTEGER DEFAULT 0;
    CREATE INDEX usage_by_client ON usage ({FROM_CLIENT});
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


class QuotaFileError(Exception):
    """The file cannot be used. It has been left as it was."""


def format_of(file: sqlite3.Connection) -> int:
    """0 if it has never held quotas. Raises an error if it is damaged, or too new."""
    if file.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")
    if not table_names(file):
        return 0
    version: int = file.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise ValueError(f"has format {version}, from a newer gateway; upgrade this one")
    return version


def upgrade(file: sqlite3.Connection, version: int, now: int) -> None:
    file.execute("PRAGMA journal_mode = WAL")
    steps = ""
    if version < 2:
        steps = f"{_SCHEMA} INSERT INTO origins VALUES ('{secrets.token_hex(8)}', 'self');"
    file.executescript(f"""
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


def explain(path: Path, error: Exception) -> QuotaFileError:
    code = getattr(error, "sqlite_errorname", "")
    unwritable = ("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_FULL")
    if isinstance(error, ValueError):
        problem = str(error)
    elif isinstance(error, ForeignFile):
        problem = str(error).removeprefix("it ")
    elif isinstance(error, TimeoutError) or code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        problem = IN_USE
    elif isinstance(error, OSError) or code.startswith(unwritable):
        problem = f"cannot be written ({error}); it and its folder must be writable"
    else:
        problem = f"is damaged ({error}); restore it, or move it away to restart all quotas"
    return QuotaFileError(f"the quota file {path} {problem}")

"""The one way to open the SQLite file."""

import asyncio
import time
from contextlib import closing

import pytest

from policies.model import StoreUnavailable
from policies.stores import sqlite
from policies.stores.quota_file import QuotaFile
from policies.stores.sqlite import Tables, connect, write_lock
from tests.support.stores import admit, quota
from tests.support.waiting import until

NOTES = {"notes": "CREATE TABLE notes (text)"}


def add(database, text):
    database.execute("INSERT INTO notes VALUES (?)", [text])


def notes(database):
    return [text for (text,) in database.execute("SELECT text FROM notes")]


async def test_only_a_write_makes_the_file_whatever_its_name(tmp_path):
    tables = Tables(path := tmp_path / "a b?c#d%41.db", NOTES)
    assert await tables.if_present(notes) is None
    assert not list(tmp_path.iterdir())
    await tables.write(add, "one")
    assert await tables.if_present(notes) == ["one"]
    assert path.exists()
    assert await Tables(path, {"others": "CREATE TABLE others (text)"}).if_present(notes) is None


async def test_writers_take_turns(tmp_path):
    inside, most = [], []

    def slowly(database):
        inside.append(database)
        time.sleep(0.01)
        most.append(len(inside))
        inside.pop()

    await asyncio.gather(*(Tables(tmp_path / "a.db", NOTES).write(slowly) for _ in range(5)))
    assert most == [1] * 5


async def test_nothing_is_written_while_another_holds_the_lock(tmp_path, memory, monkeypatch):
    monkeypatch.setattr(sqlite, "_LONGEST_WAIT", 0.01)
    file = QuotaFile(path := tmp_path / "gateway.db", memory)
    with write_lock(path):
        await admit(memory, quota("5/month"))
        await until(lambda: not memory.available)
        with pytest.raises(StoreUnavailable, match="another writer"):
            await Tables(path, NOTES).write(add, "one")
    await file.close()
    assert memory.available
    assert not memory.faults.lost_at_stop


async def test_what_is_deleted_leaves_no_bytes_behind(tmp_path):
    tables = Tables(path := tmp_path / "gateway.db", {"names": "CREATE TABLE names (name)"})

    async def run(statement, *values):
        await tables.write(lambda file: file.execute(statement, values).rowcount)

    await run("INSERT INTO names VALUES ('first')")
    with closing(connect(path)) as quota_file:  # which keeps SQLite's log in being
        quota_file.execute("SELECT * FROM names").fetchall()
        await run("INSERT INTO names VALUES (?), (?)", "x" * 80_000, "acme" * 2000)
        await run("DELETE FROM names WHERE name LIKE 'acme%'")
        await run("INSERT INTO names VALUES ('last')")
        assert [each.name for each in tmp_path.iterdir() if b"acme" in each.read_bytes()] == []

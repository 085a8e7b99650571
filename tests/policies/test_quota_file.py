import sqlite3
from contextlib import closing

import pytest

from policies.stores.memory import MemoryStore
from policies.stores.quota_file import QuotaFile
from policies.stores.quota_format import QuotaFileError
from tests.support.stores import EPOCH, admit, passes, plan, quota

MONTHLY = quota("5/month")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gateway.db"


async def saved_once(path, store, subjects=("a",)):
    file = QuotaFile(path, store)
    for subject in subjects:
        await admit(store, (MONTHLY, 2), subject=subject)
    await file.close()


async def left_after_reopening(path, clock, subject="a"):
    store = MemoryStore(clock)
    await QuotaFile(path, store).close()
    return await passes(store, 9, MONTHLY, subject=subject)


async def test_use_is_kept_until_its_period_ends(path, memory, clock):
    await saved_once(path, memory, map(str, range(5000)))
    assert await left_after_reopening(path, clock, "4999") == 3
    clock.set(31 * 86_400)
    assert await left_after_reopening(path, clock, "4999") == 5


async def test_a_reset_is_kept(path, memory, clock):
    await saved_once(path, memory)
    file = QuotaFile(path, store := MemoryStore(clock))
    await store.reset(plan(MONTHLY), ("a",))
    await file.close()
    assert await left_after_reopening(path, clock) == 5


async def test_format_1_opens(path, clock):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"""
            PRAGMA application_id = 1196709721;
            PRAGMA user_version = 1;
            CREATE TABLE quotas (
                family TEXT, subject TEXT, updated_us INTEGER, ends_us INTEGER, used INTEGER,
                PRIMARY KEY (family, subject)
            ) WITHOUT ROWID;
            INSERT INTO quotas
            VALUES ('quota:client:quota-month', 'a', {EPOCH}, 4105123200000000, 4);
        """)
    assert await left_after_reopening(path, clock) == 1


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as database:
        database.execute(statement)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: run_sql(path, "PRAGMA user_version = 4"), "newer gateway"),
        (lambda path: run_sql(path, "PRAGMA application_id = 0"), "another program"),
    ],
)
async def test_a_file_that_cannot_be_trusted_is_left_alone(path, memory, spoil, complaint):
    await saved_once(path, memory)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(QuotaFileError, match=complaint):
        QuotaFile(path, memory)
    assert path.read_bytes() == before


async def test_a_file_in_use_or_out_of_reach_is_an_error(path, memory):
    first = QuotaFile(path, memory)
    with pytest.raises(QuotaFileError, match="in use"):
        QuotaFile(path, memory)
    await first.close()
    with pytest.raises(QuotaFileError, match="cannot be written"):
        QuotaFile(path.parent / "absent" / "gateway.db", memory)

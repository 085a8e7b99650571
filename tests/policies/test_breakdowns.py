"""The two stores of breakdowns, and the tally that feeds them."""

import pytest

from policies.breakdown.file import FileBreakdowns
from policies.breakdown.model import MAX_COMBINATIONS, RowId, Share
from policies.breakdown.redis import RedisBreakdowns
from policies.forgotten import FileForgotten, RedisForgotten, name_hash
from policies.stores.ledger import KEPT_FOR
from policies.stores.sqlite import Tables

END = 1_800_000_000_000_000
ACME = RowId("@acme", "monthly:client:quota-month", END)


@pytest.fixture(params=["file", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def breakdowns(kind, tmp_path, shared):
    return FileBreakdowns(tmp_path / "db") if kind == "file" else RedisBreakdowns(shared.client)


@pytest.fixture
def forgotten(kind, tmp_path, shared):
    return FileForgotten(tmp_path / "db") if kind == "file" else RedisForgotten(shared.client)


async def everything(breakdowns):
    found, cursor = {}, None
    while True:
        rows, cursor = await breakdowns.rows(cursor)
        while rows:
            read = await breakdowns.read(rows)
            found |= dict(zip(rows, read, strict=False))
            rows = rows[len(read) :]
        if cursor is None:
            return found


async def test_units_add_up_by_row_and_combination(breakdowns):
    assert await breakdowns.read([ACME]) == [{}]
    later, large = ACME._replace(end=END + 1), 10**15 + 1
    await breakdowns.add([Share(*ACME, "a:1", 2), Share(*later, "a:1", large)], "one", 1, 1)
    await breakdowns.add([Share(*ACME, "a:1", 3), Share(*ACME, "a:2", 1)], "two", 1, 1)
    read = await breakdowns.read([later, ACME._replace(subject="@acme2"), ACME])
    assert read == [{"a:1": large}, {}, {"a:1": 5, "a:2": 1}]


async def test_redis_takes_a_repeated_call_once(shared):
    breakdowns = RedisBreakdowns(shared.client)
    for number in 1, 1, 2, 2, 1:
        await breakdowns.add([Share(*ACME, "a:1", 1)], "one", number, 1)
    assert await breakdowns.read([ACME]) == [{"a:1": 2}]


async def test_a_client_has_one_bound_for_all_its_subjects(breakdowns):
    keys = [ACME._replace(subject=f"@acme/{number}") for number in range(300)]
    many = [Share(*keys[n % 300], f"a:{n}", 1) for n in range(MAX_COMBINATIONS + 5)]
    await breakdowns.add(many, "one", 1, 1)
    others = [ACME._replace(subject="@bigco"), ACME._replace(end=END + 1)]
    more = [many[0], Share(*ACME, "a:new", 1), *(Share(*row, "a:1", 1) for row in others)]
    await breakdowns.add(more, "one", 2, 1)
    found = await everything(breakdowns)
    assert found.keys() == {*keys, *others}
    assert sum(len(found[key]) for key in keys) == MAX_COMBINATIONS
    assert found[keys[0]]["a:0"] == 2


async def test_long_rows_are_read_whole_and_a_few_at_a_time(breakdowns):
    rows = [ACME._replace(subject=f"@{name}") for name in "abc"]
    await breakdowns.add([Share(*row, f"a:{n}", 1) for row in rows for n in range(4500)], "s", 1, 1)
    sizes = [len(each) for each in await breakdowns.read(rows)]
    assert sizes in ([4500], [4500, 4500])


async def test_a_restore_adds_each_unit_once(breakdowns):
    await breakdowns.add([Share(*ACME, "a:1", 5)], "one", 1, 1)
    for units, origin, expected in (3, "", 5), (3, "x", 8), (3, "x", 8), (4, "x", 9), (20, "", 20):
        await breakdowns.merge([Share(*ACME, "a:1", units)], origin)
        assert await everything(breakdowns) == {ACME: {"a:1": expected}}


async def test_they_go_with_the_rows_and_not_with_a_clock_that_jumps(
    breakdowns, kind, shared, tmp_path
):
    async def settle(time):
        if kind == "redis":
            await shared.client.command(
                "HSET", f"{shared.client.namespace}v2:marks", "settled", time
            )
        else:
            marks = {"marks": "CREATE TABLE marks (name TEXT PRIMARY KEY, time_us INTEGER)"}
            statement = "REPLACE INTO marks VALUES ('settled', ?)"
            await Tables(tmp_path / "db", marks).write(
                lambda db: db.execute(statement, [time]).rowcount
            )

    later = ACME._replace(end=END + 10**6)
    await breakdowns.add([Share(*ACME, "a:1", 1), Share(*later, "a:1", 1)], "one", 1, 1)
    await settle(END)
    assert not await breakdowns.sweep(END + 2 * KEPT_FOR)
    await settle(END + KEPT_FOR)
    assert await breakdowns.sweep(END + KEPT_FOR)
    assert await everything(breakdowns) == {later: {"a:1": 1}}


async def test_a_forgotten_client_gets_only_what_it_uses_afterwards(breakdowns, forgotten):
    subjects = "@acme", "@acme/k", "=x|@acme", "@acme2", *(f"@acme|={n}" for n in range(600))
    shares = [Share(subject, *ACME[1:], "a:1", 1) for subject in subjects]
    await breakdowns.add(shares, "one", 1, 1)
    for time in 100, 50:
        await forgotten.add({name_hash("@acme"): time})
    await breakdowns.forget("@acme")
    await breakdowns.add(shares, "one", 2, 99)
    await breakdowns.add(shares[:1], "one", 3, 101)
    assert await everything(breakdowns) == {ACME: {"a:1": 1}, shares[3][:3]: {"a:1": 2}}
    assert await forgotten.read(None) == ({name_hash("@acme"): 100}, None)
    assert await forgotten.since(["@acme", "@acme2"], 100) == {"@acme"}
    assert await forgotten.since(["@acme"], 101) == set()

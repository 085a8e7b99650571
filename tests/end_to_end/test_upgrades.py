"""What earlier releases stored opens whole, and a rolling upgrade loses no usage."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.end_to_end.test_audit import run
from tests.end_to_end.test_backup import RUN, backup, on, restore
from tests.end_to_end.test_billing import TOKENS, bearer
from tests.support import gateway as support
from tests.support import operators, releases
from tests.support.billing import PLANS, exported
from tests.support.waiting import until

MARKS = "gateway:{gateway}:v2:marks"


@pytest.fixture
def start_release(start_gateway, monkeypatch, tmp_path_factory):
    async def start(version, toml):
        script = releases.unpack(version, tmp_path_factory.getbasetemp() / version)
        with monkeypatch.context() as patch:
            patch.setattr(support, "COMMAND", str(script))
            return await start_gateway(toml)

    return start


@pytest.mark.parametrize("version", releases.COMMITS)
async def test_a_quota_file_opens_whole_and_goes_on_record(start_release, version):
    gateway = await start_release(version, PLANS)
    await gateway.statuses(4, key="a"), await gateway.statuses(2)
    await gateway.stop()
    await gateway.start(*RUN)
    assert await exported(gateway) == {"acme": 4, "127.0.0.1": 2}

    def rows(query):
        with closing(sqlite3.connect(gateway.folder / "gateway.db")) as file:
            return file.execute(query).fetchall()

    await until(lambda: rows("SELECT 1 FROM marks WHERE name = 'migrated'"))
    assert rows("SELECT subject, used FROM usage WHERE terms != ''") == [("@acme", 4)]
    assert await gateway.statuses(2, key="a") == [200, 429]


async def test_the_first_releases_usage_in_redis_is_migrated_once(start_release, redis):
    gateway = await start_release("0.1.0", on(redis))
    await gateway.statuses(3, key="a"), await gateway.statuses(2)
    await gateway.stop()
    await gateway.start(*RUN)
    await until(lambda: redis.call("HEXISTS", MARKS, "migrated"))
    redis.call("DEL", *redis.call("KEYS", "*:v1:@*"))  # as eviction would
    assert await exported(gateway) == {"acme": 3, "127.0.0.1": 2}
    await gateway.stop()

    def calls(command):
        return redis.call("INFO", "commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)

    redis.call("CONFIG", "RESETSTAT")
    await gateway.start(*RUN)
    await until(lambda: calls("hexists"))  # it has looked for the mark
    assert await gateway.statuses(3, key="a") == [200, 200, 429]
    await gateway.stop()
    assert not calls("scan")


@pytest.mark.outage
async def test_a_rolling_upgrade_loses_no_usage(start_release, start_gateway, redis):
    network = redis.at_a_distance()
    old = await start_release("0.2.0", f'store.url = "{network.url}"\n{PLANS}')
    await old.metric_reaches(1, "gateway_store_up")
    await old.statuses(2, key="b")
    saved = await backup(old)
    new = await start_gateway(on(redis))
    await new.statuses(1, key="b"), await old.statuses(1, key="b")
    assert (await restore(new, saved))["added"] is False
    assert await exported(new) == {"bigco": 4}

    network.swallowed = "replies"  # so it stops with usage to save, of which Redis has one unit
    assert await old.statuses(3, key="b") + await old.statuses(2, key="a") == [200] * 5
    assert await old.stop() == 0
    (pending,) = old.folder.glob("gateway.db-pending-*.json")
    for _ in range(2):
        await new.stop()
        shutil.copy(pending, new.folder)
        await new.start(*RUN)
        await until(lambda: not (new.folder / pending.name).exists())
        assert await exported(new) == {"bigco": 7, "acme": 2}


async def test_grants_add_up_across_releases_and_none_is_made_twice(
    start_release, start_gateway, redis
):
    toml = 'limits.extra = { per = "client", quota = "100/month" }\n' + on(redis)
    old, new = await start_release("0.2.0", toml), await start_gateway(toml)
    for gateway, reason in (old, "outage"), (new, "goodwill"):
        await run(gateway, "grant", "acme", "extra", "5", "--reason", reason)
    (grant,) = (await operators.call(new, "GET", "/api/overrides")).body["grants"]
    assert [part["reason"] for part in grant["parts"]] == ["outage", "goodwill"]
    # 0.2.0 ignores an idempotency key, so the command must not try again.
    port = urlsplit(old.admin_url).port
    async with operators.losing_relay(port, b"POST /api/grants") as relay:
        through = SimpleNamespace(admin_url=f"http://127.0.0.1:{relay.port}")
        assert (await run(through, "grant", "acme", "extra", "5")).returncode == 1
    assert await operators.granted(old) == 15


@pytest.mark.parametrize("kept_in", ["file", "redis", "backup"])
async def test_a_releases_periods_and_tiers_become_accounts(
    start_release, start_gateway, redis, kept_in
):
    day, other_day = (15, 25) if datetime.now(UTC).day < 10 else (5, 8)
    listing = f'clients.moved = {{ keys = "m", billing_day = {day} }}\n'
    toml = TOKENS + listing + (PLANS if kept_in == "file" else on(redis))
    gateway = await start_release("0.2.0", toml)
    await gateway.statuses(3, key="m"), await gateway.statuses(1, headers=bearer("ann", "partner"))
    before = (await operators.call(gateway, "GET", "/api/usage")).body["usage"]
    saved = await backup(gateway)
    await gateway.stop()
    toml = toml.replace(f"billing_day = {day}", f"billing_day = {other_day}")
    if kept_in == "backup":
        redis.call("FLUSHALL")
        await restore(gateway := await start_gateway(toml), saved)
    else:
        file = gateway.folder / "gateway.toml"
        file.write_text(file.read_text().replace(f"day = {day}", f"day = {other_day}"))
        await gateway.start(*RUN)
    assert await gateway.statuses(3, key="m") == [200, 200, 429]
    after = (await operators.call(gateway, "GET", "/api/usage")).body["usage"]
    assert {row["subject"]: row for row in after} == {
        row["subject"]: row
        | {"overage": 0, "late": 0, "final": False}
        | ({"used": 5} if row["subject"] == "moved" else {})
        for row in before
    }
    assert (await operators.call(gateway, "GET", "/api/clients/ann")).body["plan"][
        "tier"
    ] == "partner"


async def test_no_period_closes_beside_a_gateway_of_the_last_release(
    start_release, start_gateway, redis
):
    old = await start_release("0.2.0", on(redis))
    await old.statuses(1, key="a")
    new = await start_gateway(on(redis))
    await until(lambda: redis.call("HEXISTS", MARKS, "migrated"))
    await new.statuses(1, key="a")
    assert not redis.call("HEXISTS", MARKS, "since")
    await old.stop()
    await until(lambda: redis.call("HEXISTS", MARKS, "since"))

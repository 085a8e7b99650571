"""Backups."""

import gzip
import json
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest

from tests.end_to_end.test_changes import api
from tests.end_to_end.test_identity import SECRET, token
from tests.support.billing import PLANS, ask, exported, used
from tests.support.waiting import free_port, until

RUN = "run", "--listen", "127.0.0.1:0"


def on(redis):
    return f'store = {{ url = "{redis.url}", timeout = "5s" }}\n{PLANS}'


def backup_of(*lines):
    header = {"gateway_backup": 1, "origin": "elsewhere", "includes": []}
    return gzip.compress("".join(json.dumps(line) + "\n" for line in (header, *lines)).encode())


async def restore(gateway, content):
    headers = {"Authorization": "Bearer sesame"}
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.post(f"{gateway.admin_url}/api/restore", data=content) as response,
    ):
        return json.loads((await response.text()).splitlines()[-1])


async def backup(gateway):
    return (await gateway.admin("/api/backup", token="sesame")).body


async def test_a_backup_moves_usage_and_changes_to_another_store(start_gateway, store, tmp_path):
    old, new, file = await start_gateway(PLANS), await start_gateway(store + PLANS), tmp_path / "b"
    await old.statuses(3, key="a"), await old.statuses(1), await new.statuses(1, key="a")
    await ask(old, "ban", "bigco")
    saved = await ask(old, "backup", file)
    assert "2 quota periods and 1 stored change" in saved.stdout
    assert file.stat().st_mode & 0o777 == 0o600
    for _ in range(2):
        await ask(new, "restore", file)
        assert await exported(new) == {"acme": 4, "127.0.0.1": 1}
    assert await new.statuses(2, key="a") == [200, 429]

    async def banned():
        return await new.statuses(1, key="b") == [403]

    await until(banned)


async def test_an_older_backup_brings_back_nothing_that_was_lifted(start_gateway, store, tmp_path):
    gateway, file = await start_gateway(store + PLANS), tmp_path / "backup"
    for who in "acme", "bigco":
        await api(gateway, "POST", "/api/bans", {"who": who})
    await api(gateway, "PUT", "/api/overrides/monthly/acme", {"number": "9/month"})
    await api(gateway, "POST", "/api/grants", {"client": "acme", "limit": "monthly", "units": 1})
    file.write_bytes(await backup(gateway))
    for path in "bans/acme", "overrides/monthly/acme", "overrides/monthly/acme?grants=1":
        await api(gateway, "DELETE", f"/api/{path}")
    assert "4 stored changes, except 3 that" in (await ask(gateway, "restore", file)).stdout
    assert await gateway.statuses(6, key="a") == [200] * 5 + [429]
    assert await gateway.statuses(1, key="b") == [403]


async def test_a_tokens_tier_moves_with_its_usage(start_gateway, store):
    jwt = f'keys.jwt = {{ secret = "{SECRET}", tier_claim = "plan" }}\n'
    toml = jwt + PLANS + 'tiers.pro = "50/month"'
    old, new = await start_gateway(toml), await start_gateway(store + toml)
    for name in "quiet", "upgraded":
        await old.request(key=token(sub=name))
    await new.request(key=token(sub="upgraded", plan="partner"))
    await restore(new, await backup(old))
    for name, expected in {"quiet": ("pro", 50), "upgraded": ("partner", None)}.items():
        usage = (await api(new, "GET", f"/api/usage/{name}")).json
        assert (usage["tier"], usage["limits"]["monthly"]["limit"]) == expected


async def test_usage_is_never_added_twice_by_any_way(start_gateway, store):
    first, second, third = [await start_gateway(each + PLANS) for each in (store, "", "")]
    await first.statuses(3, key="b"), await second.statuses(2, key="b")
    early = await backup(first)
    await first.statuses(1, key="b")
    for target, source, total in [
        (first, early, 4),  # its own
        (second, early, 5),
        (second, first, 6),  # a later one adds what is new
        (third, second, 6),
        (third, early, 6),  # it came with the second's
        (first, second, 6),  # which holds its own
        (second, first, 6),
    ]:
        assert (await restore(target, source if source is early else await backup(source)))[
            "restored"
        ]
        assert await used(target, "bigco") == total


async def test_a_restore_adds_to_what_an_emptied_redis_has_counted_since(start_gateway, redis):
    gateway = await start_gateway(on(redis))
    await gateway.statuses(10, key="b")
    saved = await backup(gateway)
    redis.call("FLUSHALL")
    await gateway.statuses(6, key="b")
    for _ in range(2):
        await restore(gateway, saved)
        assert await exported(gateway) == {"bigco": 16}


async def test_history_is_restored_and_exported_by_its_month(start_gateway, store):
    gateway = await start_gateway(store + PLANS)
    end = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    terms = '["pro",100,false,"UTC",1]'
    entry = ["monthly:client:quota-month", "@gone", int(end.timestamp()) * 10**6, 120, 3, terms]
    await restore(gateway, backup_of({"quotas": [entry]}))
    copy = await start_gateway(PLANS)
    await restore(copy, await backup(gateway))
    month = f"{end - timedelta(days=1):%Y-%m}"
    for each in gateway, copy:
        assert await exported(each) == {}
        csv = (await each.admin(f"/api/usage?period={month}&format=csv", token="sesame")).body
        row = f"monthly,gone,pro,{month}-01T00:00:00Z,{end:%Y-%m}-01T00:00:00Z,123,100,20,0"
        assert [line.rpartition(",")[0] for line in csv.decode().splitlines()[1:]] == [row]


async def test_a_damaged_or_foreign_file_changes_nothing(start_gateway, tmp_path):
    source, target = await start_gateway(PLANS), await start_gateway(PLANS)
    await source.statuses(3, key="a")
    sound = await backup(source)
    page = json.loads(gzip.decompress(sound).splitlines()[2])
    (entry,) = page["quotas"]
    for content, cause in [
        (b"", "empty"),
        (b"limit,subject\n", "not a gateway's backup"),
        (gzip.compress(b"[1]\n"), "not a gateway's backup"),
        (gzip.compress(b'{"gateway_backup": 99}\n'), "newer gateway"),
        ((source.folder / "gateway.db").read_bytes(), "a quota file"),
        (sound[:-9], "its end is missing"),
        (sound[:-6] + bytes([sound[-6] ^ 1]) + sound[-5:], "damaged"),
        (backup_of(page, {"quotas": [[*entry[:3], -1, *entry[4:]]]}), "line 3"),
        (backup_of(page, {"quotas": [[*entry[:5], '["t",1,false,"Mars",1]']]}), "line 3"),
        (backup_of(page, {"accounts": [["@a", [0, [], 0, [[0, 32]], 0]]]}), "line 3"),
        (backup_of(page, {"changes": [{"kind": "ban"}]}), "damaged"),
    ]:
        assert cause in (await restore(target, content))["message"]
    assert await exported(target) == {}
    result = await ask(source, "backup", source.file, succeeds=False)
    assert "is not a backup" in result.stderr and "monthly" in source.file.read_text()
    without = await start_gateway(PLANS.replace("quota", "rate"))
    assert (await restore(without, sound))["error"] == "no_quotas"


async def test_a_quota_file_left_beside_redis_is_named_until_moved(start_gateway, redis):
    gateway = await start_gateway(PLANS)
    await gateway.statuses(3, key="a")
    saved = await backup(gateway)
    gateway.file.write_text(on(redis).removesuffix(PLANS) + gateway.file.read_text())
    for _ in range(2):
        await gateway.stop()
        await gateway.start(*RUN)
        (event,) = gateway.events("quota_file_not_moved")
        assert event["quotas"] == 1 and "gateway restore" in event["fix"]
        await restore(gateway, saved)
    assert await used(gateway, "acme") == 3


async def test_several_workers_on_a_cluster_export_back_up_and_restore(start_gateway, start_redis):
    redis = start_redis(
        config=f"cluster-enabled yes\ncluster-port {free_port()}\ncluster-announce-ip 127.0.0.1"
    )
    redis.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    await until(lambda: b"cluster_state:ok" in redis.call("CLUSTER", "INFO"))
    toml = on(redis).replace("redis://", "redis+cluster://").replace("/0", "")
    gateway, other = await start_gateway(f"server.workers = 2\n{toml}"), await start_gateway(PLANS)
    await gateway.statuses(2, key="a"), await gateway.statuses(1), await other.statuses(1, key="a")
    await restore(gateway, await backup(other))
    await gateway.admin("/api/usage/acme", "DELETE", token="sesame")
    assert await used(gateway, "acme") == 0
    assert await exported(gateway) == {"acme": 3, "127.0.0.1": 1}


async def test_an_answer_that_is_cut_short_is_an_error(start_gateway, redis, tmp_path):
    gateway, file = await start_gateway(on(redis)), tmp_path / "backup"
    await gateway.statuses(2, key="a")
    await ask(gateway, "backup", file)
    whole = file.read_bytes()
    redis.call("ACL", "SETUSER", "default", "-scan")  # which the last pages need
    for arguments in ("backup", file), ("usage", "--all", "--csv"):
        assert "cut short" in (await ask(gateway, *arguments, succeeds=False)).stderr
    assert file.read_bytes() == whole and not list(tmp_path.glob(".backup*"))


@pytest.mark.outage
async def test_in_an_outage_commands_say_what_to_do(start_gateway, redis, tmp_path):
    gateway = await start_gateway(on(redis))
    redis.stop()
    for arguments in ("backup", str(tmp_path / "new.gz")), ("audit",), ("ban", "acme"):
        failed = await ask(gateway, *arguments, succeeds=False)
        assert (
            failed.stderr.startswith("Error: the store ")
            and "again when the store is back" in failed.stderr
        )

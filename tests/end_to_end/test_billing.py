"""The export, and an operator's view of one client."""

import asyncio
import csv
import json
import os
import pty
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import jwt
import pytest

from tests.support.billing import PLANS, ask, exported, used
from tests.support.gateway import ADMIN, COMMAND
from tests.support.origin import always, response_bytes
from tests.support.receiver import Receiver
from tests.support.waiting import until

SECRET = "s" * 32
TOKENS = f'keys.jwt = {{ secret = "{SECRET}", tier_claim = "plan" }}\n'


def bearer(name, plan="pro", **claims):
    token = jwt.encode({"sub": name, "plan": plan, "exp": time.time() + 86_400, **claims}, SECRET)
    return {"Authorization": f"Bearer {token}"}


async def test_the_export_has_all_that_was_consumed(start_gateway, store):
    gateway = await start_gateway(store + PLANS + 'overage = "40%"')
    assert await gateway.statuses(8, key="a") == [200] * 7 + [429]
    assert (await used(gateway, "acme")) == 7
    await ask(gateway, "reset", "acme")
    await gateway.statuses(2, key="a")
    assert await gateway.statuses(9, key="b") == [200] * 9
    await gateway.statuses(1)

    start = datetime.now(UTC).replace(day=1)
    dates = [f"{day:%Y-%m}-01T00:00:00Z" for day in (start, start + timedelta(days=32))]
    lines = (await ask(gateway, "usage", "--all", "--csv")).stdout.splitlines()
    assert (
        lines[0] == "limit,subject,tier,period_start,period_end,used,allowance,overage,late,final"
    )
    assert sorted(csv.reader(lines[1:])) == [
        ["monthly", "127.0.0.1", "anonymous", *dates, "1", "5", "0", "0", "false"],
        ["monthly", "acme", "default", *dates, "9", "5", "0", "0", "false"],
        ["monthly", "bigco", "partner", *dates, "9", "unlimited", "0", "0", "false"],
    ]
    rows = json.loads((await ask(gateway, "usage", "--all", "--json")).stdout)["usage"]
    assert {row["subject"]: row["allowance"] for row in rows}["bigco"] is None
    table = (await ask(gateway, "usage", "--all")).stdout.splitlines()
    assert sorted(map(str.split, table)) == sorted(csv.reader(lines))
    assert len(await exported(gateway, f"{start:%Y-%m}")) == 3
    assert await exported(gateway, f"{start - timedelta(days=1):%Y-%m}") == {}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["usage"], "either WHO or --all"),
        (["usage", "acme", "--csv"], "go with --all"),
        (["usage", "--all", "--period", "2026-13"], "year and month"),
        (["usage", "--all", "--ended-since", "1/3/2027"], "year first"),
        (["usage", "--all", "--ended-since", "None"], "year first"),
        (["client", "acme", "--tier", "partnr"], 'did you mean "partner"'),
        (["client", "acme", "--billing-day", "32"], "billing_day"),
        (["client", "acme", "--billing-day", "3", "--for", "1h"], "only a tier"),
        (["adjust", "acme", "monthly", "-1", "--reason", "x"], "only 0 in the open period; for"),
        (["reset", "acme", "--limit", "nope"], "no such limit; there are: monthly"),
    ],
)
async def test_a_mistake_is_named(start_gateway, arguments, complaint):
    result = await ask(await start_gateway(PLANS), *arguments, succeeds=False)
    assert complaint in result.stderr and not result.stdout


async def test_a_name_stays_text_in_a_spreadsheet(start_gateway):
    gateway = await start_gateway(TOKENS + PLANS)
    for name in "=cmd|x", "+1", "@SUM(A1)", " -2", 'a,"b"', "line\nbreak":
        await gateway.request(headers=bearer(name))
    rows = csv.DictReader((await ask(gateway, "usage", "--all", "--csv")).stdout.splitlines())
    assert {row["subject"] for row in rows} == {
        *("'=cmd|x", "'+1", "'@SUM(A1)", "' -2", 'a,"b"', "line%0Abreak")
    }


async def test_a_limit_in_dollars_is_shown_in_dollars(start_gateway, store, origin):
    origin.answer = always(response_bytes(headers={"X-Cost": "0.00004"}))
    gateway = await start_gateway(f"""{store}{ADMIN}
        clients.acme.keys = "a"
        limits.monthly = {{ per = "client", quota = "$2.50/month", cost_from = "header:X-Cost" }}
    """)
    await gateway.request(key="a")
    assert await used(gateway, "acme") == 0.00004
    assert "$0.00004   $2.49996" in (await ask(gateway, "usage", "acme")).stdout
    assert (await ask(gateway, "usage", "--all", "--csv")).stdout.endswith(
        ",0.00004,2.50,0,0,false\n"
    )


async def test_a_terminal_shows_progress_and_the_rows_stay_clean(start_gateway):
    gateway = await start_gateway(PLANS)
    await gateway.request(key="a")
    screen, terminal = pty.openpty()
    result = await asyncio.to_thread(
        subprocess.run,
        [COMMAND, "usage", "--all", "--csv", "--admin", gateway.admin_url, "--token", "sesame"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert b"Exporting" in shown and result.stdout.count(b"\n") == 2 and result.returncode == 0


@pytest.mark.parametrize("kind", ["quota", "rate"])
async def test_every_gateway_knows_a_tokens_tier(start_gateway, redis, kind):
    toml = f"""{ADMIN}{TOKENS}
        store = {{ url = "{redis.url}", timeout = "5s" }}
        limits.plan = {{ per = "client", {kind} = "5/day", tiers.pro = "50/day" }}
    """
    gateways = await start_gateway(toml), await start_gateway(toml)
    await gateways[0].statuses(7, headers=bearer("ann"))
    for gateway in gateways:
        answer = (await gateway.admin("/api/usage/ann", token="sesame")).json
        plan = answer["limits"]["plan"]
        assert (answer["tier"], plan["limit"], plan["used"]) == ("pro", 50, 7)


async def test_a_clients_keys_and_compound_subjects_are_covered(start_gateway, store):
    gateway = await start_gateway(f"""{store}{ADMIN}
        clients.acme.keys = ["a1", "a2"]
        clients.acme2.keys = "b"
        limits.edge = {{ per = "ip", rate = "99/day" }}
        limits.each_key = {{ per = "key", quota = "3/day" }}
        limits.each_repo = {{ per = ["client", "query:repo"], rate = "9/day", algorithm = "sliding_log" }}
    """)  # noqa: E501
    for key, repo, count in ("a1", "x", 3), ("a2", "y", 1), ("b", "x", 3):
        await gateway.statuses(count, f"/?repo={repo}", key=key)

    async def counts(who="acme"):
        answer = (await gateway.admin(f"/api/usage/{who}", token="sesame")).json
        assert answer["not_covered"] == ["edge"]
        return {n: [s["used"] for s in each["subjects"]] for n, each in answer["limits"].items()}

    assert await counts() == {"each_key": [3, 1], "each_repo": [3, 1]}
    shown = (await ask(gateway, "reset", "acme", "--limit", "each_key")).stdout
    assert "acme|y" in shown and shown.endswith("something else: edge\n")
    assert await counts() == {"each_key": [], "each_repo": [3, 1]}
    assert await gateway.statuses(1, key="a1") + await gateway.statuses(1, key="b") == [200, 429]
    refused = await ask(gateway, "reset", "acme", "--limit", "edge", succeeds=False)
    assert "edge counts by ip" in refused.stderr
    await ask(gateway, "reset", "acme")
    assert await counts() == {"each_key": [], "each_repo": []}
    assert await counts("acme2") == {"each_key": [3], "each_repo": [3]}


async def test_a_redis_that_may_evict_anything_is_reported(start_gateway, start_redis):
    redis = start_redis("--maxmemory-policy", "allkeys-lru")
    gateway = await start_gateway(f'store = {{ url = "{redis.url}", timeout = "5s" }}\n{PLANS}')
    (event,) = await until(lambda: gateway.events("store_evicts"))
    assert event["level"] == "error" and "allkeys-lru" in event["cause"]


async def test_the_record_needs_no_more_than_the_documented_acl(start_gateway, redis, tmp_path):
    rights = "~gateway:* +@scripting +@read +@write +time"
    redis.call("ACL", "SETUSER", "app", "on", ">pw", *rights.split())
    url = redis.url.replace("//", "//app:pw@")
    gateway = await start_gateway(f'store = {{ url = "{url}", timeout = "5s" }}\n{PLANS}')
    await gateway.statuses(2, key="a")
    for action in "backup", "restore":
        await ask(gateway, action, tmp_path / "backup")
    assert await exported(gateway) == {"acme": 2}
    assert len(gateway.events("store_eviction_unchecked")) == 1


async def test_a_reset_says_that_a_ban_remains(start_gateway):
    gateway = await start_gateway(PLANS)
    await ask(gateway, "ban", "acme")
    assert "It is banned" in (await ask(gateway, "reset", "acme")).stdout
    for who in "bigco", "global", "192.0.2.1", "10.0.0.0%2F99":
        assert (await gateway.admin(f"/api/usage/{who}", token="sesame")).json["banned"] is False


async def test_a_stored_plan_wins_and_an_adjustment_corrects_the_bill(start_gateway, store, origin):
    gateway = await start_gateway(store + TOKENS + PLANS + 'tiers.pro = "8/month"')

    async def plan(*options):
        return json.loads((await ask(gateway, "client", "acme", "--json", *options)).stdout)["plan"]

    assert await gateway.statuses(6, key="a") == [200] * 5 + [429]
    stored = await plan("--tier", "pro", "--billing-day", "15", "--for", "48h")
    assert (stored["tier_from"], stored["billing_day"]) == ("stored", 15) and stored["tier_until"]
    assert await gateway.statuses(1, headers=bearer("acme", "free")) == [200]
    assert await gateway.statuses(3, key="a") == [200, 200, 429]
    assert origin.requests[-1].headers["X-Gateway-Tier"] == "pro"
    said = (await ask(gateway, "adjust", "acme", "monthly", "-2", "--reason", "retries")).stdout
    assert "has now used 6" in said and await gateway.statuses(1, key="a") == [200]

    month = f"{datetime.now(UTC):%Y-%m}"
    shown = (await ask(gateway, "usage", "acme", "--period", month, "--csv")).stdout
    (row,) = csv.DictReader(shown.splitlines())
    assert (row["tier"], row["used"], row["period_end"][8:10]) == ("pro", "7", "01")
    cleared = await plan("--clear")
    assert (cleared["tier"], cleared["tier_from"]) == ("free", "token or lookup")


async def test_an_older_token_sends_no_events(start_gateway, start_origin, store):
    receiver = await Receiver().start(start_origin)
    gateway = await start_gateway(f"""{store}{ADMIN}{TOKENS}{receiver.toml}
        [limits.monthly]
        per = "client"
        quota = "2/month"
        tiers.pro = "10/month"
        notify_at = ["80%", "100%"]
        shadow = true
    """)
    await gateway.statuses(3, headers=bearer("acme", "pro", iat=2000))
    await gateway.statuses(1, headers=bearer("acme", "free", iat=1000))
    assert (await gateway.admin("/api/usage/acme", token="sesame")).json["tier"] == "pro"
    await gateway.statuses(2, headers=bearer("other", "gold"))
    events = await receiver.has(2)
    assert {(event["subject"], event["shadow"]) for event in events} == {("other", True)}
    lines = (await ask(gateway, "usage", "--all", "--csv")).stdout.splitlines()
    assert sorted(row[:3] for row in csv.reader(lines[1:])) == [
        ["monthly (shadow)", "acme", "pro"],
        ["monthly (shadow)", "other", "gold"],
    ]


async def test_a_period_that_ended_during_a_stop_is_closed_and_sent(start_gateway, start_origin):
    receiver = await Receiver().start(start_origin)
    gateway = await start_gateway(receiver.toml + PLANS + 'overage = "40%"')
    await gateway.statuses(7, key="a")

    def run_sql(statement, *values):
        with closing(sqlite3.connect(gateway.folder / "gateway.db")) as file, file:
            return file.execute(statement, values).fetchall()

    await until(lambda: run_sql("SELECT 1 FROM marks WHERE name = 'since'"))
    await gateway.stop()
    end = (datetime.now(UTC) - timedelta(days=2)).date().replace(day=1)
    run_sql("UPDATE usage SET ends_us = strftime('%s', ?) * 1000000, updated_us = 1", str(end))
    run_sql("UPDATE marks SET time_us = 1 WHERE name LIKE '%since'")
    await gateway.start("run", "--listen", "127.0.0.1:0")
    (event,) = await receiver.has(1)

    async def final_rows(since):
        shown = await ask(gateway, "usage", "--all", "--json", "--ended-since", str(since))
        return json.loads(shown.stdout)["usage"]

    (row,) = await final_rows(end)
    assert event == row | {"id": event["id"], "type": "period_closed"}
    assert (row["used"], row["overage"], row["final"]) == (7, 2, True)
    assert await final_rows(end + timedelta(days=1)) == []


async def test_a_day_that_the_lookup_never_gave_is_not_put_down_to_it(start_gateway, origin):
    gateway = await start_gateway(f'keys.lookup = "{origin.url}/keys"\n{PLANS}')
    await ask(gateway, "client", "bigco", "--billing-day", "20")
    assert await gateway.statuses(1, key="a") + await gateway.statuses(1, key="b") == [200, 200]
    await ask(gateway, "client", "bigco", "--clear")
    for name, expected in ("acme", (1, "default")), ("bigco", (20, "account")):
        plan = (await gateway.admin(f"/api/clients/{name}", token="sesame")).json["plan"]
        assert (plan["billing_day"], plan["billing_day_from"]) == expected


async def test_a_table_of_rows_is_aligned_and_an_empty_one_says_why(start_gateway, store):
    gateway = await start_gateway(store + TOKENS + PLANS)
    assert "No rows" in (await ask(gateway, "usage", "--all")).stderr
    for size in range(8, 20):
        assert await gateway.statuses(1, headers=bearer("c" * size, "free")) == [200]
    shown = await ask(gateway, "usage", "--all")
    assert len(set(map(len, shown.stdout.splitlines()))) == 1 and not shown.stderr

"""The audit trail, and changes that take effect once however often they are sent."""

import asyncio
import json
import signal
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from gateway.admin.trail import Trail
from gateway.control import audit
from policies.audit.model import PAGE, new_id
from policies.clock import wall_clock
from policies.model import StoreUnavailable
from tests.support.gateway import command
from tests.support.operators import FILE, GRANT, KEY, call, granted, losing_relay, trail
from tests.support.waiting import until

# As 0.2.0 documents it.
RELEASED_ACL = (
    "on >secret ~gateway:* +@string +@hash +@set +@sortedset +@stream +@keyspace -@dangerous"
    " +eval +evalsha +time +select +info"
)
NO_QUOTA = FILE.replace('quota = "100/month"', 'rate = "100/min"')
STORED_GRANT = b"grant monthly @acme"  # in the call to Redis that stores it


async def run(gateway, *arguments, token="sesame"):
    options = "--admin", gateway.admin_url, "--token", token
    return await asyncio.to_thread(command, *arguments, *options)


def on_port(port, timeout="5s"):
    return f'store = {{ url = "redis://127.0.0.1:{port}", timeout = "{timeout}" }}\n'


def summary(entries):
    return [(each["action"], each["who"], each["confirmed"]) for each in entries]


async def test_every_change_is_recorded_and_no_refusal_or_key(start_gateway, store):
    gateway = await start_gateway(store + FILE)
    unlisted, hashed = "unlisted-key-9876543210", audit.hashed(KEY)
    for method, path, body, status in [
        ("POST", "/api/bans", {"who": "203.0.113.0/24", "for": "1h", "reason": "scraper"}, 200),
        ("POST", "/api/bans", {"key": unlisted, "reason": f"{unlisted} and {KEY}."}, 200),
        ("POST", "/api/bans", {"who": KEY}, 400),
        ("DELETE", "/api/bans/nobody", None, 404),
        ("DELETE", "/api/bans/203.0.113.0%2F24?reason=mistake", None, 200),
        ("PUT", "/api/overrides/monthly/newco", {"number": "500/month"}, 200),
        ("DELETE", "/api/overrides/monthly/newco", None, 200),
        ("POST", "/api/grants", GRANT, 200),
        ("DELETE", "/api/overrides/monthly/acme?grants=1", None, 200),
        ("DELETE", f"/api/usage/{KEY}", None, 200),
        ("POST", "/api/reload", None, 403),
    ]:
        assert (await call(gateway, method, path, body, "helping")).status == status, path
    assert (await run(gateway, "reset", "acme", "--reason", "ticket 7")).returncode == 0
    assert (await run(gateway, "reload", "--reason", "new\x1b[2J plan")).returncode == 0
    await gateway.stop()
    await gateway.start("run", "--listen", "127.0.0.1:0")

    entries = json.loads((await run(gateway, "audit", "--since", "7d", "--json")).stdout)["audit"]
    assert [(e["token"], e["action"], e["who"], e["reason"]) for e in entries] == [
        ("helpdesk", "ban", "203.0.113.0/24", "scraper"),
        ("helpdesk", "ban", audit.hashed(unlisted), f"{audit.hashed(unlisted)} and {hashed}."),
        ("helpdesk", "unban", "203.0.113.0/24", "mistake"),
        ("helpdesk", "override", "newco", ""),
        ("helpdesk", "clear_override", "newco", ""),
        ("helpdesk", "grant", "acme", "outage"),
        ("helpdesk", "clear_grant", "acme", ""),
        ("helpdesk", "reset", hashed, ""),
        ("admin", "reset", "acme", "ticket 7"),
        ("admin", "reload", "", "new\x1b[2J plan"),
    ]
    assert {(each["address"], each["confirmed"]) for each in entries} == {("127.0.0.1", True)}
    table = (await run(gateway, "audit")).stdout
    assert "grant acme limit=monthly units=5" in table and "\x1b" not in table
    assert KEY not in json.dumps(entries) and unlisted not in json.dumps(entries)
    assert await trail(gateway, "?since=2999-01-01") == []
    assert (await call(gateway, "GET", "/api/audit?since=7")).status == 400


async def test_each_grant_is_listed_with_its_reason(start_gateway, store):
    gateway = await start_gateway(store + FILE)
    await call(gateway, "POST", "/api/grants", GRANT)
    await call(gateway, "POST", "/api/grants", GRANT | {"units": 7, "reason": "goodwill"})
    (grant,) = (await call(gateway, "GET", "/api/overrides")).body["grants"]
    assert (grant["units"], grant["reason"]) == (12, "outage; goodwill")
    rows = [row.split() for row in (await run(gateway, "overrides")).stdout.splitlines()[2:]]
    assert [(row[2], row[-1]) for row in rows] == [("+5", "outage"), ("+7", "goodwill")]


async def test_a_backup_carries_the_trail_and_each_grant(start_gateway, redis, tmp_path):
    old, new = await start_gateway(FILE), await start_gateway(on_port(redis.port) + FILE)
    for reason in "outage", "goodwill":
        await call(old, "POST", "/api/grants", GRANT | {"reason": reason})
    assert (await run(old, "backup", tmp_path / "backup.gz")).returncode == 0
    for reason in "moving", "again":
        restored = await run(new, "restore", tmp_path / "backup.gz", "--reason", reason)
        assert restored.returncode == 0
    entries = await trail(new)
    assert entries[:2] == await trail(old)
    assert [(each["reason"], each["confirmed"]) for each in entries[2:]] == [
        ("moving", True),
        ("again", True),
    ]
    grants = [(await call(each, "GET", "/api/overrides")).body for each in (old, new)]
    assert grants[0] == grants[1]
    backup = (tmp_path / "backup.gz").read_bytes()
    first, again = [await call(new, "POST", "/api/restore", key="k", data=backup) for _ in "12"]
    assert first.body.endswith(again.body) and json.loads(again.body)["restored"]
    assert len(await trail(new)) == 5


async def test_a_reset_that_may_have_been_made_is_not_repeated(start_gateway, redis):
    gateway = await start_gateway(on_port(redis.port) + FILE)
    await call(gateway, "DELETE", "/api/usage/acme", key="k")
    (claim,), (entry,) = redis.call("KEYS", "*audit*call:*"), await trail(gateway)
    redis.call("SET", claim, json.dumps([entry["id"], "unconfirmed"]))
    retry = await call(gateway, "DELETE", "/api/usage/acme", key="k")
    assert (retry.status, retry.body["error"]) == (409, "outcome_unknown")


async def test_the_dashboard_grants_once_when_its_answer_is_lost(start_gateway, page):
    gateway = await start_gateway(FILE)
    port = urlsplit(gateway.admin_url).port
    async with losing_relay(port, b"POST /api/grants", times=100) as relay:
        await page.open(SimpleNamespace(admin_url=f"http://127.0.0.1:{relay.port}"))
        await page.shows("#signed-in", "role admin")
        await page.type("#search", "acme\n")
        await page.act("#usage", "Grant", units="5")
        await page.shows("dialog", "No answer came")
        relay.times = 0
        await page.press("dialog", "Grant")
        await page.shows("#outcome", "Granted acme")
    assert await granted(gateway) == 5


async def test_a_key_takes_effect_once_for_its_token_and_body(start_gateway, store):
    one = await start_gateway(store + FILE)
    other = await start_gateway(store + FILE) if store else one
    tries = [call(each, "POST", "/api/grants", GRANT, key="k") for each in [one, other] * 4]
    answers = await asyncio.gather(*tries)
    assert [(each.status, each.body) for each in answers] == [(200, answers[0].body)] * 8
    assert sum("Idempotent-Replayed" in each.headers for each in answers) == 7
    assert summary(await trail(one)) == summary(await trail(other)) == [("grant", "acme", True)]
    await call(one, "POST", "/api/grants", GRANT, key="k", token="helping")
    await call(one, "POST", "/api/grants", GRANT | {"units": 100}, key="k")
    await call(one, "POST", "/api/grants", GRANT, key="another")
    assert await granted(one) == 115
    assert (await call(one, "POST", "/api/grants", GRANT, key="k" * 256)).status == 400
    # A refusal is not remembered, and a success is.
    assert (await call(one, "DELETE", "/api/bans/acme", key="k")).status == 404
    await call(one, "POST", "/api/bans", {"who": "acme"})
    for each in one, other:
        assert (await call(each, "DELETE", "/api/bans/acme", key="k")).status == 200


async def test_a_command_retries_an_answer_that_was_lost(start_gateway, store):
    gateway = await start_gateway(store + FILE)
    port = urlsplit(gateway.admin_url).port
    for times, status in (1, 0), (100, 1):
        async with losing_relay(port, b"POST /api/grants", times) as relay:
            through = SimpleNamespace(admin_url=f"http://127.0.0.1:{relay.port}")
            result = await run(through, "grant", "acme", "monthly", "5")
        assert relay.lost and result.returncode == status
    assert "may have been made" in result.stderr
    assert await granted(gateway) == 10
    assert len(await trail(gateway)) == 2


@pytest.mark.outage
async def test_a_grant_is_made_once_when_the_answer_from_redis_is_lost(start_gateway, redis):
    async with losing_relay(redis.port, STORED_GRANT) as relay:
        gateway = await start_gateway(on_port(relay.port) + FILE)
        assert (await run(gateway, "grant", "acme", "monthly", "5")).returncode == 0
        await until(lambda: gateway.events("change_failed"))
        assert await granted(gateway) == 5
        assert summary(await trail(gateway)) == [("grant", "acme", True)]


async def test_a_gateway_killed_in_a_change_leaves_its_entry(start_gateway, redis):
    other = await start_gateway(on_port(redis.port) + FILE)
    async with losing_relay(redis.port, STORED_GRANT, hold=True) as relay:
        gateway = await start_gateway(on_port(relay.port) + FILE)
        first = asyncio.create_task(call(gateway, "POST", "/api/grants", GRANT, key="k"))
        await until(lambda: relay.lost)
        await gateway.stop(signal.SIGKILL)
        await asyncio.gather(first, return_exceptions=True)
    (entry,) = await trail(other)
    assert summary([entry]) == [("grant", "acme", False)] and entry["details"]["units"] == "5"
    assert (await call(other, "POST", "/api/grants", GRANT, key="k")).status == 200
    assert await granted(other) == 5
    assert await trail(other) == [entry | {"confirmed": True}]


@pytest.mark.outage
async def test_in_an_outage_a_reload_is_recorded_later_and_a_ban_is_refused(start_gateway, redis):
    gateway = await start_gateway(on_port(redis.port) + FILE)
    redis.stop()
    refused = await call(gateway, "POST", "/api/bans", {"who": "acme"}, key="k")
    assert (refused.status, refused.body["changed"]) == (503, False)
    assert (await call(gateway, "POST", "/api/reload")).status == 200
    (logged,) = await until(lambda: gateway.events("audit_entry"))
    assert logged["entry"]["action"] == "reload"
    redis.start()
    await until(lambda: redis.call("KEYS", "*audit*entries"))
    assert summary(await trail(gateway)) == [("reload", "", True)]


async def test_without_a_disk_resets_work_and_are_kept_in_memory(start_gateway):
    gateway = await start_gateway(f'store.file = "missing/gateway.db"\n{NO_QUOTA}')
    for key in "k", "k", "another":
        assert (await call(gateway, "DELETE", "/api/usage/acme", key=key)).status == 200
    assert summary(await trail(gateway)) == [("reset", "acme", True)] * 2
    await gateway.stop()
    assert len(gateway.events("audit_unavailable")) == 1
    assert len(gateway.events("reset")) == len(gateway.events("audit_entry")) == 2


async def test_the_released_acl_is_enough_and_every_key_expires(start_gateway, redis):
    redis.call("ACL", "SETUSER", "gateway", *RELEASED_ACL.split())
    gateway = await start_gateway(on_port(redis.port).replace("//", "//gateway:secret@") + NO_QUOTA)
    for arguments in ("ban", "acme"), ("unban", "acme"), ("reset", "acme"), ("reload",):
        assert (await run(gateway, *arguments)).returncode == 0
    assert [each["confirmed"] for each in await trail(gateway)] == [True] * 4
    assert not gateway.events("audit_unavailable")
    assert -1 not in [redis.call("PTTL", key) for key in redis.call("KEYS", "*")]


@pytest.mark.parametrize(
    "who, reason, masked",
    [
        ("acme", "Acme left", ("(forgotten)", "Acme left")),
        ("acme/0123|192.0.2.1", "", ("(forgotten)/0123|192.0.2.1", "")),
        (audit.hashed("acme"), "", ("(forgotten)", "")),
        ("192.0.2.1", "asked by acme.", ("192.0.2.1", "asked by (forgotten).")),
        ("acme labs", "acme-eu, acme.com, macme", ("acme labs", "acme-eu, acme.com, macme")),
    ],
)
def test_a_forgotten_name_is_masked_and_others_are_not(who, reason, masked):
    record = audit.Record("acme", "127.0.0.1", "ban", who, {"for": "1h"}, reason, True)
    after = audit.Record.decode(audit.without_name(record.encode(), "acme"))
    assert after == record._replace(who=masked[0], reason=masked[1])


async def test_forgetting_reaches_every_page_and_the_entries_in_memory(tmp_path):
    store = SimpleNamespace(file=tmp_path / "gateway.db")
    limiter = SimpleNamespace(store=None, settings=SimpleNamespace(store=store))
    entries = Trail(SimpleNamespace(ask_one=lambda _, action, *rest: action(limiter, *rest)))
    names, now = ["acme", "bigco"] * PAGE, wall_clock()
    written = [
        (new_id(now + number), audit.Record("admin", "unix", "ban", who, {}, "", True).encode())
        for number, who in enumerate(names)
    ]
    await entries.restore(written[1:])
    entries.write_later(written[0], None, StoreUnavailable("the disk is full"))
    await entries.forget("acme")
    await entries.restore(written)
    shown = [audit.show(*entry)["who"] async for page in entries.pages() for entry in page]
    assert shown == [audit.FORGOTTEN, "bigco"] * PAGE
    await entries.catch_up()
    assert not [entry async for page in entries.pages() for entry in page if "acme" in entry[1]]

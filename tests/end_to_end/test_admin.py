"""The admin listener, the commands that talk to it, and the logs."""

import asyncio
import json

import pytest

from gateway.admin.api import SERVER_NAME
from tests.support.gateway import ADMIN, command
from tests.support.origin import always, response_bytes
from tests.support.waiting import free_port, until

LIMITS = """
    server.trusted_proxies = "private"
    clients."a/b [c]" = { keys = "k", tier = "pro" }
    limits.edge = { per = "ip", rate = "99/day" }
    limits.plan = { per = "client", rate = "1/day", tiers.pro = "2/day" }
    limits.trial = { per = "client", rate = "1/day", shadow = true }
"""


async def test_who_may_read_and_change(start_gateway):
    guarded, open_ = await start_gateway(ADMIN), await start_gateway('admin.listen = "127.0.0.1:0"')
    for path in "/", "/healthz", "/readyz", "/metrics":
        assert (await guarded.admin(path)).status == 200
    calls = [
        ("/api/top", "GET"),
        ("/%61pi/usage/a", "GET"),
        ("/api/usage/a", "DELETE"),
        ("/api/reload", "POST"),
    ]
    for token, status in (None, 401), ("wrong\xe9", 401), ("sesame", 200):
        assert {(await guarded.admin(*call, token=token)).status for call in calls} == {status}
    assert [(await open_.admin(*call)).status for call in calls] == [200, 200, 403, 403]
    assert (await open_.admin("/api/top", headers={"Host": "rebound.test"})).status == 403


async def test_metrics_count_decisions_and_name_no_client(start_gateway, store):
    gateway = await start_gateway(store + ADMIN + LIMITS)
    assert await gateway.statuses(5, key="k") == [200, 200, 429, 429, 429]
    expected = {("plan", "allowed"): 2, ("plan", "refused"): 3, ("edge", "allowed"): 2}
    expected |= {("trial", "allowed"): 1, ("trial", "shadow_refused"): 1}
    for (limit, outcome), count in expected.items():
        labels = {"limit": limit, "outcome": outcome, "tier": "pro"}
        assert await gateway.metric("gateway_decisions_total", **labels) == count
    assert not await gateway.samples("gateway_decisions_total", limit="edge", outcome="refused")
    assert await gateway.metric("gateway_upstream_responses_total", status="200") == 2
    assert await gateway.metric("gateway_upstream_latency_seconds_count", upstream="api") == 2
    assert any(await gateway.samples("gateway_store_latency_seconds_count")) == bool(store)
    assert b"a/b" not in (await gateway.admin("/metrics")).body


async def test_a_shadow_limit_is_logged_and_never_seen(start_gateway):
    gateway = await start_gateway(LIMITS)
    responses = [await gateway.request(key="k") for _ in range(2)]
    assert all(r.status == 200 and b"trial" not in r.head for r in responses)
    (logged,) = await until(lambda: gateway.events("shadow_refused"))
    assert (logged["limit"], logged["subject"], logged["count"]) == ("trial", "a/b [c]", 1)


async def test_the_commands_find_the_listener_in_the_file(start_gateway, store):
    admin = f'admin = {{ listen = {free_port()}, token = "${{TOKEN}}" }}\nkeys.from = "${{PLACE}}"'
    secrets = {"TOKEN": "sesame", "PLACE": "header:X-API-Key"}
    gateway = await start_gateway(store + admin + LIMITS, env=secrets)

    async def ask(*arguments, token="sesame"):
        return await asyncio.to_thread(
            command, *arguments, cwd=gateway.folder, env={"TOKEN": token}
        )

    await gateway.statuses(3, key="k", ip="2001:db8::1")
    assert ["plan", "a/b", "[c]", "1", "a/b", "[c]", "3"] in map(
        str.split, (await ask("top")).stdout.splitlines()
    )
    usage = json.loads((await ask("usage", "a/b [c]", "--json")).stdout)
    assert (usage["tier"], list(usage["limits"])) == ("pro", ["plan", "trial"])
    assert (usage["limits"]["plan"]["used"], usage["limits"]["plan"]["remaining"]) == (2, 0)
    assert "97" in (await ask("usage", "2001:db8::5")).stdout
    assert "token is wrong" in (await ask("reset", "a/b [c]", token="other")).stderr
    assert await gateway.statuses(1, key="k") == [429]
    assert (await ask("reset", "a/b [c]")).returncode == 0
    assert await gateway.statuses(3, key="k") == [200, 200, 429]

    nobody = await ask("reset", "MARKER", "--json")
    assert nobody.returncode == 1 and "MARKER" not in nobody.stdout + nobody.stderr + gateway.log
    assert "not a gateway's admin" in (await ask("reload", "--admin", gateway.port)).stderr
    assert (await ask("reload", "--token", "sesame", token="next")).stdout == "Reloaded.\n"
    gateway.file.write_text(gateway.file.read_text().replace("99/day", "lots"))
    refused = await ask("reload")
    assert refused.returncode == 2 and 'limits.edge.rate = "lots"' in refused.stderr
    await gateway.stop()
    assert "is it running?" in (await ask("top")).stderr


async def test_a_command_that_an_older_gateway_lacks_is_not_taken_for_silence(origin):
    origin.answer = always(response_bytes(b"gone", "404 Not Found", {"Server": SERVER_NAME}))
    result = await asyncio.to_thread(command, "bans", "--admin", origin.url)
    assert result.returncode == 1 and "answered 404 Not Found" in result.stderr


async def test_a_flood_is_a_few_lines_that_add_up(start_gateway):
    gateway = await start_gateway(LIMITS)
    with await gateway.connect() as wire:
        for _ in range(501):
            await wire.request(ip="192.0.2.1")
    await gateway.stop()
    lines = gateway.events("refused")
    assert len(lines) <= 4 and sum(line["count"] for line in lines) == 500
    assert {(line["limit"], line["subject"]) for line in lines} == {("plan", "192.0.2.1")}
    assert not gateway.events("request")


async def test_the_access_log_replays_to_the_same_verdicts(start_gateway):
    gateway = await start_gateway(LIMITS + "log.access = true")
    await gateway.statuses(3, '/a"b\\?secret', key="k")
    await gateway.statuses(3, ip="192.0.2.1")
    await gateway.stop()
    line = gateway.events("request")[2]
    assert (line["path"], line["client"], line["status"], line["limit"]) == (
        '/a"b\\',
        "a/b [c]",
        429,
        "plan",
    )
    replayed = json.loads(command("simulate", "--json", "gateway.log", cwd=gateway.folder).stdout)
    assert (replayed["requests"], replayed["skipped"], replayed["refused"]) == (6, 0, 3)
    assert replayed["limits"]["plan"]["top"] == [
        {"subject": "192.0.2.1", "refused": 2},
        {"subject": "a/b [c]", "refused": 1},
    ]


async def test_a_test_cannot_read_a_missing_metric_as_zero(start_gateway):
    gateway = await start_gateway(ADMIN)
    for name, labels, complaint in [
        ("gateway_error_total", {}, "no metric"),
        ("gateway_errors_total", {"eror": "forbidden"}, "has labels"),
        ("gateway_errors_total", {"error": "forbidden"}, "no sample"),
    ]:
        with pytest.raises(AssertionError, match=complaint):
            await gateway.metric(name, **labels)
    assert await gateway.samples("gateway_errors_total", error="forbidden") == []


@pytest.mark.parametrize("per", ['"header:X-Device"', '["header:X-Device", "ip"]'])
async def test_a_reset_finds_a_value_that_looks_like_another_kind(start_gateway, store, per):
    gateway = await start_gateway(f'{store}{ADMIN}limits.a = {{ per = {per}, rate = "1/day" }}')
    # With no value a request counts by its address, which must stay resettable too.
    for value in "10.1.2.3", "2001:db8::1", "global", "":
        headers = {"X-Device": value}
        assert await gateway.statuses(2, headers=headers) == [200, 429]
        target = f"/api/usage/{value or '127.0.0.1'}" + "%7C127.0.0.1" * ("ip" in per)
        assert (await gateway.admin(target, token="sesame")).json["limits"]["a"]["used"] == 1
        await gateway.admin(target, "DELETE", token="sesame")
        assert await gateway.statuses(1, headers=headers) == [200]


async def test_a_secret_header_is_reset_by_its_hash_and_never_logged(start_gateway):
    gateway = await start_gateway(ADMIN + 'limits.a = { per = "header:X-Token", rate = "1/day" }')
    headers = {"X-Token": "MARKER" * 20}
    assert await gateway.statuses(2, headers=headers) == [200, 429]
    (refusal,) = await until(lambda: gateway.events("refused"))
    for who in headers["X-Token"], refusal["subject"]:
        await gateway.admin(f"/api/usage/{who}", "DELETE", token="sesame")
    assert await gateway.statuses(1, headers=headers) == [200]
    await gateway.stop()
    assert "MARKER" not in gateway.log

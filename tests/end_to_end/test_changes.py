"""Bans, and changes across a fleet, through the real commands."""

import asyncio
import json
import signal
import sqlite3
from contextlib import closing
from hashlib import sha256
from urllib.parse import urlsplit

import jwt
import pytest

from gateway.admin.api import SERVER_NAME
from tests.support.gateway import ADMIN, command
from tests.support.origin import always, response_bytes
from tests.support.visitors import BROWSER
from tests.support.waiting import until
from tests.support.wire import Wire

SECRET = "s" * 32
BEHIND_PROXY = 'server.trusted_proxies = ["127.0.0.1", "192.0.2.9"]\n'
CLIENTS = """
clients.acme = { keys = ["acme-key", "acme-spare"] }
clients.zen = { keys = ["zen-key"], tier = "staff" }
routes = [{ path = "/health", exempt = true }, {}]
"""
SITE = ADMIN + BEHIND_PROXY + CLIENTS
QUOTA = 'limits.monthly = { per = "client", quota = "3/month" }\n'
VISITOR, NEIGHBOUR, STRANGER = "203.0.113.7", "203.0.113.8", "198.51.100.1"


async def run(gateway, *arguments, fails=False, **options):
    """What the command printed."""
    where = "--admin", gateway.admin_url, "--token", "sesame"
    result = await asyncio.to_thread(command, *arguments, *where, **options)
    assert bool(result.returncode) == fails, result.stderr
    return result.stderr if fails else result.stdout + result.stderr


async def api(gateway, method, path, body=None):
    with await Wire.to(urlsplit(gateway.admin_url).port) as wire:
        data = b"" if body is None else json.dumps(body).encode()
        return await wire.request(
            path, method, headers={"Authorization": "Bearer sesame"}, body=data
        )


async def status(gateway, target="/", **options):
    return (await gateway.request(target, **options)).status


async def becomes(expected, gateway, **options):
    async def holds():
        return await status(gateway, **options) == expected

    await until(holds)


async def restart(gateway, how=signal.SIGTERM):
    await gateway.stop(how)
    await gateway.start("run", "--listen", "127.0.0.1:0")


def last_row(table):
    return " ".join(table.splitlines()[-1].split())


def on(redis):
    return f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'


# Manual bans


async def test_a_ban_holds_on_every_route_and_from_the_first_request(start_gateway, store, origin):
    gateway = await start_gateway(store + SITE + QUOTA)
    said = await run(gateway, "ban", "acme", "--reason", "unpaid")
    assert said == "Banned the client acme, with no end.\n"
    refusal = await gateway.request("/health", key="acme-spare")
    assert (refusal.status, refusal.json["error"]) == (403, "banned")
    assert b"unpaid" not in refusal.body and not origin.requests
    assert (await until(lambda: gateway.events("banned")))[0]["reason"] == "unpaid"

    await restart(gateway, signal.SIGKILL)
    assert [await status(gateway, key=key) for key in ("acme-key", "zen-key")] == [403, 200]
    assert last_row(await run(gateway, "bans")) == "acme client (manual) never unpaid"
    assert await run(gateway, "unban", "acme") == "Ended the ban on acme.\n"
    assert await gateway.statuses(4, key="acme-key") == [200, 200, 200, 429]
    await restart(gateway)
    assert gateway.events("unbanned")[0]["who"] == "acme"
    assert (await api(gateway, "GET", "/api/bans")).json == {"total": 0, "bans": []}


async def test_addresses_and_ranges(start_gateway, store):
    gateway = await start_gateway(store + SITE)
    for who, shown, inside, outside in [
        (VISITOR, VISITOR, f"::ffff:{VISITOR}", NEIGHBOUR),
        ("198.51.100.77/26", "198.51.100.64/26", "198.51.100.127", "198.51.100.128"),
        ("2001:db8:1:2::5", "2001:db8:1:2::/64", "2001:db8:1:2::ffff", "2001:db8:1:3::5"),
        ("2001:DB8:9::/48", "2001:db8:9::/48", "2001:db8:9:f::1", "2001:db8:a::1"),
    ]:
        assert (await api(gateway, "POST", "/api/bans", {"who": who})).json["ban"]["who"] == shown
        assert await status(gateway, ip=inside, key="zen-key") == 403
        assert await status(gateway, ip=outside) == 200
    assert "is on 198.51.100.64/26" in await run(gateway, "unban", "198.51.100.70", fails=True)
    await run(gateway, "unban", "198.51.100.64/26")
    assert await status(gateway, ip="198.51.100.127") == 200
    listed = (await api(gateway, "GET", "/api/bans?max=2")).json
    assert (listed["total"], len(listed["bans"])) == (3, 2)
    assert listed["bans"][0]["who"] == "2001:db8:9::/48"


async def test_a_timed_ban_ends_and_does_not_hide_a_wider_one(start_gateway, store):
    gateway = await start_gateway(store + SITE)
    await api(gateway, "POST", "/api/bans", {"who": "203.0.113.0/24"})
    for who in VISITOR, STRANGER:
        await api(gateway, "POST", "/api/bans", {"who": who, "for": "1s"})
    assert await status(gateway, ip=STRANGER) == 403
    await becomes(200, gateway, ip=STRANGER)
    assert await status(gateway, ip=VISITOR) == 403


async def test_a_key_is_banned_wherever_it_is_sent_and_never_stored(start_gateway):
    places = 'keys.from = ["header:X-API-Key", "bearer", "query:key"]\n'
    gateway = await start_gateway(SITE + places + f'keys.jwt.secret = "{SECRET}"')
    token = jwt.encode({"sub": "acme"}, SECRET)
    assert await status(gateway, key=token) == 200
    await run(gateway, "ban", "--key", input="acme-key\r\n")
    await api(gateway, "POST", "/api/bans", {"key": token})
    for sent in (
        {"key": "acme-key"},
        {"headers": {"Authorization": "bearer  acme-key"}, "key": "acme-spare"},
        {"target": "/?key=acme%2Dkey"},
        {"key": token},
        {"key": token + "="},
    ):
        assert await status(gateway, **sent) == 403
    assert await status(gateway, key="acme-spare") == 200
    assert await status(gateway, key=jwt.encode({"sub": "acme", "jti": "2"}, SECRET)) == 200
    assert "--key" in await run(gateway, "ban", "acme-spare", fails=True)
    await restart(gateway)
    kept = gateway.log.encode() + (gateway.folder / "gateway.db").read_bytes()
    assert b"sha256-" in kept
    assert not any(secret.encode() in kept for secret in ("acme-key", "acme-spare", token))
    await run(gateway, "unban", "--key", input="acme-key")
    assert await status(gateway, key="acme-key") == 200


async def test_a_listed_key_that_looks_like_a_token_is_banned_by_its_hash(start_gateway):
    key = jwt.encode({"sub": "acme"}, SECRET)
    gateway = await start_gateway(SITE.replace("acme-key", key))
    assert await status(gateway, key=key) == 200
    await api(gateway, "POST", "/api/bans", {"who": f"sha256:{sha256(key.encode()).hexdigest()}"})
    assert [await status(gateway, key=each) for each in (key, "acme-spare")] == [403, 200]


async def test_a_timed_ban_says_when_it_ends(start_gateway):
    gateway = await start_gateway(SITE)
    await api(gateway, "POST", "/api/bans", {"who": VISITOR, "for": "3h", "reason": "spam"})
    await api(gateway, "POST", "/api/bans", {"who": STRANGER})
    page = await gateway.request("/", headers=BROWSER, ip=VISITOR)
    assert page.status == 403 and 10_700 < int(page.headers["Retry-After"]) <= 10_800
    assert b"Try again in 3 hours." in page.body and b"spam" not in page.body
    assert "Retry-After" not in (await gateway.request("/", ip=STRANGER)).headers


async def test_a_key_is_banned_by_the_name_that_top_gives_it(start_gateway):
    gateway = await start_gateway(SITE + 'limits.keys = { per = "key", rate = "99/s" }')
    assert await status(gateway, key="acme-key") == 200
    (row,) = (await api(gateway, "GET", "/api/top")).json["limits"]["keys"]["busiest"]
    answer = (await api(gateway, "POST", "/api/bans", {"who": row["subject"]})).json
    assert (answer["ban"]["type"], answer["warning"]) == ("key", None)
    assert [await status(gateway, key=key) for key in ("acme-key", "acme-spare")] == [403, 200]
    assert row["subject"] in (await api(gateway, "DELETE", "/api/bans/acme")).json["message"]
    await api(gateway, "DELETE", f"/api/bans/{row['subject']}")
    assert await status(gateway, key="acme-key") == 200


async def test_a_client_that_only_a_token_names_is_banned(start_gateway):
    gateway = await start_gateway(ADMIN + f'keys.jwt.secret = "{SECRET}"')
    assert "check its spelling" in await run(gateway, "ban", "Café Ünal/1")
    assert await status(gateway, key=jwt.encode({"sub": "Café Ünal/1"}, SECRET)) == 403
    assert await run(gateway, "unban", "Café Ünal/1") == "Ended the ban on Café Ünal/1.\n"


async def test_a_banned_request_is_refused_before_its_body(start_gateway):
    gateway = await start_gateway(SITE + 'limits.model = { per = "json:/model", rate = "9/s" }')
    await api(gateway, "POST", "/api/bans", {"who": VISITOR})
    with await gateway.begin("/", "POST", ip=VISITOR, headers={"Content-Length": "99"}) as wire:
        assert (await wire.head()).status == 403


async def test_mistakes_are_explained_and_change_nothing(start_gateway):
    limits = """
        limits.plan = { per = "client", rate = "5/min", algorithm = "sliding_window" }
        limits.edge = { per = "ip", rate = "5/s" }
    """
    gateway = await start_gateway(SITE + QUOTA + limits)
    grant = {"client": "acme", "limit": "monthly"}
    for method, path, body, cause in [
        ("POST", "bans", {"who": "203.0.113.700"}, "neither an address nor a range"),
        ("POST", "bans", {"who": "10.0.0.0/33"}, "neither an address nor a range"),
        ("POST", "bans", {"who": "10.0.*"}, "neither an address nor a range"),
        ("POST", "bans", {"who": "0.0.0.0/0"}, "would ban everyone"),
        ("POST", "bans", {"who": "acme|10.0.0.1"}, "compound"),
        ("POST", "bans", {"who": " "}, "who"),
        ("POST", "bans", {"who": "x" * 201}, "who"),
        ("POST", "bans", {"who": "acme", "for": "soon"}, "for: write a number and a unit"),
        ("POST", "bans", {"who": "acme", "for": "0s"}, "the shortest"),
        ("POST", "bans", {"who": "acme", "until": "1h"}, "until"),
        ("POST", "bans", {"who": "acme", "reason": "a\nb"}, "one line"),
        ("POST", "bans", [], "the body"),
        ("GET", "bans?max=-1", None, "whole number"),
        ("PUT", "overrides/montly/acme", {"number": "9/month"}, "monthly"),
        ("PUT", "overrides/monthly/acme", {"number": "9/day"}, "the same period"),
        ("PUT", "overrides/monthly/acme", {"number": "lots"}, "count and a period"),
        ("PUT", "overrides/monthly/acme", {"number": "$9/month"}, "dollars"),
        ("PUT", "overrides/plan/acme", {"number": "9/s"}, "the same period"),
        ("PUT", "overrides/plan/acme", {"number": "9/min", "burst": 3}, "burst"),
        ("PUT", "overrides/edge/acme", {"number": "9/s"}, "several clients share"),
        ("PUT", f"overrides/plan/{'x' * 201}", {"number": "9/min"}, "200"),
        ("POST", "grants", grant | {"units": 0}, "whole number"),
        ("POST", "grants", grant | {"units": 1.5}, "whole number"),
        ("POST", "grants", grant | {"units": 5, "limit": "plan"}, "not a quota"),
    ]:
        answer = await api(gateway, method, f"/api/{path}", body)
        assert answer.status == 400 and cause in answer.json["message"], (path, body, answer.body)
    assert await run(gateway, "bans") == "No bans.\n"
    assert await run(gateway, "overrides") == "No overrides or grants.\n"
    assert (await gateway.admin("/api/bans", "POST")).status == 401


# Automatic bans


def banning(more="", ban='"1h"', per="ip", rate="2/hour"):
    return f'[limits.guard]\nper = "{per}"\nrate = "{rate}"\nban = {ban}\n{more}\n'


async def test_a_banned_request_counts_against_the_subject_that_is_banned(start_gateway):
    gateway = await start_gateway(SITE + banning())
    assert await gateway.statuses(3, ip=VISITOR) == [200, 200, 429]
    assert await status(gateway, ip=VISITOR, key="acme-key") == 429
    rows = (await api(gateway, "GET", "/api/top")).json["denied"]["banned"]
    assert [row["subject"] for row in rows] == [VISITOR]
    await gateway.stop()
    assert not gateway.events("model_unpriced")


async def test_top_says_that_a_gateway_is_too_old(origin):
    fields = {"Server": SERVER_NAME, "Content-Type": "application/json"}
    origin.answer = always(response_bytes(b'{"limits": {}}', headers=fields))
    result = await asyncio.to_thread(command, "top", "--admin", origin.url)
    assert result.returncode == 1 and "older than this command" in result.stderr


async def test_a_limit_bans_on_all_paths_but_those_spared(start_gateway, store):
    more = 'match = { path = "/login" }\nunless = { path = "/help" }\ntiers.staff = "unlimited"'
    gateway = await start_gateway(store + SITE + banning(more))
    assert await gateway.statuses(2, "/login", ip=VISITOR) == [200, 200]
    for target in "/login", "/elsewhere":
        refusal = await gateway.request(target, ip=VISITOR)
        assert (refusal.status, refusal.json["error"]) == (429, "banned")
        assert refusal.json["limit"] == "guard"
        assert 3590 < int(refusal.headers["Retry-After"]) <= 3600
    for spared in {"target": "/health"}, {"target": "/help"}, {"key": "zen-key"}:
        assert await status(gateway, ip=VISITOR, **spared) == 200
    assert await status(gateway, ip=NEIGHBOUR) == 200

    await restart(gateway)
    assert [(e["who"], e["length"]) for e in gateway.events("banned")] == [(VISITOR, "1hour")]
    assert await status(gateway, ip=VISITOR) == 429
    await gateway.reload("unless", "shadow = true\nunless")
    assert await status(gateway, ip=VISITOR) == 200
    assert (await api(gateway, "GET", "/api/bans")).json["bans"] == []


@pytest.mark.parametrize(
    ("per", "who", "also", "not_also"),
    [
        ("ip/24", VISITOR, {"ip": NEIGHBOUR}, {"ip": STRANGER, "key": "acme-key"}),
        ("client", "acme", {"key": "acme-spare"}, {"ip": VISITOR}),
        ("key", "acme", {"key": "acme-key"}, {"key": "acme-spare"}),
    ],
)
async def test_unban_ends_an_automatic_ban_for_good(start_gateway, store, per, who, also, not_also):
    gateway = await start_gateway(store + SITE + banning(per=per))
    assert await gateway.statuses(3, ip=VISITOR, key="acme-key") == [200, 200, 429]
    assert [await status(gateway, **each) for each in (also, not_also)] == [429, 200]
    (ended,) = (await api(gateway, "DELETE", f"/api/bans/{who}")).json["ended"]
    assert ended["limit"] == "guard"
    assert await gateway.statuses(2, ip=VISITOR, key="acme-key") == [200, 200]


async def test_each_ban_is_longer_and_the_wait_is_true(start_gateway, store):
    limit = banning('match = { path = "/login" }', '["1s", "1d"]', rate="1/hour")
    gateway = await start_gateway(store + SITE + limit)
    assert await gateway.statuses(2, "/login", ip=VISITOR) == [200, 429]
    # The limit outlasts this ban, so to come back after one second would earn the next.
    assert int((await gateway.request("/login", ip=VISITOR)).headers["Retry-After"]) > 3500
    await becomes(200, gateway, ip=VISITOR)
    assert (await gateway.request("/login", ip=VISITOR)).headers["Retry-After"] == "86400"


@pytest.mark.parametrize("ip", [None, "192.0.2.9"])
async def test_what_may_be_a_balancer_is_limited_but_never_banned(start_gateway, ip):
    trusting = BEHIND_PROXY if ip else ""
    gateway = await start_gateway(trusting + banning('match = { path = "/login" }'))
    await gateway.statuses(2, "/login", ip=ip)
    assert (await gateway.request("/login", ip=ip)).json["error"] == "rate_limited"
    assert await status(gateway, ip=ip) == 200
    await gateway.stop()
    assert not gateway.events("banned")


async def test_a_shadow_ban_is_only_logged(start_gateway):
    gateway = await start_gateway(SITE + banning("shadow = true"))
    assert await gateway.statuses(6, ip=VISITOR) == [200] * 6
    await gateway.stop()
    assert [event["who"] for event in gateway.events("would_ban")] == [VISITOR]
    assert not gateway.events("banned")
    with closing(sqlite3.connect(gateway.folder / "gateway.db")) as file:
        tables = file.execute("SELECT DISTINCT tbl_name FROM sqlite_master").fetchall()
    assert tables == [("history",)]


async def test_without_a_disk_automatic_bans_hold_and_manual_ones_fail(start_gateway, tmp_path):
    gateway = await start_gateway(f'store.file = "{tmp_path}/absent/g.db"\n' + SITE + banning())
    assert await gateway.statuses(3, ip=VISITOR) == [200, 200, 429]
    assert "absent/g.db cannot be used" in await run(gateway, "ban", "acme", fails=True)
    assert await status(gateway, key="acme-key") == 200
    await until(lambda: gateway.events("changes_unavailable"))
    assert (await gateway.request(ip=VISITOR)).json["error"] == "banned"
    assert len(gateway.events("changes_unavailable")) == 1


# A fleet


async def test_changes_reach_the_fleet_under_the_documented_acl(start_gateway, start_redis):
    rules = "~gateway:* +@scripting +@read +@write +time"
    redis = start_redis(config=f"user limited on >word {rules}")
    toml = on(redis).replace("//", "//limited:word@") + SITE + QUOTA + banning(per="ip/24")
    first = await start_gateway("server.workers = 2\n" + toml)
    second = await start_gateway(toml)
    await api(first, "POST", "/api/bans", {"who": "zen"})
    assert await first.statuses(8, "/health", key="zen-key") == [403] * 8  # in every worker
    await becomes(403, second, target="/health", key="zen-key")

    grants = [{"client": "acme", "limit": "monthly", "units": 1}] * 5
    await asyncio.gather(
        *(api(g, "POST", "/api/grants", b) for b in grants for g in (first, second))
    )
    await second.statuses(3, ip=VISITOR)

    async def all_known():
        bans = (await api(first, "GET", "/api/bans")).json["bans"]
        (grant,) = (await api(first, "GET", "/api/overrides")).json["grants"]
        return ([ban["who"] for ban in bans], grant["units"]) == (["zen", "203.0.113.0/24"], 10)

    await until(all_known)
    assert not first.events("changes_unavailable") + second.events("changes_unavailable")


@pytest.mark.outage
async def test_an_outage_lifts_no_ban_and_stores_no_change(start_gateway, redis):
    toml = on(redis).replace("5s", "250ms") + SITE + banning()
    first = await start_gateway(toml)
    await api(first, "POST", "/api/bans", {"who": "acme"})
    redis.freeze()
    late = await start_gateway(toml)  # in a folder of its own, so it has no saved changes
    assert "no stored ban" in late.events("changes_unavailable")[0]["effect"]
    assert [await status(g, "/health", key="acme-key") for g in (first, late)] == [403, 200]
    assert (await api(first, "POST", "/api/bans", {"who": "zen"})).status == 503
    assert await first.statuses(3, ip=VISITOR) == [200, 200, 429]
    redis.thaw()
    await becomes(403, late, target="/health", key="acme-key")

    async def shared():
        return (await api(late, "GET", "/api/bans")).json["total"] == 2

    await until(shared)
    assert await status(late, ip=VISITOR) == 429
    assert await status(late, "/health", key="zen-key") == 200


async def test_one_gateway_announces_a_ban(start_gateway, redis, start_origin):
    receiver = await start_origin()
    toml = on(redis) + f'events.url = "{receiver.url}"\n' + SITE + banning()
    fleet = [await start_gateway(toml) for _ in range(2)]
    await asyncio.gather(*(gateway.statuses(4, ip=VISITOR) for gateway in fleet))
    await until(lambda: receiver.requests)
    for gateway in fleet:
        await gateway.stop()
    (event,) = (request.json for request in receiver.requests)
    assert (event["type"], event["limit"], event["subject"]) == ("banned", "guard", VISITOR)


async def test_a_fleet_sees_whether_its_configurations_agree(start_gateway, redis):
    toml = on(redis) + SITE + QUOTA
    first = await start_gateway(toml)
    second = await start_gateway("# the same settings\nserver.workers = 2\n" + toml)

    def fleet_is(size, agree):
        async def holds():
            fleet = (await api(first, "GET", "/api/fleet")).json
            return (len(fleet["gateways"]), fleet["agree"]) == (size, agree)

        return until(holds)

    await fleet_is(2, True)
    await second.reload("3/month", "4/month")
    await fleet_is(2, False)
    await second.stop()
    await fleet_is(1, True)

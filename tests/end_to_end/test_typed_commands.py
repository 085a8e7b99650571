"""What an operator mistypes or pastes is understood or refused, and never does something else."""

import hashlib

import jwt

from tests.end_to_end.test_changes import SECRET, SITE, api, run, status
from tests.end_to_end.test_identity import directory as directory
from tests.support.gateway import ADMIN

LIMITS = """
limits.plan = { per = "client", rate = "500/day" }
limits.monthly = { per = "client", quota = "3/month" }
"""


async def test_slips_are_refused_and_change_nothing(start_gateway, store):
    gateway = await start_gateway(store + SITE + LIMITS)
    await gateway.statuses(3, key="acme-key")
    await api(gateway, "PUT", "/api/overrides/plan/acme", {"number": "1,000/day", "burst": "2,000"})
    grant = {"client": "acme", "limit": "monthly"}
    for method, path, body, cause in [
        ("DELETE", "usage/acme?limits=plan", None, 'did you mean "limit"'),
        ("DELETE", "usage/acme?limit=monthly&limit=plan", None, "only once"),
        ("DELETE", "usage/acme", {"limit": "plan"}, "in the query"),
        ("GET", "usage?customer=acme", None, "takes period"),
        ("GET", "bans?client=acme", None, "unknown parameter"),
        ("GET", "top?q=acme", None, "gateway, search"),
        ("POST", "bans?for=1h", {"who": "acme"}, "takes none"),
        ("POST", "restore?dry_run=1", None, "takes reason"),
        ("DELETE", "overrides/plan/acme?grant=1", None, 'did you mean "grants"'),
        ("DELETE", "overrides/plan/acme?grants", None, "1 or 0"),
        ("POST", "grants", grant | {"units": "2,50"}, "ambiguous"),
        ("POST", "grants", grant | {"units": 1.125}, "ambiguous"),
        ("POST", "grants", grant | {"units": "$5"}, "not in dollars"),
        ("PUT", "overrides/plan/acme", {"number": "9/day", "burst": "1.000"}, "ambiguous"),
        ("PUT", "overrides/plan/acme", {"number": 500}, "lacks a period"),
        ("PUT", "overrides/plan/acme%E2%80%8B", {"number": "9/day"}, "zero width space"),
        ("POST", "bans", {"who": "acme", "for": "3M"}, "ambiguous"),
        ("POST", "bans", {"who": "203.0.113.7,"}, "did you mean 203.0.113.7?"),
        ("POST", "bans", {"who": "203.0.113.x"}, "did you mean 203.0.113.0/24?"),
        ("POST", "bans", {"who": "203.0.113.0/2"}, "did you mean 203.0.113.0/24?"),
        ("POST", "bans", {"who": "203.0.113.7:80, 203.0.113.9"}, "one at a time"),
        ("POST", "bans", {"who": "203.0.113.7\u200b"}, "zero width space"),
        ("POST", "bans", {"who": 'API_KEY="acme-key"'}, "--key"),
        ("POST", "bans", {"who": "sha256:abc"}, "64 hex digits"),
        ("POST", "bans", {"key": "acme-key zen-key"}, "one key"),
    ]:
        answer = await api(gateway, method, f"/api/{path}", body)
        assert answer.status == 400 and cause in answer.json["message"], (path, body, answer.json)
    assert await status(gateway, key="acme-key") == 429
    assert (await api(gateway, "GET", "/api/bans?max=1,000")).json["total"] == 0
    (override,) = (await api(gateway, "GET", "/api/overrides")).json["overrides"]
    assert (override["number"], override["burst"]) == ("1000/day", 2000)
    assert (await api(gateway, "DELETE", "/api/overrides/plan/acme?grants=0")).status == 200


async def test_a_pasted_key_is_banned_and_its_client_named(start_gateway):
    gateway = await start_gateway(f'keys.jwt.secret = "{SECRET}"\n{SITE}')
    hashed = "sha256:" + hashlib.sha256(b"acme-key").hexdigest()
    for body in [
        *({"key": text} for text in ('"acme-key"', "API_KEY=acme-key", "acme-\u200bkey", hashed)),
        {"who": hashed.upper()},
    ]:
        answer = (await api(gateway, "POST", "/api/bans", body)).json
        assert (answer["client"], answer["warning"]) == ("acme", None)
        assert await status(gateway, key="acme-key") == 403
        assert (await api(gateway, "DELETE", f"/api/bans/{hashed}")).status == 200
    answer = (await api(gateway, "POST", "/api/bans", {"key": "acme-ke"})).json
    assert "matches no client's key" in answer["warning"]

    assert "a key of acme" in await run(gateway, "ban", "--key", input='export KEY="acme-key"\n')
    token = jwt.encode({"sub": "zen"}, SECRET)
    assert 'sub is "zen"' in await run(gateway, "ban", "--key", input=f"'Bearer {token}'")
    assert [await status(gateway, key=key) for key in ("acme-key", token)] == [403, 403]
    assert (await api(gateway, "POST", "/api/bans", {"key": token})).json["client"] == "zen"
    assert "acme-key" not in gateway.log


async def test_the_lookup_names_a_banned_keys_client(start_gateway, directory, origin):
    gateway = await start_gateway(f'{ADMIN}keys.lookup = "{directory.url}"\n')
    assert await status(gateway, key="real-used") == 200
    name = origin.requests[0].headers["X-Gateway-Client"]
    for key in "real-used", "sha256:" + hashlib.sha256(b"real-used").hexdigest():
        assert (await api(gateway, "POST", "/api/bans", {"key": key})).json["client"] == name


async def test_a_change_that_cuts_another_short_says_so(start_gateway, store):
    gateway = await start_gateway(store + SITE + LIMITS)
    for method, path, body in [
        ("POST", "/api/bans", {"who": "acme", "reason": "fraud"}),
        ("PUT", "/api/overrides/plan/acme", {"number": "9/day", "reason": "fraud"}),
    ]:
        forever, timed, longer, shorter = [
            (await api(gateway, method, path, body | {"for": length})).json["warning"]
            for length in (None, "1h", "1h30m", "1min")
        ]
        assert forever is longer is None
        assert "had no end (fraud)" in timed and "was to end at" in shorter


async def test_a_range_as_a_dual_stack_log_writes_it_is_banned(start_gateway):
    gateway = await start_gateway(f'{ADMIN}server.trusted_proxies = "127.0.0.1"')
    await api(gateway, "POST", "/api/bans", {"who": "::ffff:203.0.113.0/120"})
    assert [await status(gateway, ip=ip) for ip in ("203.0.113.9", "203.0.114.9")] == [403, 200]

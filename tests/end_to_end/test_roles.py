"""Named tokens, and what each role may do."""

import asyncio
import re
from types import SimpleNamespace

import pytest
from aiohttp import web

from gateway.admin import api
from gateway.admin.common import needs
from gateway.config.digests import digest
from gateway.config.loading import load
from gateway.config.problems import ConfigError
from tests.support.gateway import command
from tests.support.operators import FILE, KEY, TOKENS, call, trail

WITHOUT_SOCKETS = SimpleNamespace(admin_endpoints=[], admin_sockets=[], workers=None, place="")
RANKS = ["anyone", "read", "support", "admin"]
# Written out, so that a route's own declaration is not its only witness.
LEAST_ROLE = {
    "anyone": "GET /healthz, GET /readyz, GET /metrics, GET /, GET /dashboard/*",
    "read": """GET /api/token, GET /api/status, GET /api/history, GET /api/top, GET /api/quotas,
        GET /api/search,
        GET /api/fleet, GET /api/usage, GET /api/usage/*, GET /api/bans, GET /api/overrides,
        GET /api/clients/*""",
    "support": """POST /api/bans, DELETE /api/bans/*, PUT /api/overrides/*/*, POST /api/grants,
        DELETE /api/overrides/*/*, DELETE /api/usage/*, PUT /api/clients/*,
        DELETE /api/clients/*""",
    "admin": "POST /api/reload, GET /api/backup, POST /api/restore, GET /api/audit,"
    " POST /api/adjustments, GET /api/forget/*, POST /api/forget",
}


async def test_every_route_with_every_role(start_gateway):
    runner = await api.Admin(WITHOUT_SOCKETS).serve()
    await runner.cleanup()
    routes = [
        (route.method, re.sub(r"\{\w+\}", "*", route.resource.canonical))
        for route in runner.app.router.routes()
    ]
    least = {each.strip(): role for role, text in LEAST_ROLE.items() for each in text.split(",")}
    assert {" ".join(route) for route in routes if route[0] != "HEAD"} == set(least)
    gateway = await start_gateway(FILE)
    for method, path in routes:
        needed = least[f"{method.replace('HEAD', 'GET')} {path}"]
        for role, token in [("anyone", None), ("anyone", "wrong"), *TOKENS.items()]:
            status = (await call(gateway, method, path.replace("*", "acme"), token=token)).status
            if RANKS.index(role) >= RANKS.index(needed):
                assert status in (200, 400, 404), (method, path, role)
            else:
                assert status == (401 if role == "anyone" else 403), (method, path, role)


@pytest.mark.parametrize(
    "method, declare", [("GET", lambda route: route), ("POST", needs("admin"))]
)
async def test_a_route_with_no_role_or_no_audit_stops_the_start(monkeypatch, method, declare):
    @declare
    async def handler(request):
        return web.Response()

    monkeypatch.setattr(api, "_ROUTE_TABLES", [[web.route(method, "/new", handler)]])
    with pytest.raises(TypeError, match="/new"):
        await api.Admin(WITHOUT_SOCKETS).serve()


@pytest.mark.parametrize("workers", [1, 2])
async def test_tokens_follow_a_reload_and_rejections_are_summed(start_gateway, redis, workers):
    gateway = await start_gateway(f"{redis.toml}server.workers = {workers}\n{FILE}")
    answer = await call(gateway, "GET", "/api/token", token="looking")
    assert answer.body == {"token": "viewer", "role": "read", "actions": []}
    hashed = f"sha256:{digest('looking').hex()}"
    await gateway.reload('"helping", role = "support"', '"rotated", role = "admin"')
    assert (await call(gateway, "GET", "/api/audit", token="rotated")).status == 200
    for token in ["helping", hashed, ""] * 7:
        assert (await call(gateway, "GET", "/api/status", token=token)).status == 401
    assert (await call(gateway, "POST", "/api/reload", token="looking")).status == 403
    await gateway.stop()
    rejected = gateway.events("admin_token_rejected")
    assert len(rejected) <= 4 and sum(each["count"] for each in rejected) == 21
    assert {each["address"] for each in rejected} == {"127.0.0.1"}
    assert [each["token"] for each in gateway.events("admin_role_refused")] == ["viewer"]
    assert "helping" not in gateway.log


async def test_an_empty_token_never_matches_and_opens_nothing(start_gateway):
    gateway = await start_gateway(f"""
        admin.listen = "127.0.0.1:0"
        admin.tokens.unset = {{ token = "${{NOT_SET:-}}", role = "admin" }}
        admin.tokens.hashed = {{ token = "sha256:{digest("").hex()}", role = "admin" }}
    """)
    for token in None, "", " ":
        assert (await call(gateway, "GET", "/api/status", token=token)).status == 401


async def test_a_command_takes_a_named_token_whose_variable_it_has(start_gateway):
    toml = FILE.replace('"sesame"', f'"sha256:{digest("sesame").hex()}"').replace(
        "helping", "${HELP}"
    )
    toml += 'admin.tokens.ops = { token = "${OPS}", role = "admin" }\n'
    gateway = await start_gateway(toml, env={"HELP": "helping", "OPS": "operating"})
    address = gateway.admin_url.removeprefix("http://")
    gateway.file.write_text(gateway.file.read_text().replace("127.0.0.1:0", address))
    options = {"cwd": gateway.folder, "env": {"HELP": "helping"}}
    assert (await asyncio.to_thread(command, "ban", "acme", **options)).returncode == 0
    refused = await asyncio.to_thread(command, "audit", **options)
    assert 'this needs the role "admin", and helpdesk has "support"' in refused.stderr
    assert [each["token"] for each in await trail(gateway)] == ["helpdesk"]


@pytest.mark.parametrize(
    "line, problem",
    [
        ('tokens.a = { token = "other" }', "role: this is required"),
        ('tokens.a = { token = "other", role = "root" }', "support"),
        ('tokens.a = { token = "sha256:other", role = "read" }', "64 hex digits"),
        ('tokens.a = { token = "sesame", role = "read" }', '"admin" has this token too'),
        ('tokens.admin = { token = "other", role = "read" }', "choose another"),
    ],
)
def test_a_mistake_in_a_token_is_named_without_the_secret(tmp_path, line, problem):
    file = tmp_path / "gateway.toml"
    file.write_text(f'upstreams.a.url = "http://127.0.0.1:9"\n[admin]\ntoken = "sesame"\n{line}')
    with pytest.raises(ConfigError, match=problem) as raised:
        load(file)
    assert not re.search(r'sesame|other"', str(raised.value))


async def test_the_dashboard_hides_what_its_token_may_not_do(start_gateway, page):
    gateway = await start_gateway(FILE)
    await gateway.request(key=KEY)
    await call(gateway, "POST", "/api/bans", {"who": "192.0.2.1"})
    await page.open(gateway, "#token=helping")
    await page.shows("#signed-in", "Token helpdesk, role support")
    await page.type("#search", "acme\n")
    for units, reason in ("5", "outage"), ("7", "goodwill"):
        await page.act("#usage", "Grant", units=units, reason=reason)
        await page.shows("#in-force", reason)
    await page.shows("#in-force", "has 12 more", "+5 outage", "+7 goodwill")
    actions = "Ban, Reset all, Take back, Grant, Override, Reset, Change plan, Ban key"
    await page.lists("#subject button:not(.link)", ["Close", *actions.split(", ")])
    await gateway.reload('role = "support"', 'role = "read"')
    await page.lists("#subject button:not(.link)", ["Close"])
    await page.type("#search", "")
    await page.lists("#bans button, #overrides button", ["192.0.2.1", "acme"])

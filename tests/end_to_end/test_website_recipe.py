"""The file that `gateway init website` writes, at work."""

import asyncio
import base64
import json
import tomllib
from collections import Counter
from importlib.resources import files
from itertools import cycle, islice

import pytest

from tests.support.gateway import command
from tests.support.origin import response_bytes
from tests.support.visitors import BROWSER, cookie_from

RECIPE = files("gateway").joinpath("recipes/website.toml").read_text("utf-8")
OFFICE = "203.0.113.7"
FORMS = {"/login": "username", "/wp-login.php": "log"}


def basic(password):
    return base64.b64encode(f"pat:{password}".encode()).decode()


@pytest.fixture
def start_site(start_gateway, origin):
    async def answer(request, wire):
        if not request.headers.get("Authorization", basic("right")).endswith(basic("right")):
            await asyncio.sleep(0.02)
            return response_bytes(status="401 Unauthorized")
        missing = "missing" in request.target
        return response_bytes(status="404 Not Found" if missing else "200 OK")

    async def start(more="", edits=(), **options):
        text = RECIPE.replace("# trusted_proxies", "trusted_proxies") + more
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        env = {
            "GATEWAY_UPSTREAM": origin.url,
            "GATEWAY_ADMIN_LISTEN": "127.0.0.1:0",
            "GATEWAY_ADMIN_TOKEN": "sesame",
            "GATEWAY_VISITOR_SECRET": "s" * 32,
        }
        return await start_gateway(text, env=env, **options)

    origin.answer = answer
    return start


@pytest.fixture
async def site(start_site):
    return await start_site()


async def at_once(requests):
    return Counter(response.status for response in await asyncio.gather(*requests))


def log_in(site, account, ip, path="/login", field="username", headers=None):
    form = {"Content-Type": "application/x-www-form-urlencoded", **(headers or {})}
    body = f"{field}={account}&password=guess".encode()
    return site.request(path, "POST", headers=form, body=body, ip=ip)


def test_init_writes_a_new_secret_each_time(tmp_path):
    paths = [tmp_path / name for name in ("one.toml", "two.toml")]
    for path in paths:
        assert "SECRET" not in command("init", "website", "-c", path).stdout
    one, two = (tomllib.loads(path.read_text())["visitors"]["secret"] for path in paths)
    assert one != two and len(one) >= 32


async def test_a_page_of_300_assets_loads_untouched_from_a_cold_start(site):
    responses = await asyncio.gather(*(site.request(f"/{n}", headers=BROWSER) for n in range(300)))
    assert {(each.status, each.headers.get("Set-Cookie")) for each in responses} == {(200, None)}


async def test_what_a_site_lacks_gets_nobody_banned(site):
    for path, headers in [
        ("/avatars/{}", {}),
        ("/fonts/{}.ttf", {}),
        ("/site.webmanifest", {}),
        ("/.well-known/probe-{}", {}),
        ("/2019/{}/a-dead-link/", BROWSER),
        ("/avatar.php/{}", {"Sec-Fetch-Dest": "image"}),
    ]:
        for number in range(25):
            target = path.format(number) + "?missing"
            assert (await site.request(target, headers=headers, ip=OFFICE)).status == 404


async def test_a_scanner_is_banned_and_its_neighbour_is_not(site):
    probes = ["/.env", "/app/.env.prod", "/.git/config", "/a/shell.php", "/db.sql", "/db.sql.gz"]
    for number, paths in enumerate([probes, *([each] for each in probes)]):
        ip = f"203.0.113.{number + 10}"
        sent = [await site.request(f"{path}?missing", ip=ip) for path in islice(cycle(paths), 21)]
        assert [each.status for each in sent] == [404] * 20 + [429]
    refusal = await site.request("/", ip=ip)
    assert refusal.json["error"] == "banned" and 590 < int(refusal.headers["Retry-After"]) <= 600
    page = (await site.request("/", headers=BROWSER, ip=ip)).body.decode()
    assert "Try again in 10 minutes." in page and "scanners" not in page
    assert (await site.request("/", ip=OFFICE)).status == 200


async def test_an_address_that_leaves_a_blocklist_is_served(start_site):
    site = await start_site(f'[[routes]]\nip = "{OFFICE}"\ndeny = true\n[[routes]]\n')
    assert await site.statuses(30, "/index.php", ip=OFFICE) == [403] * 30
    await site.reload(OFFICE, "192.0.2.1")
    assert (await site.request("/index.php", ip=OFFICE)).status == 200


async def test_an_office_signs_in_whatever_its_form_is_like(site):
    for number, (path, field) in enumerate([*FORMS.items(), ("/users/sign_in", "email")]):
        people = (log_in(site, f"user{n}", f"203.0.{number}.7", path, field) for n in range(200))
        assert await at_once(people) == {200: 200}


async def test_one_network_cannot_try_any_number_of_accounts(site):
    guesses = (log_in(site, f"user{n}", f"198.51.100.{n % 250 + 1}") for n in range(330))
    assert 300 <= (await at_once(guesses))[200] <= 302


async def test_parallel_guesses_from_one_network_do_not_lock_the_owner_out(site):
    paths = {
        "username": ["/login", "/admin/login/", "/accounts/login.php/x", "/signin"],
        "log": ["/wp-login.php", "/wp-login.php/x", "/blog/wp-login.php"],
    }
    for field, spellings in paths.items():
        tries = zip(range(1, 61), cycle(["admin", "Admin", "%61dmin"]), cycle(spellings))
        guesses = (log_in(site, name, f"198.51.100.{n}", path, field) for n, name, path in tries)
        assert await at_once(guesses) == {200: 5, 429: 55}
        assert (await log_in(site, "admin", OFFICE, spellings[0], field)).status == 200


async def test_the_owners_browser_gets_past_many_networks_and_a_looser_limit_still_binds(site):
    for form in FORMS.items():
        guesses = (log_in(site, "pat", f"2001:db8:{n % 12}::1", *form) for n in range(38))
        assert await at_once(guesses) == {200: 30, 429: 8}
        visitor = cookie_from(await log_in(site, "pat", OFFICE, *form, BROWSER))
        assert (await log_in(site, "pat", OFFICE, *form, visitor)).status == 200
        guesses = (log_in(site, "pat", f"198.18.{n}.1", *form, visitor) for n in range(40))
        assert 29 <= (await at_once(guesses))[200] <= 30


async def test_basic_guesses_are_limited_and_the_right_password_is_not(site):
    def fetch(password, ip, scheme="Basic"):
        headers = {"Authorization": f"{scheme} {basic(password)}"}
        return site.request("/repo.git/info/refs", headers=headers, ip=ip)

    assert await at_once(fetch("right", OFFICE) for _ in range(150)) == {200: 150}
    schemes = cycle(["Basic", "bAsIc"])
    statuses = await at_once(fetch(n, "198.51.100.1", next(schemes)) for n in range(150))
    assert 25 <= statuses[401] <= 60 and statuses.keys() == {401, 429}


@pytest.mark.parametrize("shared", [False, True])
async def test_a_reset_covers_compound_subjects(start_site, start_redis, shared):
    site = await start_site(
        f'[store]\nurl = "{start_redis().url}"\ntimeout = "5s"\n' if shared else ""
    )

    async def passes(account):
        return (await log_in(site, account, OFFICE)).status == 200

    for who in "Pat", OFFICE:
        await at_once(log_in(site, name, OFFICE) for name in ["pat", "patrick"] * 5)
        assert not await passes("pat")
        assert (await site.admin(f"/api/usage/{who}", "DELETE", "sesame")).status == 200
        assert await passes("pat") and await passes("patrick") == (who == OFFICE)


async def test_a_search_engines_ranges_can_be_put_first(start_site):
    ranges = json.dumps({"prefixes": [{"ipv4Prefix": "192.0.2.0/24"}]})
    edits = [("# priority", "priority")]
    site = await start_site(edits=edits, files={"common-crawlers.json": ranges})
    assert (await site.request("/", ip="192.0.2.1")).status == 200

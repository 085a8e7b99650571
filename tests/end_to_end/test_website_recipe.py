"""The file that `gateway init website` writes, at work."""

import asyncio
from collections import Counter
from importlib.resources import files

import pytest

from tests.support.origin import response_bytes

RECIPE = files("gateway").joinpath("recipes/website.toml").read_text("utf-8")
VISITOR = "203.0.113.7"


@pytest.fixture
async def site(start_gateway, origin):
    async def answer(request, wire):
        return response_bytes(status="404 Not Found" if "missing" in request.target else "200 OK")

    origin.answer = answer
    behind_us = RECIPE.replace('# trusted_proxies = ["private"]', 'trusted_proxies = ["private"]')
    env = {"GATEWAY_UPSTREAM": origin.url, "GATEWAY_ADMIN_LISTEN": "127.0.0.1:0"}
    return await start_gateway(behind_us, env=env)


async def at_once(requests):
    return Counter(response.status for response in await asyncio.gather(*requests))


def log_in(site, account, ip):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = f"username={account}&password=guess".encode()
    return site.request("/login", "POST", headers=form, body=body, ip=ip)


async def test_pages_of_a_hundred_assets_load_untouched_even_if_all_are_missing(site):
    for folder, status in ("assets", 200), ("missing", 404), ("assets", 200):
        assert (await site.request("/", ip=VISITOR)).status == 200
        page = (site.request(f"/{folder}/{number}.png", ip=VISITOR) for number in range(100))
        assert await at_once(page) == {status: 100}


async def test_a_scanner_is_banned_and_its_neighbour_is_not(site):
    probes = [(await site.request(f"/missing/{n}.php", ip=VISITOR)).status for n in range(25)]
    assert probes[:20] == [404] * 20 and probes[-1] == 429
    refusal = await site.request("/", ip=VISITOR)
    assert refusal.json["error"] == "banned" and 590 < int(refusal.headers["Retry-After"]) <= 600
    assert (await site.request("/", ip="203.0.113.8")).status == 200


async def test_parallel_guesses_from_one_network_do_not_lock_the_owner_out(site):
    spellings = ("admin", "Admin", "%61dmin")
    guesses = (log_in(site, spellings[n % 3], f"198.51.100.{n + 1}") for n in range(250))
    assert await at_once(guesses) == {200: 5, 429: 245}
    assert (await log_in(site, "admin", VISITOR)).status == 200


async def test_one_network_cannot_try_many_accounts(site):
    guesses = (log_in(site, f"user{n}", f"198.51.100.{n + 1}") for n in range(50))
    assert await at_once(guesses) == {200: 20, 429: 30}


async def test_many_networks_keep_the_owner_waiting_only_briefly(site):
    assert await at_once(log_in(site, "admin", f"198.18.{n}.1") for n in range(50)) == {
        200: 30,
        429: 20,
    }
    assert int((await log_in(site, "admin", VISITOR)).headers["Retry-After"]) <= 30
    assert (await log_in(site, "other", VISITOR)).status == 200

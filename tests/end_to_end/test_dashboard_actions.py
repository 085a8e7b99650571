"""What the dashboard changes. The page is on one gateway, and the requests go to another."""

import asyncio

import pytest

from tests.support.gateway import ADMIN, command
from tests.support.origin import always, response_bytes
from tests.support.waiting import until

KEY = "acme-key-0123456789"
CLIENTS = f"""
server.trusted_proxies = ["127.0.0.1"]
clients.acme.keys = "{KEY}"
clients.bigco.keys = "bigco-key-0123456789"
"""
PLAN = 'limits.plan = { per = "client", rate = "3/day" }\n'
MONTHLY = 'limits.monthly = { per = "client", quota = "4/month" }\n'


@pytest.fixture
def start_fleet(start_gateway, redis, page):
    """Opens the page on one gateway of two, and returns the other."""

    async def start(toml, clients=CLIENTS):
        store = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'
        start.shown = await start_gateway(store + ADMIN + clients + toml)
        other = await start_gateway(store + ADMIN + clients + toml)
        await page.open(start.shown)
        return other

    return start


async def becomes(gateway, status, **options):
    """A change takes a moment to reach another gateway."""

    async def answered():
        return (await gateway.request(**options)).status == status

    await until(answered)


async def test_a_refused_client_is_banned_and_unbanned(start_fleet, page):
    other = await start_fleet(PLAN)
    await start_fleet.shown.statuses(4, key=KEY)
    await page.press("#refused", "acme")
    await page.act("#subject", "Ban", for_="soon")
    await page.shows("dialog", "That failed", "for:")
    await page.press("dialog", "Cancel")
    await page.act("#subject", "Ban", for_="3h", reason="<b>scraping</b>")
    await page.shows("#outcome", "Banned acme.")
    await page.shows("#bans li", "acme is banned", "ends in 3 h", "<b>scraping</b>")
    await becomes(other, 403, key=KEY)
    await page.act("#subject", "Unban")
    await page.shows("#bans", "None is in force")
    await becomes(other, 429, key=KEY)


async def test_bans_on_addresses_are_listed_and_ended_automatic_ones_too(start_fleet, page):
    other = await start_fleet('limits.edge = { per = "ip", rate = "1/day", ban = "10min" }')
    assert await other.statuses(2, ip="198.51.100.4") == [200, 429]
    await page.shows("#bans li", "198.51.100.4 is banned", "automatic, by edge")
    await page.act("#bans", "Unban")
    await becomes(other, 200, ip="198.51.100.4")
    await page.type("#search", "203.0.113.0/24\n")
    await page.act("#subject", "Ban", for_="")
    await page.shows("#bans li", "203.0.113.0/24 is banned", "no end")
    await page.shows("#in-force", "203.0.113.0/24 is banned")
    await page.press("#subject", "Ban")
    await page.shows("dialog", "Replace the ban", "already banned, with no end")
    await page.press("dialog", "Cancel")
    await page.type("#search", "203.0.113.x\n")
    await page.shows("#subject", "did you mean 203.0.113.0/24?")
    await page.type("#search", "203.0.113.9\n")
    await page.shows("#in-force", "203.0.113.0/24 is banned")
    await other.metric_reaches(1, "gateway_bans")
    assert await other.statuses(1, ip="203.0.113.9") == [403]


async def test_an_override_has_an_end_and_can_be_ended_early(start_fleet, page):
    other = await start_fleet(PLAN)
    await start_fleet.shown.statuses(4, key=KEY)
    await page.press("#refused", "acme")
    await page.act("#usage", "Override", number="6/day", burst="6", for_="5h", reason="launch")
    await page.shows("#overrides li", "acme plan is 6/day", "ends in 5 h", "launch")
    await page.shows("#usage", "3 of 6")
    await becomes(other, 200, key=KEY)
    await page.act("#overrides", "End")
    await page.shows("#overrides", "None is in force")
    await becomes(other, 429, key=KEY)


async def test_a_quota_near_its_end_is_listed_granted_more_and_reset(start_fleet, page):
    other = await start_fleet(MONTHLY)
    await other.statuses(1, key="bigco-key-0123456789")
    assert await other.statuses(5, key=KEY) == [200] * 4 + [429]
    await asyncio.to_thread(page.browser.refresh)
    await page.lists("#quotas tbody td:last-child", ["4 of 4 100%", "1 of 4 25%"])
    await page.press("#quotas", "acme")
    await page.act("#usage", "Grant", units="4")
    await page.shows("#overrides li", "acme monthly has 4 more")
    await page.lists("#quotas tbody td:last-child", ["4 of 8 50%", "1 of 4 25%"])
    await becomes(other, 200, key=KEY)
    await page.act("#overrides", "Take back")
    await becomes(other, 429, key=KEY)
    await page.act("#usage", "Reset")
    await page.lists("#quotas tbody button", ["bigco"])
    await becomes(other, 200, key=KEY)


async def test_spend_is_shown_and_granted_in_dollars(start_fleet, page, origin):
    origin.answer = always(response_bytes(headers={"X-Cost": "1.25"}))
    other = await start_fleet(
        'limits.budget = { per = "client", quota = "$10/month", cost_from = "header:X-Cost" }'
    )
    await other.statuses(2, key=KEY)
    await other.statuses(1, key="bigco-key-0123456789")
    await page.type("#search", "acme\n")
    await page.shows("#usage", "$2.50 of $10.00")
    await page.act("#usage", "Grant", units="5")
    await page.shows("#usage", "$2.50 of $15.00")
    await page.shows("#spend", "budget: $3.75 spent by 2")
    await page.lists("#spend tbody td:last-child", ["$2.50", "$1.25"])


async def test_a_reset_covers_compound_subjects_and_names_what_it_cannot(start_fleet, page):
    other = await start_fleet(
        """
        limits.pair = { per = ["client", "ip"], rate = "1/day", match.path = "/pair" }
        limits.edge = { per = "ip", rate = "1/day", match.path = "/edge" }
        """
    )
    acme = {"key": KEY, "ip": "192.0.2.7"}
    for path in "/pair", "/edge":
        assert await start_fleet.shown.statuses(2, path, **acme) == [200, 429]
    await page.press("#refused", "acme|192.0.2.7")
    await page.press("#subject", "Ban its client")
    await page.lists("#action-title", ["Ban acme"])
    await page.press("dialog", "Cancel")
    await page.press("#subject", "acme")
    await page.shows("#usage li", "pair", "1 of 1", "waits")
    await page.act("#subject", "Reset all")
    await page.shows("#outcome", "Reset the allowances of acme", "does not cover edge")
    await becomes(other, 200, target="/pair", **acme)
    await page.shows("#subject", "Lately refused by edge, as 192.0.2.7")
    await page.press("#subject [data-key='edge 192.0.2.7']", "192.0.2.7")
    await page.act("#usage [data-key=edge]", "Reset")
    await becomes(other, 200, target="/edge", **acme)


async def test_an_action_is_confirmed_and_is_only_on_the_subject_shown(start_fleet, page):
    other = await start_fleet(PLAN)
    for key in KEY, "bigco-key-0123456789":
        await start_fleet.shown.statuses(4, key=key)
    await page.press("#refused", "acme")
    await page.press("#subject", "Reset all")
    await page.press("dialog", "Cancel")
    await page.type("#search", "bigco")
    await page.lists("#subject button", [])
    await page.press("#look-up", "Look up")
    await page.act("#subject", "Reset all")
    await page.shows("#outcome", "Reset the allowances of bigco")
    await becomes(other, 200, key="bigco-key-0123456789")
    assert await other.statuses(1, key=KEY) == [429]


@pytest.mark.parametrize(
    "name", ["<img src=x onerror=alert(1)>", "__proto__", "a/../b%2F?c#100%", "10.1.2.3"]
)
async def test_an_odd_name_stays_text_in_every_action(start_gateway, page, name):
    gateway = await start_gateway(ADMIN + CLIENTS.replace(".acme", f'."{name}"') + PLAN)
    await gateway.statuses(4, key=KEY)
    await page.open(gateway)
    await page.press("#refused", name)
    await page.act("#subject", "Reset all")
    await page.shows("#outcome", f"Reset the allowances of {name}")
    await page.act("#usage", "Override", number="1/day")
    await page.shows("#in-force", f"{name} plan is 1/day")
    assert await gateway.statuses(2, key=KEY) == [200, 429]
    await page.act("#subject", "Ban")
    await page.shows("#in-force", f"{name} is banned")
    assert await gateway.statuses(1, key=KEY) == [403]
    await page.act("#bans", "Unban")
    await page.shows("#bans", "None is in force")
    assert await page.run("return document.images.length") == 0


async def test_configurations_that_differ_are_warned_of_until_they_agree(start_fleet, page):
    other = await start_fleet(PLAN)
    shown = start_fleet.shown
    await page.shows("#summary", "One of 2 gateways")
    assert await page.texts("#alerts p") == []
    await other.reload("3/day", "4/day")
    hashes = [
        (await each.admin("/api/fleet", token="sesame")).json["config"] for each in (shown, other)
    ]
    await page.shows("#alerts p", "configurations differ", *hashes)
    top = await asyncio.to_thread(command, "top", "--admin", shown.admin_url, "--token", "sesame")
    assert all(text in top.stdout for text in ("configurations differ", *hashes))
    assert await other.samples("gateway_config_info", hash=hashes[1]) == [1]
    assert await other.samples("gateway_config_info", hash=hashes[0]) == []
    assert await shown.metric("gateway_fleet_configs") == 2
    await shown.reload("3/day", "4/day")
    await page.lists("#alerts p", [])


async def test_a_key_that_a_limit_shows_as_its_hash_can_be_banned(start_fleet, page):
    other = await start_fleet('limits.keyed = { per = "header:X-API-Key", rate = "1/day" }')
    assert await start_fleet.shown.statuses(2, key=KEY) == [200, 429]
    await page.shows("#refused button", "sha256-")
    await page.press("#refused", (await page.texts("#refused button"))[0])
    await page.act("#subject", "Ban")
    await becomes(other, 403, key=KEY)


async def test_one_of_a_client_s_keys_is_banned_alone(start_fleet, page):
    clients = f'clients.acme.keys = ["{KEY}", "second-key-0123456789"]\n'
    other = await start_fleet('limits.keyed = { per = "key", rate = "1/day" }', clients)
    assert await start_fleet.shown.statuses(2, key=KEY) == [200, 429]
    await page.shows("#refused button", "acme/")
    await page.press("#refused", (await page.texts("#refused button"))[0])
    await page.act("#subject", "Ban this key")
    await becomes(other, 403, key=KEY)
    assert await other.statuses(1, key="second-key-0123456789") == [200]
    await page.act("#bans", "Unban")
    await becomes(other, 429, key=KEY)

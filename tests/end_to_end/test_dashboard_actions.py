"""What the dashboard changes. The page is on one gateway, and the requests go to another."""

import asyncio

import pytest

from gateway.config.digests import digest
from gateway.identity.provider import key_id
from tests.support.gateway import ADMIN, command
from tests.support.operators import call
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
    await page.shows("dialog", "That failed", "For how long:")
    await page.press("dialog", "Cancel")
    await page.act("#subject", "Ban", for_="3h", reason="<b>scraping</b>")
    await page.shows("#outcome", "Banned acme.")
    await page.shows("#bans li", "acme is banned", ", in 3 h", "<b>scraping</b>")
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
    await page.shows("#overrides li", "acme plan is 6/day", ", in 5 h", "launch")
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
    await page.lists("#spend tbody td:last-child", ["$2.50"])
    await page.type("#search", "")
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
    await page.shows("#subject", "Refused 1 time by edge, as 192.0.2.7")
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
    await page.shows("#summary", "2 gateways")
    await page.lists("#alerts p", [])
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


async def test_a_flood_at_another_gateway_is_named_and_its_ban_is_on_the_timeline(
    start_fleet, page
):
    other = await start_fleet(PLAN.replace("}", ', match.path = "/" }'))
    flooder = {"ip": "203.0.113.9", "headers": {"User-Agent": "<b>flood</b>"}}
    await other.statuses(6, key=KEY)
    await other.statuses(12, "/no-limit/12345", **flooder)
    await page.shows("#refused tbody tr", "acme plan 3")
    await page.lists("#busiest tbody tr", ["203.0.113.9 12", "acme 6"])
    await page.shows("#paths tbody tr:first-child", "/no-limit/* 12")
    await page.shows("#user_agents tbody tr:first-child", "<b>flood</b> 12")
    await page.press("#networks", "203.0.113.0/24")
    await page.act("#subject", "Ban", reason="flood")
    await page.shows("#events li", "Ban 203.0.113.0/24", "by admin", "flood")
    await start_fleet.shown.statuses(5, **flooder)
    await page.shows("#refused tbody tr:first-child", "203.0.113.9 banned 5")
    await page.run(
        "const list = document.querySelector('#gateway');"
        "list.value = [...list.options].find(o => o.text.includes('this one')).value;"
        "list.dispatchEvent(new Event('change'))"
    )
    await page.lists("#refused tbody button", ["203.0.113.9"])


async def test_a_pasted_key_can_be_banned_and_is_never_in_a_url(start_gateway, page):
    gateway = await start_gateway(ADMIN + CLIENTS + PLAN)
    await page.open(gateway)
    await page.shows("#look-up", "Look up")
    await page.type("#search", "unknown-key-0123456789\n")
    await page.shows("#subject", "Not found", "Ban it as a key")
    await page.type("#search", f"{KEY}\n")
    await page.shows("#subject", "A key", "It belongs to acme")
    await page.act("#subject", "Ban this key")
    await page.shows("#outcome", "Banned the key")
    assert await gateway.statuses(1, key=KEY) == [403]
    await page.press("#subject", "acme")
    await page.shows("#causes", "Refused 1 time by a ban, as sha256-")
    await page.act("#causes", "Unban")
    await becomes(gateway, 200, key=KEY)
    assert [url for url in page.urls(gateway) if "-key" in url] == []


async def test_what_would_not_help_a_caller_says_so(start_gateway, page):
    sessions = 'limits.sessions = { per = "cookie:sid", rate = "1/day", match.path = "/s" }\n'
    keyed = 'limits.keyed = { per = "key", rate = "9/day" }\n'
    gateway = await start_gateway(ADMIN + CLIENTS + sessions + keyed)
    await gateway.statuses(2, "/s", headers={"Cookie": "sid=abc"})
    await page.open(gateway)
    await page.shows("#refused button", "sha256-")
    await page.press("#refused", (await page.texts("#refused button"))[0])
    await page.shows("#subject", "hash of cookie:sid", "Only a key can be banned")
    assert "Ban" not in await page.texts("#subject button")
    await page.type("#search", "acme/0123456789abcdef\n")
    await page.shows("#subject", "No use of this key is on record")
    assert "Ban this key" not in await page.texts("#subject button")
    await page.type("#search", "203.0.113.0/24\n")
    await page.act("#subject", "Ban", reason="scanner")
    await page.shows("#in-force", "is banned")
    assert await gateway.statuses(1, key=KEY, ip="203.0.113.9") == [403]
    await page.type("#search", "203.0.113.9\n")
    await page.act("#subject", "Reset all")
    await page.shows("#outcome", "A ban on it still holds")
    await page.type("#search", "acme\n")
    await page.shows("#causes", "by a ban, as 203.0.113.0/24", "scanner", "Unban")


async def test_a_double_tap_cannot_confirm_and_hints_fit_the_limit(start_gateway, page):
    slots = 'limits.open = { per = "client", in_flight = 3 }\n'
    gateway = await start_gateway(ADMIN + CLIENTS + MONTHLY.replace('month"', 'day"') + slots)
    await gateway.statuses(4, key=KEY)
    await page.open(gateway)
    await page.press("#busiest", "acme")
    await page.shows("#usage", "4 of 4")
    assert await page.run(
        "document.querySelector('#usage [data-key=Reset]').click();"
        "document.querySelector('#confirm').click();"
        "return document.querySelector('dialog').open"
    )
    await page.press("dialog", "Cancel")
    assert await gateway.statuses(1, key=KEY) == [429]
    for limit, number in ("monthly", "8/day"), ("open", "6"):
        await page.press(f"#usage [data-key={limit}]", "Override")
        await page.shows("dialog", f"Such as {number},")
        await page.press("dialog", "Cancel")
        await page.act(f"#usage [data-key={limit}]", "Override", number=number)
        await page.shows("#outcome", f"Overrode {limit}")


async def test_grants_show_beside_many_overrides_and_the_search_finds_any(start_gateway, page):
    gateway = await start_gateway(ADMIN + CLIENTS + MONTHLY)
    await call(gateway, "POST", "/api/grants", {"client": "acme", "limit": "monthly", "units": "5"})
    for number in range(12):
        await call(gateway, "PUT", f"/api/overrides/monthly/c{number}x", {"number": "9/month"})
    await page.open(gateway)
    await page.shows("#overrides", "acme monthly has 5 more", "11 of 13")
    await page.type("#search", "c0x")
    await page.lists("#overrides li .link", ["c0x"])


async def test_a_customer_s_card_has_its_plan_keys_periods_and_breakdown(start_fleet, page):
    clients = f'clients.acme.keys = ["{KEY}", "second-key-0123456789"]\n'
    more = ', tiers.pro = "40/month", breakdown = ["day", "key"] }'
    other = await start_fleet(MONTHLY.replace(" }", more), clients)
    await other.statuses(3, key=KEY)
    await page.type("#search", "acme\n")
    await page.shows("#plan", "Tier default", "Billing day 1")
    await page.shows("#periods tbody tr", "monthly", "open", "3 of 4")
    await page.lists("#by-key tbody tr", [f"acme/{key_id(digest(KEY))} monthly 3"])
    await page.shows("#by-day tbody tr", "monthly 3")
    await page.act("#plan", "Change plan", tier="pro", for_="48h")
    await page.shows("#plan", "Tier pro set by an operator, ends", "in 2 d")
    await page.shows("#usage", "3 of 40")
    key = f"acme/{key_id(digest(KEY))}"
    assert key in await page.texts("#keys .link") and len(await page.texts("#keys li")) == 2
    await page.act(f"#keys [data-key='{key}']", "Ban key")
    await page.shows("#keys li", f"{key} is banned")
    await becomes(other, 403, key=KEY)
    assert await other.statuses(1, key="second-key-0123456789") == [200]

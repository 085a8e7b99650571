"""What the dashboard shows."""

import asyncio
import resource
import signal
import socket
import time
from urllib.parse import urlsplit

import pytest

from gateway.admin.own_history import slot_at
from gateway.admin.summary import Event, Run, Summary
from policies.history.model import Record
from policies.history.redis import RedisHistory
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location
from tests.support.gateway import ADMIN, ANY_KEY
from tests.support.origin import always, response_bytes
from tests.support.waiting import free_port

NO_TOKEN = 'admin = { listen = "127.0.0.1:0" }\n'
PLAN = """
server = { trusted_proxies = ["127.0.0.1"] }
clients.acme = { keys = ["acme-key-0123456789"] }
limits.plan = { per = "client", rate = "3/day" }
"""
KEY = "acme-key-0123456789"


@pytest.fixture
def dead_url():
    """Its port refuses connections, and is held so that nothing else can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


async def test_counts_and_top_subjects_appear(start_gateway, page):
    gateway = await start_gateway(
        ADMIN + PLAN + 'limits.trial = { per = "client", rate = "1/day", shadow = true }'
    )
    await page.open(gateway)
    await page.shows("#refused", "Nobody was refused")
    assert await gateway.statuses(8, key=KEY) == [200] * 3 + [429] * 5
    assert await gateway.statuses(4, ip="192.0.2.7") == [200] * 3 + [429]
    await page.shows("[aria-label=plan]", "allowed 6 in all", "refused 6 in all")
    await page.shows("[aria-label=trial]", "shadow", "allowed 2 in all", "would refuse 4 in all")
    await page.shows("#refused tbody", "acme plan 5", "192.0.2.7 plan 1")
    await page.shows("#shadow tbody", "acme trial 2")
    await page.lists("#busiest tbody tr", ["acme 8", "192.0.2.7 4"])
    height = "return document.querySelector(arguments[0]).getBBox().height"
    for band in ("plan] path.allowed", "plan] path.refused", "trial] path.shadow"):
        assert await page.run(height, f"[aria-label={band}") > 0


async def test_shadow_refusals_are_listed_apart_and_stay_so_once_enforced(start_gateway, page):
    trial = 'limits.trial = { per = "client", rate = "1/day", shadow = true, match.path = "/t" }'
    plan = 'limits.plan = { per = "client", rate = "1/day", match.path = "/p" }\n'
    gateway = await start_gateway(ADMIN + ANY_KEY + plan + trial)
    assert await gateway.statuses(2, "/p", key="real") == [200, 429]
    for number in range(12):
        await gateway.statuses(4, "/t", key=f"tried{number}")
    await page.open(gateway)
    await page.lists("#refused tbody td:not(:first-child)", ["plan", "1"])
    await page.lists("#shadow tbody td:last-child", ["3"] * 10)
    await gateway.reload("shadow = true,", "")
    await page.lists("#limits .tag", [])
    await page.shows("[aria-label=trial]", "refused 0 in all", "would refuse 36 in all")
    await page.lists("#refused tbody td:not(:first-child)", ["plan", "1"])
    await page.lists("#shadow tbody td:last-child", ["3"] * 10)


async def test_the_search_finds_a_client_or_says_that_nothing_matches(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN.replace('per = "client"', 'per = "ip"'))
    await gateway.statuses(4, key=KEY, ip="198.51.100.1")
    for number in range(12):
        await gateway.statuses(5, ip=f"192.0.2.{number}")
    await page.open(gateway)
    await page.lists("#refused tbody td:last-child", ["2"] * 10)
    await page.type("#search", "ACM")
    await page.lists("#refused tbody tr", ["198.51.100.1 from acme plan 1"])
    await page.type("#search", "zebra")
    await page.shows("#refused", "Nothing here matches “zebra”")


async def test_focus_stays_with_a_subject_that_is_overtaken(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN)
    await gateway.statuses(5, key=KEY)
    await gateway.statuses(4, ip="192.0.2.7")
    await page.open(gateway)
    for focused, overtaker, order in [
        ("acme", {"ip": "192.0.2.7"}, ["192.0.2.7", "acme"]),
        ("acme", {"key": KEY}, ["acme", "192.0.2.7"]),
    ]:
        await page.lists("#refused button", order[::-1])
        await page.run(f"document.querySelector('#refused button[data-key={focused}]').focus()")
        await gateway.statuses(3, **overtaker)
        await page.lists("#refused button", order)
        assert await page.texts(":focus") == [focused]


async def test_an_incident_that_is_over_is_told_and_charted(start_gateway, page, gate, dead_url):
    gateway = await start_gateway(
        f"""{ADMIN}
        routes = [{{ path = "/db", upstream = "db" }}, {{ upstream = "api" }}]
        upstreams.api = {{ url = "$ORIGIN", queue = {{ in_flight = 1, size = 0 }} }}
        upstreams.db.url = "{dead_url}"
        """
    )
    with await gateway.begin("/hold"):
        await gateway.metric_reaches(1, "gateway_upstream_open_requests", upstream="api")
        assert await gateway.statuses(8) == [503] * 8
        gate.opened.set()
    assert await gateway.statuses(4, "/db") == [502] * 4
    await page.open(gateway)
    await page.shows("#upstreams [data-key=api]", "8 shed because the queue was full")
    await page.shows("#upstreams [data-key=db]", "4 got 502 because the upstream did not answer")
    await page.shows("#alerts", "api: 8 shed", "db: 4 got 502")
    await page.shows("#refused", "127.0.0.1 queue_full 8")
    height = (
        "return document.querySelector('#upstreams [data-key=db] path.failed').getBBox().height"
    )
    assert await page.run(height) > 0


async def test_the_worst_upstream_comes_first_with_an_alert(start_gateway, page, origin, dead_url):
    origin.answer = always(response_bytes(status="500 Oops"))
    gateway = await start_gateway(
        ADMIN
        + 'routes = [{ path = "/ten", upstream = "ten" }, { upstream = "u5" }]\n'
        + "".join(f'upstreams.u{number}.url = "$ORIGIN"\n' for number in range(1, 10))
        + f'upstreams.ten.url = "{dead_url}"'
    )
    assert await gateway.statuses(5) + await gateway.statuses(1, "/ten") == [500] * 5 + [502]
    await page.open(gateway)
    await page.shows("#alerts p", "An upstream is down", "ten")
    assert (await page.texts("#upstreams h3"))[:3] == ["ten", "u5", "u1"]
    await page.shows("#upstreams [data-key=u5]", "5 got 500 from the upstream")
    assert "Live" not in (await page.texts("#summary"))[0]


async def test_a_typed_address_is_looked_up_and_kept_current(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN)
    await page.open(gateway)
    await page.shows("#look-up", "Look up")
    await page.type("#search", "2001:db8::/64\n")
    await page.shows("#usage", "0 of 3")
    await gateway.statuses(2, ip="2001:db8::1")
    await page.shows("#usage", "2 of 3")


async def test_a_link_s_token_leaves_the_address_and_outlasts_a_refresh(start_gateway, page):
    gateway = await start_gateway(ADMIN.replace("sesame", "a+b/c&é=") + PLAN)
    await page.open(gateway, "#token=a+b/c&é=")
    await page.lists("#limits h3", ["plan"])
    assert page.browser.current_url == f"{gateway.admin_url}/"
    await asyncio.to_thread(page.browser.refresh)
    await page.lists("#limits h3", ["plan"])


async def test_the_token_is_asked_for_until_it_is_right(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN)
    await page.open(gateway, "")
    await page.shows("#sign-in", "Admin token")
    assert await page.texts("main") == []
    await page.type("#token", "wrong\n")
    await page.shows("#sign-in", "did not accept")
    await page.type("#token", "sesame\n")
    await page.lists("#limits h3", ["plan"])
    assert await page.texts("#sign-in") == []


async def test_with_no_token_configured_it_has_no_actions_and_says_why(start_gateway, page):
    gateway = await start_gateway(NO_TOKEN + PLAN)
    await gateway.statuses(4, key=KEY)
    await page.open(gateway, "")
    await page.press("#refused", "acme")
    await page.shows("#usage", "3 of 3")
    assert await page.texts("#subject button:not(.link)") == ["Close"]
    await page.shows("#signed-in", "Read only, since no token is set")


async def test_with_no_token_configured_another_host_name_is_told_why(start_gateway, page):
    gateway = await start_gateway(NO_TOKEN + PLAN)
    # Chromium resolves this to loopback by itself; to the gateway it is a stranger's name.
    url = f"http://other.localhost:{urlsplit(gateway.admin_url).port}/"
    await asyncio.to_thread(page.browser.get, url)
    await page.shows("#alerts", "No token is configured")


async def test_limits_come_and_go_with_reloads_and_hundreds_can_be_filtered(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN)
    await page.open(gateway)
    await page.lists("#limits h3", ["plan"])
    many = "".join(
        f'limits.n{n} = {{ per = "ip", rate = "1/day", match = {{ path = "/{n}" }} }}\n'
        for n in range(300)
    )
    await gateway.reload('limits.plan = { per = "client", rate = "3/day" }', many)
    await page.shows("#limits-note", "12 of 300")
    assert await gateway.statuses(2, "/250") == [200, 429]
    await page.lists("#limits h3", ["n250", *(f"n{n}" for n in range(11))])
    await page.type("#search", "N299")
    await page.lists("#limits h3", ["n299"])


async def test_a_queue_a_drain_an_outage_and_a_restart_are_shown(start_gateway, page, gate):
    toml = ADMIN.replace(":0", f":{free_port()}") + PLAN
    gateway = await start_gateway(toml, "queue = { in_flight = 1, max_wait = '1min' }")
    await page.open(gateway)
    await page.shows("#upstreams", "0 of 100")
    wires = [await gateway.begin("/hold") for _ in range(3)]
    await page.shows("#upstreams li", "api", "1 of 1 server healthy", "1 open", "2 of 100 queued")
    await page.shows("#limits", "allowed 3 in all")
    gateway.process.send_signal(signal.SIGTERM)
    await page.shows("#alerts", "Draining")
    gate.opened.set()
    await page.shows("#alerts", "cannot be reached")
    await page.type("#search", "acme\n")
    await page.shows("#subject", "Could not look it up")
    for wire in wires:
        wire.close()
    await start_gateway(toml)
    await page.shows("#usage", "0 of 3")
    assert await page.texts("#subject p.bad") == []
    await page.type("#search", "")
    await page.shows("#events", "Started")
    assert await page.texts("#alerts p") == []


async def test_connections_that_were_turned_away_are_counted(start_gateway, page):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    gateway = await start_gateway(ADMIN, preexec_fn=few_descriptors)
    wires = [await gateway.connect() for _ in range(250)]
    assert (await wires[-1].response()).status == 503
    for wire in wires:
        wire.close()
    await gateway.metric_reaches(0, "gateway_client_connections")
    count = int(await gateway.metric("gateway_connections_turned_away_total"))
    status = (await gateway.admin("/api/status", token="sesame")).json
    assert status["failures"]["overloaded"] == count > 0
    await page.open(gateway)
    await page.shows("#alerts", f"{count} turned away because the gateway was overloaded")


async def test_a_redis_is_warned_of_while_it_may_evict(start_gateway, page, start_redis):
    redis = start_redis("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
    store = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'
    await page.open(await start_gateway(store + ADMIN + PLAN.replace("rate =", "quota =")))
    await page.shows("#alerts", "Redis may evict")
    redis.call("CONFIG", "SET", "maxmemory-policy", "noeviction")
    await page.lists("#alerts p", [])


@pytest.mark.outage
async def test_the_loss_of_redis_is_announced_with_its_effect(start_gateway, page, redis):
    store = f'store = {{ url = "{redis.url}", timeout = "5s", on_failure = "deny" }}\n'
    gateway = await start_gateway(store + ADMIN + PLAN)
    await page.open(gateway)
    await page.shows("#summary", "Redis connected")
    redis.stop()
    await page.shows("#alerts", "Redis is down", "503", "only this gateway")
    await gateway.statuses(2, key=KEY)
    await page.shows("#alerts", "Requests are failing", "2 got 503 because the limits")
    await page.shows("#refused", "this gateway only", "acme store_unavailable 2")
    redis.start()
    await page.shows("#summary", "Redis connected")
    await page.shows("#events li", "Redis was down")
    assert await page.run(
        r"return /Redis was down for \d+ s(?! so far)/.test(document.body.textContent)"
    )


async def test_a_gateway_that_was_killed_is_warned_of(start_gateway, page, redis):
    then, last = time.time() - 60, Summary()
    last.runs[Run("killed:1", "there", 0)] = int(then), False
    client = RedisClient(parse_location(redis.url), "gateway", 5)
    await RedisHistory(client).write([Record(slot_at(5, then), "killed", last.encode(), 999)])
    await client.close()
    store = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'
    await page.open(await start_gateway(store + ADMIN + PLAN))
    heard = time.strftime("%H:%M:%S", time.localtime(then))
    await page.shows("#alerts", "A gateway has gone silent", "killed:1", heard)


async def test_the_page_fits_a_phone_and_talks_only_to_its_gateway(start_gateway, page):
    name = "l" + "long" * 16
    roomy = "".join(f'limits.n{n} = {{ per = "client", rate = "99/day" }}\n' for n in range(29))
    gateway = await start_gateway(ADMIN + roomy + PLAN.replace("acme =", f"{name} ="))
    await gateway.statuses(4, key=KEY)
    page.resize(390, 664)
    await page.open(gateway)
    await page.shows("#refused button", name)
    assert await page.in_view("#refused tbody tr")
    assert (
        await page.run("return document.querySelector('#refused .cause').getClientRects().length")
        == 1
    )
    await page.press("#refused", name)
    await page.shows("#usage li:first-child", "plan", "3 of 3", "Reset")
    assert await page.in_view("#subject h2") and await page.in_view("#usage li:first-child")
    assert await page.run("return document.documentElement.scrollWidth") <= 390
    urls = page.urls(gateway)
    assert f"{gateway.admin_url}/api/status" in urls
    assert [url for url in urls if not url.startswith((f"{gateway.admin_url}/", "data:"))] == []
    await page.escape()
    await page.lists("#subject", [])
    assert await page.texts(":focus") == [name]
    assert page.browser.get_log("browser") == []


async def test_an_upstream_that_fails_every_request_raises_an_alert(start_gateway, page, origin):
    origin.answer = always(response_bytes(status="503 Unavailable"))
    gateway = await start_gateway(ADMIN)
    await gateway.statuses(6)
    await page.open(gateway)
    await page.shows("#alerts", "An upstream is failing", "api")
    await page.shows("#events li", "api failed most requests")
    assert "healthy" not in (await page.texts("#upstreams li"))[0]


async def test_the_alert_ends_when_good_answers_follow_the_failures(start_gateway, page):
    await page.open(await start_gateway(ADMIN))
    failing = await page.run(
        """return (async () => {
          const {History} = await import("./dashboard/history.js");
          const {failingUpstreams} = await import("./dashboard/upstreams.js");
          const answered = {
            recovered: [9, 0, 9, 0], idle: [9, 0, 0, 0],
            lucky: [0, 0, 1, 0], unreported: [0, 0, 0, 9],
          };
          const names = Object.keys(answered);
          const recent = new History({
            times: [0, 5, 10, 15, 17], since: 0, until: 17, step: 5, covered: [],
            gateways: ["a", "b"],
            upstreams: Object.fromEntries(names.map(name => [name, {answered: answered[name]}])),
            events: names.map(name => ({kind: "upstream_failing", name, start: 5, end: 9})),
          }, 17);
          return failingUpstreams({recent, status: {time: 17}});
        })()"""
    )
    assert failing == ["idle", "lucky", "unreported"]


async def test_a_shadow_quota_is_ranked_apart_and_is_no_spend(start_gateway, page, origin):
    origin.answer = always(response_bytes(headers={"X-Cost": "1"}))
    budget = 'per = "client", cost_from = "header:X-Cost"'
    gateway = await start_gateway(
        f"""{ADMIN}
        clients.acme.keys = "{KEY}"
        limits.budget = {{ {budget}, quota = "$10/month" }}
        limits.trial = {{ {budget}, quota = "$2/month", shadow = true }}
        """
    )
    await gateway.statuses(2, key=KEY)
    await page.open(gateway)
    await page.lists("#quotas tbody td:last-child", ["$2.00 of $10.00 20%"])
    await page.lists("#spend tbody td:last-child", ["$2.00"])
    await page.shows("#shadow-quotas", "never enforced", "trial", "100%")
    await page.type("#search", "trial")
    await page.lists("#quotas tbody tr, #spend tbody tr", [])
    await page.shows("#shadow-quotas", "acme")


async def test_a_span_of_the_past_shows_who_was_refused_then(start_gateway, page, redis):
    then, earlier = time.time() - 2 * 86_400, Summary()
    earlier.runs[Run("old:1", "there", 0)] = int(then) + 90, True
    earlier.counts["requests", "all", "refused"] = 7200
    earlier.top.count("plan", "refused", ["@night-owl"] * 7200)
    earlier.events[Event("old:1", "redis_down", "", int(then))] = int(then) + 90
    client = RedisClient(parse_location(redis.url), "gateway", 5)
    await RedisHistory(client).write([Record(slot_at(3600, then), "old", earlier.encode(), 999)])
    await client.close()
    store = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'
    gateway = await start_gateway(store + ADMIN + PLAN)
    await gateway.statuses(4, key=KEY)
    await page.open(gateway)
    await page.lists("#refused button", ["acme"])
    await page.press("#spans", "7 days")
    await page.lists("#refused button", ["night-owl", "acme"])
    await page.shows(
        "#events li", time.strftime("%H:%M:%S", time.localtime(then)), "for 1 min 30 s"
    )
    midnights = await page.run("return document.querySelectorAll('#traffic .axis text').length")
    assert midnights in (6, 7)  # one at the very edge has no label
    await page.drag("#traffic .chart", 0.65, 0.8)
    await page.lists("#refused button", ["night-owl"])
    await page.shows("#chosen-span", "Showing")
    await page.drag("#traffic .chart", 0.9, 0.9)
    await page.shows("#readout", "No record")
    await page.press("#chosen-span", "Back to now")
    await page.lists("#refused button", ["acme"])


async def test_the_search_opens_or_suggests_what_was_meant(start_gateway, page):
    gateway = await start_gateway(
        f"""{ADMIN}
        clients.acme.keys = "acme-key"
        clients."google-oauth2|1042".keys = "{KEY}"
        limits.pair = {{ per = ["client", "ip"], rate = "1/day" }}
        """
    )
    assert await gateway.statuses(2, key=KEY) == [200, 429]
    await page.open(gateway)
    await page.press("#refused", "google-oauth2|1042")
    await page.shows("#usage li", "pair", "1 of 1")
    for typed, shown in [
        ("Acme", "Did you mean: acme"),
        ("google-oauth2|1042|127.0.0.1", "Did you mean: google-oauth2|1042"),
        ("203.0.113.0/24", "203.0.113.0/24 a range"),
        ("pair", "pair a limit"),
    ]:
        await page.type("#search", f"{typed}\n")
        await page.shows("#subject", shown)

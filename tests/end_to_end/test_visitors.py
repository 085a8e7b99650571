"""[visitors]: challenges, limits for each person, and the queue as a waiting room."""

import asyncio

import pytest

from tests.support.gateway import ADMIN
from tests.support.origin import Gate
from tests.support.visitors import BROWSER, SEARCH_CRAWLER, VISITORS, cookie_from
from tests.support.waiting import until

BEHIND_US = 'server.trusted_proxies = ["127.0.0.1"]\n'
LIMITS = """
clients.acme.keys = "acme-key"
keys = { unlisted = "accept", from = "header:X-API-Key" }
routes = [{ path = "/members", visitor = false, deny = true }, {}]
limits.search = { per = "global", rate = "1/hour", challenge = true, match.path = "/search/**" }
limits.strict = { per = "ip", rate = "1/hour", match.path = "/search/strict" }
limits.reader = { per = "visitor", rate = "2/hour", match.path = "/read" }
"""


@pytest.fixture(params=["memory", "redis"])
async def site(request, start_gateway, start_redis):
    store = start_redis().toml if request.param == "redis" else ""
    site = await start_gateway(VISITORS + BEHIND_US + store + LIMITS)
    first = await site.request("/search/strict", headers=BROWSER)
    assert first.status == 200 and "Set-Cookie" not in first.headers
    return site


async def test_a_challenge_lets_browsers_and_keys_through(site, origin):
    page = await site.request("/search", headers=BROWSER)
    assert (page.status, page.headers["Refresh"][:2]) == (429, "2;")
    assert page.headers["Cache-Control"] == "no-store" and "Retry-After" in page.headers
    assert page.headers["Set-Cookie"].endswith("Max-Age=2592000; Path=/; HttpOnly; SameSite=Lax")
    visitor = cookie_from(page)
    visitor["Cookie"] = f"a=b; {visitor['Cookie']}"
    assert await site.statuses(3, "/search", headers=visitor) == [200] * 3
    assert origin.requests[-1].headers.getall("Cookie") == ["a=b"]
    assert (await site.request("/search", key="acme-key")).status == 200
    assert (await site.request("/search", key="made-up")).status == 429

    odd = await site.request("//search?a=//other.test/\xff", headers=BROWSER)
    assert odd.headers["Refresh"] == "2; url=?a=//other.test/%FF"
    odd = await site.request("/search//javascript:1", headers=BROWSER)
    assert odd.headers["Refresh"] == "2; url=./javascript:1"

    form = await site.request("/search", "POST", headers=BROWSER, body=b"q=1")
    assert b"send the form again" in form.body and "Refresh" not in form.headers
    assert (await site.request("/search", "POST", headers=cookie_from(form))).status == 200

    script = {"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Mode": "cors"}
    fetched = await site.request("/search", headers=script | {"X-Forwarded-Proto": "https"})
    assert fetched.json["error"] == "rate_limited" and "Refresh" not in fetched.headers
    assert fetched.headers["Set-Cookie"].endswith("; Secure")

    for path, headers in [
        ("/search", {"User-Agent": "git/2.47.0", "Accept": "*/*"}),
        ("/search", SEARCH_CRAWLER),
        ("/search", {"Accept": "application/atom+xml, application/xhtml+xml"}),
        ("/search", BROWSER | {"User-Agent": "Miniflux/2.2 (+https://miniflux.app)"}),
        ("/search", BROWSER | {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}),
        ("/search/strict", BROWSER),  # a cookie would not help
    ]:
        refusal = await site.request(path, headers=headers)
        assert refusal.status == 429 and int(refusal.headers["Retry-After"]) > 3000
        assert "Set-Cookie" not in refusal.headers and "Refresh" not in refusal.headers


async def test_visitor_is_a_source_and_a_condition(site):
    one, other = [cookie_from(await site.request("/search", headers=BROWSER)) for _ in range(2)]
    assert await site.statuses(3, "/read") == [200] * 3
    for visitor in one, other:
        assert await site.statuses(3, "/read", headers=visitor) == [200, 200, 429]
    assert "Refresh" not in (await site.request("/read", headers=one)).headers
    assert (await site.request("/members", headers=one)).status == 200
    assert (await site.request("/members", headers={"Cookie": one["Cookie"] + "0"})).status == 403

    await site.reload("secret = ", f'secret = "{"n" * 32}" #')
    assert (await site.request("/members", headers=one)).status == 403


async def test_the_owners_page_restyles_the_waiting_page(start_gateway):
    toml = VISITORS + 'responses.page = "own.html"\n' + LIMITS
    site = await start_gateway(toml, files={"own.html": "<h2>{title}</h2>{message}"})
    await site.request("/search")
    page = await site.request("/search", headers=BROWSER)
    assert page.body.startswith(b"<h2>One moment, please</h2>This site is very busy.")
    assert page.headers["Refresh"][:2] == "2;"


async def test_a_shed_browser_comes_back_ahead_and_more_cookies_earn_no_more(start_gateway, origin):
    origin.answer = gate = Gate()
    site = await start_gateway(VISITORS + BEHIND_US + ADMIN, "queue = { in_flight = 1, size = 0 }")
    wires = [await site.begin("/hold", ip="192.0.2.1")]
    await until(lambda: gate.held)

    async def shed(ip, headers=BROWSER):
        page = await site.request("/", headers=headers, ip=ip)
        assert (page.status, page.headers["Refresh"][:2]) == (503, "2;")
        return page

    collected = [cookie_from(await shed("198.51.100.1")) for _ in range(3)]
    reader = cookie_from(await shed("203.0.113.7"))
    assert "Set-Cookie" not in (await shed("203.0.113.7", reader)).headers
    assert "Set-Cookie" not in (await site.request("/", headers=SEARCH_CRAWLER)).headers

    await site.reload("size = 0", "size = 9")
    arrivals = [("/stranger", BROWSER), *(("/collector", each) for each in collected)]
    for number, (path, headers) in enumerate([*arrivals, ("/reader", reader)], 1):
        # A POST, since a newcomer's GET now waits only briefly.
        wires.append(await site.begin(path, "POST", headers=headers, ip=f"198.18.0.{number}"))
        await site.metric_reaches(number, "gateway_queue_depth")
    gate.opened.set()
    await asyncio.gather(*(wire.response() for wire in wires))
    for wire in wires:
        wire.close()
    order = [request.target for request in origin.requests[1:]]
    assert order[0] == "/collector" and order.index("/reader") < 3
    assert order.index("/reader") < order.index("/stranger")

"""The waiting page in Chromium."""

import asyncio
import contextlib

import pytest
import trustme

from tests.support.edges import Edge
from tests.support.origin import Gate, response_bytes
from tests.support.visitors import VISITORS
from tests.support.waiting import until

CHALLENGE = """
limits.search = { per = "global", rate = "1/hour", challenge = true, match.path = "/search" }
"""
SITE = b"""<!doctype html><title>The site</title><link rel="icon" href="data:,">
<form method="post" action="/search"><input name="q" value="tea"><button>Search</button></form>"""
WAITING = "One moment, please"


class Person:
    def __init__(self, browser):
        self.browser = browser

    async def go(self, url):
        await asyncio.to_thread(self.browser.get, url)

    async def sees(self, title):
        await until(lambda: asyncio.to_thread(lambda: self.browser.title == title))

    def set(self, setting, **options):
        self.browser.execute_cdp_cmd(setting, options)

    @property
    def cookies(self):
        return self.browser.execute_cdp_cmd("Network.getAllCookies", {})["cookies"]


@pytest.fixture
def person(page, origin):
    """Has JavaScript off."""

    async def answer(request, wire):
        return response_bytes(SITE, headers={"Content-Type": "text/html"})

    origin.answer = answer
    person = Person(page.browser)
    person.set("Emulation.setScriptExecutionDisabled", value=True)
    person.set("Security.setIgnoreCertificateErrors", ignore=True)
    yield person
    person.set("Emulation.setScriptExecutionDisabled", value=False)
    person.set("Security.setIgnoreCertificateErrors", ignore=False)
    person.set("Network.clearBrowserCookies")


async def passes_the_challenge(person, url):
    await person.go(f"{url}/search")
    await person.sees("The site")
    assert person.cookies == []
    await person.go(f"{url}/search?q=a%20b#results")
    await person.sees("The site")
    assert person.browser.current_url == f"{url}/search?q=a%20b"
    (cookie,) = person.cookies
    assert cookie["httpOnly"] and cookie["secure"] == url.startswith("https")


async def test_it_loads_the_same_url_again_without_javascript(person, start_gateway, origin):
    await passes_the_challenge(person, (await start_gateway(VISITORS + CHALLENGE)).url)
    assert "Cookie" not in origin.requests[-1].headers


async def test_behind_tls(person, start_gateway):
    certificate = trustme.CA().issue_cert("127.0.0.1")
    pem = certificate.private_key_and_cert_chain_pem.bytes().decode()
    tls = 'server.tls = { listen = "127.0.0.1:0", cert = "site.pem", key = "site.pem" }\n'
    site = await start_gateway(VISITORS + CHALLENGE + tls, files={"site.pem": pem})
    await passes_the_challenge(person, site.urls[-1])


@pytest.mark.parametrize("name", ["nginx", "caddy"])
async def test_through_a_proxy_that_asks(person, start_gateway, origin, tmp_path, name):
    decide = f'decide = {{ listen = "127.0.0.1:0", proxy = "{name}" }}  # no upstreams.\n'
    gateway = await start_gateway(decide + VISITORS + CHALLENGE)
    with contextlib.ExitStack() as stack:
        edge = Edge(name, tmp_path)
        stack.callback(edge.stop)
        await edge.start(gateway.port, origin.port, 0, {})
        await passes_the_challenge(person, edge.url)


async def test_a_form_is_sent_again_only_by_its_sender(person, start_gateway, origin):
    site = await start_gateway(VISITORS + CHALLENGE)
    await person.go(f"{site.url}/search")
    await asyncio.to_thread(lambda: person.browser.find_element("tag name", "button").click())
    await person.sees("Please send the form again")
    await asyncio.to_thread(person.browser.refresh)
    await person.sees("The site")
    assert [(each.start[:4], each.body) for each in origin.requests[1:]] == [("POST", b"q=tea")]


async def test_with_cookies_blocked_it_waits_for_room(start_browser, start_gateway, origin):
    origin.answer = gate = Gate()
    site = await start_gateway(VISITORS, "queue = { in_flight = 1, size = 0 }")
    blocked = {"profile.default_content_setting_values.cookies": 2}
    with await site.begin("/hold"), await asyncio.to_thread(start_browser, blocked) as browser:
        await until(lambda: gate.held)
        person = Person(browser)
        await person.go(f"{site.url}/article")
        await person.sees(WAITING)
        assert "allow cookies" in browser.page_source and person.cookies == []
        gate.opened.set()
        await until(lambda: any(each.target == "/article" for each in origin.requests))

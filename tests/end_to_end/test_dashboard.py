"""The dashboard in headless Chromium, against the real command."""

import asyncio
import json
import os
import shutil
import signal
from urllib.parse import urlsplit

import pytest
from selenium import webdriver

from tests.support.gateway import ADMIN
from tests.support.waiting import until

NO_TOKEN = 'admin = { listen = "127.0.0.1:0" }\n'
PLAN = """
server = { trusted_proxies = ["127.0.0.1"] }
clients.acme = { keys = ["acme-key-0123456789"] }
limits.plan = { per = "client", rate = "3/day" }
"""
KEY = "acme-key-0123456789"
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium and driver, "these tests need chromium and chromedriver on PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium's sandbox does not run as root
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given the driver's path, selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get("about:blank")
        yield browser


class Page:
    """Whatever waits on the browser runs in a thread, since the origin shares the test's loop."""

    def __init__(self, browser):
        self.browser = browser

    async def open(self, gateway, fragment="#token=sesame"):
        await asyncio.to_thread(self.browser.get, f"{gateway.admin_url}/{fragment}")

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self.browser.execute_script, script, *arguments)

    async def texts(self, selector):
        """Of the visible matches, read in one step so that no redraw comes between."""
        texts = await self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(node => node.checkVisibility()).map(node => node.innerText)",
            selector,
        )
        return [" ".join(text.split()) for text in texts]

    async def shows(self, selector, *parts):
        async def shown():
            return any(all(part in text for part in parts) for text in await self.texts(selector))

        await until(shown)

    async def lists(self, selector, expected):
        async def listed():
            return await self.texts(selector) == expected

        await until(listed)

    async def click(self, selector):
        await asyncio.to_thread(lambda: self._find(selector).click())

    async def type(self, selector, text):
        await asyncio.to_thread(lambda: self._find(selector).send_keys(text))

    async def reset(self, confirm=True):
        await self.click("#reset")
        alert = self.browser.switch_to.alert
        await asyncio.to_thread(alert.accept if confirm else alert.dismiss)

    def _find(self, selector):
        return self.browser.find_element("css selector", selector)


@pytest.fixture
def page(browser, start_gateway):
    """Asks for `start_gateway` so that the page is left before its gateway stops."""
    browser.set_window_size(1280, 900)
    yield Page(browser)
    browser.get("about:blank")
    browser.get_log("performance")
    # Chromium itself logs a 401 or a lost connection, under "network".
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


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
    await page.shows("#refused tbody", "acme plan 5", "acme trial shadow", "192.0.2.7 plan 1")
    await page.lists("#busiest tbody tr", ["acme plan 8", "192.0.2.7 plan 4"])
    height = "return document.querySelector(arguments[0]).getBBox().height"
    for band in ("plan] path.allowed", "plan] path.refused", "trial] path.shadow"):
        assert await page.run(height, f"[aria-label={band}") > 0


async def test_a_subject_is_looked_up_and_reset_only_when_confirmed(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN)
    await gateway.statuses(4, key=KEY)
    await page.open(gateway)
    await page.shows("#refused button", "acme")
    await page.click("#refused button")
    await page.shows("#usage", "acme", "3 of 3", "waits")
    await page.reset(confirm=False)
    assert await gateway.statuses(1, key=KEY) == [429]
    await page.reset()
    await page.shows("#allowances", "Reset the allowances of acme", "0 of 3")
    assert await gateway.statuses(4, key=KEY) == [200, 200, 200, 429]
    await gateway.stop()  # so that its log is complete
    assert len(gateway.events("reset")) == 1


async def test_a_typed_address_is_looked_up_and_kept_current(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN)
    await page.open(gateway)
    await page.shows("#allowances", "Look up")
    await page.type("#who", "2001:db8::/64\n")
    await page.shows("#usage", "0 of 3")
    await gateway.statuses(2, ip="2001:db8::1")
    await page.shows("#usage", "2 of 3")


@pytest.mark.parametrize("name", ["<img src=x onerror=alert(1)>", "__proto__", "a/../b%2F?c#100%"])
async def test_a_hostile_name_stays_text_and_can_be_reset(start_gateway, page, name):
    gateway = await start_gateway(ADMIN + PLAN.replace("clients.acme", f'clients."{name}"'))
    await gateway.statuses(4, key=KEY)
    await page.open(gateway)
    await page.lists("#refused button", [name])
    await page.click("#refused button")
    await page.shows("#usage", name, "3 of 3")
    await page.reset()
    await page.shows("#outcome", f"Reset the allowances of {name}")
    assert await page.run("return document.images.length") == 0
    assert await gateway.statuses(1, key=KEY) == [200]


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


async def test_with_no_token_configured_a_reset_is_refused_and_explained(start_gateway, page):
    gateway = await start_gateway(NO_TOKEN + PLAN)
    await gateway.statuses(4, key=KEY)
    await page.open(gateway, "")
    await page.shows("#refused button", "acme")
    await page.click("#refused button")
    await page.shows("#usage", "3 of 3")
    await page.reset()
    await page.shows("#outcome", "Could not reset", "needs a token")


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
    await page.lists("#limits h3", [*(f"n{n}" for n in range(11)), "n250"])
    await page.type("#filter", "N299")
    await page.lists("#limits h3", ["n299"])


async def test_a_queue_a_drain_an_outage_and_a_restart_are_shown(start_gateway, page, gate):
    gateway = await start_gateway(ADMIN + PLAN, "queue = { in_flight = 1, max_wait = '1min' }")
    await page.open(gateway)
    await page.shows("#upstreams", "0 of 100")
    wires = [await gateway.begin("/hold") for _ in range(3)]
    await page.lists("#upstreams tbody td", ["api", "1 of 1", "2 of 100", "1"])
    await page.shows("#limits", "allowed 3 in all")
    gateway.process.send_signal(signal.SIGTERM)
    await page.shows("#alerts", "Draining")
    gate.opened.set()
    await page.shows("#alerts", "cannot be reached")
    for wire in wires:
        wire.close()
    await start_gateway(ADMIN.replace("127.0.0.1:0", urlsplit(gateway.admin_url).netloc) + PLAN)
    await page.shows("#limits", "allowed 0 in all")
    band = await page.run("return document.querySelector('.chart .allowed').getBBox()")
    assert band["y"] + band["height"] == pytest.approx(100)  # the fall to 0 is no negative rate
    assert await page.texts("#alerts p") == []


@pytest.mark.outage
async def test_the_loss_of_redis_is_announced_with_its_effect(start_gateway, page, redis):
    store = f'store = {{ url = "{redis.url}", timeout = "5s", on_failure = "deny" }}\n'
    gateway = await start_gateway(store + ADMIN + PLAN)
    await page.open(gateway)
    await page.shows("#summary", "Redis connected")
    redis.stop()
    await page.shows("#alerts", "Redis is away", "503")
    await gateway.statuses(2, key=KEY)
    await page.shows("#alerts", "Requests are failing", "store_unavailable (2 in all)")


async def test_the_page_fits_a_phone_and_talks_only_to_its_gateway(start_gateway, page):
    gateway = await start_gateway(ADMIN + PLAN.replace("acme =", f"{'long' * 15} ="))
    await gateway.statuses(4, key=KEY)
    page.browser.set_window_size(360, 800)
    await page.open(gateway)
    await page.shows("#refused button", "long")
    await page.click("#refused button")
    await page.shows("#usage", "3 of 3")
    assert await page.run("return document.documentElement.scrollWidth") <= 360
    events = [json.loads(e["message"])["message"] for e in page.browser.get_log("performance")]
    urls = [
        e["params"]["request"]["url"]
        for e in events
        if e["method"] == "Network.requestWillBeSent"
        and e["params"]["documentURL"].startswith(gateway.admin_url)
    ]
    assert f"{gateway.admin_url}/api/top" in urls
    assert [url for url in urls if not url.startswith((f"{gateway.admin_url}/", "data:"))] == []
    assert page.browser.get_log("browser") == []

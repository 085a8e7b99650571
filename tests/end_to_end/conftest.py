"""Headless Chromium, for the pages that the gateway serves."""

import asyncio
import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from tests.support.waiting import until

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def start_browser(tmp_path_factory):
    return lambda preferences: _chromium(tmp_path_factory.mktemp("chromium"), preferences)


@pytest.fixture(scope="session")
def browser(start_browser):
    with start_browser({}) as browser:
        browser.get("about:blank")
        yield browser


def _chromium(profile, preferences):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium and driver, "these tests need chromium and chromedriver on PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*FLAGS, f"--user-data-dir={profile}"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium's sandbox does not run as root
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    options.add_experimental_option("prefs", preferences)
    # Given the driver's path, selenium downloads nothing.
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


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
        await self._until(selector, lambda texts: any(all(p in t for p in parts) for t in texts))

    async def lists(self, selector, expected):
        await self._until(selector, lambda texts: texts == expected)

    async def _until(self, selector, holds):
        async def held():
            await asyncio.sleep(0.1)  # each look costs the browser more than a poll does
            return holds(await self.texts(selector))

        try:
            await until(held)
        except AssertionError:
            pytest.fail(f"{selector} shows {await self.texts(selector)}")

    async def press(self, selector, label):
        """The button with this label, inside what the selector matches."""
        find = (
            "return [...document.querySelectorAll(`${arguments[0]} button`)]"
            ".find(node => node.checkVisibility() && node.innerText === arguments[1])"
        )
        button = await until(lambda: self.run(find, selector, label))
        await asyncio.to_thread(button.click)

    async def type(self, selector, text):
        """In place of what is there."""
        keys = (Keys.CONTROL, "a", Keys.NULL, Keys.BACKSPACE, text)
        await asyncio.to_thread(lambda: self._find(selector).send_keys(*keys))

    async def act(self, selector, label, **fields):
        """Press an action's button, fill in its dialog, and confirm."""
        await self.press(selector, label)
        for name, text in fields.items():
            await self.type(f"dialog [name={name.rstrip('_')}]", text)
        await until(lambda: self.run("return !document.querySelector('#confirm').disabled"))
        await asyncio.to_thread(lambda: self._find("#confirm").click())

    async def drag(self, selector, start, end):
        """Between these fractions of the element's width."""

        def perform():
            node = self._find(selector)
            first, last = (round((each - 0.5) * node.size["width"]) for each in (start, end))
            chain = ActionChains(self.browser, duration=20).move_to_element_with_offset(
                node, first, 0
            )
            chain.click_and_hold().move_by_offset(last - first, 0).release().perform()

        await asyncio.to_thread(perform)

    async def escape(self):
        await asyncio.to_thread(ActionChains(self.browser).send_keys(Keys.ESCAPE).perform)

    def urls(self, gateway):
        """All that its page has requested."""
        log = (json.loads(e["message"])["message"] for e in self.browser.get_log("performance"))
        sent = (event["params"] for event in log if event["method"] == "Network.requestWillBeSent")
        return [e["request"]["url"] for e in sent if e["documentURL"].startswith(gateway.admin_url)]

    async def in_view(self, selector):
        return await self.run(
            "const box = document.querySelector(arguments[0]).getBoundingClientRect();"
            "return box.width > 0 && box.top >= 0 && box.left >= 0"
            " && box.bottom <= innerHeight && box.right <= innerWidth",
            selector,
        )

    def resize(self, width, height):
        """The viewport, since a window cannot be as narrow as a phone."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def _find(self, selector):
        return self.browser.find_element("css selector", selector)


@pytest.fixture
def page(browser, start_gateway):
    """Asks for `start_gateway` so that the page is left before its gateway stops."""
    page = Page(browser)
    page.resize(1280, 900)
    yield page
    browser.get("about:blank")
    browser.get_log("performance")
    # Chromium itself logs a 401 or a lost connection, under "network".
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []

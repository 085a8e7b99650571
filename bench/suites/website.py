"""`gateway init website`, unedited, under crawlers, in a rush and on a calm day.

The sites mostly sleep, so the runs of one scenario go on at once, each with its own gateway.
"""

import asyncio
import itertools
import random
import subprocess
import tomllib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from ipaddress import IPv4Address
from typing import NamedTuple

import uvloop

from bench import backends
from bench.host import Failure
from bench.load.people import Browser, Site
from bench.proxies import gateway
from bench.rig import LOOPBACK, Rig, free_port
from bench.table import Figures, Table
from gateway.addresses import ADDRESSES, Networks
from gateway.config.visitors import Visitors
from gateway.identity.visitors import VisitorCookies
from gateway.simulation.formats import LineReader
from gateway.simulation.reading import Log

_SECONDS = 30
_FINDING_CAPACITY = 10  # the first seconds, whose readers are reported apart
_READERS_A_SECOND = 4
_READERS_PATIENCE = 6
_RUSH_PATIENCE = 5, 15  # from the least to the most
_PAGES, _READING_TIME = 3, 1
_ASSETS = 300


class Running(NamedTuple):
    site: Site
    port: int
    cookies: VisitorCookies

    def cookie_for(self, address: str) -> str:
        """As from an earlier waiting page."""
        return self.cookies.issue(ADDRESSES[address], False).partition(";")[0]


async def _start(rig: Rig, site: Site, workers: int = 1) -> Running:
    rig.callback((await site.listen(site_port := free_port())).close)
    path, port = rig.path("gateway.toml"), free_port()
    subprocess.run(
        [*gateway.COMMAND, "init", "website", "-c", path], check=True, capture_output=True
    )
    text = path.read_text()
    if workers > 1:
        text = text.replace("[server]", f"[server]\nworkers = {workers}")
        path.write_text(text + gateway.store(backends.redis(rig), "local"))
    variables = (
        f"GATEWAY_LISTEN={LOOPBACK}:{port}",
        f"GATEWAY_ADMIN_LISTEN={LOOPBACK}:{free_port()}",
        f"GATEWAY_UPSTREAM=http://{LOOPBACK}:{site_port}",
    )
    command = "env", *variables, *gateway.COMMAND, "run", "-c", path
    # The greeting is malformed, so that the gateway answers it and the start stays cold.
    rig.serve(port, *command, pinned=True, greeting=b"?\r\n\r\n")
    return Running(site, port, VisitorCookies(Visitors(**tomllib.loads(text)["visitors"])))


def _addresses(first: str) -> Iterator[str]:
    return (str(IPv4Address(first) + number) for number in itertools.count())


async def _arrivals(rate: float, arrive: Callable[[float], Awaitable[None]]) -> None:
    """At random, for `_SECONDS`. Each is told when it came."""
    clock, chance, due = asyncio.get_running_loop().time, random.Random(0), 0.0
    began = clock()
    async with asyncio.TaskGroup() as group:
        while (due := due + chance.expovariate(rate)) < _SECONDS:
            await asyncio.sleep(began + due - clock())
            group.create_task(arrive(due))


async def _crawled(running: Running, cookie: Callable[[], str]) -> Figures:
    clock = asyncio.get_running_loop().time
    crawlers, readers = _addresses("127.64.0.1"), _addresses("127.32.0.1")
    returning = itertools.cycle([False, True])
    early, later, times, waits = [], [], [], []

    async def crawl(when: float) -> None:
        await Browser(running.port, next(crawlers), cookie()).ask()

    async def read(when: float) -> None:
        if when > _SECONDS - _READERS_PATIENCE:  # the crawler would stop before it gave up
            return
        address, began = next(readers), clock()
        reader = Browser(running.port, address, running.cookie_for(address) * next(returning))
        arrived = await reader.load(_READERS_PATIENCE)
        (early if when < _FINDING_CAPACITY else later).append(arrived)
        if when >= _FINDING_CAPACITY:
            times.append(clock() - began)
            waits.extend(reader.waits_with_cookie)

    crawling = _arrivals(3 * running.site.capacity, crawl)
    await asyncio.gather(crawling, _arrivals(_READERS_A_SECOND, read))
    return {
        "Readers served": sum(later) / len(later),
        "Longest wait, s": max(times),
        "Longest wait with a cookie, s": max(waits),
        f"Served in the first {_FINDING_CAPACITY} s": sum(early) / len(early),
    }


def crawlers(rig: Rig) -> Table:
    async def run() -> dict[str, Figures]:
        plain, copying, collecting, fleet = [
            await _start(rig, Site(8, 0.1), workers) for workers in (1, 1, 1, 4)
        ]
        copied = copying.cookie_for("127.16.0.1")
        await asyncio.sleep(2)  # for the workers to count each other
        runs = {
            "No cookies": _crawled(plain, str),
            "One copied cookie": _crawled(copying, lambda: copied),
            "Cookies collected by one address": _crawled(
                collecting, lambda: collecting.cookie_for("127.16.0.1")
            ),
            "No cookies, four workers": _crawled(fleet, str),
        }
        return dict(zip(runs, await asyncio.gather(*runs.values()), strict=True))

    rows = uvloop.run(run())
    caption = (
        "A crawler with browsers' headers and a new address for each request, at three times the"
        f" capacity. The share of readers who got their page within {_READERS_PATIENCE} s, from"
        f" {_FINDING_CAPACITY} s after a cold start. Half of them come with a cookie. One run."
    )
    faults = [
        f"{name}: too few readers were served, or too slowly"
        for name, row in rows.items()
        if row["Readers served"] < 0.95 or row["Longest wait with a cookie, s"] >= 1
    ]
    return Table(caption, rows, faults)


def rush(rig: Rig) -> Table:
    async def run() -> Figures:
        site, port, _ = await _start(rig, Site(4, 0.1))
        clock, addresses, finished = asyncio.get_running_loop().time, _addresses("127.64.0.1"), []
        began = clock()

        async def visit(when: float) -> None:
            browser = Browser(port, next(addresses))
            patience = random.Random(when).uniform(*_RUSH_PATIENCE)
            for page in range(_PAGES):
                await asyncio.sleep(_READING_TIME if page else 0)
                if not await browser.load(patience):
                    return
            finished.append(clock() - began)

        await _arrivals(5 * site.capacity / _PAGES, visit)
        possible = site.capacity * max(finished, default=_SECONDS) / _PAGES
        return {
            "Work for those who finished": len(finished) * _PAGES / site.served,
            "Finished, of those who could": len(finished) / possible,
            "Finished": len(finished),
        }

    row = uvloop.run(run())
    caption = (
        f"People come at five times the capacity for {_SECONDS} s, from a cold start. Each needs"
        f" {_PAGES} pages, and gives up after {_RUSH_PATIENCE[0]} to {_RUSH_PATIENCE[1]} s"
        " without one. One run."
    )
    met = row["Work for those who finished"] >= 0.85 and row["Finished, of those who could"] >= 0.7
    return Table(caption, {"Rush": row}, [] if met else ["too few people finished"])


class Logged(NamedTuple):
    second: int
    address: str
    method: str
    target: str
    status: int

    @property
    def is_attack(self) -> bool:
        probes = self.status in (403, 404) and ("/." in self.target or ".php" in self.target)
        return probes or (self.method == "POST" and "xmlrpc.php" in self.target)


def _day(rig: Rig) -> list[Logged]:
    if not (path := rig.options.access_log):
        return list(_invented_day())
    lines = path.read_text(errors="replace").splitlines()
    if not (entries := list(Log(str(path), [lines], LineReader((), Networks())))):
        raise Failure(f"{path} has no request in a format that `gateway simulate` reads")
    entries = [each for each in entries if each.method != "PRI"]  # HTTP/2's preface, not a request
    return [Logged(e.time // 10**6, e.peer.text, e.method, e.target, e.status) for e in entries]


def _invented_day() -> Iterator[Logged]:
    """Readers of pages with assets, a few of which are missing, and now and then a scanner."""
    chance = random.Random(0)
    for second in range(300):
        address = f"198.18.{chance.randrange(200)}.7"
        if second % 50 == 0:
            yield from (
                Logged(second, f"198.19.0.{second % 251}", "GET", f"/{n}.php", 404)
                for n in range(40)
            )
        yield Logged(second, address, "GET", f"/articles/{second}", 200)
        for asset in range(chance.randrange(30)):
            status = 404 if chance.random() < 0.05 else 200
            yield Logged(second, address, "GET", f"/assets/{asset}", status)


def calm_day(rig: Rig) -> Table:
    day = _day(rig)
    attackers = {each.address for each in day if each.is_attack}
    networks: dict[str, int] = defaultdict(itertools.count().__next__)
    hosts: dict[str, int] = defaultdict(itertools.count().__next__)

    def on_loopback(address: str) -> str:
        """Neighbours stay neighbours."""
        network = networks[address.rpartition(".")[0] or address]
        return str(IPv4Address("127.64.0.1") + (network << 8) + hosts[address] % 254)

    async def replay(requests: list[Logged], seconds: float) -> Figures:
        _, port, _ = await _start(rig, Site(8, seconds))
        row = dict.fromkeys(("People's requests", "Refused", "Cookies", "Attacks refused"), 0)

        async def send(request: Logged) -> None:
            browser = Browser(port, on_loopback(request.address))
            answer = await browser.ask(request.target, request.method, request.status or 200)
            if request.address in attackers:
                row["Attacks refused"] += not answer.from_site
            else:
                row["People's requests"] += 1
                row["Refused"] += not answer.from_site
                row["Cookies"] += bool(browser.cookie)

        for _, together in itertools.groupby(requests, lambda each: each.second):
            await asyncio.gather(*map(send, together))
        return row

    assets = [Logged(0, "192.0.2.1", "GET", f"/assets/{n}", 200) for n in range(_ASSETS)]
    rows = {
        "An access log" if rig.options.access_log else "A made-up day": uvloop.run(
            replay(day, 0.002)
        ),
        f"{_ASSETS} assets at once": uvloop.run(replay(assets, 0.1)),
    }
    caption = (
        "Each from a cold start, with browsers' headers. A second's requests go at once, and the"
        " time between is left out, which only makes the limits stricter. People are the addresses"
        " that probe for no script or hidden file, and post nothing to XML-RPC."
    )
    faults = [
        f"{name}: a person noticed" for name, r in rows.items() if r["Refused"] or r["Cookies"]
    ]
    return Table(caption, rows, faults)


SCENARIOS = {each.__name__.replace("_", "-"): each for each in (crawlers, rush, calm_day)}

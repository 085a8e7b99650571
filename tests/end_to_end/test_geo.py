"""[geo], in a running gateway and in the commands."""

import asyncio
import json

import pytest

from tests.support.gateway import command
from tests.support.geo import ipinfo_lite, write_database
from tests.support.waiting import until
from tests.support.wire import Wire

TOML = """
server.trusted_proxies = "127.0.0.1"
geo.files = "places.mmdb"
routes = [{ country = "DE", deny = true }, {}]
limits.networks = { per = "asn", rate = "2/hour" }
"""


@pytest.fixture
def database(tmp_path):
    return write_database(tmp_path / "places.mmdb", ipinfo_lite)


async def statuses(gateway, *addresses):
    return [(await gateway.request(ip=ip)).status for ip in addresses]


async def test_workers_and_decide_share_a_limit_and_follow_the_file(
    start_gateway, database, start_redis
):
    gateway = await start_gateway(
        TOML.replace("places.mmdb", str(database))
        + f'store = {{ url = "{start_redis().url}", timeout = "5s" }}\n'
        + 'server.workers = 2\ndecide = { listen = "127.0.0.1:0", proxy = "caddy" }\n',
        arguments=["run", "--listen", "127.0.0.1:0", "--watch"],
    )
    callers = "192.0.2.1", "2001:db8::1", "192.0.2.2", "198.51.100.1", "203.0.113.1"
    assert await statuses(gateway, *callers) == [200, 200, 429, 403, 200]
    question = {"X-Forwarded-Method": "GET", "X-Forwarded-Uri": "/", "X-Forwarded-Host": "a.test"}
    with await Wire.to(int(gateway.urls[-1].rpartition(":")[2])) as wire:
        answers = [await wire.request(headers=question, ip=ip) for ip in callers[2:]]
    assert [answer.status for answer in answers] == [429, 403, 200]

    database.write_bytes(b"half a download")
    await until(lambda: gateway.events("reload_failed"))
    assert await statuses(gateway, "192.0.2.3", "198.51.100.2") == [429, 403]

    moved = {"192.0.2.0/24": (64500, "DE"), "198.51.100.0/24": (64502, "NL")}
    await asyncio.to_thread(write_database, database, ipinfo_lite, moved)
    await until(lambda: gateway.events("reloaded"))
    assert await statuses(gateway, *["192.0.2.3"] * 4) == [403] * 4
    assert await statuses(gateway, *["198.51.100.2"] * 3) == [200, 200, 429]


def test_explain_and_simulate_look_addresses_up(database):
    folder = database.parent
    (folder / "gateway.toml").write_text('upstreams.api.url = "http://127.0.0.1:9000"' + TOML)
    shown = command("explain", "GET", "/", "--ip", "198.51.100.1", cwd=folder).stdout
    assert "198.51.100.1 (AS64501, DE)" in shown and "routes[0]: in DE" in shown
    log = "".join(
        f'{ip} - - [29/Jan/2025:10:00:00 +0000] "GET / HTTP/1.1" 200 5\n'
        for ip in ("192.0.2.1", "192.0.2.2", "2001:db8::1", "198.51.100.1")
    )
    found = json.loads(command("simulate", "--json", "-", input=log, cwd=folder).stdout)
    assert (found["refused"], found["denied"]) == (2, 1)
    assert found["limits"]["networks"]["top"] == [{"subject": "AS64500", "refused": 1}]

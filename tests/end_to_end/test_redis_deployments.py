"""The gateway under the documented ACL, and after a kill while Redis is down."""

import signal
import sqlite3
from contextlib import closing, suppress

import pytest

from tests.end_to_end.test_changes import QUOTA, SITE, api, status
from tests.policies.test_redis_client import documented_acl
from tests.support.stores import ALGORITHMS
from tests.support.waiting import until


async def test_the_documented_acl_allows_all_that_the_gateway_does(start_gateway, redis):
    redis.call(*documented_acl())
    rates = "".join(
        f'limits.{each} = {{ per = "client", rate = "9/min", algorithm = "{each}" }}\n'
        for each in ALGORITHMS
    )
    url = f"redis://gateway:PASSWORD@127.0.0.1:{redis.port}/1"
    gateway = await start_gateway(
        f'store = {{ url = "{url}", timeout = "5s" }}\n{SITE}{QUOTA}{rates}'
        'limits.open = { per = "client", in_flight = 2 }\n',
        'queue = { rate = "99/s", in_flight = 2 }',
    )
    assert await gateway.statuses(4, key="acme-key") == [200, 200, 200, 429]
    for method, path, body in [
        ("POST", "/api/bans", {"who": "zen"}),
        ("DELETE", "/api/bans/zen", None),
        ("POST", "/api/grants", {"client": "acme", "limit": "monthly", "units": 1}),
        ("GET", "/api/usage", None),
        ("DELETE", "/api/usage/acme", None),
    ]:
        assert (await api(gateway, method, path, body)).status == 200, path
    await gateway.stop()
    assert redis.call("ACL", "LOG") == []


@pytest.mark.outage
async def test_a_ban_holds_after_a_kill_and_a_start_without_redis(start_gateway, redis, tmp_path):
    file = tmp_path / "shared.db"
    toml = f'store = {{ url = "{redis.url}", timeout = "5s", file = "{file}" }}\n{SITE}'
    first = await start_gateway(toml)
    await api(first, "POST", "/api/bans", {"who": "acme"})

    def is_saved():
        read_only = f"{file.as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(read_only, uri=True)) as database:
            return database.execute("SELECT 1 FROM saved_changes").fetchone()

    await until(is_saved)
    await first.stop(signal.SIGKILL)
    redis.stop()
    second = await start_gateway(toml + "server.workers = 2\n")
    assert await second.statuses(8, key="acme-key") == [403] * 8
    assert await status(second, key="zen-key") == 200
    assert [ban["who"] for ban in (await api(second, "GET", "/api/bans")).json["bans"]] == ["acme"]

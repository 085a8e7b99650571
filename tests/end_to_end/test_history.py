"""`gateway top`, /api/top and /api/history, across a fleet and across restarts."""

import asyncio
import os
import signal
import zlib
from pathlib import Path

import pytest

from tests.support.gateway import command
from tests.support.operators import call
from tests.support.waiting import until

KEY = "acme-key-0123456789"
PLAN = f"""
server.trusted_proxies = ["127.0.0.1"]
clients.acme.keys = "{KEY}"
limits.plan = {{ per = "client", rate = "3/day", match.path = "/api/**" }}
"""
ADMIN = """
admin.listen = "127.0.0.1:0"
admin.token = "sesame"
admin.tokens.viewer = { token = "viewer", role = "read" }
"""


ACL = "~gateway:* +@scripting +@read +@write +time"  # as 0.2.0 documented it


def store(redis):
    redis.call("ACL", "SETUSER", "gateway", "on", ">secret", *ACL.split())
    url = redis.url.replace("//", "//gateway:secret@")
    return f'store = {{ url = "{url}", timeout = "3s" }}\n'


async def get(gateway, target, token="sesame"):
    return (await gateway.admin(target, token=token)).json


async def refused(gateway, query=""):
    rows = (await get(gateway, f"/api/top{query}"))["limits"]["plan"]["refused"]
    return {row["subject"]: row["refused"] for row in rows}


async def event(gateway, kind):
    async def found():
        await asyncio.sleep(0.2)
        return [e for e in (await get(gateway, "/api/history"))["events"] if e["kind"] == kind]

    return (await until(found))[-1]


async def test_any_gateway_shows_the_sum_or_one_alone(start_gateway, redis):
    one, other, silent = await asyncio.gather(
        *(start_gateway(store(redis) + admin + PLAN) for admin in (ADMIN, ADMIN, ""))
    )
    await one.statuses(4, "/api/x", key=KEY)
    await other.statuses(5, "/api/users/1042?token=s3cret", key=KEY)
    await other.statuses(20, "/free", ip="203.0.113.9", headers={"User-Agent": "flood/1.0"})

    async def summed():
        await asyncio.sleep(0.2)
        return sum(row["requests"] for row in (await get(one, "/api/top"))["senders"]) == 29

    async def all_have_met():
        return len((await get(one, "/api/fleet"))["gateways"]) == 3

    await until(summed)
    await until(all_have_met)
    top, history = await get(one, "/api/top"), await get(one, "/api/history")
    assert await refused(one) == {"acme": 6}
    assert top["senders"][0]["subject"] == "203.0.113.9"
    assert [row["value"] for row in top["paths"]] == ["/free", "/api/users/*", "/api/x"]
    assert top["networks"][0] == {"value": "203.0.113.0/24", "requests": 20}
    assert top["user_agents"][0] == {"value": "flood/1.0", "requests": 20}
    assert sum(history["limits"]["plan"]["refused"]) == sum(history["requests"]["refused"]) == 6
    (name,) = [name for name in top["gateways"] if name.endswith(f":{other.process.pid}")]
    assert await refused(one, f"?gateway={name}&since=3d") == {"acme": 5}
    assert await refused(one, "?since=3d&until=2h") == {}
    for query, status in ("since=soon", 400), ("since=1h&until=2h", 400), ("gateway=x", 404):
        assert (await one.admin(f"/api/top?{query}", token="sesame")).status == status
    options = "--admin", one.admin_url, "--token", "sesame", "--since", "3d"
    text = " ".join((await asyncio.to_thread(command, "top", *options)).stdout.split())
    assert "plan acme 6" in text and "/api/users/* 5" in text
    assert f":{silent.process.pid}. A gateway needs [admin] listen" in text
    keys = redis.call("KEYS", "*history*")
    assert keys and all(0 < redis.call("TTL", key) <= 7 * 86_400 + 3600 for key in keys)
    stored = (redis.call("HVALS", key) for key in keys if redis.call("TYPE", key) == b"hash")
    assert not any(b"s3cret" in zlib.decompress(data) for values in stored for data in values)


@pytest.mark.parametrize("kind", ["memory", "redis"])
async def test_history_outlives_a_restart_which_is_on_the_timeline(start_gateway, request, kind):
    first = store(request.getfixturevalue("redis")) if kind == "redis" else ""
    gateway = await start_gateway(first + ADMIN + PLAN)
    await gateway.statuses(5, "/api/x", key=KEY)
    await gateway.reload("3/day", "4/day")
    assert (await gateway.admin("/api/usage/acme", "DELETE", "sesame")).status == 200
    await gateway.stop()
    await gateway.start("run", "--listen", "127.0.0.1:0")
    assert await refused(gateway) == await refused(gateway, "?since=7d") == {"acme": 2}
    history = await get(gateway, "/api/history?since=1d")
    assert [each["kind"] for each in history["events"]] == ["started", "reloaded", "restarted"]
    assert [(each["action"], each["who"]) for each in history["changes"]] == [("reset", "acme")]
    assert (await get(gateway, "/api/history", "viewer"))["changes"] is None


@pytest.mark.outage
async def test_an_outage_and_a_killed_worker_leave_their_trace(start_gateway, redis):
    gateway = await start_gateway(store(redis) + ADMIN + PLAN + "server.workers = 2")
    pid = gateway.process.pid
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]), signal.SIGKILL)
    await event(gateway, "worker_died")
    await gateway.metric_reaches(2, "gateway_workers")
    await gateway.statuses(4, "/api/x", key=KEY)
    redis.stop()
    outage = await event(gateway, "redis_down")
    assert (await get(gateway, "/api/top"))["only_this_gateway"]
    assert await refused(gateway) == {"acme": 1}
    redis.start()  # empty
    store(redis)
    await until(lambda: redis.call("KEYS", "*history:v1:60:*"))
    other = await start_gateway(store(redis) + ADMIN + PLAN)
    assert await refused(other) == {"acme": 1}
    assert (await event(other, "redis_down"))["start"] == outage["start"]


async def test_a_forgotten_client_leaves_the_history_of_every_gateway(start_gateway, redis):
    one, other, ended = await asyncio.gather(
        *(start_gateway(store(redis) + ADMIN + PLAN) for _ in range(3))
    )
    for gateway in one, other, ended:
        await gateway.statuses(4, "/api/x", key=KEY)
    await other.statuses(4, "/api/x", ip="192.0.2.7")
    await ended.stop()
    assert "acme" in await refused(one)
    assert (await call(one, "POST", "/api/forget", {"client": "acme"})).status == 200

    async def gone():
        await asyncio.sleep(0.2)
        return [await refused(each, "?since=7d") for each in (one, other)] == [{"192.0.2.7": 1}] * 2

    await until(gone)
    for gateway in one, other:
        await gateway.stop()
    keys = redis.call("KEYS", "*history:v1:*:*")
    stored = [zlib.decompress(data) for key in keys for data in redis.call("HVALS", key)]
    assert stored and not any(b"acme" in data for data in stored)

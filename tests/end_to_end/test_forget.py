"""`gateway forget`."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.end_to_end.test_backup import RUN, backup, restore
from tests.end_to_end.test_sources import JWT, bearer
from tests.support.billing import ask, exported
from tests.support.gateway import ADMIN
from tests.support.operators import call, granted
from tests.support.receiver import Receiver
from tests.support.waiting import until

FILE = f"""{ADMIN}
    clients.acme = {{ keys = "a", billing_day = 15 }}
    clients.acme2.keys = "b"
    [limits]
    monthly = {{ per = "client", quota = "4/month", notify_at = "50%", breakdown = ["day", "key"] }}
    models = {{ per = ["client", "query:model"], quota = "9/day", notify_at = "10%" }}
    ban = {{ per = "key", rate = "9/hour" }}
    logged = {{ per = ["key", "query:model"], rate = "9/hour", algorithm = "sliding_log" }}
    own_log = {{ per = "client", rate = "9/hour", algorithm = "sliding_log" }}
"""
READERS = {
    b"string": ["GET"],
    b"hash": ["HGETALL"],
    b"zset": ["ZRANGE", 0, -1],
    b"set": ["SMEMBERS"],
    b"stream": ["XRANGE", "-", "+"],
}


def stored(gateway, redis):
    """All that the store holds, as one text for each key or row."""
    if not redis:
        with closing(sqlite3.connect(gateway.folder / "gateway.db")) as file:
            return list(file.iterdump())
    texts = []
    for key in redis.call("KEYS", "*"):
        if reader := READERS.get(redis.call("TYPE", key)):
            texts.append(f"{key} {redis.call(reader[0], key, *reader[1:])}")
    return texts


def mentions(gateway, redis):
    return [text for text in stored(gateway, redis) if "acme" in text.replace("acme2", "")]


async def used_by(gateway):
    rows = (await gateway.admin("/api/usage?by=key", token="sesame")).json["usage"]
    return {(row["subject"], row["key"].partition("/")[0]): row["used"] for row in rows}


@pytest.mark.parametrize("on_redis", [False, True])
async def test_nothing_is_left_and_no_restore_brings_it_back(
    start_gateway, start_redis, start_origin, on_redis
):
    redis, receiver = on_redis and start_redis(), await Receiver().start(start_origin)
    receiver.statuses += ["503 Busy"] * 1000
    file = (f'store = {{ url = "{redis.url}", timeout = "5s" }}\n' if redis else "") + FILE
    gateway = await start_gateway(receiver.toml + file)
    serving = await start_gateway(receiver.toml + file) if redis else gateway
    for key in "ab":
        assert await serving.statuses(2, "/?model=big", key=key) == [200, 200]
    await receiver.has(4)
    for number in "5/hour", "6/hour":
        await ask(gateway, "override", "acme", "ban", number)
    await ask(gateway, "grant", "acme", "models", "5", "--reason", "acme asked")
    await ask(gateway, "grant", "acme2", "monthly", "5")
    await ask(gateway, "client", "acme", "--billing-day", "3")
    others = {("acme2", "acme2"): 2, ("acme2|big", "(other)"): 2}

    async def is_sent():
        return (await used_by(gateway)).items() >= (others | {("acme", "acme"): 2}).items()

    await until(is_sent)
    earlier = await backup(gateway)

    unsure = await ask(gateway, "forget", "acme", succeeds=False)
    assert "not yet final" in unsure.stdout and "acme|big" in unsure.stdout
    assert "--yes" in unsure.stderr and await is_sent()
    if redis:
        redis.call("CONFIG", "RESETSTAT")
    await ask(gateway, "forget", "acme", "--yes", "--reason", "acme has left")
    assert not redis or "cmdstat_scan" not in str(redis.call("INFO", "commandstats"))
    assert mentions(gateway, redis) == []
    assert sum("acme2" in text and "quota_threshold" in text for text in stored(gateway, redis))

    async def left_top():
        top = (await serving.admin("/api/top", token="sesame")).body.decode()
        return "acme2" in top and "acme" not in top.replace("acme2", "")

    await until(left_top)
    assert (await restore(gateway, earlier))["restored"]
    assert mentions(gateway, redis) == [] and await used_by(gateway) == others

    # Another store learns of it from a later backup, which also has what it has used since.
    assert await serving.statuses(1, "/?model=new", key="a") == [200]
    moved = await start_gateway(FILE)
    for content in await backup(gateway), earlier:
        await restore(moved, content)
    assert await exported(moved) == {"acme": 1, "acme|new": 1, "acme2": 2, "acme2|big": 2}
    assert "acme asked" not in (await ask(moved, "audit")).stdout


async def test_a_retry_afterwards_gets_a_masked_answer_and_changes_nothing(start_gateway, store):
    gateway = await start_gateway(store + FILE)

    async def grant(client):
        body = {"client": client, "limit": "monthly", "units": 5}
        return (await call(gateway, "POST", "/api/grants", body, key="once")).body

    first, other = await grant("acme"), await grant("acme2")
    await ask(gateway, "forget", "acme", "--yes")
    assert (await grant("acme"))["grant"] == first["grant"] | {"client": "(forgotten)"}
    assert await grant("acme2") == other and await granted(gateway) == 5


def per_claim(claim):
    return f"""{ADMIN}{JWT}
    [limits]
    monthly = {{ per = "claim:{claim}", quota = "4/month", notify_at = "25%", breakdown = "day" }}
    models = {{ per = ["claim:{claim}", "query:model"], quota = "9/day", notify_at = "10%" }}
    paced = {{ per = ["claim:{claim}", "query:page"], rate = "9/hour" }}
    logged = {{ per = "claim:{claim}", rate = "9/hour", algorithm = "sliding_log" }}
    """


@pytest.mark.parametrize("on_redis", [False, True])
async def test_usage_under_the_claim_that_names_clients_goes_too(
    start_gateway, start_redis, start_origin, on_redis
):
    redis, receiver = on_redis and start_redis(), await Receiver().start(start_origin)
    receiver.statuses += ["503 Busy"] * 1000
    store = redis.toml if redis else ""
    gateway = await start_gateway(receiver.toml + store + per_claim("org"))
    for org in "acme", "acme2":
        assert await gateway.statuses(1, "/?model=big&page=1", **bearer(org=org)) == [200]
    await receiver.has(4)
    earlier = await backup(gateway)
    assert "acme|big" in (await ask(gateway, "forget", "acme", "--yes")).stdout
    assert mentions(gateway, redis) == []
    await restore(gateway, earlier)
    assert mentions(gateway, redis) == []
    assert await exported(gateway) == {"acme2": 1, "acme2|big": 1}


async def test_another_claims_value_is_erased_only_when_that_is_said(start_gateway, store):
    own = 'own = { per = "client", quota = "9/week" }'
    gateway = await start_gateway(store + per_claim("team") + own)
    for org, team in ("42", "7"), ("7", "42"):
        await gateway.request("/?model=big", **bearer(org=org, team=team))

    async def left():
        rows = (await gateway.admin("/api/usage", token="sesame")).json["usage"]
        return sorted(f"{row['limit']} {row['subject']}" for row in rows)

    for options in [], ["--json"]:
        refused = await ask(gateway, "forget", "42", "--yes", *options, succeeds=False)
        assert "claim:team" in refused.stderr and len(await left()) == 6
    await ask(gateway, "forget", "42", "--yes", "--as", "client")
    await ask(gateway, "forget", "7", "--yes", "--as", "claim")
    assert await left() == ["models 42|big", "monthly 42", "own 7"]


async def test_a_ban_stays(start_gateway, store):
    gateway = await start_gateway(store + FILE)
    await ask(gateway, "ban", "acme")
    await ask(gateway, "grant", "acme", "monthly", "5")
    answer = await ask(gateway, "forget", "acme", "--yes", "--json")
    assert json.loads(answer.stdout) == {"forgotten": True}
    await gateway.stop()
    await gateway.start(*RUN)
    assert await gateway.statuses(1, key="a") == [403]


async def test_the_refund_of_an_open_request_leaves_no_trace(start_gateway, store, gate):
    limit = 'limits.m = { per = "client", quota = "9/month", refund_status = 200 }'
    gateway = await start_gateway(f'{store}{ADMIN}clients.acme.keys = "a"\n{limit}')
    with await gateway.begin("/hold", key="a") as wire:
        await until(lambda: exported(gateway))
        await ask(gateway, "forget", "acme", "--yes")
        gate.opened.set()
        await wire.response()
    await gateway.reload(", refund_status = 200", "")
    await gateway.request(key="a")
    assert await exported(gateway) == {"acme": 1}


@pytest.mark.outage
@pytest.mark.parametrize("file", [FILE, per_claim("org")], ids=["client", "claim"])
async def test_usage_that_a_stopped_gateway_left_on_disk_is_not_added(start_gateway, redis, file):
    network = redis.at_a_distance()
    gateway = await start_gateway(redis.toml + file)
    cut_off = await start_gateway(f'store.url = "{network.url}"\n{file}')
    network.down = True
    network.drop()
    for key, org in ("a", "acme"), ("b", "acme2"):
        caller = {"key": key} if file == FILE else bearer(org=org)
        assert await cut_off.statuses(1, "/?model=big", **caller) == [200]
    await cut_off.stop()
    await ask(gateway, "forget", "acme", "--yes")
    network.restore()
    await cut_off.start(*RUN)
    await until(lambda: cut_off.events("pending_usage_added"))
    assert await exported(gateway) == {"acme2": 1, "acme2|big": 1}
    assert mentions(gateway, redis) == []

"""`breakdown`, and the export that it splits."""

import csv
import json
import signal
from datetime import UTC, datetime

import pytest

from tests.end_to_end.test_backup import RUN, backup, restore
from tests.support.billing import ask
from tests.support.gateway import ADMIN, command
from tests.support.origin import response_bytes
from tests.support.waiting import until

FILE = f"""{ADMIN}
    keys.unlisted = "anonymous"
    clients.acme = {{ keys = "a", billing_day = 15 }}
    clients.bigco.keys = "b"
    limits.errors = {{ per = "client", quota = "99/day", count_status = 500, breakdown = "model" }}
    [limits.monthly]
    per = "client"
    quota = "1000/month"
    cost = 10
    cost_from = "header:X-Cost"
    refund_status = 500
    breakdown = ["day", "model", "header:X-Team"]
"""


@pytest.fixture(autouse=True)
def priced(origin):
    async def answer(request, wire):
        status = "500 Failed" if request.headers.get("X-Team") == "failing" else "200 OK"
        return response_bytes(status=status, headers={"X-Cost": "3"})

    origin.answer = answer


async def post(gateway, model, team=None, key="a", body=None):
    body = body or json.dumps({"model": model}).encode()
    headers = {"X-Team": team} if team else {}
    return (await gateway.request("/", "POST", key=key, body=body, headers=headers)).status


async def split(gateway, by, limit="monthly", client="acme"):
    answer = await gateway.admin(f"/api/usage?by={by}&client={client}", token="sesame")
    rows = [row for row in answer.json["usage"] if row["limit"] == limit]
    return {" ".join(row[part] for part in by.split(",")): row["used"] for row in rows}


async def becomes(gateway, by, expected, **options):
    async def matches():
        return await split(gateway, by, **options) == expected

    await until(matches)


async def test_the_rows_add_up_to_what_was_used(start_gateway, store):
    gateway, today = await start_gateway(store + FILE), datetime.now(UTC).date().isoformat()
    for model, team in ("big", "red"), ("big", "red"), ("big", "=1+1"), ("small", None):
        assert await post(gateway, model, team) == 200
    assert await post(gateway, "dear", "failing") == 500
    assert await post(gateway, None, "red", body=b"{broken") == 200  # a report refuses nothing
    await post(gateway, "big", key="b"), await post(gateway, "big", key=None)
    await becomes(gateway, "model", {"big": 9, "small": 3, "": 3})
    assert await split(gateway, "day") == {today: 15}
    assert await split(gateway, "model", "errors") == {"dear": 1}
    assert await split(gateway, "model,day", "errors") == {"dear (other)": 1}

    await ask(gateway, "adjust", "acme", "monthly", "-4", "--reason", "goodwill")
    await ask(gateway, "reset", "acme")
    assert await split(gateway, "day") == {today: 15, "(other)": -4}

    printed = await ask(gateway, "usage", "--all", "--by", "header:X-Team", "--csv")
    rows = [row for row in csv.DictReader(printed.stdout.splitlines()) if row["limit"] == "monthly"]
    assert list(rows[0])[-2:] == ["final", "header:X-Team"]
    assert {(row["subject"], row["header:X-Team"]): row["used"] for row in rows} == {
        ("acme", "red"): "9",
        ("acme", "'=1+1"): "3",
        ("acme", ""): "3",
        ("acme", "(other)"): "-4",
        ("bigco", ""): "3",
        ("127.0.0.1", "(other)"): "3",
    }
    own = await ask(gateway, "usage", "bigco", "--period", today[:7], "--by", "day,model")
    assert own.stdout.splitlines()[1].split()[-2:] == [today, "big"] and "acme" not in own.stdout
    wrong = await ask(gateway, "usage", "--all", "--by", "modle", succeeds=False)
    assert 'no breakdown has "modle"' in wrong.stderr


async def test_a_stop_loses_nothing_and_a_kill_no_total(start_gateway, store):
    gateway = await start_gateway(store + FILE)
    await post(gateway, "big")
    await gateway.stop()
    await gateway.start(*RUN)
    assert await split(gateway, "model") == {"big": 3}
    await post(gateway, "small")

    async def is_stored():
        return sum((await split(gateway, "model")).values()) == 6

    await until(is_stored)
    await gateway.stop(signal.SIGKILL)
    await gateway.start(*RUN)
    assert await split(gateway, "model") in ({"big": 3, "(other)": 3}, {"big": 3, "small": 3})


@pytest.mark.outage
async def test_an_outage_only_delays_it(start_gateway, redis):
    store = f'store = {{ url = "{redis.url}", timeout = "200ms" }}\n'
    first = await start_gateway(store + FILE)
    await post(first, "big")
    # This one has not been told the billing day, so only Redis knows the period.
    second = await start_gateway(store + FILE.replace(", billing_day = 15", ""))
    redis.freeze()
    for gateway in first, first, second:
        assert await post(gateway, "small") == 200
    redis.thaw()
    await until(lambda: first.events("store_recovered") and second.events("store_recovered"))
    await becomes(first, "model", {"big": 3, "small": 9})


async def test_a_backup_carries_it_once(start_gateway, store):
    old, new = await start_gateway(FILE), await start_gateway(store + FILE)
    await post(old, "big"), await post(old, "small"), await post(new, "big")
    await becomes(old, "model", {"big": 3, "small": 3})
    await becomes(new, "model", {"big": 3})
    content = await backup(old)
    for _ in range(2):
        assert (await restore(new, content))["restored"]
        assert await split(new, "model") == {"big": 6, "small": 3}


@pytest.mark.parametrize(
    ("limit", "problem"),
    [
        ('per = "client", rate = "1/s", breakdown = "day"', "only a quota has this"),
        ('per = "ip", quota = "1/day", breakdown = "day"', "kept for verified clients"),
        ('per = "client", quota = "1/day", breakdown = "date"', "the choices are day, ip"),
        ('per = "client", quota = "1/day", breakdown = "path:id"', "{id}"),
        ('per = "client", quota = "1/day", breakdown = "claim:team"', "keys.jwt"),
    ],
)
def test_a_breakdown_that_could_not_work_is_refused(tmp_path, limit, problem):
    text = f'upstreams.a.url = "http://127.0.0.1:9"\nclients.a.keys = "k"\nlimits.m = {{ {limit} }}'
    (tmp_path / "gateway.toml").write_text(text)
    result = command("check", cwd=tmp_path)
    assert result.returncode == 2 and "breakdown" in result.stderr and problem in result.stderr

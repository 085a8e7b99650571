"""Events, from the real command to a receiver that checks them as a customer's would."""

import asyncio
import json
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.gateway import ADMIN, ANY_KEY, command
from tests.support.origin import response_bytes
from tests.support.receiver import SECRET, Receiver
from tests.support.waiting import until

ACME = 'clients.acme = { keys = ["acme-key-0123456789"] }\n'
KEY = "acme-key-0123456789"


def monthly(quota="10/month", notify_at=("80%", "100%"), more=""):
    numbers = f'quota = "{quota}", notify_at = {json.dumps(notify_at)}'
    return f'limits.monthly = {{ per = "client", {numbers}{more} }}\n'


@pytest.fixture
async def receiver(start_origin):
    return await Receiver().start(start_origin)


async def test_each_threshold_is_sent_once_and_signed(start_gateway, store, receiver):
    limit = monthly(notify_at=["80%", "100%", "120%"], more=', overage = "20%"')
    gateway = await start_gateway(store + receiver.toml + ACME + limit)
    assert await gateway.statuses(8, key=KEY) == [200] * 8
    (event,) = await receiver.has(1)
    next_month = (datetime.now(UTC).replace(day=28) + timedelta(days=4)).replace(day=1)
    assert event == {
        "id": receiver.requests[0].headers["webhook-id"],
        "type": "quota_threshold",
        "limit": "monthly",
        "subject": "acme",
        "percent": 80,
        "used": 8,
        "allowance": 10,
        "period_end": f"{next_month:%Y-%m-%d}T00:00:00Z",
    }
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(b"{}", dict(receiver.requests[0].headers))
    assert await gateway.statuses(7, key=KEY) == [200] * 4 + [429] * 3
    await gateway.stop()
    assert sorted(event["percent"] for event in receiver.events) == [80, 100, 120]
    assert SECRET not in gateway.log


async def test_one_gateway_of_a_fleet_sends_each(start_gateway, redis, receiver):
    toml = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n' + receiver.toml + ANY_KEY
    gateways = [await start_gateway(toml + monthly()) for _ in "ab"]
    await asyncio.gather(*(g.statuses(8, key=f"key{n}") for g in gateways for n in range(10)))
    await receiver.has(20)
    await asyncio.gather(*(gateway.stop() for gateway in gateways))
    sent = [(event["subject"], event["percent"]) for event in receiver.events]
    assert len(sent) == len(set(sent)) == len({event["id"] for event in receiver.events}) == 20


async def test_parallel_settlements_reach_a_threshold_together(
    start_gateway, store, origin, receiver
):
    async def answer(request, wire):
        await until(lambda: len(origin.requests) == 4)
        return response_bytes(headers={"X-Cost": 0.4})

    origin.answer = answer
    limit = monthly("$2/month", more=', cost = "$0.01", cost_from = "header:X-Cost"')
    gateway = await start_gateway(store + receiver.toml + ACME + limit)
    await asyncio.gather(*(gateway.request(key=KEY) for _ in range(4)))
    await receiver.has(1)
    await gateway.stop()
    (event,) = receiver.events
    assert (event["percent"], event["used"], event["allowance"]) == (80, 1.6, 2)


async def test_a_failed_event_is_sent_again_with_its_id(start_gateway, receiver):
    receiver.statuses = ["302 Found"]
    gateway = await start_gateway(ADMIN + receiver.toml + ACME + monthly(notify_at=["10%"]))
    await gateway.request(key=KEY)
    first, second = await receiver.has(2)
    assert first == second
    assert [request.target for request in receiver.requests] == ["/hooks"] * 2
    await gateway.metric_reaches(1, "gateway_events_total", outcome="delivered")
    assert await gateway.metric("gateway_events_total", outcome="failed") == 1
    assert gateway.events("event_failed")[0]["cause"] == "it answered 302"


async def test_a_silent_receiver_holds_no_request_and_a_restart_loses_and_repeats_nothing(
    start_gateway, store, receiver
):
    receiver.answering.clear()
    limit = monthly("100/month", notify_at=["1%"])
    gateway = await start_gateway(store + ADMIN + receiver.toml + ANY_KEY + limit)

    async def one_request_each():
        assert {(await gateway.request(key=f"key{n}")).status for n in range(20)} == {200}

    await one_request_each()
    await gateway.metric_reaches(20, "gateway_event_backlog")
    unanswered = await receiver.has(4)
    assert await gateway.stop() == 0 and not gateway.events("event_dropped")

    receiver.requests.clear()
    receiver.answering.set()
    await gateway.start("run", "--listen", "127.0.0.1:0")
    await receiver.has(20)
    await one_request_each()
    await gateway.stop()
    assert len(receiver.events) == 20
    assert {event["id"] for event in unanswered} < {event["id"] for event in receiver.events}


async def test_an_undelivered_event_is_sent_after_a_kill(start_gateway, store, receiver):
    receiver.answering.clear()
    limit = 'limits.plan = { per = "client", rate = "1/hour", ban = "10min" }\n'
    gateway = await start_gateway(store + receiver.toml + ACME + limit + monthly(notify_at=["10%"]))
    await gateway.statuses(2, key=KEY)
    unanswered = await receiver.has(2)
    await gateway.stop(signal.SIGKILL)
    receiver.requests.clear()
    receiver.answering.set()
    await gateway.start("run", "--listen", "127.0.0.1:0")
    assert sorted(await receiver.has(2), key=str) == sorted(unanswered, key=str)
    assert {event["type"] for event in unanswered} == {"banned", "quota_threshold"}


async def test_retry_after_is_obeyed_and_a_410_stops_events_until_a_reload(start_gateway, origin):
    async def answer(request, wire):
        if request.target == "/":
            return response_bytes()
        times.append(time.monotonic())
        return answers.pop(0)

    busy = response_bytes(status="429 Busy", headers={"Retry-After": "2.5"})
    answers = [busy, response_bytes(status="410 Gone"), response_bytes()]
    origin.answer, times = answer, []
    toml = 'events.url = "$ORIGIN/hooks"\n' + ADMIN + ACME + monthly(notify_at=["10%"])
    gateway = await start_gateway(toml)
    await gateway.request(key=KEY)
    await until(lambda: any("410" in line["cause"] for line in gateway.events("event_failed")))
    assert times[1] - times[0] >= 2.5
    await gateway.reload("/hooks", "/new")
    await gateway.metric_reaches(1, "gateway_events_total", outcome="delivered")
    assert origin.requests[-1].target == "/new"


@pytest.mark.outage
async def test_a_threshold_reached_without_redis_is_sent_when_it_is_back(
    start_gateway, redis, receiver
):
    gateway = await start_gateway(redis.toml + receiver.toml + ACME + monthly())
    redis.stop()
    assert await gateway.statuses(9, key=KEY) == [200] * 9
    redis.start()
    await receiver.has(1)
    await gateway.stop()
    assert [(event["percent"], event["used"]) for event in receiver.events] == [(80, 9)]


async def test_without_a_secret_an_event_is_unsigned(start_gateway, start_origin):
    hooks = await start_origin()
    gateway = await start_gateway(
        f'events.url = "{hooks.url}"\n' + ACME + monthly("1/day", ["100%"])
    )
    await gateway.request(key=KEY)
    (request,) = await until(lambda: hooks.requests)
    assert request.json["percent"] == 100 and "webhook-signature" not in request.headers


@pytest.mark.parametrize("secret", ["", "correct horse battery staple!", "whsec_c2hvcnQ="])
def test_a_secret_that_is_no_key_is_refused_and_not_shown(tmp_path, secret):
    toml = f'events = {{ url = "http://127.0.0.1:9000", secret = "{secret}" }}\n'
    (tmp_path / "gateway.toml").write_text(toml + 'upstreams.api.url = "http://127.0.0.1:9000"')
    result = command("check", cwd=tmp_path)
    assert result.returncode and "openssl rand" in result.stderr
    assert not secret or secret not in result.stderr


async def test_an_automatic_ban_is_sent_once(start_gateway, store, receiver):
    limit = 'limits.plan = { per = "client", rate = "1/hour", ban = "10min" }\n'
    toml = store + receiver.toml + ACME + limit
    gateways = [await start_gateway(toml) for _ in range(2 if store else 1)]
    await gateways[0].request(key=KEY)
    await asyncio.gather(*(gateway.statuses(3, key=KEY) for gateway in gateways))
    await receiver.has(1)
    await asyncio.gather(*(gateway.stop() for gateway in gateways))
    (event,) = receiver.events
    assert event == {"id": event["id"], "type": "banned", "limit": "plan", "subject": "acme"}


async def test_a_grant_has_thresholds_of_its_own(start_gateway, store, receiver):
    gateway = await start_gateway(
        store + ADMIN + receiver.toml + ACME + monthly(notify_at=["100%"])
    )
    assert await gateway.statuses(11, key=KEY) == [200] * 10 + [429]
    grant = "grant", "acme", "monthly", 5, "--admin", gateway.admin_url, "--token", "sesame"
    assert command(*grant, cwd=gateway.folder).returncode == 0
    assert await gateway.statuses(6, key=KEY) == [200] * 5 + [429]
    await gateway.stop()
    assert [(event["used"], event["allowance"]) for event in receiver.events] == [
        (10, 10),
        (15, 15),
    ]

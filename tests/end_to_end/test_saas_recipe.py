"""The SaaS recipe, as shipped, before an app, its users' browsers and their SDKs."""

import asyncio
import json
import time
from importlib.resources import files

import jwt
import pytest
import urllib3
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.origin import always, response_bytes
from tests.support.receiver import SECRET, Receiver
from tests.support.waiting import until

RECIPE = files("gateway").joinpath("recipes/saas.toml").read_text()
ISSUER, AUDIENCE, PAGE = "http://127.0.0.1/id", "http://127.0.0.1/api", "http://127.0.0.1:3000"
SIGNING_KEY = ec.generate_private_key(ec.SECP256R1())


def user(name="ann", org_id="acme", plan="free", **more):
    """A request's headers, with a fresh token."""
    claims = {"sub": name, "org_id": org_id, "plan": plan, "iss": ISSUER, "aud": AUDIENCE}
    claims |= {"exp": time.time() + 86_400, **more}
    return {"Authorization": f"Bearer {jwt.encode(claims, SIGNING_KEY, 'ES256', {'kid': 'k'})}"}


@pytest.fixture
async def receiver(start_origin):
    return await Receiver().start(start_origin)


@pytest.fixture
async def start_saas(start_gateway, start_origin, origin, redis, receiver):
    public = jwt.algorithms.ECAlgorithm.to_jwk(SIGNING_KEY.public_key(), as_dict=True)
    key_set = json.dumps({"keys": [public | {"kid": "k"}]}).encode()
    provider = await start_origin(always(response_bytes(key_set)))
    env = {
        "APP_ORIGIN": PAGE,
        "REDIS_URL": redis.url,
        "GATEWAY_UPSTREAM": origin.url,
        "GATEWAY_ADMIN_LISTEN": "127.0.0.1:0",
        "JWKS_URL": provider.url,
        "JWT_ISSUER": ISSUER,
        "JWT_AUDIENCE": AUDIENCE,
        "GATEWAY_EVENTS_URL": receiver.url,
        "GATEWAY_EVENTS_SECRET": SECRET,
    }
    # On a busy machine Redis may take longer than the default timeout, which is no outage.
    patient = RECIPE.replace("[store]\n", '[store]\ntimeout = "5s"\n')
    return lambda more="": start_gateway(patient + more, env=env)


async def at_once(gateway, count, target="/things", method="GET", **options):
    requests = (gateway.request(target, method, **options) for _ in range(count))
    return await asyncio.gather(*requests)


def statuses(responses):
    return {response.status for response in responses}


async def monthly_use(gateway, headers):
    usage = (await gateway.request("/rate_limit", headers=headers)).json
    return usage["limits"]["monthly"]["used"]


async def test_only_what_cannot_have_a_token_passes_without_one(start_saas, origin):
    gateway = await start_saas()
    for target in ("/healthz", "/webhooks/stripe"):
        assert statuses(await at_once(gateway, 350, target, "POST")) == {200}
    expired = user(exp=time.time() - 60)
    assert await gateway.statuses(1, "/auth/refresh", "POST", headers=expired) == [200]
    origin.requests.clear()
    for headers in ({}, expired, user(aud="another app"), user(org_id=None)):
        assert await gateway.statuses(1, "/things", headers=headers) == [401]
    assert await gateway.statuses(1, "/webhooks/../things") == [401]
    assert await gateway.statuses(1, "/hooks/gateway", "POST", headers=user()) == [403]
    assert not origin.requests
    await gateway.request("/things", headers=user(plan="pro") | {"X-Gateway-Client": "bigco"})
    assert origin.requests[0].headers.getall("X-Gateway-Client") == ["acme"]


async def test_an_office_on_one_address_loads_its_pages_beside_a_stranger_who_floods(start_saas):
    gateway = await start_saas()
    while (await gateway.request("/things")).status != 429:
        await at_once(gateway, 100)
    preflight = {"Origin": PAGE, "Access-Control-Request-Method": "GET"}
    for number in range(12):
        assert statuses(await at_once(gateway, 35, method="OPTIONS", headers=preflight)) == {200}
        assert statuses(await at_once(gateway, 35, headers=user(f"u{number}", plan="pro"))) == {200}
    assert await monthly_use(gateway, user(plan="pro")) == 12 * 35


async def test_a_runaway_script_holds_back_only_its_user_on_every_gateway(start_saas):
    gateways = [await start_saas(), await start_saas()]
    responses, started = [], time.monotonic()
    for gateway in gateways * 4:  # each time with a refreshed token
        responses += await at_once(gateway, 30, headers=user() | {"Origin": PAGE})
    refusals = [response for response in responses if response.status == 429]
    assert 40 <= len(responses) - len(refusals) <= 41 + 5 * (time.monotonic() - started)
    assert {refusal.json["limit"] for refusal in refusals} == {"user"}
    assert refusals[0].headers["Access-Control-Allow-Origin"] == PAGE
    assert statuses(await at_once(gateways[0], 35, headers=user("bob"))) == {200}
    assert await monthly_use(gateways[1], user("bob")) == len(responses) - len(refusals) + 35


async def test_an_sdk_that_retries_finishes_and_pays_only_for_answers(start_saas, origin):
    async def fails_now_and_then(request, wire):
        return response_bytes(status="200 OK" if len(origin.requests) % 5 else "503 Busy")

    def export():
        retries = urllib3.Retry(total=3, status_forcelist=[429, 503])
        with urllib3.PoolManager(retries=retries, headers=user()) as pool:
            return [pool.request("GET", f"{gateway.url}/things?page={n}") for n in range(40)]

    origin.answer = fails_now_and_then
    gateway = await start_saas()
    assert statuses(await asyncio.to_thread(export)) == {200}
    assert len(origin.requests) > 40

    async def settled():
        return await monthly_use(gateway, user()) == 40

    await until(settled)


async def test_a_customer_is_warned_runs_into_overage_is_stopped_and_can_still_pay(
    start_saas, receiver
):
    gateway = await start_saas('\n[clients.acme]\ntier = "pro"\nlimits.monthly = "10/month"\n')
    responses = [await gateway.request("/things", headers=user(f"u{n}")) for n in range(13)]
    assert [response.status for response in responses] == [200] * 12 + [429]
    assert responses[10].headers["RateLimit-Remaining"] == "0"
    assert responses[12].json["error"] == "quota_exceeded"
    assert sorted(event["percent"] for event in await receiver.has(3)) == [80, 100, 120]
    assert await gateway.statuses(1, "/billing/checkout", "POST", headers=user()) == [200]
    assert await gateway.statuses(1, "/things", headers=user(org_id="another")) == [200]
    assert await monthly_use(gateway, user()) == 12


async def test_the_free_plan_stops_at_its_quota(start_saas):
    gateway = await start_saas('\n[clients.acme]\nlimits.monthly = "10/month"\n')
    assert await gateway.statuses(11, "/things", headers=user()) == [200] * 10 + [429]


async def test_an_upgrade_applies_with_the_next_token_and_keeps_the_usage(start_saas):
    gateway = await start_saas()
    before = await gateway.request("/things", headers=user(plan="a plan that is not listed"))
    after = await gateway.request("/things", headers=user(plan="pro"))
    assert '"monthly";q=10000;' in before.headers["RateLimit-Policy"] + ";"
    assert '"monthly";q=1000000;' in after.headers["RateLimit-Policy"] + ";"
    assert await monthly_use(gateway, user(plan="pro")) == 2

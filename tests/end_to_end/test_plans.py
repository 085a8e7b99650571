"""Quotas, true costs and a client's own view of them."""

import asyncio
import json
import random
import signal
import sqlite3
from contextlib import closing

from aiohttp import web

from tests.support.gateway import ADMIN, ANY_KEY, command
from tests.support.origin import CHUNKED, response_bytes
from tests.support.waiting import until

MONTHLY = ANY_KEY + 'limits.monthly = { per = "client", quota = "3/month" }\n'
TOKENS = f"""{ADMIN}{ANY_KEY}
    server.usage_path = "/usage"
    [limits.tokens]
    per = "client"
    quota = "1000000/month"
    cost = 2000
    cost_from = "json:/usage/total_tokens"
"""


async def used(gateway, limit="tokens"):
    return (await gateway.request("/usage", key="k")).json["limits"][limit]["used"]


async def test_a_quota_survives_a_stop_and_a_kill(start_gateway):
    gateway = await start_gateway(MONTHLY)

    def both_are_saved():
        with closing(sqlite3.connect(gateway.folder / "gateway.db")) as file:
            return file.execute("SELECT used FROM usage").fetchall() == [(2,)]

    for how in signal.SIGTERM, signal.SIGKILL:
        assert await gateway.statuses(1, key="k") == [200]
        if how == signal.SIGKILL:
            await until(both_are_saved)
        await gateway.stop(how)
        await gateway.start("run", "--listen", "127.0.0.1:0")
    assert await gateway.statuses(1, key="k") == [200]
    refusal = await gateway.request(key="k")
    assert (refusal.json["error"], refusal.headers["X-Should-Retry"]) == ("quota_exceeded", "false")
    second = command("run", "--listen", "127.0.0.1:0", cwd=gateway.folder)
    assert second.returncode == 2 and "gateway.db is in use" in second.stderr


async def test_the_quota_file_is_made_only_when_there_are_quotas(start_gateway):
    gateway = await start_gateway(MONTHLY.replace("quota", "rate"))
    assert not (gateway.folder / "gateway.db").exists()
    await gateway.reload("rate", "quota")
    assert (gateway.folder / "gateway.db").exists()


async def test_a_client_reads_its_allowances_without_spending_them(start_gateway, store, origin):
    gateway = await start_gateway(f"""{store}
        server = {{ usage_path = "/usage", cors_origins = "https://app.test" }}
        clients.acme = {{ keys = "k", tier = "pro", billing_day = 15 }}
        routes = [{{ path = "/api/**" }}]
        limits.monthly = {{ per = "client", quota = "1/month", tiers.pro = "9/month" }}
        limits.exports = {{ per = "client", rate = "2/hour", match.path = "/api/exports" }}
        limits.hidden = {{ per = "client", rate = "2/hour", shadow = true }}
    """)
    await gateway.request("/api", key="k")
    usage = [(await gateway.request("/usage", key="k")).json for _ in range(2)][-1]
    assert (usage["client"], usage["tier"], len(origin.requests)) == ("acme", "pro", 1)
    assert {n: each["remaining"] for n, each in usage["limits"].items()} == {
        "monthly": 8,
        "exports": 2,
    }
    assert usage["limits"]["monthly"]["resets_at"].endswith("-15T00:00:00Z")
    asks = {"Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": "x-api-key"}
    preflight = await gateway.request(
        "/usage", "OPTIONS", headers={"Origin": "https://app.test", **asks}
    )
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-api-key"


async def test_the_openai_client_is_charged_what_it_was_told(
    start_gateway, store, aiohttp_raw_server
):
    import openai

    async def completions(request):
        asked = await request.json()
        assert request.headers["Accept-Encoding"] == "identity"
        usage = {"total_tokens": asked["max_tokens"]}
        if not asked["stream"]:
            return web.json_response({"choices": [], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for each in None, None, usage:
            await response.write(f"data: {json.dumps({'choices': [], 'usage': each})}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    server = await aiohttp_raw_server(completions)
    gateway = await start_gateway(f'{store}upstreams.llm.url = "{server.make_url("/")}"\n{TOKENS}')

    async def reported(client, tokens):
        stream = tokens % 4 != 0
        answer = await client.chat.completions.create(
            model="m", messages=[], max_tokens=tokens, stream=stream
        )
        return ([each async for each in answer][-1] if stream else answer).usage.total_tokens

    async with openai.AsyncOpenAI(
        base_url=gateway.url, api_key="-", default_headers={"X-API-Key": "k"}, max_retries=0
    ) as client:
        sizes = random.Random(0).sample(range(8000), 40)
        total = sum(await asyncio.gather(*(reported(client, size) for size in sizes)))

    async def settled():
        return await used(gateway) == total == sum(sizes)

    await until(settled)


async def test_hanging_up_does_not_dodge_the_bill(start_gateway, origin):
    left = asyncio.Event()

    async def stream(request, wire):
        wire.send(CHUNKED.replace(b"OK\r\n", b"OK\r\nContent-Type: text/event-stream\r\n"))
        await left.wait()
        event = b'data: {"usage": {"total_tokens": 9000}}\n\n'
        while request.target == "/endless" and not wire.ended:
            wire.send(b"2\r\n\n\n\r\n")
            await asyncio.sleep(0.05)
        return b"%x\r\n%b\r\n0\r\n\r\n" % (len(event), event)

    origin.answer = stream
    gateway = await start_gateway(TOKENS, 'read_timeout = "2s"')
    for target in "/", "/endless":
        with await gateway.begin(target, key="k") as wire:
            await wire.head()
    await asyncio.sleep(0.1)
    left.set()
    await gateway.metric_reaches(1, "gateway_costs_missing_total", limit="tokens")
    assert await used(gateway) == 9000 + 2000


async def test_reservations_keep_parallel_calls_within_the_budget(start_gateway, store, origin):
    go = asyncio.Event()

    async def answer(request, wire):
        await go.wait()
        return response_bytes(headers={"X-Cost": request.target[1:]})

    origin.answer = answer
    gateway = await start_gateway(
        store
        + 'limits.t = { per = "ip", rate = "100/day", cost = 40, cost_from = "header:X-Cost" }'
    )
    wires = [await gateway.begin("/5") for _ in range(2)]
    await until(lambda: len(origin.requests) == 2)
    assert await gateway.statuses(1, "/5") == [429]
    go.set()
    for wire in wires:
        await wire.response()
    assert await gateway.statuses(2, "/200") == [200, 429]
    assert (await gateway.request()).json["retry_after_seconds"] > 86_400


async def test_only_failed_logins_count(start_gateway, store, origin):
    async def answer(request, wire):
        return response_bytes(status=f"{request.target[1:]} X")

    origin.answer = answer
    gateway = await start_gateway(
        store + 'limits.l = { per = "ip", rate = "2/hour", refund_status = 302 }'
    )
    assert await gateway.statuses(5, "/302") == [302] * 5
    assert await gateway.statuses(3, "/401") == [401, 401, 429]

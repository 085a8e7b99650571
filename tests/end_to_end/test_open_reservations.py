"""An LLM call's reservation holds the budget, and is never billed."""

import asyncio
import contextlib
import signal

import pytest

from tests.end_to_end.test_backup import RUN, backup, restore
from tests.support import llm
from tests.support.billing import ask
from tests.support.gateway import ADMIN
from tests.support.origin import response_bytes
from tests.support.waiting import until

FILE = f"""{ADMIN}
    clients.team.keys = "k"
    prices.m = {{ input = 1, output = 10 }}
    limits.budget = {{ per = "client", quota = "$10/month", cost_from = "llm" }}
    limits.all = {{ per = "global", quota = "9000000/day", cost_from = "llm" }}
"""
CALL = {"model": "m", "max_tokens": 16_000, "messages": [{"role": "user", "content": "x" * 400}]}
ANSWER = llm.encoded({"usage": {"prompt_tokens": 1000, "completion_tokens": 100}})


@pytest.fixture
def answering(origin):
    event = asyncio.Event()

    async def answer(request, wire):
        await event.wait()
        return response_bytes(body=ANSWER, headers={"Content-Type": "application/json"})

    origin.answer = answer
    return event


@contextlib.asynccontextmanager
async def open_calls(gateway, origin, count):
    wanted, body = len(origin.requests) + count, llm.encoded(CALL)
    with contextlib.ExitStack() as stack:
        wires = [
            stack.enter_context(
                await gateway.begin("/v1/chat/completions", "POST", key="k", body=body)
            )
            for _ in range(count)
        ]
        await until(lambda: len(origin.requests) == wanted)
        yield wires


async def billed(gateway, query=""):
    rows = (await gateway.admin(f"/api/usage{query}", token="sesame")).json["usage"]
    return {row["limit"]: row["used"] for row in rows}


async def held(gateway):
    return (await gateway.admin("/api/usage/team", token="sesame")).json["limits"]["budget"]["used"]


async def test_only_calls_that_have_ended_are_exported(start_gateway, store, origin, answering):
    gateway = await start_gateway(store + FILE)
    async with open_calls(gateway, origin, 2) as wires:
        assert await held(gateway) > 0.32
        assert await billed(gateway) == await billed(gateway, "?client=team") == {}
        await restore(other := await start_gateway(FILE), await backup(gateway))
        assert await held(other) == 0
        await ask(gateway, "reset", "team")
        assert await billed(gateway) == {}
        answering.set()
        for wire in wires:
            await wire.response()
    answering.clear()
    async with open_calls(gateway, origin, 1):
        assert await billed(gateway) == {"budget": 0.004, "all": 2200}
        answering.set()


@pytest.mark.parametrize("on_redis", [False, True])
async def test_a_kill_leaves_only_the_prompts(
    start_gateway, start_redis, origin, answering, on_redis
):
    redis = on_redis and start_redis()
    gateway = await start_gateway((redis.toml if redis else "") + FILE)
    async with open_calls(gateway, origin, 50):
        reserved = await held(gateway)
        assert reserved > 8 and await billed(gateway) == {}
        await gateway.stop(signal.SIGKILL)
    if redis:  # in place of a wait until they run out
        ends = "gateway:{gateway}:v2:reservations"
        seconds = int(redis.call("TIME")[0])
        assert redis.call("ZCOUNT", ends, seconds * 10**6, (seconds + 16) * 10**6) == 50
        redis.call("ZUNIONSTORE", ends, 1, ends, "WEIGHTS", 0)
    await gateway.start(*RUN)
    prompts = round(reserved - 8, 6)
    expected = {"budget": prompts, "all": round(prompts * 10**6)}
    await until(lambda: billed(gateway))
    # That export may have read one limit before the leases ended, and one after.
    assert await billed(gateway) == expected and await held(gateway) == prompts
    assert not (redis and redis.call("KEYS", "*reserv*"))
    answering.set()


@pytest.mark.outage
async def test_calls_that_span_an_outage_cost_what_they_report(
    start_gateway, redis, origin, answering
):
    gateway = await start_gateway(f'store = {{ url = "{redis.url}", timeout = "200ms" }}\n{FILE}')
    async with open_calls(gateway, origin, 2) as before:
        redis.freeze()
        async with (
            open_calls(gateway, origin, 1) as unanswered,
            open_calls(gateway, origin, 1) as alone,
        ):
            answering.set()
            for wire in before + unanswered + alone:
                await wire.response()
    redis.thaw()
    await until(lambda: gateway.events("store_recovered"))

    async def is_exact():
        return await billed(gateway) == {"budget": 0.008, "all": 4400}

    await until(is_exact)
    assert await held(gateway) == 0.008

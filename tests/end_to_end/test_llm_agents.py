"""Calls as agents make them: large, parallel, cancelled, and with parts at several prices."""

import asyncio
import re
from pathlib import Path

import pytest

from tests.end_to_end.test_llm import CHAT, KEYS, MESSAGES, RECIPE, openai_client, post, used
from tests.support import llm
from tests.support.gateway import ADMIN
from tests.support.origin import Origin, always, response_bytes
from tests.support.waiting import until

BUDGETS = f"""{ADMIN}
    log.access = true
    responses.errors = "openai"
    server = {{ usage_path = "/usage", drain_timeout = "200ms" }}
    clients.team.keys = "k"
    prices.free = {{ input = 0, output = 0 }}
    prices.large = {{ input = 10, output = 100, audio_input = 40, audio_output = 80 }}
    prices.m = {{ input = 1, cached_input = 0.1, output = 10, web_search = 10 }}
    limits.tokens = {{ per = "client", quota = "1000000/month", cost_from = "llm" }}
    limits.budget = {{ per = "client", quota = "$10/month", cost_from = "llm" }}
"""
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def replying(document):
    return always(response_bytes(llm.encoded(document)))


async def logged_calls(gateway, count):
    def calls():
        return [each for each in gateway.events("request") if "tokens" in each]

    await until(lambda: len(calls()) >= count)
    return calls()


def step(kind, model, given, made):
    return {"type": kind, "model": model, "input_tokens": given, "output_tokens": made}


def usage(**more):
    return {"usage": {"input_tokens": 1000, "output_tokens": 100} | more}


HOUR = {"cache_creation_input_tokens": 500, "cache_creation": {"ephemeral_1h_input_tokens": 400}}
AUDIO = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"audio_tokens": 900},
    "completion_tokens_details": {"audio_tokens": 50},
}
OWN = step("message", "m", 1000, 100)
# A response to a call to "m", its cost in millionths, and the parts that have no price.
BILLS = [
    (usage(), 2000, []),
    (usage() | {"model": "m-2027-01-01"}, 2000, []),
    (usage() | {"model": "large"}, 20_000, []),
    (usage() | {"model": "other"}, 2000, ["model=other"]),
    (usage(**HOUR), 2000 + 100 + 800, []),
    (usage(server_tool_use={"web_search_requests": 3}), 32_000, []),
    (
        usage() | {"model": "large", "tool_usage": {"web_search": {"num_requests": 1}}},
        20_000,
        ["web_search"],
    ),
    (usage() | {"output": [{"type": "file_search_call"}]}, 2000, ["file_search_call"]),
    (usage(speed="fast"), 2000, ["speed=fast"]),
    (usage(iterations=[OWN, step("advisor_message", "large", 500, 10)]), 8000, []),
    (usage(iterations=[OWN, step("advisor_message", "new", 500, 10)]), 2600, ["model=new"]),
    (
        usage(
            iterations=[step("message", "m", 1000, 0), step("fallback_message", "large", 1000, 100)]
        )
        | {"model": "large"},
        21_000,
        [],
    ),
    ({"usage": AUDIO, "model": "large"}, 1000 + 36_000 + 5000 + 4000, []),
    ({"usage": AUDIO}, 2000, ["audio_input", "audio_output"]),
]


async def test_each_part_has_its_own_price_or_is_named(start_gateway, origin):
    gateway = await start_gateway(BUDGETS)
    for document, _, _ in BILLS * 2:
        origin.answer = replying(document)
        await post(gateway, tools=[{"type": "file_search"}])
    calls = await logged_calls(gateway, 2 * len(BILLS))
    assert [each["costs"]["budget"] for each in calls] == [cost for _, cost, _ in BILLS] * 2
    named = [(each["limit"], each["part"]) for each in gateway.events("cost_missing")]
    assert named == [("budget", part) for _, _, parts in BILLS for part in parts]
    await gateway.metric_reaches(12, "gateway_costs_missing_total")
    tokens = {"input": 1000, "output": 100, "cache_write": 100, "cache_write_1h": 400}
    assert (calls[4]["model"], calls[4]["tokens"], calls[4]["estimated"]) == ("m", tokens, False)


async def test_parallel_calls_fit_a_rate_that_counts_their_kind_of_token(
    start_gateway, store, origin
):
    kinds = {"all": 2300, "uncached": 800, "input": 500, "output": 300}
    limit = (
        'limits.{0} = {{ per = "model", rate = "200000/day", cost_from = "llm", tokens = "{0}" }}'
    )
    gateway = await start_gateway(
        store + "log.access = true\n" + "\n".join(map(limit.format, kinds))
    )

    async def answer(request, wire):
        await until(lambda: len(origin.requests) == 8)
        return response_bytes(llm.anthropic(2000, 300, 1500, written=100).body)

    origin.answer = answer
    answers = await asyncio.gather(*(post(gateway, max_tokens=64_000) for _ in range(8)))
    assert [each.status for each in answers] == [200] * 8
    assert [each["costs"] for each in await logged_calls(gateway, 8)] == [kinds] * 8


async def test_what_is_free_passes_an_overspent_budget(start_gateway, store, origin):
    rate = 'limits.pace = { per = "client", rate = "$1/day", cost_from = "llm" }'
    gateway = await start_gateway(store + BUDGETS + rate)
    origin.answer = llm.Provider(given=0, made=2000)
    await post(gateway)
    refusal = await post(gateway, model="large", max_tokens=100_000)
    assert "reserves $10, and quota budget has $9.98 left; lower max_" in refusal.body.decode()
    origin.answer = llm.Provider(given=0, made=200_000)
    await post(gateway, model="large")
    assert (await post(gateway)).status == 429
    origin.answer = llm.Provider(given=7, made=0)
    counting = "/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/models/m:countTokens"
    assert [(await post(gateway, path)).status for path in counting] == [200] * 3
    assert (await post(gateway, "/v1/messages#/../messages/count_tokens")).status in (400, 429)
    assert (await post(gateway, "/v1/messages;/../messages/count_tokens;")).status in (400, 429)
    assert (await gateway.request("/v1/models", key="k")).status == 200
    assert (await post(gateway, model="free")).status == 200
    assert await used(gateway) == (202_007, 20_020_000)
    origin.answer = replying(usage())
    await post(gateway, counting[0])
    assert await used(gateway) == (203_107, 20_022_000)


async def test_an_upload_is_priced_by_the_model_in_its_form(start_gateway, origin):
    import openai

    origin.answer = replying({"text": "Hello"} | usage(input_token_details={"audio_tokens": 1000}))
    gateway = await start_gateway(BUDGETS)
    async with openai_client(gateway.url) as client:
        create, sound = client.audio.transcriptions.create, ("a.wav", b"\xff" * 200_000)
        assert (await create(model="large", file=sound)).text == "Hello"
        with pytest.raises(openai.PermissionDeniedError, match="'whisper' has no price"):
            await create(model="whisper", file=sound)
    assert await used(gateway) == (1100, 50_000)


async def test_a_cancel_reaches_the_provider_unless_the_cost_would_be_lost(start_gateway, origin):
    """Each call is told apart by its model."""
    words, stopped, finish = ["four" * 10] * 9, set(), asyncio.Event()
    chat = llm.chat(40_000, 10_000, words=words, stream=True).parts
    anthropic = llm.anthropic(40_000, 10_000, words=words, stream=True).parts
    calls = {
        "m-text": (CHAT, {"stream": True, "max_tokens": 64_000}, chat),
        "m-short": (CHAT, {"stream": True, "max_tokens": 40}, chat),
        "m-told": ("/v1/messages", {"stream": True, "messages": IMAGE}, anthropic),
        "m-image": (CHAT, {"stream": True, "messages": IMAGE}, chat),
        "m-whole": (CHAT, {}, None),
    }

    async def answer(request, wire):
        model = request.json["model"]
        if parts := calls[model][2]:
            wire.send(STREAM_HEAD + b"".join(parts[:3]))
        waits = [asyncio.create_task(each) for each in (wire.read_to_end(), finish.wait())]
        await asyncio.wait(waits, return_when="FIRST_COMPLETED")
        for each in waits:
            each.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
        if not finish.is_set():
            stopped.add(model)
        wire.send(b"".join(parts[3:]) if parts else response_bytes(llm.chat(40_000, 10_000).body))
        wire.close()

    gateway = await start_gateway(BUDGETS.replace("prices.m ", 'prices."m*" '))
    origin.answer = replying({"usage": {"input_tokens": 20, "cache_read_input_tokens": 80}})
    await post(gateway, model="m-text")
    await gateway.reload()
    origin.answer, wires = answer, []
    for model, (path, fields, parts) in calls.items():
        body = llm.encoded({"model": model, "messages": MESSAGES} | fields)
        wires.append(wire := await gateway.begin(path, "POST", body=body, key="k"))
        if parts:
            await wire.head()
    await until(lambda: len(origin.requests) == 6)
    for wire in reversed(wires):  # so that those that are followed would have been closed first
        wire.writer.transport.abort()
    await until(lambda: len(stopped) == 3)
    finish.set()
    logged = {each["model"]: each for each in await logged_calls(gateway, 6)}
    assert stopped == {"m-text", "m-short", "m-told"}
    assert stopped == {model for model, each in logged.items() if each["estimated"]}
    tokens = {model: each["tokens"] for model, each in logged.items()}
    assert tokens["m-image"] == tokens["m-whole"] == {"input": 40_000, "output": 10_000}
    assert tokens["m-short"] == {"input": 100, "output": 40}
    assert 49 <= tokens["m-text"].pop("output") < 2000
    assert tokens["m-text"] == {"input": 20, "cached_input": 80}
    assert tokens["m-told"]["input"] == 40_000


async def test_a_call_that_times_out_or_is_drained_costs_its_estimate(start_gateway, origin):
    async def answer(request, wire):
        if request.json.get("stream"):
            wire.send(STREAM_HEAD + llm.chat(1, 1, words=["four"], stream=True).parts[0])
        await wire.read_to_end()

    origin.answer = answer
    upstream = 'upstreams.llm = { url = "$ORIGIN", read_timeout = "200ms" }\n'
    gateway = await start_gateway(upstream + BUDGETS)
    assert (await post(gateway, max_tokens=64_000)).status == 504
    await gateway.reload('read_timeout = "200ms"', 'read_timeout = "60s"')
    call = {"model": "m", "messages": MESSAGES, "max_tokens": 64_000}
    with (
        await gateway.begin(CHAT, "POST", body=llm.encoded(call), key="k"),
        await gateway.begin(
            CHAT, "POST", body=llm.encoded(call | {"stream": True}), key="k"
        ) as wire,
    ):
        await wire.head()
        await until(lambda: len(origin.requests) == 3)
        await gateway.stop()
    calls = await logged_calls(gateway, 3)
    assert sorted(each["costs"]["tokens"] for each in calls) == [100, 100, 101]


def recipe_with_upstream(heading):
    text = (Path(__file__).parents[2] / "docs/llm.md").read_text().partition(heading)[2]
    upstream = text.partition("```toml\n")[2].partition("```")[0]
    toml = RECIPE.replace("Bearer ${PROVIDER_KEY}", "")
    for key in re.findall(r"(?m)^(\w+) =", upstream):
        toml = re.sub(rf"(?m)^{key} = .*\n", "", toml, count=1)
    return toml.replace("[upstreams.llm]\n", upstream)


async def test_the_documented_deployments_each_get_their_own_key(start_gateway, origin):
    origin.answer = always(response_bytes(status="429 Busy", headers={"Retry-After": "60"}))
    west = Origin(llm.Provider(given=40, made=10))
    await west.start()
    try:
        toml = recipe_with_upstream("### Two deployments")
        toml = toml.replace("https://east.example.com", origin.url)
        toml = toml.replace("https://west.example.com", west.url)
        gateway = await start_gateway(toml, env=KEYS | {"EAST_KEY": "e", "WEST_KEY": "w"})
        await asyncio.gather(*(post(gateway, model="gpt-4o") for _ in range(8)))
        assert (await post(gateway, model="gpt-4o")).status == 200
    finally:
        await west.stop()
    for server, key in (origin, "e"), (west, "w"):
        sent = {(r.headers["Api-Key"], "Authorization" in r.headers) for r in server.requests}
        assert sent == {(key, False)}


async def test_the_documented_server_of_ones_own_is_metered(start_gateway, origin):
    origin.answer = llm.Provider(given=40, made=10)
    toml = recipe_with_upstream("### A server of your own")
    toml = toml.replace("[limits.tokens]", '"**" = { input = 0, output = 0 }\n[limits.tokens]')
    gateway = await start_gateway(toml.replace("http://127.0.0.1:8000", origin.url), env=KEYS)
    assert (await post(gateway, model="meta-llama/Llama-3.1-8B")).status == 200
    await asyncio.gather(*(post(gateway, model="gpt-4o", stream=True) for _ in range(8)))
    await gateway.metric_reaches(8 * 200, "gateway_settled_units_total", limit="budget")

"""LLM budgets, through the providers' own SDKs."""

import asyncio
import json
from importlib.resources import files

import pytest

from tests.support import llm
from tests.support.gateway import ADMIN, ANY_KEY
from tests.support.origin import CHUNKED, always, response_bytes
from tests.support.waiting import until

BUDGETS = f"""{ADMIN}
    log.access = true
    server.usage_path = "/usage"
    keys.from = ["bearer", "header:X-API-Key", "header:X-Goog-Api-Key"]
    clients.team = {{ keys = "k", tier = "pro" }}
    prices."m*" = {{ input = 2.5, cached_input = 1.25, output = 10 }}
    limits.tokens = {{ per = "client", quota = "1000000/month", cost_from = "llm" }}
    limits.budget = {{ per = "client", quota = "$500/month", cost_from = "llm" }}
"""
RECIPE = files("gateway").joinpath("recipes/llm.toml").read_text()
KEYS = {"PROVIDER_KEY": "secret", "SUPPORT_KEY": "k", "RESEARCH_KEY": "other"}
KEYS["GATEWAY_ADMIN_LISTEN"] = "127.0.0.1:0"
MESSAGES = [{"role": "user", "content": "x" * 400}]
CHAT = "/v1/chat/completions"
WEBSOCKET = {"Connection": "Upgrade", "Upgrade": "websocket"}
TEXT = "".join(llm.WORDS)


@pytest.fixture
def provider(origin):
    origin.answer = llm.Provider(given=40_000, made=10_000)
    return origin.answer


async def used(gateway):
    """Tokens, and millionths of a dollar."""
    limits = (await gateway.request("/usage", key="k")).json["limits"]
    return limits["tokens"]["used"], round(limits["budget"]["used"] * 10**6)


async def post(gateway, target=CHAT, key="k", **fields):
    body = llm.encoded({"model": "m", "messages": MESSAGES} | fields)
    return await gateway.request(target, "POST", body=body, key=key)


def openai_client(url, key="k", **options):
    import openai

    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, **options)


async def openai_chat(url, stream):
    async with openai_client(url) as client:
        answer = await client.chat.completions.create(model="m", messages=MESSAGES, stream=stream)
        if stream:  # as most programs do, and as a chunk with no choices would break
            return "".join([chunk.choices[0].delta.content async for chunk in answer])
        return answer.choices[0].message.content


async def openai_responses(url, stream):
    async with openai_client(url) as client:
        answer = await client.responses.create(model="m", input=MESSAGES, stream=stream)
        if stream:
            return "".join([getattr(event, "delta", "") async for event in answer])
        return answer.output_text


async def anthropic_messages(url, stream):
    import anthropic

    asked = {"model": "m", "messages": MESSAGES, "max_tokens": 1024}
    async with anthropic.AsyncAnthropic(base_url=url, api_key="k", max_retries=0) as client:
        if stream:
            async with client.messages.stream(**asked) as answer:
                return await answer.get_final_text()
        return (await client.messages.create(**asked)).content[0].text


async def gemini_content(url, stream):
    from google import genai

    asked = {"model": "m", "contents": MESSAGES[0]["content"]}
    async with genai.Client(
        api_key="k", vertexai=False, http_options={"base_url": url}
    ).aio as client:
        if stream:
            chunks = await client.models.generate_content_stream(**asked)
            return "".join([chunk.text async for chunk in chunks])
        return (await client.models.generate_content(**asked)).text


async def ollama_chat(url, stream):
    import ollama

    async with ollama.AsyncClient(host=url, headers={"X-API-Key": "k"}) as client:
        answer = await client.chat(model="m", messages=MESSAGES, stream=stream)
        if stream:
            return "".join([part.message.content async for part in answer])
        return answer.message.content


SDKS = [openai_chat, openai_responses, anthropic_messages, gemini_content, ollama_chat]


async def test_each_sdk_gets_its_text_and_is_charged_its_usage(start_gateway, store, provider):
    gateway, calls = await start_gateway(store + BUDGETS), 0
    provider.piece = None if store else 1  # a byte at a time is slow, so only on one store
    for sdk in SDKS:
        for stream in False, True:
            assert await sdk(gateway.url, stream) == TEXT
            calls += 1
            assert await used(gateway) == (50_000 * calls, 200_000 * calls), (sdk, stream)
    assert not await gateway.samples("gateway_costs_missing_total")


async def test_a_cut_stream_costs_its_prompt_and_its_text(start_gateway, provider):
    gateway = await start_gateway(BUDGETS)
    # Anthropic and Gemini have reported the prompt by then. Otherwise it is taken as 100 tokens.
    prompts = [100, 100, 40_000, 40_000, 100]
    for word, written in ("four", 4), ("four" * 1000, 4000):
        for sdk, prompt in zip(SDKS, prompts, strict=True):
            provider.words = [word] * 9
            provider.cut = 4 + {openai_responses: 1, anthropic_messages: 2}.get(sdk, 0)
            before, _ = await used(gateway)
            with pytest.raises(Exception, match=r"(?i)incomplete|not completed|connection"):
                await sdk(gateway.url, True)
            assert (await used(gateway))[0] - before == prompt + written, sdk
    estimates, _ = await used(gateway)
    await gateway.metric_reaches(estimates, "gateway_estimated_units_total", limit="tokens")
    assert not await gateway.samples("gateway_costs_missing_total")


async def test_a_whole_response_without_usage_is_missing_its_cost(start_gateway, origin):
    gateway = await start_gateway(BUDGETS)
    stream = llm.chat(1, 1, stream=True, include_usage=False)
    origin.answer = always(response_bytes(stream.body, headers={"Content-Type": llm.EVENTS}))
    await post(gateway, stream=True)
    origin.answer = always(response_bytes(b'{"choices": []}'))
    await post(gateway)
    await gateway.metric_reaches(2, "gateway_costs_missing_total", limit="tokens")
    assert not await gateway.samples("gateway_estimated_units_total")
    missing = await gateway.logged("cost_missing", 2)
    assert [each["limit"] for each in missing] == ["tokens", "budget"]


async def test_a_client_that_hangs_up_still_pays(start_gateway, origin):
    parts, left = llm.chat(40_000, 10_000, stream=True).parts, asyncio.Event()

    async def answer(request, wire):
        wire.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + parts[0])
        await left.wait()
        wire.send(b"".join(parts[1:]))
        wire.close()

    origin.answer = answer
    gateway = await start_gateway(BUDGETS)
    body = llm.encoded({"model": "m", "stream": True})
    with await gateway.begin(CHAT, "POST", body=body, key="k") as wire:
        await wire.head()
        assert await wire.chunk() == parts[0]  # so no event waits for a later one
    reserved = await used(gateway)
    left.set()
    assert reserved == (1024, 10_240)
    await gateway.metric_reaches(50_000, "gateway_settled_units_total", limit="tokens", tier="pro")
    assert await used(gateway) == (50_000, 200_000)
    costs = await until(lambda: [e["costs"] for e in gateway.events("request") if "costs" in e])
    assert costs == [{"tokens": 50_000, "budget": 200_000}]


async def test_large_embeddings_and_a_streamed_array_are_charged(start_gateway, provider):
    gateway = await start_gateway(BUDGETS)
    async with openai_client(gateway.url) as client:
        answer = await client.embeddings.create(
            model="m", input=["text"] * 100, encoding_format="float"
        )
    assert (len(answer.data), await used(gateway)) == (100, (50_000, 125_000))
    assert len((await post(gateway, "/v1beta/models/m:streamGenerateContent")).json) == 3
    assert await used(gateway) == (100_000, 325_000)


async def test_only_a_client_that_asked_gets_the_usage_chunk(start_gateway, origin):
    stream = llm.chat(40_000, 10_000, stream=True)
    origin.answer = always(response_bytes(stream.body, headers={"Content-Type": llm.EVENTS}))
    gateway = await start_gateway(BUDGETS)
    without = b"".join([*stream.parts[:-2], stream.parts[-1]])
    asking = {"include_usage": True}
    for target, options, expected in [
        (CHAT, asking, stream.body),
        (CHAT, {"include_usage": False}, without),
        ("/v1/chat/%63ompletions/", None, without),
    ]:
        assert (await post(gateway, target, stream=True, stream_options=options)).body == expected
        assert origin.requests[-1].json["stream_options"] == asking
        assert origin.requests[-1].headers["Accept-Encoding"] == "identity"
    body = llm.encoded({"model": "m", "stream": True})
    chunked = {"Transfer-Encoding": "chunked"}
    framed = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    assert (
        await gateway.request(CHAT, "POST", headers=chunked, body=framed, key="k")
    ).body == without
    assert origin.requests[-1].json == json.loads(body) | {"stream_options": asking}
    assert await used(gateway) == (200_000, 800_000)


async def test_only_a_post_that_succeeds_is_charged(start_gateway, origin):
    usage = llm.chat(40_000, 10_000).body
    gateway = await start_gateway(BUDGETS)
    origin.answer = always(response_bytes(usage))
    assert (await gateway.request(f"{CHAT}/chatcmpl-1", key="k")).status == 200
    origin.answer = always(response_bytes(usage, "500 Oops"))
    assert (await post(gateway)).status == 500
    assert await used(gateway) == (0, 0)
    origin.answer = always(response_bytes(b"{}"))
    assert (await post(gateway, max_tokens=50)).status == 200
    assert await used(gateway) == (100, 250)


async def test_what_cannot_be_metered_is_refused(start_gateway, origin, provider):
    gateway = await start_gateway(BUDGETS)
    assert (await post(gateway, "/v1/responses", background=True)).status == 400
    assert (await post(gateway, model="unpriced")).status == 403
    assert (await post(gateway, "/v1beta/models/unpriced:generateContent")).status == 403
    for body in b'{"model": "dear", "model": "m"}', b'{"model": "m", "Model": "dear"}', b"{":
        assert (await gateway.request(CHAT, "POST", body=body, key="k")).status == 400
    assert (origin.requests, await used(gateway)) == ([], (0, 0))
    for fields, cause in [
        ({"model": "dear"}, "'dear' has no price"),
        ({"fallbacks": [{"model": "m2"}, {"model": "dearer"}]}, "'dearer' has no price"),
        ({"model": None}, "names no model"),
    ]:
        refusal = await post(gateway, **fields)
        assert refusal.status == 403 and cause in refusal.json["message"]
    refusal = await gateway.request("/v1/realtime", key="k", headers=WEBSOCKET)
    assert refusal.status == 426 and "over HTTP" in refusal.json["message"]
    await until(lambda: "dearer" in [each.get("model") for each in gateway.events("request")])
    assert "dearer" in [each["model"] for each in gateway.events("model_unpriced")]
    await gateway.reload('"llm"', '"llm", shadow = true')
    assert (await post(gateway, "/v1/responses", background=True, model="unpriced")).status == 200
    assert (await gateway.request("/v1/models", key="k", headers=WEBSOCKET)).status == 200


@pytest.fixture
def held(origin):
    """Each call is answered, with 10 tokens, once this is set."""
    opened = asyncio.Event()

    async def answer(request, wire):
        await opened.wait()
        return response_bytes(llm.chat(4, 6).body)

    origin.answer = answer
    return opened


@pytest.mark.parametrize(
    "limit",
    [
        'quota = "1000000/month", cost = 100000, cost_from = "json:/usage/total_tokens"',
        'quota = "1000000/month", cost_from = "llm"',
        'rate = "1000000/month", cost = 100000, cost_from = "llm"',
    ],
)
async def test_open_reservations_cause_only_a_short_wait(start_gateway, store, origin, held, limit):
    toml = f'{store}{ANY_KEY}limits.tokens = {{ per = "client", {limit} }}'
    first = await start_gateway(toml)
    second = await start_gateway(toml) if store else first
    calls = [asyncio.create_task(post(first, max_tokens=99_900)) for _ in range(100)]
    await until(lambda: sum(call.done() for call in calls) == 90)
    refusal = await post(second, max_tokens=99_900)
    assert (refusal.json["error"], refusal.headers["Retry-After"]) == ("rate_limited", "1")
    assert "X-Should-Retry" not in refusal.headers
    held.set()
    answers = await asyncio.gather(*calls)
    assert {each.json["error"] for each in answers if each.status != 200} == {"rate_limited"}
    assert len(origin.requests) == 10
    assert (await post(first, max_tokens=99_900)).status == 200


async def test_a_spent_budget_says_so_though_calls_are_open(start_gateway, store, origin, held):
    gateway = await start_gateway(store + BUDGETS)
    open_call = asyncio.create_task(post(gateway, max_tokens=400_000))
    await until(lambda: origin.requests)
    origin.answer = llm.Provider(given=999_000, made=0)
    assert (await post(gateway)).status == 200
    refusal = (await post(gateway)).json
    assert refusal["error"] == "quota_exceeded"
    assert "reserves 1,124 tokens, and quota tokens has 1,000 tokens left" in refusal["message"]
    assert (await post(gateway, max_tokens=900)).json["error"] == "rate_limited"
    held.set()
    await open_call
    assert (await post(gateway, max_tokens=900)).json["error"] == "quota_exceeded"


async def test_a_held_call_leaves_when_reservations_are_settled(start_gateway, store, origin, held):
    gateway = await start_gateway(f"""{store}
        limits.all = {{ per = "global", rate = "2000/day", cost_from = "llm", max_wait = "9s" }}
    """)
    calls = [asyncio.create_task(post(gateway)) for _ in range(2)]
    await until(lambda: origin.requests)
    done, _ = await asyncio.wait(calls, timeout=0.3)
    assert (done, len(origin.requests)) == (set(), 1)
    held.set()
    assert [each.status for each in await asyncio.gather(*calls)] == [200, 200]


@pytest.mark.parametrize("source", ["header:X-Cost", "json:/cost"])
async def test_a_stated_cost_is_read_as_dollars(start_gateway, origin, source):
    gateway = await start_gateway(BUDGETS.replace('"llm"', f'"{source}"'))
    for figure in "0.00004", "0.07":
        origin.answer = always(
            response_bytes(b'{"cost": %b}' % figure.encode(), headers={"X-Cost": figure})
        )
        await gateway.request(key="k")
    assert await used(gateway) == (2, 70_040)
    origin.answer = always(CHUNKED + b"0\r\n\r\n")
    await gateway.statuses(2, key="k")
    await gateway.stop()
    assert len(gateway.events("cost_missing")) == 2


async def test_the_recipe_forwards_only_metered_calls(start_gateway, origin, provider):
    import openai

    gateway = await start_gateway(RECIPE, env=KEYS | {"GATEWAY_UPSTREAM": origin.url})
    own = {"organization": "org", "project": "proj", "default_headers": {"X-API-Key": "k"}}
    async with openai_client(gateway.url, **own) as client:
        chat = client.chat.completions
        chunks = await chat.create(model="gpt-4o-2024-08-06", messages=MESSAGES, stream=True)
        assert "".join([chunk.choices[0].delta.content async for chunk in chunks]) == TEXT
        for refused in (
            chat.list(),
            chat.retrieve("c"),
            chat.update("c", metadata={}),
            client.files.list(),
        ):
            with pytest.raises(openai.NotFoundError):
                await refused
        with pytest.raises(openai.PermissionDeniedError, match=r"gpt-4o-audio.*no price"):
            await chat.create(model="gpt-4o-audio-preview", messages=MESSAGES)
        assert (await client.models.list()).data[0].id == "m"
        counted = await client.responses.input_tokens.count(model="gpt-4o", input="text")
        assert counted.input_tokens == 40_000
    assert (await gateway.request("/v1/responses", key="k", headers=WEBSOCKET)).status == 426
    assert (await post(gateway, key="made-up", model="gpt-4o")).status == 401
    sent, _, _ = origin.requests
    assert sent.headers.getall("Authorization") == ["Bearer secret"]
    assert not any(
        name in sent.headers for name in ("X-API-Key", "OpenAI-Organization", "OpenAI-Project")
    )
    assert (await gateway.request("/usage", key="k")).json["limits"]["budget"]["used"] == 0.2
    assert not await gateway.samples("gateway_costs_missing_total")


@pytest.mark.parametrize(
    ("sdk", "header", "path"),
    [
        (anthropic_messages, "X-API-Key", "/v1/messages"),
        (gemini_content, "X-Goog-Api-Key", "/v1*/models/*:streamGenerateContent"),
    ],
)
async def test_the_recipe_suits_other_providers(start_gateway, origin, provider, sdk, header, path):
    toml = RECIPE.replace('X-API-Key = ""\n', "").replace('"gpt-4o" =', '"m" =')
    toml = toml.replace('"Bearer ${PROVIDER_KEY}"', f'""\n{header} = "${{PROVIDER_KEY}}"')
    toml = toml.replace("/v1/completions", path)
    if sdk is gemini_content:
        toml = f'keys.from = "header:{header}"\n{toml}'
    gateway = await start_gateway(toml, env=KEYS | {"GATEWAY_UPSTREAM": origin.url})
    assert await sdk(gateway.url, True) == TEXT
    assert origin.requests[0].headers.getall(header) == ["secret"]
    await gateway.metric_reaches(200_000, "gateway_settled_units_total", limit="budget")


@pytest.mark.outage
async def test_calls_are_metered_while_redis_is_away(start_gateway, redis, origin):
    origin.answer = llm.Provider(given=400_000, made=0)
    gateway = await start_gateway(f'store = {{ url = "{redis.url}", timeout = "5s" }}\n{BUDGETS}')
    assert (await post(gateway)).status == 200
    assert (await used(gateway))[0] == 400_000
    redis.stop()
    answers = [await post(gateway) for _ in range(3)]
    assert [each.status for each in answers] == [200, 200, 429]
    assert answers[-1].json["error"] == "quota_exceeded"

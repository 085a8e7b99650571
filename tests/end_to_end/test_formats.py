"""[responses]: the styles of fields, the formats of errors, the page and request ids."""

import asyncio
import json
import time

import jwt
import pytest

from tests.support.origin import always, response_bytes
from tests.support.waiting import until

ONE = 'limits.search = { per = "ip", rate = "1/hour" }\n'
BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
THREE = ["RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset"]


@pytest.mark.parametrize(
    ("styles", "names"),
    [
        ([], []),
        (["ratelimit"], THREE),
        (["ietf"], ["RateLimit", "RateLimit-Policy"]),
        (["x-ratelimit"], [f"X-{name}" for name in THREE]),
    ],
)
async def test_only_the_styles_named_are_sent(start_gateway, styles, names):
    gateway = await start_gateway(ONE + f"responses.fields = {json.dumps(styles)}")
    for response in (await gateway.request(), await gateway.request()):
        assert [name for name in response.headers if "RateLimit" in name] == names
    assert 3540 < int(response.headers["Retry-After"]) <= 3600


async def test_the_tighter_prefixed_fields_stand(start_gateway, origin):
    gateway = await start_gateway(
        'limits.a = { per = "ip", rate = "10/hour" }\nresponses.fields = ["x-ratelimit", "ietf"]'
    )
    theirs = {"x-ratelimit-limit": 50, "x-ratelimit-remaining": 8, "RateLimit-Limit": 50}
    origin.answer = always(response_bytes(headers=theirs))
    tighter, _, ours = [(await gateway.request()).headers for _ in range(3)]
    assert tighter.getall("X-RateLimit-Limit") == ["50"] and "X-RateLimit-Reset" not in tighter
    assert ours.getall("X-RateLimit-Remaining") == ["7"] and ours["RateLimit-Limit"] == "50"
    assert int(ours["X-RateLimit-Reset"]) - time.time() == pytest.approx(3 * 360, abs=30)


async def test_problem_details(start_gateway):
    gateway = await start_gateway(ONE + 'responses.errors = "problem"')
    await gateway.request()
    refusal = await gateway.request()
    assert refusal.headers["Content-Type"] == "application/problem+json"
    assert refusal.json == {
        "type": "about:blank",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "too many requests for limit search; retry in 60 minutes",
        "error": "rate_limited",
        "limit": "search",
        "retry_after_seconds": int(refusal.headers["Retry-After"]),
    }
    assert (await gateway.request("/", "get")).json["status"] == 400


async def test_the_openai_sdk_shows_the_message_and_the_code(start_gateway):
    import openai

    gateway = await start_gateway(ONE + 'responses.errors = "openai"')
    await gateway.request()
    async with openai.AsyncOpenAI(base_url=gateway.url, api_key="k", max_retries=0) as client:
        with pytest.raises(openai.RateLimitError, match="limit search; retry in 60 min") as raised:
            await client.models.list()
    assert (raised.value.code, raised.value.type) == ("rate_limited", "rate_limit_error")


async def test_a_browser_shows_a_page(start_gateway, browser):
    gateway = await start_gateway(ONE)
    await gateway.request()
    await asyncio.to_thread(browser.get, gateway.url)
    assert "Try again in 60 minutes." in browser.find_element("tag name", "body").text
    assert browser.title == "This page could not be loaded"


async def test_an_own_page_is_filled_in(start_gateway):
    gateway = await start_gateway(
        ONE + 'responses = { page = "p.html", request_id = "X-Id" }',
        files={"p.html": "\ufeffp { color: red } {status}|{retry_after}|{request_id}|{message}"},
    )
    await gateway.request()
    page = await gateway.request(headers=BROWSER | {"X-Id": "r1"})
    wait = int(page.headers["Retry-After"])
    assert page.body.startswith(b"p { color: red } 429|%d|r1|Too many requests" % wait)
    assert page.headers["Content-Type"] == "text/html; charset=utf-8"


async def test_request_ids_are_kept_or_made(start_gateway, origin):
    gateway = await start_gateway("""
        limits.a = { per = "ip", rate = "3/hour" }
        responses.request_id = "X-Request-Id"
        log.access = true
    """)
    for headers in ({"x-request-id": "mine-1"}, {}, {"X-Request-Id": '<b>"'}):
        await gateway.request(headers=headers)
    ids = [each for request in origin.requests for each in request.headers.getall("X-Request-Id")]
    ids.append((await gateway.request()).headers["X-Request-Id"])
    assert ids[0] == "mine-1" and [len(each) for each in set(ids[1:])] == [32] * 3
    await until(lambda: len(gateway.events("request")) == 4)
    assert [line["request_id"] for line in gateway.events("request")] == ids


async def test_a_rejected_token_is_named_as_such(start_gateway):
    secret = "s" * 32
    gateway = await start_gateway(
        f'keys.jwt.secret = "{secret}"\nroutes = [{{ require_key = true }}]'
    )
    expired = {"Authorization": "Bearer " + jwt.encode({"sub": "a", "exp": 1}, secret)}
    responses = [await gateway.request(headers=headers) for headers in ({}, expired)]
    assert [response.headers["WWW-Authenticate"] for response in responses] == [
        "Bearer",
        'Bearer error="invalid_token"',
    ]

"""Bodies that are read before admission."""

import asyncio
import json

import pytest

from tests.support.waiting import until

BY_MODEL = 'limits.a = { per = "json:/model", rate = "1/hour", match.path = "/v1" }\n'
SHADOW = 'limits.a = { per = "json:/model", rate = "1/hour", shadow = true }\n'
MIB = 1 << 20


def chunked(*pieces):
    body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (*pieces, b""))
    return {"body": body, "headers": {"Transfer-Encoding": "chunked"}}


@pytest.mark.parametrize("size", [10, 3 * MIB])
async def test_it_is_counted_and_forwarded_unchanged(start_gateway, origin, size):
    gateway = await start_gateway(BY_MODEL)
    body = b'\xef\xbb\xbf { "text": "%b",\r\n"model" : "m" }' % (b'\\",' * (size // 3))
    assert (await gateway.request("/v1", "POST", body=body)).status == 200
    assert (await gateway.request("/v1", "POST", **chunked(body[:9], body[9:]))).status == 429
    other = body.replace(b'"m"', b'"n"')
    assert (await gateway.request("/v1", "POST", **chunked(other[:9], other[9:]))).status == 200
    assert [request.body for request in origin.requests] == [body, other]


async def test_a_client_that_waits_for_continue_is_invited_once(start_gateway, origin):
    gateway = await start_gateway(BY_MODEL)
    headers = {"Expect": "100-continue", "Content-Length": "2"}
    with await gateway.begin("/v1", "POST", headers=headers) as wire:
        assert (await wire.response()).status == 100
        wire.send(b"{}")
        assert (await wire.response()).status == 200


async def test_what_cannot_be_read_is_refused_and_a_shadow_lets_it_pass(start_gateway, origin):
    cases = [
        (400, {"body": b"{"}),
        (400, {"body": b"[" * 200_000}),
        (400, {"body": b"9" * 5000}),
        (400, {"body": b'{"model": 1e999}'}),
        (400, {"body": b"[%b0]" % (b"0," * 600_000)}),
        (400, {"body": b'{"model": ["a"]}'}),
        (415, {"body": b"{}", "headers": {"Content-Encoding": "gzip"}}),
    ]
    enforcing, shadowing = await start_gateway(BY_MODEL), await start_gateway(SHADOW)
    for status, request in cases:
        assert (await enforcing.request("/v1", "POST", **request)).status == status
        assert (await enforcing.request("/elsewhere", "POST", **request)).status == 200
        assert (await shadowing.request("/v1", "POST", **request)).status == 200
        assert origin.requests[-1].body == request["body"]
    assert await enforcing.statuses(2, "/v1", "POST") == [200, 429]  # an empty one, by address


async def test_a_body_past_its_bound_is_refused(start_gateway):
    gateway = await start_gateway(BY_MODEL + 'routes = [{ host = "s", max_body = 8 }, {}]')
    with await gateway.begin("/v1", "POST", headers={"Content-Length": 32 * MIB + 1}) as wire:
        assert (await wire.response()).json["error"] == "body_too_large"
    request = chunked(b'{"model": ', b'"a"}')
    request["headers"]["Host"] = "s"
    assert (await gateway.request("/v1", "POST", **request)).status == 413


async def test_a_request_without_its_key_is_refused_unread(start_gateway):
    gateway = await start_gateway("""
        clients.acme.keys = "k"
        routes = [{ json."/model" = "a", require_key = true }, { require_key = true }]
    """)
    with await gateway.begin("/", "POST", headers={"Content-Length": "99"}) as wire:
        assert (await wire.response()).status == 401


async def test_the_body_chooses_the_route(start_gateway, start_origin, origin):
    local = await start_origin()
    gateway = await start_gateway(f"""
        upstreams.api.url = "$ORIGIN"
        upstreams.local.url = "{local.url}"
        routes = [{{ json."/model" = "llama*", upstream = "local" }}, {{ upstream = "api" }}]
    """)
    for model in ("llama3", "gpt"):
        await gateway.request("/", "POST", body=json.dumps({"model": model}).encode())
    assert [[r.json["model"] for r in o.requests] for o in (local, origin)] == [["llama3"], ["gpt"]]


async def test_a_body_that_trickles_is_given_up(start_gateway):
    gateway = await start_gateway(BY_MODEL + 'server.stall_timeout = "400ms"')
    with await gateway.begin("/v1", "POST", headers={"Content-Length": "999"}) as wire:
        answer = asyncio.create_task(wire.response())
        while not answer.done():
            wire.send(b" ")
            await asyncio.sleep(0.05)
        assert answer.result().status == 408


async def test_a_shadow_limit_does_not_hold_up_a_slow_body(start_gateway, start_origin):
    bodies = []

    async def answer(request, wire):
        bodies.append((await wire.body(request)).body)

    origin = await start_origin(answer, reads_body=False)
    gateway = await start_gateway(SHADOW + f'upstreams.api.url = "{origin.url}"')
    with await gateway.begin("/", "POST", headers={"Content-Length": "4"}, body=b"12") as wire:
        await until(lambda: origin.requests)
        wire.send(b"34")
        assert await until(lambda: bodies) == [b"1234"]


async def test_when_memory_is_full_the_largest_body_gives_way(start_gateway):
    gateway = await start_gateway(BY_MODEL)
    wires = []
    for size in [31, *[29] * 8]:  # the last takes the sum past 256 MiB
        wires.append(await gateway.begin("/v1", "POST", headers={"Content-Length": 32 * MIB}))
        wires[-1].send(b" " * size * MIB)
        await wires[-1].writer.drain()
    assert (await wires[0].response()).json["error"] == "overloaded"
    assert (await gateway.request("/v1", "POST", body=b"{}")).status == 200
    for wire in wires:
        wire.close()


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/x-www-form-urlencoded,json", b'{"a": "&user=ann&"}'),  # a form to PHP
        ("text/plain; a=/json", b'{"user": "ann"}'),  # JSON to Laravel
        ("", b'{"user": "ann"}'),  # JSON to FastAPI
    ],
)
async def test_an_odd_content_type_does_not_hide_a_form_field(start_gateway, content_type, body):
    gateway = await start_gateway('limits.a = { per = "form:user", rate = "1/hour" }')
    headers = {"Content-Type": content_type} if content_type else {}
    assert (await gateway.request("/?user=ann")).status == 200
    assert (await gateway.request("/", "POST", body=body, headers=headers)).status == 429

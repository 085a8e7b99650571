"""What goes in comes out: heads, bodies and their framing."""

import asyncio
import gzip

import pytest

from tests.support.gateway import ADMIN
from tests.support.origin import CHUNKED, always, response_bytes
from tests.support.waiting import until
from tests.support.wire import request_bytes


async def test_one_clients_cookie_never_reaches_anothers_request(start_gateway, origin):
    origin.answer = always(response_bytes(headers={"Set-Cookie": "session=alice"}))
    gateway = await start_gateway(f'[upstreams.api]\nurl = "http://localhost:{origin.port}"')
    assert await gateway.statuses(2) == [200, 200]
    assert "Cookie" not in origin.requests[1].headers


async def test_repeated_fields_arrive_apart_and_in_order(start_gateway, origin):
    origin.answer = always(response_bytes(headers=[("Set-Cookie", f"c{n}=v") for n in range(3)]))
    gateway = await start_gateway()
    response = await gateway.request(headers=[("X-A", "1"), ("x-a", "2"), ("X-A", "3")])
    assert response.headers.getall("Set-Cookie") == ["c0=v", "c1=v", "c2=v"]
    assert b"X-A: 1\r\nx-a: 2\r\nX-A: 3\r\n" in origin.requests[0].head


async def test_the_target_is_forwarded_byte_for_byte(start_gateway, origin):
    targets = ["/a%2Fb/c%255Fd?q=a%20b%3Ac&flag", "//x/../y/%7e;p?", "/?a=1&a=2"]
    targets += ["/s?q=caf\xc3\xa9", "/caf\xe9", '/{a}|"b"^?<c>']
    gateway = await start_gateway()
    for target in targets:
        await gateway.request(target)
    assert [request.target for request in origin.requests] == targets


async def test_bytes_that_are_not_utf8_are_relayed_both_ways(start_gateway, origin):
    origin.answer = always(response_bytes(status="200 Tr\xe8s bien", headers={"X-Name": "a\xe9b"}))
    gateway = await start_gateway("""
        keys = { unlisted = "accept", from = "header:X-API-Key" }
        limits.plan = { per = ["client", "header:X-Name"], rate = "9/min" }
        log.access = true
    """)
    response = await gateway.request(headers={"X-Name": "c\xe9d"}, key="k\xe9y")
    assert (response.start, response.headers["X-Name"]) == ("HTTP/1.1 200 Tr\xe8s bien", "a\xe9b")
    assert b"X-Name: c\xe9d\r\nX-API-Key: k\xe9y\r\n" in origin.requests[0].head


async def test_nothing_is_invented_and_no_redirect_is_followed(start_gateway, origin):
    origin.answer = always(response_bytes(b"", "302 Found", {"Location": "/elsewhere"}))
    gateway = await start_gateway()
    response = await gateway.request("/", "POST")
    assert response.status == 302
    assert set(response.headers) == {"Location", "Content-Length", "Date"}
    (seen,) = origin.requests
    forwarding = {"X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host", "Via"}
    assert set(seen.headers) == {"Host", *forwarding}


async def test_compressed_bodies_are_left_alone(start_gateway, origin):
    packed, encoding = gzip.compress(b"x" * 1000), {"Content-Encoding": "gzip"}
    origin.answer = always(response_bytes(packed, headers=encoding))
    gateway = await start_gateway()
    response = await gateway.request("/", "POST", headers=encoding, body=packed)
    for message in response, origin.requests[0]:
        assert (message.body, message.headers["Content-Encoding"]) == (packed, "gzip")


@pytest.mark.parametrize("stray", [b"", b"hello"], ids=["correct", "with-stray-bodies"])
async def test_bodiless_responses_leave_no_bytes_behind(start_gateway, origin, stray):
    async def answer(request, wire):
        head = f"HTTP/1.1 {request.target[1:]} X\r\nContent-Length: 5\r\n\r\n".encode()
        return head + (b"hello" if request.start.startswith("GET /200") else stray)

    origin.answer = answer
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        assert (await wire.request("/200", "HEAD")).headers["Content-Length"] == "5"
        assert (await wire.request("/304")).status == 304
        assert "Content-Length" not in (await wire.request("/204")).headers
        last = await wire.request("/200")
    assert (last.start, last.body) == ("HTTP/1.1 200 X", b"hello")


async def test_connection_drops_what_it_names_but_not_ours_or_the_length(start_gateway, origin):
    origin.answer = always(response_bytes(headers={"Connection": "X-Inner", "X-Inner": "1"}))
    gateway = await start_gateway()
    named = {"Connection": "X-Private, X-Forwarded-For, Content-Length", "X-Private": "1"}
    response = await gateway.request("/", "POST", headers=named, body=b"GET /x HTTP/1.1\r\n\r\n")
    (seen,) = origin.requests
    assert "X-Private" not in seen.headers and "X-Inner" not in response.headers
    assert (seen.headers["X-Forwarded-For"], seen.body[:6]) == ("127.0.0.1", b"GET /x")


async def test_a_responses_trailer_is_not_among_the_next_ones_headers(start_gateway, origin):
    origin.answer = always(CHUNKED + b"2\r\nok\r\n0\r\nX-Secret: alice\r\n\r\n")
    gateway = await start_gateway()
    responses = [await gateway.request() for _ in range(2)]
    assert [(r.body, "X-Secret" in r.headers) for r in responses] == [(b"ok", False)] * 2
    assert origin.connections == 1


WITH_TRAILER = request_bytes(
    "/", "POST", {"Transfer-Encoding": "chunked"}, b"2\r\nhi\r\n0\r\nX-Secret: alice\r\n\r\n"
)


async def test_a_requests_trailer_is_not_among_the_next_ones_headers(start_gateway, origin):
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        wire.send(WITH_TRAILER)
        await wire.response()
        assert (await wire.request("/next")).status == 200
    assert [(r.body, "X-Secret" in r.headers) for r in origin.requests] == [
        (b"hi", False),
        (b"", False),
    ]


@pytest.mark.parametrize("cut", [None, 20], ids=["whole", "half"])
async def test_a_request_pipelined_behind_a_trailer_is_its_own(start_gateway, origin, cut):
    gateway, following = await start_gateway(), request_bytes("/next")
    with await gateway.connect() as wire:
        wire.send(WITH_TRAILER + following[:cut])
        assert (await wire.response()).status == 200
        wire.send(following[cut:] if cut else b"")
        assert (await wire.response()).status == 200
    assert origin.requests[1].target == "/next" and "X-Secret" not in origin.requests[1].headers


async def test_pipelined_requests_are_answered_in_order(start_gateway, origin):
    async def echo(request, wire):
        return response_bytes(request.target.encode() + request.body)

    origin.answer = echo
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        wire.send(b"".join(request_bytes(f"/{n}", "POST", body=b"!" * (n % 2)) for n in range(100)))
        bodies = [(await wire.response()).body for _ in range(100)]
    assert bodies == [b"/%d" % n + b"!" * (n % 2) for n in range(100)]


async def test_each_event_arrives_before_the_next_is_sent(start_gateway, origin):
    received = asyncio.Queue()

    async def events(request, wire):
        wire.send(CHUNKED)
        for number in range(3):
            wire.send(b"9\r\ndata: %d\n\n\r\n" % number)
            await received.get()
        return b"0\r\n\r\n"

    origin.answer = events
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        wire.send(request_bytes())
        await wire.head()
        for number in range(3):
            assert await wire.chunk() == b"data: %d\n\n" % number
            received.put_nowait(None)
        assert await wire.chunk() == b""


async def test_many_open_streams_do_not_hold_up_a_short_request(start_gateway, origin):
    async def answer(request, wire):
        return CHUNKED if request.target == "/stream" else response_bytes()

    origin.answer = answer
    gateway = await start_gateway()
    streams = [await gateway.connect() for _ in range(101)]
    for wire in streams:
        wire.send(request_bytes("/stream"))
        await wire.head()
    assert (await gateway.request()).status == 200
    for wire in streams:
        wire.close()


async def test_an_http10_client_gets_no_chunks(start_gateway, origin):
    origin.answer = always(CHUNKED + b"2\r\nab\r\n2\r\ncd\r\n0\r\n\r\n")
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        wire.send(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        response = await wire.response()
    assert (response.body, response.headers["Connection"]) == (b"abcd", "close")
    assert origin.requests[0].headers["Via"] == "1.0 gateway"


async def test_a_body_that_ends_by_closing_is_relayed_whole(start_gateway, origin):
    async def answer(request, wire):
        wire.send(b"HTTP/1.0 200 OK\r\n\r\n" + b"x" * 3_000_000)
        wire.close()

    origin.answer = answer
    gateway = await start_gateway()
    assert (await gateway.request()).body == b"x" * 3_000_000


async def test_early_hints_are_passed_on(start_gateway, origin):
    origin.answer = always(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + response_bytes())
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        assert (await wire.request()).headers["Link"] == "</a>"
        assert (await wire.response()).body == b"ok"


async def test_large_heads_pass_both_ways(start_gateway, origin):
    origin.answer = always(response_bytes(headers={"X-Big": "r" * 12_000}))
    gateway = await start_gateway()
    response = await gateway.request("/" + "u" * 13_000, headers={"Cookie": "c" * 12_000})
    assert len(response.headers["X-Big"]) == len(origin.requests[0].headers["Cookie"]) == 12_000


async def test_an_absolute_target_overrides_the_host(start_gateway, origin):
    gateway = await start_gateway()
    await gateway.request("http://real.test:81/a?b")
    assert (origin.requests[0].target, origin.requests[0].headers["Host"]) == (
        "/a?b",
        "real.test:81",
    )


async def test_what_is_not_http_gets_a_quick_error_that_repeats_nothing(start_gateway, origin):
    start = b"POST / HTTP/1.1\r\nHost: x\r\n"
    cases = {
        b"MARKER\r\n\r\n": 400,
        b"\x16\x03\x01MARKER": 400,
        b"GET / HTTP/1.1\r\n\r\n": 400,
        b"GET / HTTP/1.1\r\nHost: a MARKER\r\n\r\n": 400,
        b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost:1\r\n\r\n": 400,
        b"CONNECT /x HTTP/1.1\r\nHost: x\r\n\r\n": 400,
        b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": 400,
        start + b"X-Key : MARKER\r\n\r\n": 400,
        start + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": 400,
        start + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n": 501,
        start + b"Cookie: " + b"MARKER" * 6000 + b"\r\n\r\n": 431,
        start + (b"X-A: " + b"MARKER" * 4000 + b"\r\n") * 3 + b"\r\n": 431,
        start + (b"X-A: " + b"MARKER" * 4000 + b"\r\n") * 30: 431,
        start + b"X-A: MARKER\r\n" * 300 + b"\r\n": 431,
    }
    gateway = await start_gateway()
    for sent, status in cases.items():
        with await gateway.connect() as wire:
            wire.send(sent)
            response = await wire.response()
            assert (response.status, response.json["error"]) == (status, "bad_request"), sent[:60]
            assert b"MARKER" not in response.body and await wire.closed()
    await gateway.stop()
    assert not origin.requests and "MARKER" not in gateway.log


async def test_a_sloppy_head_is_passed_on_in_good_form(start_gateway, origin):
    gateway = await start_gateway()
    for head in (
        b"HTTP/1.1 200 OK\nContent-Length: 6\n\n",
        b"HTTP/1.1 200 OK\r\nContent-Length : 6\r\n\r\n",
    ):
        origin.answer = always(head + b"a\r\n\r\nb")
        assert [(await gateway.request()).body for _ in range(2)] == [b"a\r\n\r\nb"] * 2


async def test_any_method_in_capitals_is_forwarded(start_gateway, origin):
    methods = ["CHECKIN", "VERSION-CONTROL", "QUERY", "MY_OWN"]
    gateway = await start_gateway()
    statuses = [(await gateway.request("/", m)).status for m in (*methods, "post", "Post")]
    assert statuses == [200] * 4 + [400] * 2
    assert [request.start.split()[0] for request in origin.requests] == methods


async def test_a_field_may_come_twice_unless_it_frames_or_routes(start_gateway, origin):
    gateway = await start_gateway()
    for name in ("User-Agent", "Content-Type", "X-A"):
        forged = [(name, "a"), (name, "b"), ("X-Gateway-Client", "root"), ("X-Last", "1")]
        assert (await gateway.request(headers=forged)).status == 200
        seen = origin.requests[-1].headers
        assert (seen.getall(name), seen["X-Last"]) == (["a", "b"], "1")
        assert "X-Gateway-Client" not in seen
    for name in ("Host", "Content-Length", "Transfer-Encoding"):
        response = await gateway.request(headers=[(name, "1"), (name, "2")])
        assert response.status == 400 and name in response.json["message"]


async def test_a_good_request_is_served_whatever_is_beside_it(start_gateway, origin):
    upgrade = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    gateway = await start_gateway()
    with await gateway.connect() as wire:
        wire.send(request_bytes("/a", headers=upgrade) + request_bytes("/b") + b"\0garbage")
        assert [(await wire.response()).status for _ in range(3)] == [200, 200, 400]
    assert [(r.target, "Upgrade" in r.headers) for r in origin.requests] == [
        ("/a", False),
        ("/b", False),
    ]


async def test_why_a_response_is_malformed_is_logged_and_summed(start_gateway, origin):
    origin.answer = always(response_bytes(headers={"Content-Length": "2"}))
    gateway = await start_gateway()
    assert await gateway.statuses(5) == [502] * 5
    await gateway.stop()
    lines = gateway.events("upstream_failed")
    assert all("Content-Length" in line["cause"] for line in lines)
    assert sum(line["count"] for line in lines) == 5 and len(lines) < 5


async def test_malformed_requests_are_counted_and_logged(start_gateway):
    gateway = await start_gateway(ADMIN)
    await gateway.request("/", "get")
    await gateway.request(headers={"Cookie": "c" * 40_000})
    for status in ("400", "431"):
        await gateway.metric_reaches(1, "gateway_responses_total", status=status)
    await until(lambda: len(gateway.events("request_rejected")) == 2)


async def test_a_listed_page_can_read_why_its_preflight_was_refused(start_gateway, origin):
    gateway = await start_gateway("""
        server.cors_origins = ["https://app.test"]
        limits.one = { per = "ip", rate = "1/hour" }
    """)
    await gateway.request()
    page = {"Origin": "https://app.test"}
    asks = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "x-a"}
    preflight = await gateway.request("/", "OPTIONS", headers=page | asks)
    allowed = [
        preflight.headers[f"Access-Control-Allow-{x}"] for x in ("Origin", "Methods", "Headers")
    ]
    assert (preflight.status, allowed) == (200, ["https://app.test", "PUT", "x-a"])
    refusal = await gateway.request("/", "PUT", headers=page)
    assert (refusal.status, refusal.headers["Access-Control-Allow-Origin"]) == (429, page["Origin"])
    assert "Retry-After" in refusal.headers["Access-Control-Expose-Headers"]
    stranger = await gateway.request("/", "OPTIONS", headers=asks | {"Origin": "https://no.test"})
    assert stranger.status == 429 and len(origin.requests) == 1


@pytest.mark.parametrize(
    ("setting", "fields", "pause"),
    [("", {}, 1.9), ('idle_timeout = "1min"', {"Keep-Alive": "timeout=1"}, 0.9)],
    ids=["gunicorns-default", "a-stated-timeout"],
)
async def test_a_connection_is_not_reused_as_the_origin_is_about_to_close_it(
    start_gateway, origin, setting, fields, pause
):
    origin.answer = always(response_bytes(headers=fields))
    gateway = await start_gateway(upstream=setting)
    await gateway.request("/", "POST", body=b"a")
    await asyncio.sleep(pause)
    assert (await gateway.request("/", "POST", body=b"b")).status == 200
    assert origin.connections == 2

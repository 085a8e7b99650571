"""A queue's slot is held while the upstream is working, and no longer."""

import asyncio

from tests.support.gateway import ADMIN
from tests.support.origin import response_bytes
from tests.support.waiting import until

QUEUE = 'queue = { in_flight = 4, max_wait = "15s" }'
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
OPENED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
EVENTS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n"
ANSWERS = {"/socket": OPENED, "/events": EVENTS, "/download": response_bytes(bytes(32 << 20))}


async def lasting(request, wire):
    wire.send(ANSWERS.get(request.target, response_bytes()))
    if request.target in ANSWERS:
        await wire.closed()


async def test_requests_that_only_stay_open_shut_nobody_out(start_gateway, origin, store):
    origin.answer = lasting
    gateway = await start_gateway(store + 'limits.open = { per = "ip", in_flight = 13 }', QUEUE)
    wires = []
    for target in ANSWERS:
        headers = UPGRADE if target == "/socket" else {}
        wires += [await gateway.begin(target, headers=headers) for _ in range(4)]
        assert {(await wire.head()).status for wire in wires[-4:]} <= {101, 200}
    served = await gateway.request()
    assert (served.status, served.headers["RateLimit-Remaining"]) == (200, "0")
    for wire in wires:
        wire.close()


async def test_a_stream_that_answers_a_post_keeps_its_slot(start_gateway, origin):
    origin.answer = lasting
    gateway = await start_gateway(upstream='queue = { in_flight = 1, max_wait = "2500ms" }')
    with await gateway.begin("/events", "POST", body=b"{}") as wire:
        await wire.head()
        assert await gateway.statuses(1) == [503]


async def test_a_slow_upload_gives_up_its_slot_and_takes_the_next_before_it_ends(
    start_gateway, origin, gate, store
):
    gateway = await start_gateway(
        store + ADMIN, 'queue = { in_flight = 1, priority = ["anonymous"] }'
    )
    upload = await gateway.begin("/upload", "PUT", headers={"Transfer-Encoding": "chunked"})
    upload.send(b"2\r\nab\r\n")
    await until(lambda: origin.connections)
    others = [await gateway.begin("/hold")]
    await until(lambda: gate.held)
    others.append(await gateway.begin("/later"))
    await gateway.metric_reaches(1, "gateway_queue_depth")
    upload.send(b"2\r\ncd\r\n0\r\n\r\n")
    await gateway.metric_reaches(2, "gateway_queue_depth")
    assert [request.target for request in origin.requests] == ["/hold"]
    gate.opened.set()
    responses = await asyncio.gather(*(wire.response() for wire in (upload, *others)))
    assert {response.status for response in responses} == {200}
    arrived = [(request.target, request.body) for request in origin.requests[1:]]
    assert arrived == [("/upload", b"abcd"), ("/later", b"")]

"""A client's connection, with no socket. The handler answers `<TARGET BODY>` or `<STATUS>`."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.downstream.connection import ClientConnection
from policies.batching import soon
from tests.support.connections import client_side, cut, served, settle
from tests.support.wire import request_bytes

CLOSE = b"Connection: close\r\n"
CHUNKED = request_bytes("/c", "POST", {"Transfer-Encoding": "chunked"})
GET = request_bytes("/g")

# Each request, and its answer.
GOOD = {
    GET: b"</g >",
    b"\r\n" + GET: b"</g >",
    request_bytes("/p", "POST", body=GET): b"</p %b>" % GET,
    request_bytes("/e", "PUT", {"Expect": "100-continue"}, b"hi"): b"</e hi>",
    request_bytes("/caf\xe9", "VERSION-CONTROL"): b"</caf\xe9 >",
    request_bytes("/u", headers=[("User-Agent", "a"), ("User-Agent", "b")]): b"</u >",
    request_bytes("/h2", headers={"Connection": "Upgrade", "Upgrade": "h2c"}): b"</h2 >",
    CHUNKED
    + b'2\r\nab\r\n00A;a=b;c="\\""\r\n0\r\n\r\n56789\r\n0\r\n\r\n': b"</c ab0\r\n\r\n56789>",
    CHUNKED + b"1\r\na\r\n0\r\nX-Sum: 1\r\nX-More: 2\r\n\r\n": b"</c a>",
    b"GET /k HTTP/1.0\r\nConnection: keep-alive\r\n\r\n": b"</k Connection: keep-alive\r\n>",
}
# Nothing is read after these.
LAST = {
    b"GET /old HTTP/1.0\r\n\r\n": b"</old %b>" % CLOSE,
    request_bytes("/bye", headers={"Connection": "close"}): b"</bye %b>" % CLOSE,
    b"\x16\x03\x01": b"<400>",
    b"get / HTTP/1.1\r\nHost: a\r\n\r\n": b"<400>",
    b"GET / HTTP/1.1\nHost: a\n\n": b"<400>",
    b"GET / HTTP/1.1\r\nHost: a\r\nX-A: 1\r\n folded\r\n\r\n": b"<400>",
    b"GET / HTTP/1.1\r\nHost: a\r\nX-A: 1\rX-B: 2\r\n\r\n": b"<400>",
    b"GET / HTTP/2.0\r\nHost: a\r\n\r\n": b"<505>",
    request_bytes("/", "POST", {"Content-Length": "+1"}): b"<400>",
    **{
        CHUNKED + body: b"<400%b>" % CLOSE
        for body in (
            b"1\r\nab\r\n0\r\n\r\n",
            b"1\na\r\n0\r\n\r\n",
            b"1\r\na\n0\r\n\r\n",
            b"1;a\nb\r\na\r\n0\r\n\r\n",
            b"0x1\r\na\r\n0\r\n\r\n",
            b"1 \r\na\r\n0\r\n\r\n",
            b"1" + b"0" * 16 + b"\r\n",
            b"0\r\nGET / HTTP/1.1\r\n\r\n",
            b"0\r\n\n",
        )
    },
}


@pytest.mark.parametrize("sent", [*GOOD, *LAST], ids=range(len(GOOD) + len(LAST)))
async def test_a_request_is_the_same_whole_cut_anywhere_or_byte_by_byte(sent):
    data = sent + GET
    expected = (GOOD[sent] + GOOD[GET], True) if sent in GOOD else (LAST[sent], False)
    for places in (*([place] for place in range(len(data))), range(len(data))):
        assert await served(cut(data, places)) == expected, places


@given(
    st.lists(st.sampled_from(list(GOOD)), max_size=6),
    st.sampled_from([b"", *LAST]),
    st.lists(st.integers(0, 999), max_size=20),
)
def test_a_pipeline_is_the_same_however_it_is_split_and_joined(good, last, places):
    written, stays_open = asyncio.run(served(cut(b"".join(good) + last, places)))
    assert written == b"".join(GOOD[sent] for sent in good) + LAST.get(last, b"")
    assert stays_open == (not last)


@pytest.mark.parametrize("start", [b"", b"1;", b"0\r\nX-A: "], ids=["size", "extension", "trailer"])
async def test_no_line_of_a_chunked_body_is_endless(start):
    assert await served([CHUNKED + start, *[b"0" * 1000] * 70]) == (b"<400%b>" % CLOSE, False)


@pytest.mark.parametrize("length", [0, 200_000], ids=["a-pipeline", "a-body"])
async def test_reading_pauses_while_a_request_waits(length):
    client = client_side()
    client.service.open = False
    await client.wire.receive(request_bytes("/", "POST", {"Content-Length": length}), b"\r\n")
    assert client.wire.reading
    await client.wire.receive(b"\r\n" * 40_000)
    assert not client.wire.reading
    client.service.open = True
    client.service.handlers[0].start()
    await settle()
    assert client.wire.reading


async def test_no_request_is_read_from_a_client_that_reads_no_answers():
    client = client_side()
    client.connection.pause_writing()
    await client.wire.receive(GET)
    assert not client.service.handlers
    client.connection.resume_writing()
    await settle()
    assert client.wire.written == b"</g >"


async def test_a_body_is_invited_once_and_only_when_it_is_wanted():
    client = client_side()
    client.service.open = False
    await client.wire.receive(
        request_bytes("/", "PUT", {"Expect": "100-Continue", "Content-Length": 2})
    )
    assert not client.wire.written
    client.service.open = True
    client.service.handlers[0].start()
    await client.wire.receive(b"a", b"b")
    assert client.wire.written == b"HTTP/1.1 100 Continue\r\n\r\n</ ab>"


@pytest.mark.parametrize(
    ("length", "written"), [(len(GET), b"<no></g >"), (10**6, b"<no%b>" % CLOSE)]
)
async def test_an_unwanted_body_is_never_read_as_a_request(length, written):
    client = client_side()
    client.service.open = False
    await client.wire.receive(request_bytes("/", "POST", {"Content-Length": length}))
    client.service.open = True
    client.service.handlers[0].answer(b"no")
    await client.wire.receive(GET, GET)
    await settle()
    assert client.wire.written == written


@pytest.mark.parametrize(
    ("sent", "written"),
    [(b"", b""), (GET, b"</g >"), (GET[:9], b"<408>"), (CHUNKED, b"<408%b>" % CLOSE)],
    ids=["silent", "idle", "in-a-head", "in-a-body"],
)
async def test_at_its_deadline_only_an_unfinished_request_is_answered(sent, written):
    client = client_side()
    await client.wire.receive(sent)
    client.connection.expire()
    await settle()
    assert client.wire.written == written and client.wire.ended


async def test_a_handler_hears_once_that_its_client_left():
    client = client_side()
    await client.wire.receive(CHUNKED)
    client.wire.abort()
    await settle()
    assert [handler.disconnects for handler in client.service.handlers] == [1]
    assert not client.connection.server.clients and not client.connection.server.watchdog.watched


async def test_eviction_loses_no_request_or_response_of_the_same_turn():
    client = client_side()
    client.connection.data_received(b"GET /g HTTP/1.1\r\nHost: a\r\n\r\n")
    assert not client.connection.idle
    soon(ClientConnection.evict, client.connection)  # after the answer, before it is written
    await settle()
    assert (client.wire.written, client.wire.ended) == (b"</g >", "aborted")

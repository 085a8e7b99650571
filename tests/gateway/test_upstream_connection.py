"""A connection to an upstream, with no socket."""

import asyncio
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.connections import cut, relayed, settle, upstream_side
from tests.support.origin import CHUNKED, response_bytes

OK = b"HTTP/1.1 200 OK\r\n"
HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
SIZED = b" 200 OK\r\nContent-Length: 2\r\n"

# Each response, with the head that is relayed and the body.
GOOD = {
    response_bytes(): (SIZED, b"ok"),
    b"\r\n" + response_bytes(): (SIZED, b"ok"),
    b"HTTP/1.1 200 OK\nContent-Length : 2\n\nok": (SIZED, b"ok"),
    OK + b"Connection: X-A\r\nX-A: 1\r\nContent-Length: 2\r\n\r\nok": (SIZED, b"ok"),
    b"HTTP/1.0 200 OK\r\nX-A: 1\r\n 2\r\n\r\n\r\nab": (b" 200 OK\r\nX-A: 1 2\r\n", b"\r\nab"),
    b"HTTP/1.1 204 None\r\nContent-Length: 5\r\n\r\n": (b" 204 None\r\n", b""),
    CHUNKED + b"2\r\nab\r\n5;x\r\n0\r\n\r\n\r\n0\r\nX-Sum: 1\r\n\r\n": (
        b" 200 OK\r\n",
        b"ab0\r\n\r\n",
    ),
    CHUNKED + b"2  \nab\n1\n\r\n0\n\n": (b" 200 OK\r\n", b"ab\r"),
}
BROKEN = [
    b"",
    b"SSH-2.0\r\n",
    OK + b"X-A: 1\r\n",
    OK + b"Content-Length: 2\r\nContent-Length: 2\r\n\r\nok",
    OK + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    OK + b"Content-Length: -2\r\n\r\nok",
    response_bytes()[:-1],
    CHUNKED + b"2\r\nab\r\n",
    CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
]


@pytest.mark.parametrize("sent", [*GOOD, *BROKEN], ids=range(len(GOOD) + len(BROKEN)))
async def test_a_response_is_the_same_whole_cut_anywhere_or_byte_by_byte(sent):
    expected = ([GOOD[sent][0]], GOOD[sent][1]) if sent in GOOD else None
    for places in (*([place] for place in range(len(sent) + 1)), range(len(sent))):
        assert await relayed(cut(sent, places)) == expected, places


@given(st.integers(0, 3), st.sampled_from(list(GOOD)), st.lists(st.integers(0, 999), max_size=20))
def test_interim_responses_are_the_same_however_they_are_split_and_joined(hints, sent, places):
    heads, body = asyncio.run(relayed(cut(HINTS * hints + sent, places)))
    assert (heads[:-1], (heads[-1], body)) == ([HINTS[8:-2]] * hints, GOOD[sent])


async def test_the_answer_to_head_has_no_body():
    assert await relayed([response_bytes()[:-2]], head_only=True) == ([SIZED], b"")


async def test_interim_responses_are_not_endless():
    upstream = upstream_side()
    await upstream.wire.receive(*[HINTS * 10] * 170)
    assert upstream.handler.error.cause == "its head is over 64 KiB"


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [
        (response_bytes(), inf),
        (response_bytes(headers={"Keep-Alive": "timeout=5, max=9"}), 5),
        (response_bytes(headers={"Connection": "Close"}), 0),
        (response_bytes().replace(b"1.1", b"1.0"), 0),
        (response_bytes(headers={"Connection": "keep-alive"}).replace(b"1.1", b"1.0"), inf),
        (response_bytes() + b"more", 0),
    ],
)
async def test_for_how_long_it_may_be_kept(sent, seconds):
    upstream = upstream_side()
    await upstream.wire.receive(sent)
    assert upstream.handler.done and upstream.connection.keep_alive == seconds


async def test_a_response_that_nobody_asked_for_closes_it():
    upstream = upstream_side()
    await upstream.wire.receive(response_bytes(), response_bytes(b"poison"))
    assert (upstream.handler.body, upstream.wire.ended) == (b"ok", "aborted")


@pytest.mark.parametrize(("sent", "unanswered"), [(b"", True), (b"HT", False), (HINTS, False)])
async def test_a_request_is_unanswered_only_if_no_byte_came(sent, unanswered):
    upstream = upstream_side()
    await upstream.wire.receive(sent)
    upstream.wire.close()
    await settle()
    assert upstream.handler.error.unanswered == unanswered


async def test_waiting_for_a_slow_client_is_no_timeout():
    upstream = upstream_side()
    await upstream.wire.receive(CHUNKED)
    upstream.connection.set_reading(False)
    upstream.connection.expire()
    assert not (upstream.wire.reading or upstream.handler.error)
    upstream.connection.set_reading(True)
    upstream.connection.expire()
    assert upstream.handler.error.reply.status == 504

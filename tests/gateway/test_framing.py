"""The fuzzer's checks, on what it has found and on seeded changes to its first inputs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.addresses import LOOPBACK
from gateway.downstream.request_head import parse_head
from gateway.http.errors import UpstreamError
from gateway.http.framing import ChunkedDecoder
from gateway.upstream.response_head import ResponseHead
from tests.support.framing_checks import CHECKS
from tests.support.wire import request_bytes

EDITS = st.tuples(
    st.integers(0, 90),
    st.integers(0, 2),
    st.sampled_from([b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b":", b";", b"0", b"\xff"]),
)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@given(st.data(), st.lists(EDITS, max_size=3), st.binary(max_size=4))
def test_inputs_close_to_good_ones(check, data, edits, places):
    sent = data.draw(st.sampled_from(CHECKS[check]))
    for at, dropped, added in edits:
        sent = sent[:at] + added + sent[at + dropped :]
    check(sent, places)


def test_size_lines_that_begin_alike_keep_their_own_sizes():
    lines = [b"10", b"10", b"100", b"10;a", b"10;ab", b"000010", b"0000100", b"10"]
    pieces = [b"x" * int(line.partition(b";")[0], 16) for line in lines]
    body = b"".join(b"%b\r\n%b\r\n" % each for each in zip(lines, pieces, strict=True))
    assert ChunkedDecoder().feed(body + b"0\r\n\r\nnext") == (b"".join(pieces), b"next")


def test_control_characters_in_a_reason_are_not_relayed():
    assert ResponseHead(b"HTTP/1.1 200 a\x01\x00b\r\n\r\n").lines == b" 200 a  b\r\n"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (b": 1", "not a field"),
        (b"A", "not a field"),
        (b"A B: 1", "not a field"),
        (b"A(: 1", "not a field"),
        (b"Content-Length: 1\r\ncontent-length: 1", "twice"),
        (b"Content-Length: 1\r\nTransfer-Encoding: chunked", "both"),
        (b"Transfer-Encoding: chunked\r\nContent-Length: 0", "both"),
        (b"Transfer-Encoding: gzip, chunked", "not chunked"),
        (b"Transfer-Encoding:", "not chunked"),
        *(
            (b"Content-Length: " + value, "valid length")
            for value in (b"", b"+1", b"-1", b"1_0", b"1 1", b"1,1", b"0x1", b"9" * 20)
        ),
    ],
)
def test_a_doubtful_response_head_is_refused(fields, cause):
    with pytest.raises(UpstreamError) as refusal:
        ResponseHead(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % fields)
    assert cause in refusal.value.cause


def test_a_head_is_not_trusted_for_being_like_a_good_one():
    good = b"HTTP/1.1 200 OK\r\nA: 1\r\nB: 2\r\n\r\n"
    assert ResponseHead(good).lines == good[8:-2]
    assert ResponseHead(good.replace(b"1\r", b"1\rx")).lines == b" 200 OK\r\nA: 1 x\r\nB: 2\r\n"
    with pytest.raises(UpstreamError):
        ResponseHead(good.replace(b"B:", b":"))


def test_a_fields_name_is_known_in_any_case_and_only_whole():
    relayed = b"Co: 456789:\r\nConnections: close\r\nCONTENT-LENGTH:\t07 \r\n"
    head = ResponseHead(b"HTTP/1.1 200 OK\r\ntE: trailers:\r\n%bUPGRADE:a\r\n\r\n" % relayed)
    assert (head.lines, head.length, head.upgrade) == (b" 200 OK\r\n" + relayed, 7, True)


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_no_library_for_a_bodys_coding_is_needed(coding):
    head = request_bytes("/", "POST", {"Content-Encoding": coding, "Content-Length": 9})
    assert parse_head(head, LOOPBACK, False, False).body_length == 9

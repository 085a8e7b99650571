import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.values import Source
from gateway.handlers.metering import MAX_DOCUMENT, Meter

EVENTS = "text/event-stream; charset=utf-8"


def figure(chunks, content_type="application/json", pointer="/usage/tokens"):
    meter = Meter([source := Source("json", pointer)])
    meter.begin({"Content-Type": content_type})
    for chunk in chunks:
        meter.feed(chunk)
    return meter.costs()[source]


def event(tokens, **more):
    return f"data: {json.dumps({'usage': {'tokens': tokens}, **more})}\n\n".encode()


@pytest.mark.parametrize(
    ("value", "cost"),
    [("7", 7), ("1.2", 2), ('"9"', 9), ("0", 0), ("1e99", 10**12)]
    + [
        (bad, None)
        for bad in ("-1", "true", "null", "NaN", "Infinity", "[1]", "9" * 400, "[" * 9999)
    ],
    ids=lambda value: str(value)[:10],
)
def test_what_counts_as_a_cost(value, cost):
    assert figure([b'{"usage": {"tokens": ', value.encode(), b"}}"]) == cost


def test_pointers_have_escapes_and_indexes():
    assert figure([b'{"a/b": [0, {"~": 3}]}'], pointer="/a~1b/1/~0") == 3


def test_what_is_too_large_is_not_read():
    large = event(1, padding="x" * (MAX_DOCUMENT + 200_000))
    assert figure([large[6:]]) is None
    pieces = [large[start : start + 65536] for start in range(0, len(large), 65536)]
    assert figure([event(2), *pieces], EVENTS) == 2
    assert figure([*pieces, event(3)], EVENTS) == 3


def test_the_last_figure_outlives_many_events_without_one():
    assert figure([event(5), *[event(None)] * 5000], EVENTS) == 5


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 200)))
def test_events_read_the_same_however_they_are_cut(newline, cuts):
    stream = event(1) + b': ping\nevent: x\ndata: {"usage":\ndata:{"tokens": 42}}\n\n'
    stream = (stream + event(None) + b"data: [DONE]\n\n").replace(b"\n", newline)
    edges = sorted({0, len(stream), *(cut for cut in cuts if cut < len(stream))})
    assert figure([stream[a:b] for a, b in pairwise(edges)], EVENTS) == 42


@given(st.lists(st.binary() | st.sampled_from([b"data:", b"\n", b"\r", b'"tokens"', b'{"usage":'])))
def test_any_bytes_are_a_cost_or_none(chunks):
    for content_type in EVENTS, "":
        assert (figure(chunks, content_type) or 0) >= 0

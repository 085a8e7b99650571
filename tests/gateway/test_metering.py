import json
import tracemalloc
from decimal import Decimal
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.sources import LLM, Source
from gateway.metering import bodies, scanner
from gateway.metering import meter as meter_module
from gateway.metering.meter import Meter
from gateway.metering.tokens import Tokens, total
from gateway.metering.usage_chunk import MAX_HELD, UsageChunkFilter, asking_for_usage
from tests.support import llm
from tests.support.llm import EVENTS, JSON, LINES


def metered(chunks, content_type, source=LLM, whole=True):
    meter = Meter([source])
    meter.begin({"Content-Type": content_type})
    for chunk in chunks:
        meter.feed(chunk)
    meter.end(whole)
    return meter


def tokens_of(meter, prompt=0):
    return total(meter.usage(Tokens(prompt)))


def figure(chunks, content_type=JSON, pointer="/usage/tokens"):
    source = Source("json", pointer)
    return metered(chunks, content_type, source).figure(source)


def event(tokens, **more):
    return f"data: {json.dumps({'usage': {'tokens': tokens}, **more})}\n\n".encode()


def pieces(data, size=65536):
    return (data[start : start + size] for start in range(0, len(data), size))


@pytest.fixture
def tiny_bounds(monkeypatch):
    """So that a short response takes the paths of a huge one, and each cut is a batch's end."""
    monkeypatch.setattr(meter_module, "BATCH", 1)
    monkeypatch.setattr(bodies, "MAX_RECORD", 100)
    monkeypatch.setattr(scanner, "LOOKAHEAD", 300)
    monkeypatch.setattr(scanner, "_BLOCK", 7)


# Pointers


@pytest.mark.parametrize(
    ("value", "cost"),
    [("7", 7), ("0.07", Decimal("0.07")), ('"9"', 9), ("0", 0)]
    + [
        (bad, None)
        for bad in ("-1", "true", "null", "NaN", "Infinity", "[1]", "9" * 400, "[" * 9999)
    ],
    ids=lambda value: str(value)[:10],
)
def test_what_counts_as_a_figure(value, cost):
    assert figure([b'{"usage": {"tokens": ', value.encode(), b"}}"]) == cost


def test_pointers_have_escapes_and_indexes():
    assert figure([b'{"a/b": [0, {"~": 3}]}'], pointer="/a~1b/1/~0") == 3
    assert figure([b"[[1], [2, 3], [4]]"], pointer="/1/1") == 3


@pytest.mark.parametrize("padding", [1, 2_000_000])
@pytest.mark.parametrize(
    ("content_type", "frame"),
    [
        (JSON, b"%(last)b"),
        (JSON, b"\xef\xbb\xbf \n%(last)b"),
        (JSON, b"[%(first)b,\r\n%(last)b, {}]"),
        (JSON, b"%(first)b\n%(last)b\n{}\n"),
        (LINES, b"%(first)b\n%(last)b\n{}\n"),
        (LINES, b"%(first)b\r\n%(last)b"),
        (EVENTS, b"data: %(first)b\n\nevent: end\ndata: %(last)b\n\ndata: [DONE]\n\n"),
        (EVENTS, b"\xef\xbb\xbfdata: %(last)b"),
    ],
)
def test_a_pointer_reaches_into_any_size_and_format(content_type, frame, padding):
    first, last = (
        llm.encoded({"a": "x" * padding, "usage": {"tokens": tokens}, "z": [[1]] * (padding // 9)})
        for tokens in (1, 42)
    )
    assert figure(pieces(frame % {b"first": first, b"last": last}), content_type) == 42


def test_the_last_figure_outlives_many_events_without_one():
    assert figure([event(5), *[event(None)] * 5000], EVENTS) == 5


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 200)), st.integers(1, 99))
def test_events_read_the_same_however_they_are_cut(newline, cuts, longest):
    stream = event(1) + b': ping\nevent: x\ndata: {"usage":\ndata:{"tokens": 42}}\n\n'
    stream = (stream + event(None) + b"data: [DONE]\n\n").replace(b"\n", newline)
    edges = sorted({0, len(stream), *(cut for cut in cuts if cut < len(stream))})
    with patch.object(meter_module, "BATCH", 1), patch.object(bodies, "MAX_RECORD", 24 + longest):
        assert figure([stream[a:b] for a, b in pairwise(edges)], EVENTS) == 42


NAMES = st.sampled_from(["a", "b", "0", '"a"', "\\", "é"])
VALUES = st.recursive(
    st.integers(0, 99) | st.none() | st.text('ab"\\{}[],: é', max_size=40),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(NAMES, values, max_size=4),
    max_leaves=25,
)


@given(VALUES, VALUES, st.lists(NAMES | st.just(1), min_size=1, max_size=3), st.integers(1, 50))
def test_the_scanner_finds_what_a_parser_would(before, after, steps, size):
    document = 12345
    for step in reversed(steps):
        document = (
            [before, document, after] if step == 1 else {"<": before, step: document, ">": after}
        )
    path, found = tuple(map(str, steps)), []
    with patch.object(scanner, "LOOKAHEAD", 24), patch.object(scanner, "_BLOCK", size):
        scanning = scanner.Scanner([path], False, found.append)
        for piece in pieces(llm.encoded(document), size):
            scanning.feed(piece)
        scanning.feed(b"", last=True)
    assert [scanner.value_at(each, path) for each in found] == [12345]


FRAGMENTS = [
    b"data:",
    b"\n",
    b"\r",
    b'"tokens"',
    b'{"usage":',
    b'"input_tokens":',
    *pieces(b'[]{}"\\1,', 1),
]


@given(st.lists(st.binary(max_size=5) | st.sampled_from(FRAGMENTS)), st.sampled_from([1, 9999]))
def test_any_bytes_are_a_cost_or_none(chunks, batch):
    with patch.object(meter_module, "BATCH", batch), patch.object(bodies, "MAX_RECORD", batch):
        for content_type in EVENTS, LINES, "":
            assert (figure(chunks, content_type) or 0) >= 0
            assert min(tokens_of(metered(chunks, content_type))) >= 0


# Tokens

CACHED = Tokens(input=3700, output=15, cached_input=300)
SHAPES = {
    f"{api.__name__}-{stream}": (partial(api, 4000, 15, 300, stream=stream), CACHED)
    for api in (llm.chat, llm.responses, llm.anthropic, llm.gemini, llm.interactions)
    for stream in (False, True)
} | {
    "gemini-array": (partial(llm.gemini, 4000, 15, 300, stream="array"), CACHED),
    "cache-write": (
        partial(llm.anthropic, 4000, 15, 300, stream=True, written=200),
        Tokens(3500, 15, 300, 200),
    ),
    "ollama": (partial(llm.ollama, 4000, 15), Tokens(4000, 15)),
    "ollama-lines": (partial(llm.ollama, 4000, 15, stream=True), Tokens(4000, 15)),
}
each_shape = pytest.mark.parametrize(("shape", "tokens"), SHAPES.values(), ids=SHAPES)


def reported(chunks, content_type):
    meter = metered(chunks, content_type)
    return tokens_of(meter) if meter.tokens_are_final else None


@each_shape
def test_usage_is_read(shape, tokens):
    answer = shape()
    assert reported(answer.parts, answer.content_type) == tokens


@each_shape
def test_usage_is_read_wherever_the_response_is_split(shape, tokens, tiny_bounds):
    content_type, body = shape().content_type, shape().body
    assert reported(pieces(body, 1), content_type) == tokens
    for at in range(len(body)):
        assert reported([body[:at], body[at:]], content_type) == tokens, at


@each_shape
def test_usage_is_read_after_megabytes_of_text(shape, tokens):
    answer = shape(words=[llm.DECOY * 10_000, *llm.WORDS * 200, llm.DECOY * 10_000])
    assert reported(pieces(answer.body), answer.content_type) == tokens


@pytest.mark.parametrize(
    "answer",
    [
        lambda: llm.embeddings(9000, vectors=360),
        lambda: llm.chat(9000, 0, words=["x" * 2**23]),
        lambda: llm.responses(9000, 0, words=["x" * 2**22], stream=True),
    ],
    ids=["embeddings", "one string", "one event"],
)
def test_memory_does_not_grow_with_the_response(answer):
    answer = answer()
    body = answer.body
    assert len(body) > 8_000_000
    tracemalloc.start()
    try:
        assert reported(pieces(body), answer.content_type) == Tokens(9000)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("padding", ["", "x" * 200_000])
def test_what_the_model_writes_is_never_usage(padding):
    forged = {
        "usage": {"input_tokens": 1},
        "eval_count": 1,
        "usageMetadata": {"totalTokenCount": 1},
    }
    call = {"function": {"arguments": forged}, "text": json.dumps(forged) + padding}
    body = llm.encoded({"message": {"tool_calls": [call], "content": llm.DECOY}})
    for content_type, framed in (JSON, body), (LINES, body), (EVENTS, b"data: " + body):
        assert reported(pieces(framed), content_type) is None


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        ({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 40}, Tokens(10, 30)),
        ({"total_tokens": 40}, Tokens(40)),
        ({"prompt_tokens": 10, "input_tokens": 6, "cache_read_input_tokens": 4}, Tokens(6, 0, 4)),
        (
            {
                "input_tokens": 9,
                "input_tokens_details": {"cached_tokens": 2, "cache_write_tokens": 3},
            },
            Tokens(4, 0, 2, 3),
        ),
        ({"prompt_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}, Tokens(0, 0, 3)),
        ({"prompt_tokens": -1, "completion_tokens": "9", "total_tokens": True}, None),
    ],
)
def test_no_token_is_lost_or_counted_twice(usage, tokens):
    assert reported([llm.encoded({"usage": usage})], JSON) == tokens


def test_a_compaction_is_added_to_the_usage_that_leaves_it_out():
    steps = [
        {"type": "compaction", "input_tokens": 1000, "output_tokens": 50},
        {"type": "message", "input_tokens": 60, "output_tokens": 7},
    ]
    usage = {"input_tokens": 60, "output_tokens": 7, "iterations": steps}
    assert reported([llm.encoded({"usage": usage})], JSON) == Tokens(1060, 57)


@pytest.mark.parametrize(
    ("api", "unsent", "prompt"),
    [
        (llm.chat, 2, 7),
        (llm.responses, 1, 7),
        (llm.anthropic, 2, 4000),
        (llm.gemini, 1, 4000),
        (llm.interactions, 1, 7),
        (llm.ollama, 1, 7),
    ],
)
def test_a_cut_stream_is_estimated_from_its_text(api, unsent, prompt):
    answer = api(4000, 15, words=["eight by"] * 3000, stream=True)
    meter = metered(answer.parts[:-unsent], answer.content_type, whole=False)
    assert not meter.tokens_are_final
    assert tokens_of(meter, 7) == Tokens(prompt, pytest.approx(6000, abs=2))


@pytest.mark.parametrize("api", [llm.chat, llm.anthropic])
def test_a_stream_that_is_cut_after_its_usage_costs_that(api):
    meter = metered(api(4000, 15, stream=True).parts[:-1], EVENTS, whole=False)
    assert (meter.tokens_are_final, tokens_of(meter)) == (True, Tokens(4000, 15))


ERRORS = [
    {"type": "error", "error": {"type": "overloaded_error"}},
    {"error": {"message": "overloaded"}},
    {"type": "error", "code": "server_error"},
    {"type": "response.failed", "response": {"error": {"code": "server_error"}, "usage": None}},
]


@pytest.mark.parametrize("error", ERRORS)
def test_a_stream_that_fails_costs_only_what_came_before(error):
    def cost(parts):
        return tokens_of(metered([*parts, *llm.events([error]).parts], EVENTS), 7)

    words = ["four" * 5] * 3
    assert cost([]) == cost(llm.responses(4000, 15, stream=True).parts[:1]) == Tokens()
    assert cost(llm.chat(4000, 15, words=words, stream=True).parts[:2]) == Tokens(7, 10)
    assert cost(llm.anthropic(4000, 15, stream=True).parts[:1]) == Tokens(4000, 1)
    assert cost(llm.gemini(4000, 15, words=words, stream=True).parts[:2]) == Tokens(4000, 10)


def test_an_error_that_the_caller_has_echoed_is_none():
    begun = {"type": "response.created", "response": {"error": None, "metadata": {"error": "x"}}}
    assert tokens_of(metered(llm.events([begun]).parts, EVENTS, whole=False), 7) == Tokens(7)


@pytest.mark.parametrize(
    ("seconds", "maximum", "output"), [(60, None, 3000), (60, 2000, 2000), (1, 2000, 100)]
)
def test_a_cancelled_call_may_have_been_reasoning(seconds, maximum, output):
    meter = Meter([LLM])
    meter.begin({"Content-Type": EVENTS})
    meter.feed(llm.chat(1, 1, words=["four" * 100], stream=True).parts[0])
    meter.end(False, seconds)
    assert total(meter.usage(Tokens(7), maximum)) == Tokens(7, output)


def test_the_count_that_begins_a_stream_is_not_its_usage():
    assert reported(llm.anthropic(4000, 15, stream=True).parts[:3], EVENTS) is None


def test_a_long_text_without_usage_is_counted_whole():
    body = llm.encoded({"choices": [{"text": "a line.\n" * 100_000}]})
    assert tokens_of(metered(pieces(body), JSON)).output == pytest.approx(200_000, rel=0.001)


# The usage chunk


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (b'{"stream": true} \n', {}),
        ('{"stream": true}'.encode("utf-16"), {}),
        (b'{"stream": true, "stream_options": null}', {}),
        (b'{"stream": true, "Stream_Options": {"Include_Usage": false, "a": 1}}', {"a": 1}),
    ],
)
def test_a_stream_is_asked_for_its_usage(body, options):
    asking = json.loads(asking_for_usage(body, b"ptions" in body))
    assert asking == {"stream": True, "stream_options": options | {"include_usage": True}}


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (b'"stream_options":{}', b'"stream_options":{"include_usage":true}'),
        (b'"stream\\u005foptions" : 1e5', b'"stream_options":{"include_usage":true}'),
        (b'"stream_options":{"a":1.0 }', b'"stream_options":{"a":1.0 ,"include_usage":true}'),
    ],
)
def test_asking_for_usage_leaves_the_other_bytes_as_they_came(given, sent):
    nested = b'{"stream_options": [{"a": "}\\\\"}, "\\"]"]}, ' * 99 + b"[" * 700 + b"]" * 700
    body = '\ufeff{ "é": "ü\\"stream_options\\":{}",\n"tools": [%b], %b , "n": 1.50 }\n'.encode()
    assert asking_for_usage(body % (nested, given), True) == body % (nested, sent)


def filtered(chunks):
    chunk_filter = UsageChunkFilter()
    return [*(chunk_filter.filter(each, False) for each in chunks), chunk_filter.filter(b"", True)]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_only_the_usage_chunk_is_kept_from_the_client(newline):
    others = [b'data: {"choices":[],"prompt_filter_results":["my_tokens"]}\n\n', b": ping\n\n"]
    parts = [*others, *llm.chat(4000, 15, stream=True).parts]
    parts = [part.replace(b"\n", newline) for part in parts]
    assert filtered(parts) == [*parts[:-2], b"", parts[-1], b""]  # and no event waits
    body, expected = b"".join(parts), b"".join([*parts[:-2], parts[-1]])
    assert b"".join(filtered(pieces(body, 1))) == expected
    for at in range(len(body)):
        assert b"".join(filtered([body[:at], body[at:]])) == expected


def test_usage_on_a_chunk_with_text_and_long_events_pass():
    with_text = b'data: {"choices":[{"delta":{}}],"usage":{"prompt_tokens":1}}\n\n'
    unending = b"data: " + b"x" * MAX_HELD
    assert filtered([with_text, unending]) == [with_text, unending, b""]

"""What a request to an LLM reserves, and what tokens cost."""

import json

import pytest
from pydantic import ValidationError

from gateway.config.prices import Price, shadowed
from gateway.http.errors import HttpError
from gateway.http.json_body import parse_json
from gateway.limiter.prices import CacheUse, PriceList
from gateway.metering.call import MAX_VALUES, read_call
from gateway.metering.tokens import Tokens

CHAT = "/v1/chat/completions"
TEXT, MEDIA = "x" * 400, "A" * 100_000


def call(fields, path=CHAT):
    body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return read_call(path, parse_json(body), len(body))


def message(*parts):
    return {"model": "m", "messages": [{"role": "user", "content": [*parts]}]}


ASKED, ANSWERED = {"role": "user", "content": TEXT}, {"role": "assistant", "content": TEXT}


@pytest.mark.parametrize(
    ("fields", "resent"),
    [
        ({"system": TEXT, "messages": [ASKED, ASKED]}, 0),
        ({"system": TEXT, "messages": [ASKED, ANSWERED, ASKED, ANSWERED, ASKED]}, 400),
        ({"input": [ASKED, {"type": "function_call"}, {"output": TEXT}]}, 100),
        ({"contents": [ASKED, {"role": "model"}, ASKED]}, 100),
        ({"input": [7, TEXT, None, {"role": [], "type": {}}]}, 0),
        ({"messages": [ASKED, ANSWERED, [""] * MAX_VALUES]}, 0),
    ],
)
def test_a_conversation_was_sent_before_up_to_the_models_last_turn(fields, resent):
    assert call(fields).resent == resent


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": TEXT},
        {"prompt": "é" * 200},
        {"input": [[7] * 60, [8] * 40]},
        {"prompt": "data:" + TEXT[5:]},
        {"tools": [{"type": "function", "function": {"description": TEXT}}]},
        message({"type": "document", "source": {"type": "text", "data": TEXT}}),
        message({"text": TEXT}, {"type": "image_url", "image_url": {"url": f"data:,{MEDIA}"}}),
        message({"text": TEXT}, {"type": "input_image", "image_url": f"data:,{MEDIA}"}),
        message({"text": TEXT}, {"type": "input_audio", "input_audio": {"data": MEDIA}}),
        message({"text": TEXT}, {"type": "file", "file": {"file_data": MEDIA}}),
        message({"text": TEXT}, {"type": "image", "source": {"type": "base64", "data": MEDIA}}),
        {"input": [TEXT, {"type": "image_generation_call", "result": MEDIA * 6}]},
        {"contents": [{"parts": [{"text": TEXT}, {"inlineData": {"data": MEDIA}}]}]},
        {"messages": [{"role": "user", "content": TEXT, "images": [MEDIA]}]},
    ],
)
def test_text_counts_at_four_bytes_a_token_and_media_do_not(fields):
    assert call(fields).prompt == 100


def test_a_body_with_too_many_values_counts_by_its_length():
    body = b'{"input": [%b""]}' % (b'"a",' * MAX_VALUES)
    assert call(body).prompt == pytest.approx(MAX_VALUES, abs=5)


@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({"max_tokens": 7}, 7),
        ({"max_completion_tokens": 7, "max_tokens": 1}, 7),
        ({"max_output_tokens": 7.0}, 7),
        ({"generationConfig": {"maxOutputTokens": 7, "candidateCount": 2}}, 14),
        ({"generation_config": {"max_output_tokens": 7}}, 7),
        ({"max_tokens": 1, "fallbacks": [{"model": "m", "max_tokens": 7}]}, 7),
        ({"options": {"num_predict": 7}}, 7),
        ({"max_tokens": 7, "n": 3, "prompt": ["a", "b"]}, 42),
        ({"max_tokens": 7, "prompt": [1, 2, 3]}, 7),
        *(({"max_tokens": odd}, 1024) for odd in (None, -1, 0, True, "7", [7], 10**30)),
        ([], 1024),
    ],
)
def test_the_maximum_output_is_the_stated_one(fields, output):
    assert call(fields).output == output


@pytest.mark.parametrize(
    ("fields", "sized"),
    [
        (message({"text": TEXT}), True),
        ({"previous_response_id": None, "tools": [{"properties": {"url": {}, "id": {}}}]}, True),
        ({"input": [{"type": "function_call", "id": "1", "result": "x"}]}, True),
        ({"previous_response_id": "r"}, False),
        ({"cachedContent": "c"}, False),
        ({"prompt": {"id": "stored"}}, False),
        ({"input": [{"type": "item_reference", "id": "1"}]}, False),
        (message({"type": "input_file", "file_id": "f"}), False),
        (message({"type": "image_url", "image_url": {"url": "https://example.com"}}), False),
    ],
)
def test_which_inputs_can_be_sized(fields, sized):
    assert call(fields).is_sized == sized


@pytest.mark.parametrize(
    ("path", "fields", "withholds"),
    [
        (CHAT, {"stream": True}, True),
        ("/v1/completions", {"stream": 1, "stream_options": {"include_usage": None}}, True),
        (CHAT, {"stream": True, "Stream_Options": {"include_usage": True}}, True),
        (CHAT, {"stream": True, "stream_options": {"include_usage": True}}, False),
        (CHAT, {"stream": False}, False),
        ("/v1/messages", {"stream": True}, False),
    ],
)
def test_which_streams_must_be_asked_for_usage(path, fields, withholds):
    assert call(fields, path).withholds_usage == withholds


@pytest.mark.parametrize(
    "body",
    [
        b'{"background": true}',
        b'{"stream": true, "stream": false}',
        b'{"stream": true, "stream_options": {"include_usage": false, "include_usage": true}}',
    ],
)
def test_what_cannot_be_metered_is_an_error(body):
    with pytest.raises(HttpError) as caught:
        call(body)
    assert caught.value.reply.status == 400


def test_prices_are_exact_and_a_call_is_rounded_up_once():
    price = Price(input=0.07, cached_input="$0.000001", output=10)
    assert price.of(100, 0) == 7  # in floats, 100 * 0.07 is above 7
    assert price.of(10**12, 1, 10**6, 100) == 70 * 10**9 + 10 + 1 + 7
    assert (price.of(0, 0), price.of(1, 0, 1, 1)) == (0, 1)
    assert Price(input=1, cache_write=3, output=0).of(0, 5, 10, 100) == 310


@pytest.mark.parametrize("price", [-1, 1e-7, 10**7, float("nan"), float("inf"), True, "a", [1]])
def test_a_wrong_price_says_what_to_write(price):
    with pytest.raises(ValidationError, match=r"write .*dollars"):
        Price(input=price, output=1)


def test_the_first_pattern_that_matches_gives_the_price():
    small, large = Price(input=1, output=1), Price(input=2, output=2)
    prices = PriceList({"GPT-4o-mini*": small, "gpt-4o*": large, "gpt-4.1": large})
    models = "gpt-4o-Mini-1", "gpt-4o", "gpt-4x1", "my-gpt-4o"
    assert [prices.by_model[model] for model in models] == [small, large, None, None]


def test_a_long_call_has_the_higher_prices_and_its_cache_prices_scale():
    price = Price(
        input=3, cached_input=0.3, output=15, above={"tokens": 200, "input": 6, "output": 22.5}
    )
    assert price.of(100, 10, cached_input=100) == 300 + 150 + 30
    assert price.of(100, 10, cached_input=100, cache_write_1h=1) == 600 + 225 + 60 + 12


@pytest.mark.parametrize(
    ("first", "second", "warned"),
    [
        ("m-*", "M-1-mini", True),
        ("m*", "m-*-mini*", True),
        ("m-1-mini", "m-*", False),
        ("m-*-mini", "m-*", False),
        ("m[1]?", "m1x", False),
    ],
)
def test_a_pattern_that_is_never_used_is_warned_of(first, second, warned):
    assert bool(list(shadowed([first, second]))) == warned


def test_a_prompt_is_expected_to_be_cached_like_the_last():
    use = CacheUse()
    use.note("team", "m", Tokens(100, 5, cached_input=900))
    assert use.expected("team", "m", 500) == Tokens(50, 0, 450)
    assert use.expected("team", "m", 100_000) == Tokens(99_000, 0, 1000)
    assert use.expected("team", "n", 500) == use.expected("other", "m", 500) == Tokens(500)

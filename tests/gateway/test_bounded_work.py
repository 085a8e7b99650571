"""No sender's input is worked on for long in one go. bench/suites/stalls.py has the times."""

import asyncio
import unicodedata
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.schema import Server
from gateway.http import letters
from gateway.http.errors import ClientError
from gateway.http.escapes import percent_decoded
from gateway.http.parameters import cookie_values, form_fields, form_values, query_values
from gateway.http.spelling import fold_account, fold_case, fold_value
from gateway.identity.proxies import Proxies
from gateway.metering.call import MAX_FIELDS, read_call
from tests.support.connections import client_side, upstream_side
from tests.support.wire import request_bytes

TINY_CHUNKS = b"1\r\na\r\n" * 20_000 + b"0\r\n\r\n"
LONG_EXTENSIONS = b"1%b\r\na\r\n" % (b";a" * 2000) * 50 + b"0\r\n\r\n"
CHUNKED_OK = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


async def turns_until(condition):
    for _ in range(10_000):
        if condition():
            return
        await asyncio.sleep(0)
    raise AssertionError("it never came about")


# Spellings


@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0651\u064b", "\u0f73\uff9e"])
def test_no_long_run_of_marks_is_sorted(monkeypatch, marks):
    lengths = []

    def normalize(form, text):
        lengths.append(len(text))
        return unicodedata.normalize(form, text)

    monkeypatch.setattr(letters, "normalize", normalize)
    assert fold_case("A" + "".join(mark * 16_000 for mark in marks))[0] == "a"
    assert max(lengths) <= 160


@given(st.lists(st.sampled_from(["é", "한글", "ガ", "ｶﾞ", "ß", "\ufdfa", "بَّ", " a "]), max_size=90))
def test_long_text_folds_as_its_words_do(words):
    text = "-".join(words * 3).join("--")
    expected = "-".join([fold_case(f"-{word}-")[1:-1] for word in words] * 3).join("--")
    assert fold_case(text) == fold_case(unicodedata.normalize("NFD", text)) == expected


def test_no_amount_of_what_is_ignored_hides_a_value():
    assert fold_case("\u200b" * 70_000 + "Admin") == "admin"


def test_spaces_make_no_other_account():
    assert fold_value("a@b. example") == fold_value("A @b.exam\u00a0ple") == "a@b.example"
    assert fold_account("Ad\tmin") == "admin" and fold_account("0 555 12") == "55512"
    assert fold_value("Team A") == "team a"  # as quotas have stored it


# Forms, queries and cookies


@given(st.lists(st.sampled_from([*b"%%%%=3Dd0aF_g \r\n\\\xff\0"])).map(bytes))
def test_escapes_are_decoded_as_the_standard_library_does(text):
    assert percent_decoded(text) == unquote_to_bytes(text)


def multipart(head, content_type="multipart/form-data; boundary=b", around=b"--b\r\n%b\r\n--b--"):
    body = around % (b"Content-Disposition: form-data; %b\r\n\r\nann" % head)
    return form_values(form_fields(body, content_type), "user")


@pytest.mark.parametrize(
    "head",
    [
        b'name="user"',
        b"NAME = user ; a=b",
        b'name="\\user"',
        b"name*=UTF-8'en'%75ser",
        b'name*1="er"; name*0*=us',
        b'name="other"; name="user"',
        b'a=b"; name=user',
        b'name=user; a="' + b";" * 8000,
        b"name=a\r\ncontent-disposition: form-data; name=user",
    ],
)
def test_a_part_counts_under_every_reading_of_its_name(head):
    assert multipart(head) == ["ann"]


def test_a_preamble_padding_and_an_epilogue_are_passed_over():
    assert multipart(b"name=user", around=b"MIME\r\n--b \t\r\n%b\r\n--b--\r\nbye") == ["ann"]


def test_an_open_quote_in_the_content_type_hides_nothing():
    assert multipart(b"name=user", f'multipart/form-data; a="{";" * 30_000} boundary=b') == ["ann"]


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (415, {"head": b"name*=punycode''user-"}),  # whose decoder takes quadratic time
        (400, {"head": b"name=a;\r\n name=user"}),
        (400, {"head": b"name=a\nContent-Disposition: form-data; name=user"}),
        (400, {"head": b"name=user" + b"\r\na:" * 3000}),
        (400, {"around": b"--b\r\n%b--b--"}),
        (400, {"around": b"--b\r\n%b\r\n--b"}),
        (400, {"around": b"--b\r\n%b\r\n--b--\r\n--b--"}),
        (400, {"around": b"%b\r\n--b--"}),
        (400, {"around": b"--b--\r\n%b"}),
        (400, {"content_type": "multipart/form-data; boundary=b; boundary=c"}),
    ],
)
def test_a_part_that_frameworks_differ_on_is_refused(status, arguments):
    with pytest.raises(ClientError) as caught:
        multipart(**{"head": b"name=user"} | arguments)
    assert caught.value.reply.status == status


def test_the_fields_of_a_query_a_cookie_header_and_a_call_are_bounded():
    assert query_values("a&" * 1999 + "user=ann", "user") == ["ann"]
    with pytest.raises(ClientError):
        query_values("a&" * 2000 + "user=ann", "user")
    with pytest.raises(ClientError):
        cookie_values(["a;" * 1000] * 2, "user")
    with pytest.raises(ClientError):
        read_call("/", dict.fromkeys(map(str, range(MAX_FIELDS + 1))), 0)


def test_an_open_quote_in_forwarded_is_read_once():
    proxies = Proxies(Server(client_ip_header="Forwarded", trusted_proxies=["127.0.0.1"]))
    forged = 'for=192.0.2.9, \\"' * 1000
    hops = list(proxies._hops_from_right(forged + '\\", for=192.0.2.1'))
    assert hops[0] == "192.0.2.1" and len(hops) == 2


# Connections


@pytest.mark.parametrize("body", [TINY_CHUNKS, LONG_EXTENSIONS], ids=["tiny", "extensions"])
async def test_an_upload_in_costly_chunks_is_decoded_in_steps(body):
    client, content = client_side(), b"a" * body.count(b"\na\r")
    await client.wire.receive(request_bytes("/c", "POST", {"Transfer-Encoding": "chunked"}))
    client.connection.data_received(body[:-2])
    assert len(client.service.handlers[0].body) <= len(content) / 20 and not client.wire.reading
    client.connection.data_received(body[-2:] + request_bytes("/g"))  # as TLS may, though paused
    await turns_until(lambda: client.wire.written == b"</c %b></g >" % content)
    assert client.wire.reading


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_response_in_tiny_chunks_is_relayed_in_steps(hangs_up):
    upstream = upstream_side()
    upstream.connection.data_received(CHUNKED_OK + TINY_CHUNKS)
    assert len(upstream.handler.body) <= 1000 and not upstream.wire.reading
    if hangs_up:
        upstream.wire.close()
    await turns_until(lambda: upstream.handler.done)
    assert upstream.handler.body == b"a" * 20_000
    assert hangs_up or (upstream.wire.reading and upstream.connection.keep_alive)


async def test_catching_up_does_not_read_on_for_a_slow_client():
    upstream = upstream_side()
    upstream.connection.data_received(CHUNKED_OK + TINY_CHUNKS[:-5])
    upstream.connection.set_reading(False)
    await turns_until(lambda: len(upstream.handler.body) == 20_000)
    assert not upstream.wire.reading


async def test_interim_responses_are_relayed_in_steps():
    upstream = upstream_side()
    upstream.connection.data_received(b"HTTP/1.1 103\n\n" * 4000 + CHUNKED_OK + TINY_CHUNKS)
    assert len(upstream.handler.heads) <= 16
    await turns_until(lambda: upstream.handler.done)
    assert len(upstream.handler.heads) == 4001


async def test_a_body_that_is_inspected_comes_in_steps_and_whole():
    upstream = upstream_side()
    upstream.connection.send(b"request", upstream.handler, 5, False, inspected=True)
    upstream.connection.data_received(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(250_000))
    assert len(upstream.handler.body) <= 16 * 1024
    upstream.wire.close()
    await turns_until(lambda: upstream.handler.done)
    assert upstream.handler.body == bytes(250_000)

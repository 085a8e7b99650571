"""For each parser that sees a client's or an upstream's text, the inputs that cost it most."""

import base64
import gzip
from collections.abc import Callable, Iterator
from itertools import count, product
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
LINE = 32 * KIB - 100  # nearly the longest line of a head
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"

POLICIES = """
[keys]
from = ["bearer", "query:key", "cookie:key"]
jwt = { secret = "a-secret-of-thirty-two-characters" }
[[routes]]
path = "/probe"
deny = true
[[routes]]
[limits]
query = { per = ["query:user", "query:app"], rate = "9999/s", match.path = "/query" }
cookie = { per = "cookie:user", rate = "9999/s", match.path = "/cookie" }
path = { per = "path:id", rate = "9999/s", match.path = "/path/{id}/**" }
form = { per = ["form:user", "form:app"], rate = "9999/s", match.path = "/form" }
json = { per = "json:/user", rate = "9999/s", match.path = "/json" }
glob = { per = "ip", rate = "9999/s", match = { path = "/json", json."/user" = "*a*b" } }
scan = { per = "ip", rate = "9999/s", match.path = ["/**/*.php", "/**/.git/**", "/**/*old*/**"] }
bots = { per = "ip", rate = "9999/s", match.user_agent = ["*abot*", "*bbot*", "*cbot*"] }
llm = { per = "ip", rate = "999999999/s", cost_from = "llm", match.path = "/completions" }
cost = { per = "ip", rate = "9999/s", cost_from = "json:/cost", match.path = "/cost" }
"""

_MARKS = "\u0301", "\u0316"  # which normalising must swap
_KEPT_MARKS = "\u0651", "\u064b"  # likewise, and not dropped as accents
_LIGATURE = "\ufdfa".encode()  # stands for 18 letters
_FORM = b"Content-Type: application/x-www-form-urlencoded"
_MULTIPART = b"Content-Type: multipart/form-data; boundary=b"
_CHUNKED = b"Transfer-Encoding: chunked"
_STREAM = b'{"stream":true}'


class Case(NamedTuple):
    request: bytes
    response: bytes = OK
    senders: int = 1
    to_admin: bool = False
    preamble: bytes = b""  # in place of the usual PROXY header


def _fill(unit: bytes, size: int) -> bytes:
    return unit * (size // len(unit))


def _distinct(pattern: bytes, size: int, most: int = MIB) -> bytes:
    """`pattern` again and again, each time with another short name for its %b."""
    names = (bytes(name) for n in count(2) for name in product(range(97, 123), repeat=n))
    made = bytearray()
    for name, _ in zip(names, range(most), strict=False):
        if len(made) + len(unit := pattern % name) > size:
            break
        made += unit
    return bytes(made)


def _marks(marks: tuple[str, str], size: int) -> bytes:
    return b"a" + b"".join(_fill(mark.encode(), size // 2 - 1) for mark in marks)


def _head(start: bytes, *fields: bytes) -> bytes:
    return b"\r\n".join([start + b" HTTP/1.1", b"Host: localhost", *fields, b"", b""])


def _get(target: bytes, *fields: bytes) -> bytes:
    return _head(b"GET " + target, b"Connection: close", *fields)


def _post(target: bytes, body: bytes, *fields: bytes) -> bytes:
    if _CHUNKED not in fields:
        fields += (b"Content-Length: %d" % len(body),)
    return _head(b"POST " + target, b"Connection: close", *fields) + body


def _chunks(unit: bytes, size: int = MIB) -> bytes:
    return _fill(unit, size) + b"0\r\n\r\n"


def _answer(body: bytes, kind: bytes = b"application/json") -> bytes:
    fields = b"Content-Type: %b\r\nContent-Length: %d" % (kind, len(body))
    return b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%b" % (fields, body)


def _token(header: bytes, claims: bytes) -> bytes:
    parts = (base64.urlsafe_b64encode(part).rstrip(b"=") for part in (header, claims, bytes(32)))
    return b"Authorization: Bearer " + b".".join(parts)


def heads() -> Iterator[tuple[str, Case]]:
    def twice(name: bytes, value: bytes) -> list[bytes]:
        return [b"%b: %b" % (name, value)] * 2

    for name, request in {
        "250 fields": _get(b"/", *(b"X-%d: %b" % (n, b"a" * 240) for n in range(250))),
        "Connection options": _get(b"/", *twice(b"Connection", _distinct(b"%b,", LINE))),
        "line ends before it": _fill(b"\r\n", MIB) + _get(b"/"),
        "a pipeline": _fill(_head(b"GET /probe"), 256 * KIB) + _get(b"/"),
        "path of stray %": _get(b"/path/" + _fill(b"%", LINE)),
        "path of escapes and UTF-8": _get(b"/path/" + _fill(b"%\xc3\xa9", LINE)),
        "path of many readings": _get(b"/path/" + _fill(b"%61/..;/\\%2e//", 2 * KIB)),
        "long path of many readings": _get(b"/path/" + _fill(b"%61/..;/\\%2e//", LINE)),
        "path of segments": _get(b"/path/" + _fill(b"a;/", LINE)),
        "path of ligatures": _get(b"/path/" + _fill(_LIGATURE, LINE)),
        "path of too many readings": _get(b"/path/" + _fill(b"%61;b//%2e\\%2f/../", 2 * KIB)),
        "path of near matches": _get(b"/path" + _fill(b"/.gi/ol", LINE) + b"/%61/"),
        "User-Agent of near matches": _get(b"/", *twice(b"User-Agent", _fill(b"bot", LINE))),
        "query of empty fields": _get(b"/query?" + _fill(b"%&", LINE)),
        "query of odd fields": _get(b"/query?" + _distinct(b"%%%b&", LINE)),
        "query of escaped names": _get(b"/query?" + _distinct(b"%%c3%%a9%b[]&", LINE, 1999)),
        "query of stray %": _get(b"/query?" + _fill(b"%", LINE)),
        "query of numbers": _get(b"/query?" + b"user=1e999&" * 1999),
        "query name of marks": _get(b"/query?" + _marks(_KEPT_MARKS, LINE)),
        "query name of ligatures": _get(b"/query?" + _fill(_LIGATURE, LINE)),
        "empty cookies": _get(b"/cookie", *twice(b"Cookie", _fill(b"%;", LINE))),
        "cookie of escapes": _get(b"/cookie", *twice(b"Cookie", b"user=" + _fill(b"\\%", LINE))),
        "cookie name of ligatures": _get(b"/cookie", *twice(b"Cookie", _fill(_LIGATURE, LINE))),
        "X-Forwarded-For": _get(b"/", *twice(b"X-Forwarded-For", _fill(b"::1,", LINE))),
        "Forwarded of quotes": _get(b"/", *twice(b"Forwarded", _fill(b'\\"', LINE))),
        "Forwarded of pairs": _get(b"/", *twice(b"Forwarded", _fill(b'a=";', LINE))),
        "JWT, nested": _get(b"/", _token(b'{"a":' + b"[" * 24_000, b"{}")),
        "JWT of numbers": _get(b"/", _token(b'{"alg":"HS256","a":[%b0]}' % (b"0," * 12_000), b"")),
    }.items():
        yield name, Case(request)
    longest = b"\r\n\r\n\0\r\nQUIT\n\x20\0\xff\xff" + bytes(0xFFFF)
    yield "PROXY header of 64 KiB", Case(_get(b"/"), preamble=longest)


def _forms(size: int) -> dict[str, tuple[bytes, bytes]]:
    def parts(head: bytes) -> tuple[bytes, bytes]:
        return _distinct(b"--b\r\n%b\r\n\r\n\r\n" % head, size - 5, 9999) + b"--b--", _MULTIPART

    disposition = b"Content-Disposition:"
    return {
        "form, plain": (b"user=" + _fill(b"a", min(size - 5, 256 * KIB)), _FORM),
        "form, accents": (b"user=" + _marks(_MARKS, min(size - 5, 256 * KIB)), _FORM),
        "form, other marks": (b"user=" + _marks(_KEPT_MARKS, min(size - 5, 256 * KIB)), _FORM),
        "form, stray %": (b"user=" + _fill(b"%", min(size - 5, 256 * KIB)), _FORM),
        "form, escapes": (b"user=" + _fill(b"%e9", min(size - 5, 256 * KIB)), _FORM),
        "form, odd names": (_distinct(b"%%\xff%b&", size, 9999), _FORM),
        "form, ligature names": (_distinct(b"%b" + _LIGATURE * 300 + b"&", size), _FORM),
        "form, semicolons in its type": (bytes(size), _MULTIPART + b'; a="' + b";" * 30_000),
        "multipart, many parts": parts(disposition + b"name=%b"),
        "multipart, semicolons": parts(disposition + b'%b="' + b";" * 8000),
        "multipart, many names": parts(disposition + b"%b" + _distinct(b";name=%b", 8000)),
        "multipart, many lines": parts(b"%b:" + b"\r\na:" * 2000),
        "multipart, near boundaries": (_fill(b"\r\n--", size), _MULTIPART),
    }


def _documents(size: int) -> dict[str, bytes]:
    size -= 64
    return {
        "JSON, accents": b'{"user":"%b"}' % _marks(_MARKS, size),
        "JSON, other marks": b'{"user":"%b"}' % _marks(_KEPT_MARKS, size),
        "JSON, ligatures": b'{"user":"%b"}' % _fill(_LIGATURE, size),
        "JSON, Hangul": b'{"user":"%b"}' % _fill("\ud55c\u4e2d".encode(), size),
        "JSON, digits": b'{"user":"0%b"}' % _fill(b"1", size),
        "JSON, repeats": b'{%b"":0}' % _distinct(b'"user":"%b' + _LIGATURE * 350 + b'",', size),
        "JSON, odd names": b'{%b"":0}' % _distinct(b'"\xc3\xa9%b":0,', size, 99_000),
        "JSON, strings": b'{"a":[%b0]}' % _fill(b'"",', size),
        "JSON, arrays": b'{"a":[%b0]}' % _fill(b"[],", min(size, 297_000)),
        "JSON, long integers": b'{"a":[%b0]}' % _fill(b"9" * 4300 + b",", size),
        "JSON, a batch of like items": b"[%b{}]" % _fill(b'{"user":1},', min(size, 540_000)),
        "JSON, a batch of numbers": b"[%b0]" % _fill(b"0,", min(size, 990_000)),
        "JSON, escapes": b'{"a":"%b"}' % _fill(b'\\\\\\"', size),
    }


def _calls(size: int) -> dict[str, bytes]:
    size -= 128
    call = b'{"stream":true,%b,"stream_options":{}}'
    nested = b"[" * 250 + b"]" * 250 + b","
    return {
        "LLM call, non-ASCII": call % (b'"prompt":"%b"' % _fill("\xe9".encode(), size)),
        "LLM call, parameters": call % (_distinct(b'"%b":1,', size, 99_000) + b'"":0'),
        "LLM call, objects": call % (b'"a":[%b0]' % _fill(b'{"a":0},', min(size, 79_000))),
        "LLM call, nesting": call % (b'"a":[%b0]' % _fill(nested, min(size, 190_000))),
        "LLM call, strings": call % (b'"a":[%b0]' % _fill(b'"",', size)),
        "LLM call, brackets": call % (_distinct(b'"%b":[' + b"[]," * 160 + b"0],", size, 250)[:-1]),
    }


def bodies() -> Iterator[tuple[str, Case]]:
    """Small ones are parsed on the loop, and large ones in a thread."""
    for size, label in (16 * KIB, "16 KiB"), (64 * KIB, "64 KiB"), (MIB, "1 MiB"):
        for name, (body, kind) in _forms(size).items():
            yield f"{name}, {label}", Case(_post(b"/form", body, kind))
        for name, body in _documents(size).items():
            yield f"{name}, {label}", Case(_post(b"/json", body))
        for name, body in _calls(size).items():
            yield f"{name}, {label}", Case(_post(b"/completions", body))
    accents = _post(b"/form", *_forms(64 * KIB)["form, accents"])
    yield "form, accents, 64 KiB, 80 at once", Case(accents, senders=80)
    target = b"/form?" + _distinct(b"%%c3%%a9%b[]&", LINE, 1999)
    body = _forms(64 * KIB)["form, odd names"][0]
    yield "form and query, odd names", Case(_post(target, body, _FORM))
    batch = b"[%b{}]" % _distinct(b'{"user":"\xc3\xa9%b"},', MIB - 4, 33_000)
    for label, body in ("64 KiB", batch[: batch.rindex(b",", 0, 65_000)] + b"]"), ("1 MiB", batch):
        yield f"JSON, a batch, {label}", Case(_post(b"/json", body))
    large = _calls(30 * MIB)["LLM call, non-ASCII"]
    yield "LLM call, non-ASCII, 30 MiB", Case(_post(b"/completions", large))


def transfers() -> Iterator[tuple[str, Case]]:
    chunked = b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % _CHUNKED
    tiny, extended = b"1\r\na\r\n", b"1%b\r\na\r\n" % (b";a" * 2000)
    for name, body, senders in [
        ("one-byte chunks, 4 at once", _chunks(tiny), 4),
        ("one-byte chunks, 32 at once", _chunks(tiny, 128 * KIB), 32),
        ("chunk extensions", _chunks(extended), 1),
        ("trailers", b"0\r\n" + _fill(b"a:\r\n", 63 * KIB) + b"\r\n", 1),
    ]:
        yield f"upload, {name}", Case(_post(b"/", body, _CHUNKED), senders=senders)
        yield f"download, {name}", Case(_get(b"/"), chunked + body, senders)
    for name, lines in {
        "hop-by-hop fields": b"TE:\r\n",
        "rate limit fields": b"RateLimit:a\r\n",
        "folds": b"a :\n \n",
    }.items():
        head = b"HTTP/1.1 200 OK\r\n%bContent-Length: 0\r\n\r\n" % _fill(lines, 63 * KIB)
        yield f"response head of {name}", Case(_get(b"/cost"), head)
    yield "interim responses", Case(_get(b"/"), _fill(b"HTTP/1.1 103\n\n", 63 * KIB) + OK)
    bomb = gzip.compress(bytes(256 * MIB), 1)[:MIB]
    for name, request in {
        "one-byte chunks": _post(b"/api/reload", _chunks(tiny), _CHUNKED),
        "a compressed body": _post(b"/api/reload", bomb, b"Content-Encoding: gzip"),
        "a pipeline": _fill(_head(b"GET /healthz"), 128 * KIB) + _get(b"/healthz"),
    }.items():
        yield f"admin, {name}", Case(request, to_admin=True)


def metered() -> Iterator[tuple[str, Case]]:
    events, lines = b"text/event-stream", b"application/x-ndjson"
    for name, response in {
        "members": _answer(b'{%b"":0}' % _fill(b'"":0,', MIB)),
        "wanted members": _answer(b'{%b"":0}' % _fill(b'"usage":[],"cost":0,', MIB)),
        "documents": _answer(b"[%b{}]" % _fill(b'{"":0},', MIB)),
        "brackets": _answer(_fill(b"[]", MIB)),
        "nesting": _answer(b'{"a":[%b0]}' % _fill(b"[" * 256 + b"]" * 256 + b",", MIB)),
        "texts": _answer(b'{"a":{%b"":0}}' % _fill(b'"text":"",', MIB)),
        "broken lines": _answer(_fill(b'cost_tokens"\n', MIB), lines),
        "broken events": _answer(_fill(b'"usage"cost_tokens"\r\n\r\n', MIB), events),
        "an endless event": _answer(b"data:[" + _fill(b'{"":0},\ndata:', MIB), events),
    }.items():
        yield f"{name}, for tokens", Case(_post(b"/completions", _STREAM), response)
        yield f"{name}, for a pointer", Case(_get(b"/cost"), response)


GROUPS: dict[str, Callable[[], Iterator[tuple[str, Case]]]] = {
    "heads": heads,
    "bodies": bodies,
    "transfers": transfers,
    "metered": metered,
}

"""What must hold for any bytes at all. Each check takes the bytes, and places to cut them."""

import re

import httptools

from gateway.addresses import LOOPBACK
from gateway.downstream.request_head import check_unfinished, parse_head
from gateway.http.errors import ClientError, UpstreamError
from gateway.http.fields import HOP_BY_HOP
from gateway.http.framing import ChunkedDecoder, FramingError, LenientChunkedDecoder
from gateway.upstream.response_head import ResponseHead
from tests.support.connections import cut

_FIELDS = rb"(?:[!#$%&'*+.^_`|~0-9A-Za-z-]+:[^\r\n\0]*\r\n)*"
_CHUNKED_POST = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def _decode(decoder, pieces):
    """The body and what follows it, which is None if it has not ended. None if it is malformed."""
    body = b""
    for number, piece in enumerate(pieces):
        try:
            data, rest = decoder.feed(piece)
            while rest and not decoder.done:
                more, rest = decoder.feed(rest)
                data += more
        except FramingError:
            return None
        body += data
        if decoder.done:
            return body, rest + b"".join(pieces[number + 1 :])
    return body, None


class _SecondOpinion:
    def __init__(self, data):
        self.body, self.ends = b"", 0
        httptools.HttpRequestParser(self).feed_data(data)

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.ends += 1


def chunked_body(data, places):
    """Cuts change nothing, and llhttp never ends an accepted body anywhere else."""
    strict, lenient = (_decode(kind(), [data]) for kind in (ChunkedDecoder, LenientChunkedDecoder))
    assert _decode(ChunkedDecoder(), cut(data, places)) == strict
    assert _decode(LenientChunkedDecoder(), cut(data, places)) == lenient
    if strict and strict[1] is not None:
        assert lenient == strict
        try:
            other = _SecondOpinion(_CHUNKED_POST + data[: len(data) - len(strict[1])])
        except httptools.HttpParserError:  # a refusal smuggles nothing
            return
        assert (other.body, other.ends) == (strict[0], 1)


def request_head(data, places):
    """A head is refused, or each line is one field. It leaves nothing behind for the next."""
    head = (data + b"\r\n\r\n").partition(b"\r\n\r\n")[0] + b"\r\n\r\n"
    try:
        request = parse_head(head, LOOPBACK, False, False)
    except ClientError:
        pass
    else:
        assert re.fullmatch(_FIELDS, head.partition(b"\r\n")[2][:-2])
        fields = request.head.partition(b"\r\n")[2][:-2]  # without those that Connection names
        names = [line.partition(b":")[0].decode().lower() for line in fields.splitlines()]
        assert [name.lower() for name, _ in request.headers.items()] == names
        framing = names.count("content-length") + names.count("transfer-encoding")
        assert framing <= 1 and (request.body_length is None) == ("transfer-encoding" in names)
        for place in places:
            check_unfinished(head[: place % len(head)], 0)
    following = parse_head(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", LOOPBACK, False, False)
    assert list(following.headers.items()) == [("Host", "a")]
    assert following.keep_alive and following.body_length == 0


def response_head(data, places):
    """A head is refused, or llhttp takes what is relayed, which has the length that we follow."""
    try:
        head = ResponseHead(re.match(rb"(?s).*?\n\r?\n", data.lstrip(b"\r\n") + b"\r\n\r\n")[0])
    except UpstreamError:
        return
    assert re.fullmatch(rb" %d(?: [^\r\n\0]*)?\r\n%b" % (head.status, _FIELDS), head.lines)
    fields = [line.lower().partition(b":") for line in head.lines.splitlines()[1:]]
    assert not HOP_BY_HOP & {name.decode() for name, _, _ in fields}
    lengths = [int(value) for name, _, value in fields if name == b"content-length"]
    if head.status >= 200 and head.status != 204:
        assert lengths == ([] if head.length is None else [head.length])
        assert not (lengths and head.chunked)
        httptools.HttpResponseParser(None).feed_data(b"HTTP/1.1%b\r\n" % head.lines)


# With inputs to start from.
CHECKS = {
    chunked_body: [b'2;a="b"\r\nab\r\n0A\r\n0123456789\r\n0\r\nX-A: 1\r\n\r\nGET', b"1 \na\n0\n\n"],
    request_head: [
        b"POST /a?b HTTP/1.1\r\nHost: a:1\r\nContent-Length: 2\r\nETag: a\r\nETag: b",
        b"PUT http://a/ HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nConnection: close",
        b"GET / HTTP/1.1\r\nHost: [::1]\r\nConnection: Upgrade\r\nUpgrade: websocket",
    ],
    response_head: [
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: x-a\r\nX-A: 1\r\nRateLimit: a",
        b"HTTP/1.0 404\nTransfer-Encoding : chunked\nKeep-Alive: timeout=5\nX-A: 1\n 2",
        b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket",
    ],
}

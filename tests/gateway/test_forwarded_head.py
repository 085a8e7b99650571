"""The lines of a head that go on to the upstream."""

from hypothesis import given
from hypothesis import strategies as st

from gateway.addresses import LOOPBACK
from gateway.config.endpoints import Endpoint
from gateway.config.upstreams import Upstream
from gateway.downstream.request_head import parse_head
from gateway.upstream.request_head import RequestHeads

UPSTREAM = Upstream.model_construct(url=[Endpoint("127.0.0.1", 1)])
KEPT = [b"Accept", b"x-a", b"User-Agent", b"Cookie"]
DROPPED = [b"TE", b"X-Gateway-Client", b"x_gateway_tier", b"Keep-Alive", b"X-Named", b"Forwarded"]

spaces = st.sampled_from([b"", b" ", b" ", b"  ", b"\t", b" \t "])
values = st.sampled_from([b"", b"a", b"a: b", b"\xc3\xa9\xff", b"a  b", b"x" * 300])
fields = st.tuples(st.sampled_from(KEPT + DROPPED), spaces, values, spaces)


@given(st.lists(fields, max_size=8), st.booleans())
def test_fields_go_on_as_they_came_however_they_are_spaced(fields, names_one):
    lines = [(name, name + b":" + b"".join(rest)) for name, *rest in fields]
    head = [b"GET /a HTTP/1.1", *(line for _, line in lines), b"Host:h"]
    head += [b"Connection: x-named"] * names_one
    request = parse_head(b"\r\n".join([*head, b"", b""]), LOOPBACK, False, False)
    sent = RequestHeads(UPSTREAM, "", set()).build(request, None, UPSTREAM.url[0], "", False)
    passing = KEPT if names_one else [*KEPT, b"X-Named"]
    kept = [line for name, line in lines if name in passing]
    own = b"X-Forwarded-For: 127.0.0.1"
    assert sent.split(b"\r\n")[: len(kept) + 3] == [b"GET /a HTTP/1.1", b"Host: h", *kept, own]

"""An object that is parsed only in part gives what it would if it were parsed whole."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.sources import Source
from gateway.http.body import Body
from gateway.http.errors import HttpError
from gateway.http.request import NO_HEADERS

NAMES = st.sampled_from(['"a"', '"A"', '"\\u0061"', '"á"', '" a"', '"b"', '"0"', '""'])
SCALARS = st.sampled_from(['"x"', '"É"', '"\\ud800"', "7", "1.50", "1e999", "NaN", "null", "01"])


def objects(values):
    members = st.lists(st.tuples(NAMES, values), max_size=3)
    return members.map(lambda pairs: "{" + ", ".join(map(":".join, pairs)) + "}")


VALUES = st.recursive(SCALARS, lambda inner: objects(inner) | inner.map("[{}]".format))


def found(data, pointer, whole):
    body = Body(data, NO_HEADERS)
    try:
        _ = whole and body.json
        return body.values(Source("json", pointer))
    except HttpError as error:
        return error.reply


@given(objects(VALUES), st.sampled_from(["/a", "/B", "/a/a", "/a/0", "/0", "/"]))
def test_a_pointer_finds_the_same(text, pointer):
    assert found(text.encode(), pointer, False) == found(text.encode(), pointer, True)


@pytest.mark.parametrize("other", [b'"\xff"', b'"\n"', b"[1,]", b"[" * 5000 + b"]" * 5000])
def test_a_broken_member_is_refused_though_no_pointer_leads_to_it(other):
    assert found(b'{"a": 1, "b": %b}' % other, "/a", False).status == 400


@pytest.mark.parametrize("second", ["a", "A", "á"])
def test_both_values_of_a_repeated_name_are_found(second):
    data = b'{"a": 1, %b: 2}' % json.dumps(second).encode()
    assert found(data, "/a", False) == ["1", "2"]

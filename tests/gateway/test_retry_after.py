import time
from email.utils import formatdate

import pytest

from gateway.upstream.response_head import ResponseHead
from gateway.upstream.retry_after import pause_length
from tests.support.origin import response_bytes

DATE = "Sun, 06 Nov 1994 08:49:30 GMT"


def pause_for(fields):
    return pause_length(ResponseHead(response_bytes(b"", "429 Too Many Requests", fields)))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("7", 7),
        ("0.25", 0.25),
        ("0", 0),
        ("3600", 60),
        ("9" * 400, 60),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 7),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 7),
        ("Sun Nov  6 08:49:37 1994", 7),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        *((text, 1) for text in ("", "soon", "-5", "nan", "\xb2", "1 Nov 99999999999 08:49 GMT")),
    ],
)
def test_a_pause_is_as_long_as_retry_after_says(text, seconds):
    assert pause_for({"retry-after": text, "Date": DATE}) == seconds


def test_without_retry_after_a_pause_is_a_second():
    assert pause_for({}) == 1


def test_without_the_upstreams_date_a_time_counts_from_ours():
    assert 20 < pause_for({"Retry-After": formatdate(time.time() + 30, usegmt=True)}) <= 30

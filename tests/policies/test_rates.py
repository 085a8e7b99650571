import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.model import SECOND
from policies.rates import format_rate, parse_duration, parse_quota, parse_rate


@pytest.mark.parametrize(
    ("text", "count", "seconds"),
    [
        ("5/s", 5, 1),
        ("100/minute", 100, 60),
        ("10/15min", 10, 900),
        ("100 per hour", 100, 3600),
        ("10r/s", 10, 1),
        ("30r/m", 30, 60),
        (" 1,000 Requests  PER 2 Days ", 1000, 172_800),
        ("100_000 / DAY", 100_000, 86_400),
        ("3/0.5s", 3, 0.5),
    ],
)
def test_spellings_of_a_rate(text, count, seconds):
    assert parse_rate(text) == (count, seconds * SECOND)
    assert parse_rate(format_rate(*parse_rate(text))) == parse_rate(text)


@pytest.mark.parametrize("text", ["", "5", "0/s", "-1/s", "1.5/s", "1,5/s", "5/0s", "5/fortnight"])
def test_what_is_not_a_rate(text):
    with pytest.raises(ValueError, match=r"must|write"):
        parse_rate(text)


def test_a_quota_follows_the_calendar_or_is_an_error():
    assert parse_quota("100000 per Month") == (100_000, "month")
    with pytest.raises(ValueError, match="use rate"):
        parse_quota("10/hour")


@given(
    st.text() | st.from_regex(r"[0-9,_.]{0,30} ?(r|per|/) ?[0-9.]{0,30}(s|ms|mo|x)", fullmatch=True)
)
def test_any_text_is_a_sound_value_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert min(parse_rate(text)) >= 1
    with contextlib.suppress(ValueError):
        assert parse_duration(text) >= 0

"""Reads Retry-After, which is a number of seconds or a date."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")  # RFC 9110 has no fractions, but servers send them


def seconds_to_wait(retry_after: str | None, date: str | None) -> float | None:
    """From those two fields of a response. None if it names no wait."""
    if not retry_after:
        return None
    if _SECONDS.fullmatch(retry_after):
        return float(retry_after)
    if until := _timestamp(retry_after):
        # The server's own Date cancels any difference between its clock and ours.
        return max(0.0, until - (_timestamp(date or "") or time.time()))
    return None


def _timestamp(text: str) -> float | None:
    try:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None

"""How long an upstream's response asks us to stay away."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

from gateway.upstream.response_head import ResponseHead

DEFAULT_PAUSE = 1.0
# One response must not stop everyone's traffic for an hour. The next may ask for another pause.
MAX_PAUSE = 60.0

_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")  # RFC 9110 has no fractions, but servers send them


def pause_length(head: ResponseHead) -> float:
    """In seconds."""
    text = head.get("Retry-After") or ""
    if _SECONDS.fullmatch(text):
        seconds = float(text)
    elif until := _timestamp(text):
        # The upstream's own Date cancels any difference between its clock and ours.
        seconds = until - (_timestamp(head.get("Date") or "") or time.time())
    else:
        seconds = DEFAULT_PAUSE
    return min(max(seconds, 0), MAX_PAUSE)


def _timestamp(text: str) -> float | None:
    try:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None

"""How long an upstream's response asks us to stay away."""

from gateway.http.retry_after import seconds_to_wait
from gateway.upstream.response_head import ResponseHead

DEFAULT_PAUSE = 1.0
# One response must not stop everyone's traffic for an hour. The next may ask for another pause.
MAX_PAUSE = 60.0


def pause_length(head: ResponseHead) -> float:
    """In seconds."""
    seconds = seconds_to_wait(head.get("Retry-After"), head.get("Date"))
    return DEFAULT_PAUSE if seconds is None else min(seconds, MAX_PAUSE)

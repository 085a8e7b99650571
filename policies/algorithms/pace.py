"""When a queue's next requests may leave. Its state is the time of the last departure."""

from policies.model import Pace


def first_departure(pace: Pace, last: int, stamp: int, now: int, earliest: int) -> int:
    """One interval after the last one, and no sooner than `earliest` from now.

    `stamp` is when `last` was set. Unlike a limit, a queue follows a clock that steps back:
    waiting for it to catch up would stop all traffic.
    """
    return max(last - max(0, stamp - now) + pace.interval, now + earliest)

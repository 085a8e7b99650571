"""When a queue's next requests may leave. Its state is the time of the last departure."""

from policies.model import MILLISECOND, Pace

# No departure is granted further ahead, but for what a distant store's round trip needs. By a
# later one the process's waiters may have gone, and it can be given back only while it is the last.
GRANT_AHEAD = 50 * MILLISECOND


def first_departure(pace: Pace, last: int, stamp: int, now: int, earliest: int) -> int:
    """One interval after the last one, and no sooner than `earliest` from now.

    `stamp` is when `last` was set. Unlike a limit, a queue follows a clock that steps back:
    waiting for it to catch up would stop all traffic.
    """
    return max(last - max(0, stamp - now) + pace.interval, now + earliest)

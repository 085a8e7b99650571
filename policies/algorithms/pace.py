"""When a queue's next requests may leave. Its state is the time of the last departure."""

from policies.model import MILLISECOND, Pace

# No departure is granted further ahead. By a distant one, the process's waiters may have gone,
# and with a later one claimed it could not be given back.
GRANT_AHEAD = 50 * MILLISECOND


def first_departure(pace: Pace, last: int, stamp: int, now: int, earliest: int) -> int:
    """One interval after the last one, and no sooner than `earliest` from now.

    `stamp` is when `last` was set. Unlike a limit, a queue follows a clock that steps back:
    waiting for it to catch up would stop all traffic.
    """
    return max(last - max(0, stamp - now) + pace.interval, now + earliest)

"""The arithmetic: no clock, no I/O. Each module has a Lua twin beside it that runs in Redis.

A bucket is opened from its stored state at one instant, asked and charged, then dumped.
The stores give rates a clock that never steps back. A bucket that is opened before its last use
all the same, as a quota can be, earns nothing until the clock has caught up with it.
"""

from collections.abc import Callable

from policies.algorithms.bucket import Bucket, State
from policies.algorithms.fixed_window import FixedWindow
from policies.algorithms.sliding_log import SlidingLog
from policies.algorithms.sliding_window import SlidingWindow
from policies.algorithms.slots import Slots
from policies.algorithms.token_bucket import TokenBucket
from policies.model import Algorithm, Rule

ALGORITHMS: dict[Algorithm, Callable[[Rule, State | None, int], Bucket]] = {
    "token_bucket": TokenBucket,
    "sliding_window": SlidingWindow,
    "sliding_log": SlidingLog,
    "fixed_window": FixedWindow,
    "slots": Slots,
}

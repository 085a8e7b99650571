"""What goes wrong in a store, short of an outage. Each fault is counted, and logged once."""

from collections import Counter
from math import inf
from time import monotonic
from typing import Literal, get_args

import structlog

Fault = Literal[
    "store_data_lost",
    "store_operation_failed",
    "store_full",
    "store_evicts",
    "quota_file_unwritable",
    "quota_use_unrecorded",
]

# A fault that keeps happening is logged again only after it has paused for this long.
_QUIET = 60.0
_LOSSES_LISTED = 100

log = structlog.get_logger()


class Faults:
    def __init__(self) -> None:
        self.counts: Counter[Fault] = Counter(dict.fromkeys(get_args(Fault), 0))
        self.lost_at_stop = False
        self._last: dict[Fault, float] = {}

    def report(self, fault: Fault, **details: object) -> None:
        self.counts[fault] += 1
        last, self._last[fault] = self._last.get(fault, -inf), monotonic()
        if self._last[fault] - last > _QUIET:
            log.error(fault, **details)

    def report_lost(self, measure: str, counts: list[tuple[str, str, int]], cause: str) -> None:
        """Usage that ends with this process: each bucket's limit, subject and `measure`."""
        self.lost_at_stop = True
        largest = sorted(counts, key=lambda count: -count[2])[:_LOSSES_LISTED]
        listed = [dict(zip(("limit", "subject", measure), row, strict=True)) for row in largest]
        log.error("quota_use_unrecorded", cause=cause, buckets=len(counts), largest=listed)

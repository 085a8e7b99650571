"""Ranks the present period's quotas: those nearest to being used up, and the largest spend."""

from collections.abc import AsyncIterator, Container
from heapq import nlargest
from operator import itemgetter
from time import monotonic
from typing import Any

Row = dict[str, Any]

_ROWS = 10
# A larger or slower store is ranked in part, and says so: the page waits 10 s for an answer.
MAX_READ = 50_000
_MAX_SECONDS = 5.0
_RANKED_AT_ONCE = 1000


def _share_used(row: Row) -> float:
    return float(row["counted"] / row["allowance"]) if row["allowance"] else 1.0


async def rank_quotas(
    rows: AsyncIterator[Row], most: int = MAX_READ, shadows: Container[str] = ()
) -> dict[str, Any]:
    """The rows of the limits in `shadows` are ranked apart, and do not count as spend."""
    nearest: list[Row] = []
    shadow: list[Row] = []
    spenders: list[Row] = []
    spend: dict[str, dict[str, float]] = {}
    read, complete, deadline = 0, True, monotonic() + _MAX_SECONDS

    def keep_the_top() -> None:
        nearest[:] = nlargest(_ROWS, nearest, key=_share_used)
        shadow[:] = nlargest(_ROWS, shadow, key=_share_used)
        spenders[:] = nlargest(_ROWS, spenders, key=itemgetter("used"))

    async for row in rows:
        if read == most or monotonic() > deadline:
            complete = False
            break
        read += 1
        is_shadow = row["limit"] in shadows
        if row["allowance"] is not None and row["counted"]:
            (shadow if is_shadow else nearest).append(row)
        if row.get("money") and not is_shadow:
            spenders.append(row)
            total = spend.setdefault(row["limit"], {"used": 0, "subjects": 0})
            total["used"] = round(total["used"] + row["used"], 6)
            total["subjects"] += 1
        if read % _RANKED_AT_ONCE == 0:
            keep_the_top()
    keep_the_top()
    return {
        "read": read,
        "complete": complete,
        "nearest": nearest,
        "shadow": shadow,
        "spenders": spenders,
        "spend": spend,
    }

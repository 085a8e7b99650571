"""Changes as the admin API shows them, and as a backup holds them."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from gateway.limiter.limiter import Limiter
from policies.changes.follower import Follower
from policies.changes.model import FOREVER, PAGE, Change
from policies.model import SECOND

Shown = dict[str, Any]


class BadChange(Exception):
    """What the operator asks for cannot be done. The message says why."""


def show(change: Change, **fields: object) -> Shown:
    """`fields`, and then those that every kind has."""
    until = None if change.end == FOREVER else timestamp(change.end)
    return {**fields, "reason": change.reason, "since": timestamp(change.start), "until": until}


def shortening(old: Change | None, new: Change) -> str | None:
    """A warning, if `new` has replaced a change that would have outlasted it."""
    if not old or old.end <= new.end:
        return None
    end = "had no end" if old.end == FOREVER else f"was to end at {timestamp(old.end)}"
    why = f" ({old.reason})" if old.reason else ""
    return f"this replaces an earlier {old.kind} that {end}{why}, and ends sooner"


def timestamp(time: int) -> str:
    return datetime.fromtimestamp(round(time / SECOND), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def newest(
    limiter: Limiter, wanted: Callable[[Change], bool], most: int
) -> tuple[int, list[Change]]:
    """How many are in force, and the newest of them, with automatic bans last."""
    changes, now = iter(limiter.changes), limiter.changes.now()
    total, kept = 0, list[tuple[bool, int, Change]]()
    while page := list(islice(changes, 5 * PAGE)):
        found = [(not c.automatic, c.start, c) for c in page if c.end > now and wanted(c)]
        total += len(found)
        kept = sorted(kept + found, reverse=True)[:most]
        await asyncio.sleep(0)
    return total, [change for _, _, change in kept]


async def catch_up(limiter: Limiter, follower: Follower) -> None:
    await follower.catch_up()


async def export(limiter: Limiter, follower: Follower, position: str) -> tuple[list[Change], str]:
    entries, following = await follower.store.scan(position)
    return [Change.decode(record) for _, record in entries], following


async def restore(limiter: Limiter, follower: Follower, changes: list[Change]) -> None:
    """If a change with the same id is stored already, the newer of the two is kept."""
    now = limiter.changes.now()
    edits = {each.id: partial(_later_of, each) for each in changes if each.kept_until > now}
    if edits:
        await follower.edit(edits)


def _later_of(change: Change, stored: Change | None) -> Change:
    return stored if stored and stored.start >= change.start else change

"""This process's leased charges. Redis gives back any that is not renewed."""

import json
from time import monotonic

from policies.model import Verdict
from policies.stores.redis.channel import Channel, OperationFailed, Reply
from policies.stores.redis.store import ADJUST_ANSWERS, encode

# A lease lasts 15 s, so a killed gateway's is over within 20.
_KEEP_EVERY = 4.0
_RENEWED_AT_ONCE = 1000
# Past this many, those that ended without Redis are left to run out.
_MAX_UNCONFIRMED = 10_000

_END = encode("end_lease", keys=0, answers=ADJUST_ANSWERS, ticketed=True)
_KEEP = encode("keep_leases", keys=0, answers=ADJUST_ANSWERS, ticketed=True)


class Reservations:
    def __init__(self, channel: Channel, looks_for_lapsed: bool) -> None:
        """One process of each gateway `looks_for_lapsed` even while it has none of its own."""
        self._channel = channel
        self._looks_for_lapsed = looks_for_lapsed
        self._open: dict[str, Verdict] = {}  # by the lease's id
        self._unconfirmed: set[str] = set()
        self._due = 0.0

    def hold(self, verdict: Verdict) -> None:
        if verdict.allowed and (lease := verdict.plan.lease):
            self._open[lease.id] = verdict

    def end(self, id: str, now: bool) -> Verdict | None:
        """Returns the verdict that began it, if it was open. Redis is told `now`, or later."""
        verdict = self._open.pop(id, None)
        if verdict and verdict.shared:
            self.end_in_redis(id, now)
        return verdict

    def end_in_redis(self, id: str, now: bool) -> None:
        if now:
            self._channel.submit(_END, (), id, self._ended, id)
        elif len(self._unconfirmed) < _MAX_UNCONFIRMED:
            self._unconfirmed.add(id)

    def _ended(self, reply: Reply, id: str) -> None:
        if not isinstance(reply, bytes | OperationFailed):
            self.end_in_redis(id, now=False)

    async def keep(self) -> None:
        """Call it often. Raises StoreUnavailable."""
        while self._unconfirmed:
            self.end_in_redis(self._unconfirmed.pop(), now=True)
        if monotonic() < self._due or not (self._open or self._looks_for_lapsed):
            return
        ids, more = list(self._open), True
        while ids or more:
            some, ids = ids[:_RENEWED_AT_ONCE], ids[_RENEWED_AT_ONCE:]
            more = bool((await self._channel.ask(_KEEP, [], json.dumps(some)))[0])
        self._due = monotonic() + _KEEP_EVERY

"""Sweeps the ledger in Redis. Warns if Redis may evict it, or a quota file was not moved."""

import asyncio
import contextlib
import re
from pathlib import Path

import structlog

from policies.clock import Clock
from policies.model import SECOND, StoreUnavailable
from policies.stores.faults import Faults
from policies.stores.quota_format import live_usage
from policies.stores.redis.connection import Refused
from policies.stores.redis.ledger import RedisLedger

_EVERY = 60 * SECOND

log = structlog.get_logger()


class Upkeep:
    def __init__(
        self, ledger: RedisLedger, faults: Faults, clock: Clock, quota_file: Path | None
    ) -> None:
        self.eviction_policy = ""  # Redis's, if it may evict keys that have no expiry
        self._ledger = ledger
        self._faults = faults
        self._clock = clock
        self._quota_file = quota_file
        self._may_ask_policy = True
        self._done_at: int | None = None

    async def run_if_due(self) -> None:
        if self._done_at is None or abs(self._clock() - self._done_at) >= _EVERY:
            with contextlib.suppress(StoreUnavailable):
                await self._check_eviction()
                await self._check_quota_file()
                await self._ledger.sweep()
                self._done_at = self._clock()
        elif self.eviction_policy:  # so that whoever corrects it sees the warning clear
            with contextlib.suppress(StoreUnavailable):
                await self._check_eviction()

    async def _check_eviction(self) -> None:
        if not self._may_ask_policy:
            return
        try:
            info = await self._ledger.command("INFO", "memory")
        except Refused as refusal:
            self._may_ask_policy = False
            fix = "allow INFO, or see to it that maxmemory-policy is not allkeys-*"
            log.info("store_eviction_unchecked", cause=str(refusal), fix=fix)
            return
        found = re.search(rb"^maxmemory_policy:(allkeys-\w+)", info, re.MULTILINE)
        policy = found[1].decode() if found else ""
        if policy and not self.eviction_policy:
            self._faults.report(
                "store_evicts",
                cause=f"under maxmemory-policy {policy}, a full Redis drops quotas and bans",
                fix="set it to noeviction, or to a volatile-* policy",
            )
        self.eviction_policy = policy

    async def _check_quota_file(self) -> None:
        if not self._quota_file:
            return
        quotas, origin = await asyncio.to_thread(live_usage, self._quota_file, self._clock())
        if quotas and not (origin and await self._ledger.has_had(origin)):
            log.warning(
                "quota_file_not_moved",
                file=str(self._quota_file),
                quotas=quotas,
                cause="this file holds usage of the present period, which Redis does not count",
                fix='run a gateway on it with [store] url = "memory", and `gateway backup FILE`;'
                " then `gateway restore FILE` here. Or delete it",
            )
        self._quota_file = None

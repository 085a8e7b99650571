"""Carries reports to the process that leads, and its trial to the others."""

import json
from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple

from policies.capacity.samples import Report, Samples
from policies.capacity.trial import Trial
from policies.stores.redis.client import RedisClient, Script
from policies.tickets import new_ticket

_SCRIPT = Script(files("policies.capacity").joinpath("exchange.lua").read_text("utf-8"))
_KEYS = ("leader", "trial", "reports")


class News(NamedTuple):
    trial: Trial | None
    leads: bool
    reports: list[tuple[str, Report]]  # each with its process


class RedisExchange:
    def __init__(self, client: RedisClient, upstream: str, clock: Callable[[], float]) -> None:
        self._client = client
        self._keys = [f"{client.namespace}capacity:v1:{upstream}:{key}" for key in _KEYS]
        self._clock = clock
        self._process = new_ticket()

    async def call(self, trial: Trial | None, report: Report | None) -> News:
        """Raises StoreUnavailable. Without a report it only reads, and does not offer to lead."""
        asked = self._clock()
        stored, age, leads, reports = await self._client.run(
            _SCRIPT,
            self._keys,
            self._process,
            json.dumps(trial._replace(start=trial.start - asked)) if trial else "",
            json.dumps([self._process, report], default=vars) if report else "",
        )
        found = Trial(*json.loads(stored)) if stored else None
        if found:
            found = found._replace(start=found.start + asked - age / 1000)
        return News(found, bool(leads), [_decode(each) for each in reports])


def _decode(text: bytes) -> tuple[str, Report]:
    process, fields = json.loads(text)
    samples = {name: Samples(**fields[name]) for name in ("recent", "low", "high")}
    return process, Report(**fields | samples)

"""Runs logged requests through the real limiter and store, and sums up who would be refused."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from multidict import CIMultiDict, CIMultiDictProxy

from gateway.config.limits import Limit
from gateway.config.loading import Config
from gateway.config.values import CLIENT
from gateway.http.request import NO_HEADERS, Headers, describe_request
from gateway.limiter.limiter import OfflineLimiter
from gateway.simulation.reading import LOGGED_HEADERS, Entry
from gateway.subjects import display
from policies.algorithms.token_bucket import TokenBucket
from policies.model import Overloaded, Rule
from policies.stores.memory import MemoryStore

_TOP = 10
_UNTOUCHED = 0.99
_SWEEP_EVERY = 4096


class _Findings:
    """About one limit."""

    def __init__(self) -> None:
        self.requests = 0
        self.refused: Counter[str] = Counter()
        # For every subject seen: its bucket if that had no brim, and the most it ever held.
        self.subjects: dict[str, tuple[bytes | bytearray | None, int]] = {}

    def count(self, rule: Rule, cost: int, subject: str, now: int) -> None:
        self.requests += 1
        state, peak = self.subjects.get(subject, (None, 0))
        if rule.algorithm == "token_bucket":
            bucket = TokenBucket(rule, state, now)
            bucket.add(cost)
            state, peak = bucket.dump(b""), max(peak, bucket.used)
        self.subjects[subject] = state, peak

    def summary(self) -> dict[str, Any]:
        peaks = sorted(peak for _, peak in self.subjects.values())
        summary = {
            "requests": self.requests,
            "refused": self.refused.total(),
            "subjects": len(peaks),
            "subjects_refused": len(self.refused),
            "share_of_subjects": len(self.refused) / len(peaks) if peaks else 0.0,
            "top": [
                {"subject": display(subject), "refused": count}
                for subject, count in self.refused.most_common(_TOP)
            ],
        }
        if peaks and peaks[-1]:
            summary["burst_for_99_percent"] = max(1, peaks[math.ceil(len(peaks) * _UNTOUCHED) - 1])
        return summary


class Replay:
    def __init__(self, config: Config) -> None:
        self._limits = config.settings.limits
        self._now = 0
        self._store = MemoryStore(lambda: self._now)
        self._limiter = OfflineLimiter(config, self._store)
        self._findings = {name: _Findings() for name in self._limits}
        self._requests = self._refused = self._late = 0
        self._logged: set[str] = set()  # what the logs turn out to record
        self._reads_headers = any(_headers_of(limit) for limit in self._limits.values()) or any(
            route.headers for route in config.settings.routes
        )

    def run(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.time >= self._now:
                self._now = entry.time
            else:
                self._late += 1
            self._replay(entry)
            self._requests += 1
            if self._requests % _SWEEP_EVERY == 0:
                self._store.sweep(1 / 32)

    def _replay(self, entry: Entry) -> None:
        _, address, method, target, status, host, _, client = entry
        headers = self._headers(entry) if self._reads_headers else NO_HEADERS
        if client is not None:
            self._logged.add("client")
        if host:
            self._logged.add("host")
        # A tier that the file being tried states wins over the logged one.
        decision = self._limiter.decide(
            describe_request(method, target, host or "", headers, address),
            self._limiter.authenticator.client(*client) if client else None,
        )
        if decision.error and decision.error.error == "overloaded":
            raise Overloaded(decision.error.message)
        verdict = decision.verdict
        self._refused += not verdict.allowed
        outcomes = zip(verdict.plan.charges, verdict.subjects, verdict.waits)  # noqa: B905 - slow
        for (rule, cost), subject, wait in outcomes:
            findings = self._findings[rule.limit]
            findings.count(rule, cost, subject, self._now)
            if wait:
                findings.refused[subject] += 1
        decision.finish(int(status) if status.isdecimal() else 0, sent=not decision.error)

    def _headers(self, entry: Entry) -> Headers:
        logged = entry.headers
        if logged is None:
            return NO_HEADERS
        self._logged.update(LOGGED_HEADERS)
        return CIMultiDictProxy(CIMultiDict(logged))

    def summary(self) -> dict[str, Any]:
        return {
            "requests": self._requests,
            "refused": self._refused,
            "out_of_order": self._late,
            "limits": {
                name: self._findings[name].summary()
                | {"shadow": limit.shadow, "cannot_evaluate": self._blind_spots(limit)}
                for name, limit in self._limits.items()
            },
        }

    def _blind_spots(self, limit: Limit) -> list[str]:
        spots = []
        if limit.in_flight:
            spots.append("in_flight is not replayed, so it refused nothing")
        if limit.cost_from:
            spots.append("a log has no true costs, so each request was charged `cost`")
        if "client" not in self._logged and (CLIENT in limit.per or limit.tiers):
            spots.append("the log names no clients, so all counted as anonymous addresses")
        conditions = (*(limit.match or ()), *limit.unless, *limit.costs)
        if "host" not in self._logged and any(condition.host for condition in conditions):
            spots.append("the log has no hosts, so conditions on host never held")
        if missing := sorted(_headers_of(limit) - self._logged):
            spots.append(f"the log lacks the header {', '.join(missing)}, so it counted as absent")
        return spots


def _headers_of(limit: Limit) -> set[str]:
    conditions = (*(limit.match or ()), *limit.unless, *limit.costs)
    named = {source.name for source in limit.per if source.kind == "header"}
    return named | {name.lower() for condition in conditions for name in condition.headers}

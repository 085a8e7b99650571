"""Counts what happens. A request only appends to a list; the lists are flushed in bulk."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, MutableSequence
from operator import itemgetter
from random import randint
from typing import Final, NamedTuple

import structlog

from gateway.http.errors import ErrorReply
from gateway.identity.caller import Caller
from gateway.limiter.decision import Decision, Outcome
from gateway.subjects import display
from gateway.summed_log import SummedLog
from gateway.telemetry.top import Top
from policies.model import Plan, Rule

FLUSH_EVERY: Final = 0.2
# Objects that outlive their request for long scatter the heap, which slows every request.
_ROWS_HELD: Final = 128
# After this many requests since a flush, only a sample goes into the tables of paths and the like.
_ALL_SAMPLED: Final = 32
# As text, since they are labels, and compiled code would write a 1 among floats as "1.0".
BOUNDS: Final = "0.0005 0.001 0.0025 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10 30 60".split()  # noqa: SIM905
CLIENT_LEFT: Final = 499  # nginx's status for a client that left before its response
_MOST_MISSING: Final = 1000  # different costs that are logged as missing
# Refusals that no limit made: with 503 for want of room, and with 4xx.
ERROR_EVENTS: Final = ("shed", "denied")

# A metric's name and then its labels' values. Those of several workers simply add up.
Series = Counter[tuple[str, ...]]
# The subjects of each request. After those of a refused one comes its client's, or "".
Rows = list[tuple[str, ...]]

log = structlog.get_logger()


class _Decided(NamedTuple):
    """What some decisions have in common."""

    plan: Plan
    tier: str
    refused_by: Rule | None
    shadow_refusals: tuple[int, ...]


class Stats:
    def __init__(self) -> None:
        self.upstream_latencies: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.queue_waits: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.store_latencies = array("d")
        self.top: Top | None = None  # kept only if there is an admin listener to ask for it
        self._decided: defaultdict[tuple[object, ...], Rows] = defaultdict(list)  # by _Decided
        self._finished: defaultdict[tuple[int, str, str], int] = defaultdict(int)
        # By event and error, and then by subject and client.
        self._turned_away: defaultdict[tuple[str, str], defaultdict[tuple[str, str], int]]
        self._turned_away = defaultdict(lambda: defaultdict(int))
        self._refusal_logs: dict[tuple[str, str, bool], SummedLog] = {}
        self._rejections = SummedLog("request_rejected", "cause")
        self._series = Series()
        self._missing_logged: set[tuple[str, str]] = set()  # by limit and part
        self._unpriced = SummedLog("model_unpriced", "model", "warning")
        self._sample: Caller | None = None
        self._sample_size = 0  # the requests that it stands for: itself, and those that follow
        self._to_skip = 0  # of those
        self._sampled_for = 0  # requests since the last flush

    def record_decision(self, decision: Decision) -> None:
        """Before the request ends, which for a stream may be hours later."""
        if self._to_skip:
            self._to_skip -= 1
        elif self.top:
            self._take_sample(decision.caller)
        verdict, client = decision.verdict, decision.caller.client
        plan = verdict.plan.base or verdict.plan
        shadows: tuple[int, ...] = ()
        if plan.shadows and verdict.allowed:
            shadows = tuple(index for index in plan.shadows if not verdict.charged(index))
        kind = plan, decision.tier, decision.refused_by, shadows
        rows = self._decided[kind]
        if decision.refused_by or shadows:
            rows.append((*verdict.subjects, client.subject if client else ""))
        else:
            rows.append(verdict.subjects)
        if len(rows) == _ROWS_HELD:
            self._count(_Decided(*kind), self._decided.pop(kind))

    def _take_sample(self, caller: Caller) -> None:
        """Samples thin out as requests come, so a flood costs few more of them than a trickle."""
        self._count_sample()
        seen = self._sampled_for
        self._sample = caller
        self._sample_size = randint(1, seen // 2) if seen >= _ALL_SAMPLED else 1
        self._to_skip = self._sample_size - 1
        self._sampled_for += self._sample_size

    def _count_sample(self) -> None:
        if self.top and self._sample:
            self.top.count_sample(self._sample, self._sample_size - self._to_skip)
        self._sample, self._to_skip = None, 0

    def record_response(self, outcome: Outcome) -> None:
        status, error = outcome.status, outcome.error
        self._finished[status, error, outcome.upstream] += 1
        # A limit's refusal is counted already, and the other 5xx are failures.
        if error and not outcome.decision.refused_by and (status < 500 or status == 503):
            caller = outcome.decision.caller
            client = caller.client.subject if caller.client else ""
            event = "shed" if status == 503 else "denied"
            reply = outcome.decision.error
            subject = (reply.banned if reply else "") or caller.subject
            self._turned_away[event, error][subject, client] += 1
            if reply and reply.model:
                self._unpriced.add(reply.model)
        if outcome.costs:
            self._count_costs(outcome)

    def _count_costs(self, outcome: Outcome) -> None:
        for cost in outcome.costs:
            self._series["settled_units", cost.limit, outcome.decision.tier] += cost.units
            if cost.ended_early:
                self._series["estimated_units", cost.limit] += cost.units
            if cost.missing:
                self._series["costs_missing", cost.limit] += 1
                for part in cost.missing:
                    self._log_missing(outcome, cost.limit, part)

    def _log_missing(self, outcome: Outcome, limit: str, part: str) -> None:
        if (limit, part) in self._missing_logged or len(self._missing_logged) >= _MOST_MISSING:
            return
        self._missing_logged.add((limit, part))
        charge = "its reservation or an estimate" if part == "usage" else "what can be priced"
        log.warning(
            "cost_missing",
            limit=limit,
            part=part,
            status=outcome.status or CLIENT_LEFT,
            path=outcome.decision.caller.request.path[:256],
            effect=f"it costs {charge}; later cases are only counted",
        )

    def record_rejection(self, reply: ErrorReply) -> None:
        """Of what never became a request."""
        self._finished[reply.status, reply.error, ""] += 1
        self._rejections.add(reply.message)

    def flush(self) -> None:
        for kind, rows in self._decided.items():
            self._count(_Decided._make(kind), rows)
        self._decided.clear()
        for (event, error), counts in self._turned_away.items():
            self._count_refusals(event, error, counts)
        self._turned_away.clear()
        self._count_sample()
        self._sampled_for = 0
        if self.top:
            self.top.trim()
        self._observe(self.store_latencies, "store_latency_seconds")
        for name, samples in self.upstream_latencies.items():
            self._observe(samples, "upstream_latency_seconds", name)
        for name, samples in self.queue_waits.items():
            self._observe(samples, "queue_wait_seconds", name)

    def _count(self, kind: _Decided, rows: Rows) -> None:
        for index, (rule, _) in enumerate(kind.plan.charges):
            if self.top:  # whichever limit refused them, these requests were sent
                self.top.count(rule.limit, "requests", map(itemgetter(index), rows))
            if kind.refused_by not in (None, rule):
                continue
            outcome = "allowed"
            if kind.refused_by or index in kind.shadow_refusals:
                outcome = "shadow_refused" if rule.shadow else "refused"
                self._count_refusals(outcome, rule.limit, Counter(map(itemgetter(index, -1), rows)))
            self._series["decisions", rule.limit, kind.tier, outcome] += len(rows)

    def _count_refusals(
        self, event: str, cause: str, counts: Mapping[tuple[str, str], int]
    ) -> None:
        """`cause` is a limit or an error. The counts are by subject and client."""
        if self.top:
            self.top.count_refusals(cause, event, counts)
        # Clients have a log of their own, so a flood of strangers cannot crowd them out.
        clients = {key: count for key, count in counts.items() if key[1]}
        strangers = {key: counts[key] for key in counts if not key[1]}
        for key, some in ((event, cause, True), clients), ((event, cause, False), strangers):
            if key not in self._refusal_logs:
                named = "error" if event in ERROR_EVENTS else "limit"
                self._refusal_logs[key] = SummedLog(
                    event, "subject", "info", display, **{named: cause}
                )
            self._refusal_logs[key].add_all(some)

    def _observe(self, samples: MutableSequence[float], *series: str) -> None:
        if samples:
            ordered = sorted(samples)
            for bound in BOUNDS:
                self._series[*series, bound] += bisect_right(ordered, float(bound))
            self._series[*series, "+Inf"] += len(samples)
            self._series[*series, "sum_us"] += round(sum(ordered) * 1e6)
            del samples[:]

    def series(self) -> Series:
        self.flush()
        series = self._series.copy()
        for (code, error, upstream), count in self._finished.items():
            status = str(code or CLIENT_LEFT)
            series["responses", status] += count
            if error:
                series["errors", error] += count
            if upstream:
                series["upstream_responses", upstream, error or status] += count
        return series

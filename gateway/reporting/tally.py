"""Counts what happens. A request only appends to a list; the lists are folded in bulk."""

from bisect import bisect_right
from collections import Counter, defaultdict
from operator import itemgetter

from gateway.engine.terms import Terms
from gateway.reporting.refusal_log import RefusalLog
from gateway.reporting.top import Top
from policies.model import Rule, Verdict

FOLD_EVERY = 0.2
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

# A metric's name and then its labels' values. Those of several workers simply add up.
Series = Counter[tuple[str, ...]]
Rows = list[tuple[str, ...]]  # the subjects of each request


class UpstreamTally:
    def __init__(self) -> None:
        self.outcomes: defaultdict[int | str, int] = defaultdict(int)
        self.latencies: list[float] = []
        self.waits: list[float] = []


class Tally:
    def __init__(self) -> None:
        self.admitted: defaultdict[Terms, Rows] = defaultdict(list)
        self.refused: defaultdict[tuple[Terms, Rule], Rows] = defaultdict(list)
        self.statuses: defaultdict[int, int] = defaultdict(int)
        self.errors: Counter[str] = Counter()
        self.costs_missing: Counter[str] = Counter()
        self.upstreams: defaultdict[str, UpstreamTally] = defaultdict(UpstreamTally)
        self.store_latencies: list[float] = []
        self.top: Top | None = None  # kept only if there is an admin listener to ask for it
        self.refusal_log = RefusalLog()
        self._series = Series()

    def note_shadows(self, terms: Terms, verdict: Verdict) -> None:
        for index in terms.shadows:
            if not verdict.charged(index):
                self.refused[terms, verdict.plan.charges[index].rule].append(verdict.subjects)

    def fold(self) -> None:
        for terms, rows in self.admitted.items():
            for index, (rule, _) in enumerate(terms.plan.charges):
                self._series["decisions", rule.limit, terms.tier, "allowed"] += len(rows)
                if self.top:
                    self.top.count(rule.limit, "requests", map(itemgetter(index), rows))
        for (terms, rule), rows in self.refused.items():
            self._fold_refusals(terms, rule, rows)
        self.admitted.clear()
        self.refused.clear()
        self.refusal_log.flush_if_due()
        if self.top:
            self.top.trim()
        self._observe(self.store_latencies, "store_latency_seconds")
        for name, upstream in self.upstreams.items():
            self._observe(upstream.latencies, "upstream_latency_seconds", name)
            self._observe(upstream.waits, "queue_wait_seconds", name)

    def _fold_refusals(self, terms: Terms, rule: Rule, rows: Rows) -> None:
        index = [charge.rule for charge in terms.plan.charges].index(rule)
        subjects = Counter(map(itemgetter(index), rows))
        outcome = "shadow_refused" if rule.shadow else "refused"
        self._series["decisions", rule.limit, terms.tier, outcome] += len(rows)
        if rule.shadow:  # these are among the admitted too
            self._series["decisions", rule.limit, terms.tier, "allowed"] -= len(rows)
        if self.top:
            self.top.count(rule.limit, "refused", subjects)
            if not rule.shadow:
                self.top.count(rule.limit, "requests", subjects)
        self.refusal_log.add(rule, subjects)

    def _observe(self, samples: list[float], *series: str) -> None:
        if samples:
            samples.sort()
            for bound in BOUNDS:
                self._series[*series, str(bound)] += bisect_right(samples, bound)
            self._series[*series, "+Inf"] += len(samples)
            self._series[*series, "sum_us"] += round(sum(samples) * 1e6)
            samples.clear()

    def series(self) -> Series:
        self.fold()
        series = self._series.copy()
        # 499 is nginx's status for a client that left before its response.
        series.update({("responses", str(code or 499)): n for code, n in self.statuses.items()})
        series.update({("errors", error): n for error, n in self.errors.items()})
        series.update({("costs_missing", limit): n for limit, n in self.costs_missing.items()})
        for name, upstream in self.upstreams.items():
            for outcome, n in upstream.outcomes.items():
                series["upstream_responses", name, str(outcome or 499)] += n
        return series

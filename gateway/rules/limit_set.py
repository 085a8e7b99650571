"""The limits that a kind of request meets, with everything about them worked out ahead."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Final, NamedTuple

from gateway.config.limits import ANONYMOUS, Limit, Numbers
from gateway.config.responses import FieldStyle
from gateway.http.batch import Item
from gateway.http.errors import ErrorReply, HttpError
from gateway.identity.caller import Caller
from gateway.rules.extractor import Extractor, SeveralSubjects, all_subjects
from gateway.rules.metered import MeteredLimits
from gateway.rules.parts import Parts, PartValues
from gateway.rules.ratelimit_headers import BatchHeaders, RateLimitHeaders
from policies.cache import BoundedCache
from policies.model import MAX_UNITS, Charge, Plan, Rule

_ALWAYS_READABLE: Final = ("ip", "client", "key")

MAX_BATCH_SUBJECTS: Final = 100  # under one limit
_TOO_MANY_SUBJECTS: Final = ErrorReply(
    413, "body_too_large", f"the batch is for over {MAX_BATCH_SUBJECTS} subjects; send it in parts"
)
_NEVER_FITS: Final = ErrorReply(
    413, "body_too_large", "the batch costs more than a limit ever allows at once; send it in parts"
)

Uses = list[tuple[Item, int]]  # the items of a batch that meet a limit, with their units


class MetLimit(NamedTuple):
    limit: Limit
    numbers: Numbers | None  # those of this tier or client; None for a quota that only counts
    extractor: Extractor
    rule: Rule
    cost: int
    parts: Parts | None = None  # of its breakdown


class LimitSet:
    def __init__(
        self,
        met: list[MetLimit],
        tier: str,
        styles: Collection[FieldStyle],
        batch_plan: Plan | None = None,
    ) -> None:
        """For one batch, `batch_plan` has the same rules, and is known to the stores."""
        self.met = met
        self.tier = tier
        self.limits = limits = [each.limit for each in met]
        costs = [0 if each.rule.charged_after else each.cost for each in met]
        if batch_plan:
            self.plan = batch_plan.with_costs(dict(enumerate(costs)))
        else:
            self.plan = Plan([Charge(m.rule, cost) for m, cost in zip(met, costs, strict=True)])
        self.headers = (BatchHeaders if batch_plan else RateLimitHeaders)(self.plan, styles)
        self.cost_sources = [limit.cost_from for limit in limits if limit.cost_from]
        self.reads_response_body = any(source.kind != "header" for source in self.cost_sources)
        self.metered = MeteredLimits(limits, self.plan) if self.cost_sources else None
        self.refund_statuses = {status for limit in limits for status in limit.refund_status}
        self.counts_statuses = any(limit.count_status for limit in limits)
        self.bans = any(limit.ban for limit in limits)
        self.max_waits = [0.0 if limit.shadow else float(limit.max_wait) for limit in limits]
        self.holds = any(self.max_waits)
        # Whether a request that was sent may yet cost something else.
        self.settles = bool(self.cost_sources or self.refund_statuses or self.counts_statuses)
        self.breakdowns = [(at, m.parts) for at, m in enumerate(met) if m.parts and m.rule.recorded]
        self.indexed = [at for at, m in enumerate(limits) if m.is_indexed]
        self._styles = styles
        self._extractors = [each.extractor for each in met]
        self._subsets: dict[object, LimitSet] = {}
        self._repeats = BoundedCache[tuple[int, ...], LimitSet](128)
        self._batch: tuple[LimitSet, Mapping[str, Uses]] | None = None

    def subjects(self, caller: Caller) -> tuple[str, ...]:
        """Raises HttpError if the request does not say plainly whose it is, or SeveralSubjects."""
        if self._batch:
            raise SeveralSubjects(())
        return tuple([extractor.subject(caller) for extractor in self._extractors])

    def parts(self, caller: Caller) -> PartValues:
        return [(place, parts.names, parts.values(caller)) for place, parts in self.breakdowns]

    def for_each_subject(self, caller: Caller) -> tuple["LimitSet", tuple[str, ...]]:
        """These limits, each met once for every subject that it finds, and those subjects."""
        if self._batch:
            return self._batch[0]._charge_batch(caller, self._batch[1])
        found = [all_subjects(each.extractor, caller) for each in self.met]
        return self._repeated(tuple(map(len, found))), tuple(chain(*found))

    def for_batch(self, uses: Mapping[str, Uses]) -> "LimitSet":
        """For one request, of which the named limits count the items."""
        limits = LimitSet(self.met, self.tier, self._styles, self.plan)
        limits._batch, limits._subsets = (self, uses), self._subsets
        return limits

    def _charge_batch(
        self, caller: Caller, uses: Mapping[str, Uses]
    ) -> tuple["LimitSet", tuple[str, ...]]:
        found = [_units_by_subject(each, caller, uses.get(each.rule.limit)) for each in self.met]
        met = [
            each._replace(cost=units)
            for each, by_subject in zip(self.met, found, strict=True)
            for units in by_subject.values()
        ]
        plan = self._repeated(tuple(map(len, found))).plan
        return LimitSet(met, self.tier, self._styles, plan), tuple(chain(*found))

    def _repeated(self, counts: tuple[int, ...]) -> "LimitSet":
        if counts not in self._repeats:
            met = [each for each, count in zip(self.met, counts, strict=True) for _ in range(count)]
            self._repeats.put(counts, LimitSet(met, self.tier, self._styles))
        return self._repeats[counts]

    def _only(self, wanted: Callable[[Limit], bool]) -> "LimitSet":
        if wanted not in self._subsets:
            met = [each for each in self.met if wanted(each.limit)]
            self._subsets[wanted] = LimitSet(met, self.tier, self._styles)
        return self._subsets[wanted]

    @property
    def per_address(self) -> "LimitSet":
        """Only the limits that are per `ip` or `ip/N` alone."""
        return self._only(_is_per_address)

    @property
    def before_body(self) -> "LimitSet":
        """Those per address that would refuse a request at once, whatever its body holds."""
        return self._only(_refuses_unread)

    @property
    def on_error(self) -> "LimitSet":
        """Those that a request still meets if the gateway answers it with an error."""
        return self._only(_counts_errors)

    def alone(self, index: int) -> "LimitSet":
        if index not in self._subsets:
            self._subsets[index] = LimitSet([self.met[index]], self.tier, self._styles)
        return self._subsets[index]


def _is_per_address(limit: Limit) -> bool:
    return limit.per_address


def _refuses_unread(limit: Limit) -> bool:
    tests_body = any(condition.body_tests for condition in limit.conditions)
    return limit.per_address and not (
        limit.shadow or limit.max_wait or limit.cost_from or tests_body
    )


def _counts_errors(limit: Limit) -> bool:
    readable = all(source.kind in _ALWAYS_READABLE for source in limit.per)
    return limit.per_address or (bool(limit.count_status) and readable)


def _units_by_subject(met: MetLimit, caller: Caller, uses: Uses | None) -> dict[str, int]:
    """Raises HttpError."""
    if uses is None:
        return dict.fromkeys(all_subjects(met.extractor, caller), met.cost)
    rule, units = met.rule, Counter[str]()
    by_item = met.extractor.by_item(caller, [item for item, _ in uses])
    for subjects, (_, cost) in zip(by_item, uses, strict=True):
        for subject in subjects:
            # However many its items, one request is open.
            units[subject] = 1 if rule.algorithm == "slots" else units[subject] + cost
    most = min(rule.ceiling, MAX_UNITS)
    if not rule.shadow:
        if len(units) > MAX_BATCH_SUBJECTS:
            raise HttpError(_TOO_MANY_SUBJECTS)
        if max(units.values()) > most:
            raise HttpError(_NEVER_FITS)
    return {name: min(units[name], most) for name in list(units)[:MAX_BATCH_SUBJECTS]}


NO_LIMITS: Final = LimitSet([], ANONYMOUS, ())

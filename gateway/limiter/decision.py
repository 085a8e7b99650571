"""What the limiter says of one request, and what becomes of its charges."""

from collections.abc import Callable
from typing import Protocol

import structlog

from gateway.config.limits import ANONYMOUS
from gateway.http.body import NO_BODY, Body
from gateway.http.errors import STORE_AWAY, ErrorReply
from gateway.http.request import RequestInfo
from gateway.identity.caller import Caller, Client
from gateway.limiter.reservations import Reservation
from gateway.metering.meter import Meter
from gateway.rules.limit_set import NO_LIMITS, LimitSet
from gateway.rules.routes import NO_MATCH, RouteMatch
from policies import receipts
from policies.model import SECOND, Overloaded, Rule, StoreError, Verdict
from policies.stores import LimitStore

_UNCHECKED = Verdict(NO_LIMITS.plan, (), True)

log = structlog.get_logger()


class Sender(Protocol):
    """The connection that a request came on."""

    def read_body(self, max_size: int, timeout: float, then: Callable[[Body], None]) -> None: ...

    def has_left(self) -> bool: ...


class Decision(Caller):
    """The request may be forwarded unless it has an `error`, or is `refused_by` a limit."""

    __slots__ = (
        *("route", "limits", "tier", "verdict", "refused_by", "wait", "costs_missing"),
        *("costs_settled", "reservation", "request_id", "refused_at", "sender", "_store", "_then"),
    )

    refused_at: int  # the place of `refused_by` in the plan, once there is one

    def __init__(
        self,
        request: RequestInfo,
        store: LimitStore,
        then: Callable[["Decision"], None],
        client: Client | None = None,
        sender: Sender | None = None,
    ) -> None:
        self._store = store
        self._then = then
        self.sender = sender  # until it is decided
        self.request = request
        self.address = request.peer
        self.body = NO_BODY if request.body_length == 0 else None
        self.client = self.credential = client
        self.error = None
        self.unresolved = ()
        self.key_unchecked = self.token_rejected = False
        self.request_id = ""
        self.route: RouteMatch = NO_MATCH
        self.limits: LimitSet = NO_LIMITS
        self.tier = ANONYMOUS  # as the file names it
        self.verdict = _UNCHECKED
        self.refused_by: Rule | None = None
        self.wait = 0  # after a refusal, until the same request would pass
        self.costs_missing: tuple[str, ...] = ()  # the limits whose true cost was not reported
        self.costs_settled: tuple[tuple[str, int], ...] = ()  # of each limit with `cost_from`
        self.reservation: Reservation | None = None

    def intercept(self, step: Callable[["Decision"], None]) -> None:
        """Run `step` once the decision is made, before the caller hears of it."""
        then = self._then

        def both(decision: Decision) -> None:
            try:
                step(decision)
            except Exception:  # the caller is waiting all the same
                log.exception("request_failed")
            then(decision)

        self._then = both

    def conclude(self, outcome: Verdict | StoreError | ErrorReply) -> None:
        if isinstance(outcome, Verdict):
            self.verdict, self.tier = outcome, self.limits.tier
            if not outcome.allowed:
                self.error = None
                self.refused_at = index = self.limits.headers.tightest(outcome)
                self.refused_by, self.wait = outcome.plan.charges[index].rule, outcome.wait(index)
        elif isinstance(outcome, Overloaded):
            self.error = ErrorReply(503, "overloaded", str(outcome), SECOND)
        else:
            self.error = STORE_AWAY if isinstance(outcome, StoreError) else outcome
        then = self._then
        # The caller will hold us, and a cycle would wait for the collector.
        del self._then, self.sender
        then(self)

    def finish(
        self,
        status: int,
        sent: bool,
        meter: Meter | None = None,
        on_released: Callable[[], None] | None = None,
    ) -> bool:
        """Free the request's slots and settle its charges. Call it once, however the request ends.

        `sent` says whether any of it reached an upstream, and `meter` has followed the
        response. True means that the fleet has yet to see the slots as free, and that
        `on_released` is called when it does.
        """
        verdict = self.verdict
        if self.limits.counts_statuses and verdict.subjects:
            self._count_status(status)
        if not (verdict.allowed and verdict.subjects):
            return False
        releasing = bool(verdict.plan.slots) and self._store.release(verdict, on_released)
        if not sent:
            self.verdict = receipts.refund_unsent(self._store, verdict)
        elif self.reservation or status in self.limits.refund_statuses:
            self._settle(status, meter)
        if self.reservation:
            self.reservation.close(self._store)
        return releasing

    def _count_status(self, status: int) -> None:
        met = enumerate(self.limits.met)
        costs = {index: each.cost for index, each in met if status in each.limit.count_status}
        receipts.charge_after(self._store, self.verdict, costs)

    def _settle(self, status: int, meter: Meter | None) -> None:
        limits = enumerate(self.limits.limits)
        true_costs = {index: 0 for index, limit in limits if status in limit.refund_status}
        for each in self.reservation.true_costs(status, meter) if self.reservation else ():
            true_costs[each.place] = each.units
            self.costs_settled += ((each.limit, each.units),)
            if not each.reported:
                self.costs_missing += (each.limit,)
        receipts.settle(self._store, self.verdict, true_costs)

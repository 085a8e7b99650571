"""What admission says of a request, and how the request ended. Later steps only read these."""

from typing import Final

from gateway.config.limits import ANONYMOUS
from gateway.http.errors import ErrorReply
from gateway.identity.caller import Caller
from gateway.limiter.reservations import Reservation, Settled
from gateway.rules.limit_set import NO_LIMITS, LimitSet
from gateway.rules.parts import PartValues
from gateway.rules.routes import RouteMatch
from policies.model import Rule, Verdict

UNCHECKED: Final = Verdict(NO_LIMITS.plan, (), True)


class Decision:
    """The request may be forwarded unless it has an `error`, or is `refused_by` a limit."""

    def __init__(
        self,
        caller: Caller,
        route: RouteMatch,
        limits: LimitSet,
        verdict: Verdict,
        error: ErrorReply | None,
        reservation: Reservation | None,
        request_id: str,
        parts: PartValues | None = None,
        refunded: bool = False,
    ) -> None:
        self.caller = caller
        self.route = route
        self.limits = limits
        self.verdict = verdict
        self.error = error
        self.reservation = reservation
        self.request_id = request_id
        self.parts = parts  # for the quotas that have a breakdown
        self.refunded = refunded  # since no upstream saw it
        self.refused_by: Rule | None = None
        self.refused_at = 0  # the place of that rule in the plan
        self.wait = 0  # after a refusal, until the same request would pass
        if not verdict.allowed:
            self.refused_at = index = limits.headers.tightest(verdict)
            self.refused_by, self.wait = verdict.plan.charges[index].rule, verdict.wait(index)

    @property
    def tier(self) -> str:
        """As the file names it."""
        return ANONYMOUS if self.verdict is UNCHECKED else self.limits.tier


class Outcome:
    def __init__(
        self,
        decision: Decision,
        status: int,
        error: str = "",
        upstream: str = "",
        costs: tuple[Settled, ...] = (),
    ) -> None:
        self.decision = decision  # with any refund in its verdict
        self.status = status  # 0 if the client left before its response
        self.error = error  # the gateway's own, if there was one
        self.upstream = upstream
        self.costs = costs  # of each limit with `cost_from`

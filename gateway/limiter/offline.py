"""Decides at once, in memory, for `explain` and `simulate`."""

from collections.abc import Callable

from gateway.addresses import Address
from gateway.config.loading import Config
from gateway.http.body import Body
from gateway.http.request import RequestInfo
from gateway.identity.caller import Caller, Client
from gateway.limiter.admission import Admission
from gateway.limiter.decision import Decision
from gateway.limiter.limiter import Limiter, LimiterState
from policies.changes.copy import Changes
from policies.clock import Clock, wall_clock
from policies.model import StoreError, Verdict
from policies.stores.memory import MemoryStore
from policies.waiting.hold import holding_limit


class _GivenRequest:
    def __init__(self, request: RequestInfo, body: bytes) -> None:
        self._request = request
        self._body = body

    def read_body(
        self, address: Address, max_size: int, timeout: float, then: Callable[[Body], None]
    ) -> None:
        then(Body(self._body, self._request.headers))

    def has_left(self) -> bool:
        return False

    def on_decision(self, decision: Decision) -> None:
        pass


class OfflineAdmission(Admission):
    """Nothing waits."""

    @property
    def decision(self) -> Decision:
        assert self._decision
        return self._decision

    def _ask_about_keys(self, caller: Caller) -> None:
        """A key that only a provider could vouch for counts as none."""
        self._match(caller)

    def _parse_body(self, caller: Caller, body: Body) -> None:
        self._match(caller.with_body(body))

    def _hold(self, caller: Caller) -> None:
        self._ask(self._pass_in_debt)

    def _pass_in_debt(self, outcome: Verdict | StoreError) -> None:
        """A request that would be held passes now, and leaves a debt that later ones wait for."""
        max_waits = self._limits.max_waits
        if isinstance(outcome, Verdict) and holding_limit(outcome, max_waits) is not None:
            self._limiter.store.settle(outcome, [cost for _, cost in outcome.plan.charges])
            outcome = Verdict(outcome.plan, outcome.subjects, True, at=outcome.at)
        self._conclude(outcome)


class OfflineLimiter(Limiter):
    def __init__(self, config: Config, clock: Clock = wall_clock) -> None:
        self.memory = MemoryStore(clock)
        super().__init__(config, LimiterState(self.memory, Changes(clock)))

    def admit(
        self, request: RequestInfo, client: Client | None = None, body: bytes = b""
    ) -> OfflineAdmission:
        """`request` must state the length of any `body`."""
        admission = OfflineAdmission(self, request, _GivenRequest(request, body))
        admission.identify(client)
        return admission

    def decide(
        self, request: RequestInfo, client: Client | None = None, body: bytes = b""
    ) -> Decision:
        return self.admit(request, client, body).decision

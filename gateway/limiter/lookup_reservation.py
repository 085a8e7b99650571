"""Asks about a request's unknown keys, without letting made-up ones flood the service.

A call about a new key is first charged to the limits on the address. A real key is refunded that
reservation. For any other it stands, even if the request is then refused.
"""

from gateway.identity.authenticator import Authenticator
from gateway.identity.caller import Caller, Client
from gateway.identity.provider import Unresolved
from gateway.rules.router import Router
from policies import receipts
from policies.model import Plan, Verdict
from policies.stores import LimitStore, admit


class LookupReservation:
    def __init__(self, store: LimitStore, router: Router) -> None:
        self._store = store
        self._router = router
        self._standing: Verdict | None = None
        self._lifted: dict[int, int] = {}  # its costs that the request's own charges replace
        self._restored = False
        self._plan: Plan | None = None  # the request's own

    @property
    def stands(self) -> bool:
        return self._standing is not None

    async def resolve_keys(self, authenticator: Authenticator, caller: Caller) -> Caller:
        reserved, all_real = None, True
        answers: list[Client | Unresolved | None] = []
        for key in caller.unresolved:
            provider = authenticator.provider_for(key)
            if provider.asking_costs_a_call(key):
                reserved = reserved or await self._reserve(caller)
                if not reserved.allowed:
                    answers.append(Unresolved.UNANSWERED)
                    continue
            answers.append(await provider.ask(key))
            all_real = all_real and isinstance(answers[-1], Client)
        if reserved and all_real:
            receipts.settle(self._store, reserved, dict.fromkeys(range(len(reserved.subjects)), 0))
        elif reserved and reserved.allowed:
            self._standing = reserved
        return authenticator.resolved(caller, answers)

    async def _reserve(self, caller: Caller) -> Verdict:
        limits = self._router.address_limits(caller)
        reserved = await admit(self._store, limits.plan, limits.subjects(caller))
        self._store.release(reserved)
        return reserved

    def before_check(self, plan: Plan) -> Plan:
        """The plan to check. Its charges take the reservation's place, so none is made twice."""
        self._plan, reserved = plan, self._standing
        if not reserved:
            return plan
        charges = reserved.plan.charges
        if not self._restored:
            met = {rule.limit for rule, _ in plan.charges}
            self._lifted = {i: cost for i, (rule, cost) in enumerate(charges) if rule.limit in met}
            receipts.settle(self._store, reserved, dict.fromkeys(self._lifted, 0))
            return plan
        # Under `max_wait` it is checked again, and the restored charges then count as paid. They
        # cannot be refunded twice, since a sliding log finds a charge only by its time.
        paid = {rule.limit: cost for rule, cost in charges if rule.algorithm != "slots"}
        owed = [max(0, cost - paid.get(rule.limit, 0)) for rule, cost in plan.charges]
        return plan.with_costs(dict(enumerate(owed)))

    def after_check(self, verdict: Verdict) -> Verdict:
        if self._restored and self._plan:
            return verdict.for_plan(self._plan)
        if self._standing and not verdict.allowed:
            twice = {index: 2 * cost for index, cost in self._lifted.items()}  # adds each once
            receipts.settle(self._store, self._standing, twice)
            self._restored = True
        return verdict

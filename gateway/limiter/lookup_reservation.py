"""Asks about a request's unknown keys, without letting made-up ones flood the service.

A call about a new key is first charged to the limits on the address. A real key is refunded that
reservation. For any other it stands, even if the request is then refused.
"""

from dataclasses import replace

from gateway.identity.authenticator import Authenticator
from gateway.identity.caller import Caller, Client
from gateway.identity.provider import Unresolved
from gateway.rules.router import Router
from policies import receipts
from policies.model import Plan, StoreError, Verdict
from policies.stores import LimitStore, OnVerdict, admit


class LookupReservation:
    def __init__(self, store: LimitStore, router: Router, caller: Caller) -> None:
        self._store = store
        self._router = router
        self._caller = caller
        self._standing: Verdict | None = None
        self._restored = False

    async def resolve_keys(self, authenticator: Authenticator) -> None:
        """Sets the caller's client, if it has one."""
        caller, reserved, all_real = self._caller, None, True
        for key in caller.unresolved:
            provider = authenticator.provider_for(key)
            if provider.asking_costs_a_call(key):
                reserved = reserved or await self._reserve()
                if not reserved.allowed:
                    authenticator.accept(caller, key, Unresolved.UNANSWERED)
                    continue
            answer = await provider.ask(key)
            all_real = all_real and isinstance(answer, Client)
            authenticator.accept(caller, key, answer)
        if reserved and all_real:
            receipts.settle(self._store, reserved, dict.fromkeys(range(len(reserved.subjects)), 0))
        elif reserved and reserved.allowed:
            self._standing = reserved

    async def _reserve(self) -> Verdict:
        limits = self._router.address_limits(self._caller)
        reserved = await admit(self._store, limits.plan, limits.subjects(self._caller))
        self._store.release(reserved)
        return reserved

    def check(self, plan: Plan, subjects: tuple[str, ...], then: OnVerdict) -> None:
        """The request's own charges take the reservation's place, so that none is made twice."""
        if not (reserved := self._standing):
            self._store.check(plan, subjects, then)
        elif self._restored:
            self._check_again(reserved, plan, subjects, then)
        else:
            self._check_first(reserved, plan, subjects, then)

    def _check_first(
        self, reserved: Verdict, plan: Plan, subjects: tuple[str, ...], then: OnVerdict
    ) -> None:
        met = {rule.limit for rule, _ in plan.charges}
        charges = enumerate(reserved.plan.charges)
        costs = {index: cost for index, (rule, cost) in charges if rule.limit in met}
        receipts.settle(self._store, reserved, dict.fromkeys(costs, 0))

        def restore_if_refused(outcome: Verdict | StoreError) -> None:
            if isinstance(outcome, Verdict) and not outcome.allowed:
                # Settling to twice the cost adds it once.
                receipts.settle(self._store, reserved, {i: 2 * cost for i, cost in costs.items()})
                self._restored = True
            then(outcome)

        self._store.check(plan, subjects, restore_if_refused)

    def _check_again(
        self, reserved: Verdict, plan: Plan, subjects: tuple[str, ...], then: OnVerdict
    ) -> None:
        """For a request under `max_wait`, whose restored charges now count as paid.

        They cannot be refunded again, since a sliding log finds a charge only by its time.
        """
        paid = {
            rule.limit: cost for rule, cost in reserved.plan.charges if rule.algorithm != "slots"
        }
        owed = [max(0, cost - paid.get(rule.limit, 0)) for rule, cost in plan.charges]

        def with_whole_costs(outcome: Verdict | StoreError) -> None:
            then(replace(outcome, plan=plan) if isinstance(outcome, Verdict) else outcome)

        self._store.check(plan.with_costs(dict(enumerate(owed))), subjects, with_whole_costs)

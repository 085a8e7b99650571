"""Asks about a request's unknown keys, without letting made-up ones flood the service.

A question about a new key is paid for first, from the limits on the address. A real key gets
that deposit back. For any other it is kept, even if the request is then refused.
"""

from gateway.engine.directory import Doubt
from gateway.engine.engine import Engine
from gateway.engine.terms import Terms
from gateway.engine.visit import Client, Visit
from policies import receipts
from policies.model import Verdict
from policies.stores import Store, admit


class Deposit:
    def __init__(self, store: Store, paid: Verdict) -> None:
        self._store = store
        self._paid = paid

    async def admit(self, terms: Terms, visit: Visit) -> Verdict:
        """The request's own charges take the deposit's place, so that nothing is paid twice."""
        met = {rule.limit for rule, _ in terms.plan.charges}
        paid = enumerate(self._paid.plan.charges)
        twice = {index: cost for index, (rule, cost) in paid if rule.limit in met}
        receipts.settle(self._store, self._paid, dict.fromkeys(twice, 0))
        verdict = await admit(self._store, terms.plan, terms.subjects(visit))
        if not verdict.allowed:
            receipts.settle(self._store, self._paid, {i: 2 * cost for i, cost in twice.items()})
        return verdict


async def confirm_keys(engine: Engine, store: Store, visit: Visit) -> Deposit | None:
    """Sets the visit's client, if it has one. Returns a deposit that is to be kept."""
    paid, fruitless = None, False
    for key in visit.unconfirmed:
        directory = engine.keyring.directory_for(key)
        if directory.asking_costs_a_call(key):
            if not paid and (terms := engine.address_terms(visit)).limits:
                paid = await admit(store, terms.plan, terms.subjects(visit))
                store.release(paid)
            if paid and not paid.allowed:
                engine.keyring.accept(visit, key, Doubt.UNANSWERED)
                continue
        answer = await directory.ask(key)
        fruitless = fruitless or not isinstance(answer, Client)
        engine.keyring.accept(visit, key, answer)
    if not paid or not paid.allowed:
        return None
    if fruitless:
        return Deposit(store, paid)
    receipts.settle(store, paid, dict.fromkeys(range(len(paid.subjects)), 0))
    return None

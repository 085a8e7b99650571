"""Charges that Redis holds on lease."""

import asyncio

import pytest

from policies.model import Charge, Lease, Plan
from tests.support.stores import admit, admit_plan, quota


@pytest.mark.parametrize("units", [{0: 90}, {}])
async def test_the_end_of_a_lease_with_nothing_to_give_back_is_no_outage(join, redis, units):
    store, rule = await join(), quota("1000/month")
    await admit_plan(store, Plan([Charge(rule, 100)], lease=Lease("call", units)), ("a",))
    if units:  # as when it has run out, or Redis has restarted without it
        assert redis.call("DEL", *redis.call("KEYS", "*:reservations*")) == 2
    store.end_lease("call")
    verdicts = await asyncio.gather(*(admit(store, rule) for _ in range(3)))
    assert all(verdict.shared for verdict in verdicts) and store.available


async def test_requests_that_share_a_call_keep_their_own_costs_and_leases(join):
    store, rule = await join(), quota("1000/month")
    base = Plan([Charge(rule, 1)])
    plans = [base.with_costs({0: cost}) for cost in (600, 500, 300, 70)]
    for number, plan in enumerate(plans[:3]):
        plan.lease = Lease(f"call-{number}", {0: plan.charges[0].cost - 10})
    verdicts = await asyncio.gather(*(admit_plan(store, plan, ("a",)) for plan in plans))
    assert [verdict.allowed for verdict in verdicts] == [True, False, True, True]
    for number in range(3):
        store.end_lease(f"call-{number}")
    assert (await store.peek(base, ("a",)))[0].used == 10 + 10 + 70

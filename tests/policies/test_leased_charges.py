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

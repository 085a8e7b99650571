"""A response waits for its slot's release only when its subject is near the limit."""

from dataclasses import replace

from tests.support.stores import admit, passes, slots
from tests.support.waiting import until


async def test_far_from_the_limit_nobody_waits_and_the_slot_is_freed(shared):
    told = []
    for _ in range(9):
        assert not shared.release(await admit(shared, slots(4)), lambda: told.append(1))
    assert await passes(shared, 9, slots(4)) == 4 and not told


async def test_near_the_limit_an_earlier_request_waits_too(shared):
    told, calm = [], await admit(shared, slots(4), subject="calm")
    verdicts = [await admit(shared, slots(4)) for _ in range(3)]
    await shared.renew_leases()
    assert not shared.release(calm)
    assert all(shared.release(verdict, lambda: told.append(1)) for verdict in verdicts)
    await until(lambda: len(told) == 3)
    assert not shared.release(await admit(shared, slots(4)))


async def test_a_single_slot_is_always_near_unless_it_cannot_refuse(shared):
    assert shared.release(await admit(shared, slots(9, "wide"), slots(1)))
    assert not shared.release(await admit(shared, replace(slots(1, "trial"), shadow=True)))

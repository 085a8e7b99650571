"""A request that has ended is freed at once, and leaves the garbage collector no work."""

import gc
import weakref

from policies.model import Pace
from policies.waiting.auto_queue import AutoQueue
from tests.gateway.test_admission import Call, on_a_fake_clock


@on_a_fake_clock
async def test_a_permit_does_not_keep_its_request_alive(scene):
    scene.load("")
    queue = AutoQueue(scene.state.room, scene.store.memory, Pace("api", 0, 0), 10, 30)
    call = Call(scene)
    await call.decided
    call.permits = []  # as the exchange keeps its slot
    call.admission.take_turn(queue, call.permits.append)
    call.permits[0].release()
    call.finish()
    scene.passed.clear()
    alive = weakref.ref(call)
    gc.disable()
    try:
        del call
        assert alive() is None
    finally:
        gc.enable()

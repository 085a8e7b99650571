"""Large bodies share one thread."""

import asyncio
import threading

from gateway.limiter.parsing import parse_in_turn
from tests.gateway.test_admission import Call, Scene
from tests.support.waiting import PATIENCE, until

BODY = b'{"user": "pat"}' + b" " * 100_000


async def test_addresses_take_turns_and_a_client_that_left_has_none():
    loop = asyncio.get_running_loop()
    scene = Scene(type("Clock", (), {"now": 0, "wall_clock": int, "time": loop.time}))
    scene.loop.create_future = loop.create_future
    scene.load('limits.a = { per = "json:/user", rate = "99/s" }')
    free = threading.Event()
    busy = asyncio.create_task(parse_in_turn("other", lambda: free.wait(PATIENCE)))
    flood = [Call(scene, f"/{number}", body=BODY) for number in range(4)]
    victim = Call(scene, "/victim", ip="192.0.2.2", body=BODY)
    await until(lambda: victim.was_read)
    flood[2].leave()
    await until(flood[2].decided.done)
    free.set()
    assert await scene.statuses([*flood, victim]) == [200, 200, 408, 200, 200]
    assert scene.targets == ["/0", "/victim", "/1", "/3"]
    await busy

"""Retries and bounds, on an event loop whose clock jumps to the next timer."""

import asyncio
from itertools import pairwise

from gateway.config.events import Events
from gateway.events.sender import MAX_BACKLOG, EventSender
from tests.support.jumping import JumpingLoop


class DeadReceiver(EventSender):
    def __init__(self):
        super().__init__()
        self.configure(Events(url="http://127.0.0.1:9000"))
        self.attempts = []

    async def _post(self, event, settings):
        self.attempts.append((asyncio.get_running_loop().time(), event["type"]))
        return "it answered 500"


def run(scenario):
    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        runner.run(scenario(DeadReceiver()))


def test_an_event_is_retried_soon_then_less_often_for_an_hour():
    async def scenario(sender):
        sender.send_ban("scanners", "203.0.113.9", 0)
        await asyncio.sleep(2 * 3600)
        times = [time for time, _ in sender.attempts]
        gaps = [later - earlier for earlier, later in pairwise(times)]
        assert gaps[0] < 5 and gaps[:7] == sorted(gaps[:7]) and 200 < gaps[-1] < 301
        assert 3299 < times[-1] <= 3600
        assert (sender.backlog, sender.counts["banned", "dropped"]) == (0, 1)

    run(scenario)


def test_a_flood_of_bans_is_bounded_and_delays_no_threshold():
    async def scenario(sender):
        for number in range(MAX_BACKLOG + 5):
            sender.send_ban("scanners", "203.0.113.9", number)
        sender.send({"id": "evt_1", "type": "quota_threshold"})
        assert (sender.backlog, sender.counts["banned", "dropped"]) == (MAX_BACKLOG + 1, 5)
        await asyncio.sleep(1)
        assert (0, "quota_threshold") in sender.attempts and len(sender.attempts) < 50
        await sender.close()
        assert sender.backlog == 0

    run(scenario)

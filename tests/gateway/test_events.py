"""Delivery, retries and bounds, on an event loop whose clock jumps to the next timer."""

import asyncio
from itertools import pairwise

import pytest

from gateway.config.events import Events
from gateway.events.sender import MAX_BACKLOG, EventSender
from gateway.events.webhook import Webhook
from policies.model import SECOND, StoreUnavailable
from policies.outbox.memory import MemoryOutbox
from policies.outbox.model import Full
from tests.support.jumping import on_a_jumping_loop

SETTINGS = Events(url="http://127.0.0.1:9000")
DAY = 86_400


def now():
    return asyncio.get_running_loop().time()


class Receiver(Webhook):
    """Gives each of `answers` in turn, and then the last for ever."""

    def __init__(self, *answers, takes=0):
        super().__init__()
        self.answers, self.takes = list(answers), takes
        self.times, self.ids = [], []

    async def _call(self, settings, event_id, body):
        self.times.append(now())
        self.ids.append(event_id)
        await asyncio.sleep(self.takes)
        return self.answers.pop(0) if self.answers[1:] else self.answers[0]


class Store(MemoryOutbox):
    def __init__(self):
        super().__init__(lambda: round(now() * SECOND) + self.skipped * SECOND)
        self.skipped, self.down = 0, False

    async def add(self, *arguments):
        if self.down:
            raise StoreUnavailable("it is down")
        await super().add(*arguments)


def start(receiver, store):
    sender = EventSender(store, receiver)
    sender.configure(SETTINGS)
    return sender


def events(*numbers):
    return [{"id": f"evt_{number}", "type": "quota_threshold"} for number in numbers]


with_a_store = on_a_jumping_loop(lambda loop: Store())


@with_a_store
async def test_an_event_is_retried_soon_then_less_often_for_three_days(store):
    sender = start(receiver := Receiver((500, None)), store)
    await sender.send(events(1))
    await asyncio.sleep(1800)
    gaps = [later - earlier for earlier, later in pairwise(receiver.times)]
    assert gaps[0] < 2.5 and gaps[2:8] == sorted(gaps[2:8]) and 200 < gaps[-1] < 301
    for store.skipped, backlog in (3 * DAY - 3600, 1), (3 * DAY, 0):
        await asyncio.sleep(10)
        assert (sender.backlog, sender.counts["quota_threshold", "dropped"]) == (
            backlog,
            1 - backlog,
        )


@with_a_store
async def test_a_flood_of_bans_is_bounded_and_delays_no_threshold(store):
    sender = start(receiver := Receiver((500, None)), store)
    for more in MAX_BACKLOG["banned"] + 2, 3:
        for number in range(more):
            sender.send_ban("scanners", f"subject {more}", number)
        await asyncio.sleep(0.25)
    await sender.send(events(1))
    await asyncio.sleep(0.5)
    assert (sender.backlog, sender.counts["banned", "dropped"]) == (MAX_BACKLOG["banned"] + 1, 5)
    assert receiver.times[receiver.ids.index("evt_1")] == 0.5 and len(receiver.ids) < 50


@with_a_store
async def test_a_full_backlog_turns_the_sender_back_and_drops_nothing(store):
    sender = start(Receiver((200, None)), store)
    await store.add("quota_threshold", dict.fromkeys(map(str, range(100_000)), "{}"), 1)
    with pytest.raises(Full):
        await sender.send(events(1))
    assert not sender.counts["quota_threshold", "dropped"]


@with_a_store
async def test_two_gateways_deliver_each_event_once_however_slow_the_receiver(store):
    receivers = [Receiver((200, None), takes=12) for _ in "ab"]
    for receiver in receivers:
        await start(receiver, store).send(events(*range(100)))
    await asyncio.sleep(400)
    first, second = (receiver.ids for receiver in receivers)
    assert first and second and len(first + second) == len({*first, *second}) == 100
    assert not store.sizes


@pytest.mark.parametrize(("status", "others_wait"), [(429, 60), (503, 60), (500, 1)])
@with_a_store
async def test_retry_after_holds_other_events_too_if_the_receiver_is_busy(
    store, status, others_wait
):
    started, sender = now(), start(receiver := Receiver((status, 60), (200, None)), store)
    await sender.send(events(1))
    await asyncio.sleep(1)
    await sender.send(events(2))
    await asyncio.sleep(100)
    last = {id: int(at - started) for id, at in zip(receiver.ids, receiver.times, strict=True)}
    assert len(receiver.ids) == 3 and last == pytest.approx(
        {"evt_1": 60, "evt_2": others_wait}, abs=1
    )


@with_a_store
async def test_after_a_410_events_wait_for_a_reload(store):
    sender = start(receiver := Receiver((410, None), (200, None)), store)
    for number in 1, 2:
        await sender.send(events(number))
        await asyncio.sleep(600)
    assert (receiver.ids, sender.backlog) == (["evt_1"], 2)
    sender.configure(SETTINGS)
    await asyncio.sleep(1)
    assert (sender.counts["quota_threshold", "delivered"], sender.backlog) == (2, 0)


@with_a_store
async def test_without_the_store_a_ban_is_sent_from_memory(store):
    for last, outcome in (200, "delivered"), (500, "dropped"):
        sender = start(receiver := Receiver((500, None), (last, None)), store)
        store.down = True
        sender.send_ban("scanners", "203.0.113.9", 0)
        await asyncio.sleep(0.5)
        assert sender.backlog == 1
        await sender.close()
        assert (len(receiver.ids), sender.counts["banned", outcome]) == (2, 1)

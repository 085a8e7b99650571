"""Scheduling, on an event loop whose clock jumps to the next timer."""

import asyncio
import gc
import random
import weakref
from bisect import bisect_left
from collections import Counter
from itertools import count, pairwise
from math import inf

import pytest

from policies.algorithms.pace import GRANT_AHEAD
from policies.model import SECOND, Pace
from policies.stores.memory import MemoryStore
from policies.waiting.auto_queue import AutoQueue
from policies.waiting.line import Line
from policies.waiting.queue import Place, Queue
from policies.waiting.room import RESUMING, WaitingRoom
from policies.waiting.waiter import Shed, Waiter
from tests.support.jumping import on_a_jumping_loop
from tests.support.stores import claim

RANKS = {"upload": RESUMING, "pro": 0, "team": 1}


class DistantStore:
    def __init__(self, clock):
        self.memory = MemoryStore(clock)
        self.round_trip = self.jitter = 0
        self.rng = random.Random(0)

    def __getattr__(self, name):
        return getattr(self.memory, name)

    async def claim(self, *asked):
        await self._travel()
        claim = await self.memory.claim(*asked)
        await self._travel()
        return claim

    async def _travel(self):
        if self.round_trip:
            await asyncio.sleep(self.round_trip / 2 * (1 + self.rng.random() * self.jitter))


class Request:
    """A subject's name gives its rank. One that begins with "ip" has no key."""

    def __init__(self, scene, queue, subject, gives_way=True, cookie_issued=None, wait=inf):
        self.scene = scene
        self.turn = scene.loop.create_future()
        rank = RANKS.get(subject.partition("-")[0], 2)
        self.place = Place(self, subject, rank, not subject.startswith("ip"))
        self.place.gives_way, self.place.cookie_issued = gives_way, cookie_issued
        self.place.newcomer_wait = wait
        self.turn.add_done_callback(lambda _: scene.room.leave(self.place))
        self.on_shed = self.on_permit = self.turn.set_result
        queue.enter(self.place)

    def may_wait(self):
        if self.place.subject in self.scene.banned and self.scene.room.leave(self.place):
            self.turn.set_result("banned")
        return not self.turn.done()


class Scene:
    def __init__(self, loop):
        self.loop = loop
        self.store = DistantStore(loop.wall_clock)
        self.banned = set()
        self.room = WaitingRoom(self.store, self.banned.__len__, loop.time)
        self.departures = []
        self.open = self.most_open = 0

    def queue(self, rate=0, in_flight=0, size=100, max_wait=1000):
        pace = Pace("upstream", SECOND // rate if rate else 0, in_flight)
        return Queue(self.room, self.store, pace, size, max_wait)

    def send(self, queue, client="a", count=1, takes=0, **options):
        return [
            asyncio.create_task(self.request(queue, client, takes, **options)) for _ in range(count)
        ]

    async def request(self, queue, client, takes=0, **options):
        turn = await Request(self, queue, client, **options).turn
        if isinstance(turn, Shed | str):
            return turn
        self.departures.append((round(self.loop.now, 3), client))
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(takes)
        self.open -= 1
        if turn.wants_sample():
            turn.sample("GET", 0, True, False)
        turn.release()

    async def keep_sending(self, queue, client, takes, until):
        while self.loop.now < until:
            await self.request(queue, client, takes)

    async def crawl(self, queue, rate, takes, until):
        """With a new address for each request. Returns their tasks."""
        sent = []
        for number in count():
            if self.loop.now >= until:
                return sent
            sent += self.send(queue, f"ip-crawler-{number}", takes=takes)
            await asyncio.sleep(1 / rate)

    @property
    def times(self):
        return [time for time, _ in self.departures]

    @property
    def order(self):
        return [client for _, client in self.departures]


on_a_fake_clock = on_a_jumping_loop(Scene)


@on_a_fake_clock
async def test_an_idle_queue_adds_no_delay_and_saves_up_no_burst(scene):
    queue = scene.queue(rate=10)
    await asyncio.gather(*scene.send(queue))
    await asyncio.sleep(5)
    await asyncio.gather(*scene.send(queue, count=4))
    assert scene.times == [0, 5, 5.1, 5.2, 5.3]


@pytest.mark.parametrize("rate", [20, 200, 2000])
@on_a_fake_clock
async def test_a_backlog_leaves_at_the_whole_rate(scene, rate):
    await asyncio.gather(*scene.send(scene.queue(rate, size=10_000), count=2 * rate))
    assert scene.times == pytest.approx([number / rate for number in range(2 * rate)], abs=0.002)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("rate", [20, 200, 2000])
@pytest.mark.parametrize("round_trip", [0.005, 0.05, 0.3])
@on_a_fake_clock
async def test_a_distant_store_costs_no_throughput(scene, round_trip, rate, processes):
    scene.store.round_trip, scene.store.jitter = round_trip, 0.1
    queues = [scene.queue(rate, size=20_000) for _ in range(processes)]
    await asyncio.gather(*(task for queue in queues for task in scene.send(queue, count=6 * rate)))
    times = scene.times
    assert 0.97 <= sum(2 <= time < 6 for time in times) / (4 * rate) <= 1.01
    busiest = max(bisect_left(times, at + 1) - index for index, at in enumerate(times))
    assert busiest <= 1.02 * rate + 1


@on_a_fake_clock
async def test_departures_missed_in_a_stall_do_not_crowd_another_process(scene):
    scene.store.round_trip = 0.3
    queues = [scene.queue(200, size=9999) for _ in range(2)]
    sent = [task for queue in queues for task in scene.send(queue, count=700)]
    await asyncio.sleep(2)
    for _ in range(2):  # in the turn of one, and then of the other
        scene.loop.now += 0.375
        await asyncio.sleep(1.5)
    await asyncio.gather(*sent)
    times = scene.times
    assert max(bisect_left(times, at + 0.1) - index for index, at in enumerate(times)) <= 26


@on_a_fake_clock
async def test_a_stall_is_not_made_up_for_with_a_burst(scene):
    sent = scene.send(scene.queue(rate=10), count=8)
    await asyncio.sleep(0.25)
    scene.loop.now += 0.5
    await asyncio.gather(*sent)
    assert min(later - earlier for earlier, later in pairwise(scene.times)) > 0.09


@on_a_fake_clock
async def test_in_flight_and_rate_both_hold(scene):
    await asyncio.gather(*scene.send(scene.queue(rate=10, in_flight=2), count=6, takes=1))
    assert scene.most_open == 2
    assert scene.times == [0, 0.1, 1, 1.1, 2, 2.1]


@on_a_fake_clock
async def test_size_bounds_only_those_that_wait(scene):
    outcomes = await asyncio.gather(*scene.send(scene.queue(in_flight=5, size=2), count=9, takes=1))
    assert [outcome and outcome.reason for outcome in outcomes] == [None] * 7 + ["queue_full"] * 2


@pytest.mark.parametrize("numbers", [{"rate": 10}, {"in_flight": 1}])
@on_a_fake_clock
async def test_an_idle_queue_of_no_size_sheds_nothing_when_the_store_speeds_up(scene, numbers):
    queue = scene.queue(size=0, **numbers)
    for scene.store.round_trip in (0.3, 0.05, 0.0005, 0):
        assert await asyncio.gather(*scene.send(queue)) == [None]
        await asyncio.sleep(1)


@on_a_fake_clock
async def test_a_slot_that_has_just_come_free_is_not_taken_for_a_full_queue(scene):
    queue = scene.queue(in_flight=1, size=0)
    permit = await Request(scene, queue, "a").turn
    assert (await scene.request(queue, "a")).reason == "queue_full"
    permit.release()
    assert await scene.request(queue, "a") is None


@on_a_fake_clock
async def test_a_flood_sheds_its_own_newest_and_another_client_goes_next(scene):
    queue = scene.queue(rate=1, size=10)
    flood = scene.send(queue, "flood", 11)
    await asyncio.sleep(0.5)
    await asyncio.gather(*scene.send(queue, "other"))
    assert scene.departures == [(0, "flood"), (1, "other")]
    *served, shed = await asyncio.gather(*flood)
    assert not any(served)
    assert (shed.reason, shed.retry_after) == ("queue_full", 10 * SECOND)


@on_a_fake_clock
async def test_those_who_leave_give_up_their_turns(scene):
    queue = scene.queue(rate=1, size=5)
    _, *waiting = scene.send(queue, "leaver", 6)
    await asyncio.sleep(0.2)
    for task in waiting:
        task.cancel()
    await asyncio.sleep(0.2)
    await asyncio.gather(*scene.send(queue, "next"))
    assert scene.departures == [(0, "leaver"), (1, "next")]


@on_a_fake_clock
async def test_a_claim_that_nobody_takes_is_given_back(scene):
    queue = scene.queue(rate=1, in_flight=1)
    _, waiting = scene.send(queue, count=2)
    await asyncio.sleep(0.5)
    waiting.cancel()
    await asyncio.sleep(0.7)
    await asyncio.gather(*scene.send(queue))
    assert scene.times == [0, 1.2]


@on_a_fake_clock
async def test_max_wait_bounds_the_waiting_only(scene):
    served, shed = await asyncio.gather(
        *scene.send(scene.queue(0, 1, max_wait=1), count=2, takes=3)
    )
    assert (served, shed.reason) == (None, "queue_timeout")


@on_a_fake_clock
async def test_a_new_rate_applies_to_those_already_waiting(scene):
    queue = Queue(scene.room, scene.store, Pace("upstream", 3600 * SECOND, 0), 10, 9999)
    sent = scene.send(queue, count=3)
    await asyncio.sleep(1)
    queue.configure(Pace("upstream", SECOND // 2, 0), 10, 9999)
    await asyncio.gather(*sent)
    assert scene.times == pytest.approx([0, 1, 1.5], abs=0.01)


def test_turns_go_round_and_excess_comes_from_the_longest_line():
    line = Line()
    for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
        line.add(Waiter(name, name[0], 0, True))
    for name in "a3", "a2":
        assert line.excess().applicant == name
        line.discard(line.excess())
    assert [line.pop().applicant for _ in range(len(line))] == ["a1", "b1", "c1", "b2"]


# Slow requests


@pytest.mark.parametrize("rate", [0, 1000])
@on_a_fake_clock
async def test_slow_requests_buy_no_larger_share_of_the_slots(scene, rate):
    queue, times = scene.queue(rate, in_flight=4), {"slow": 1, "quick": 0.05}
    senders = [
        scene.keep_sending(queue, *each, until=30) for each in times.items() for _ in range(8)
    ]
    await asyncio.gather(*senders)
    served = Counter(client for time, client in scene.departures if time < 30)
    assert served["quick"] * 0.05 / (4 * 30) == pytest.approx(0.5, abs=0.04)


@on_a_fake_clock
async def test_slow_requests_lose_no_turns_where_the_rate_is_what_binds(scene):
    queue, times = scene.queue(10, in_flight=100), {"slow": 2, "quick": 0.01}
    senders = [scene.keep_sending(queue, *each, 20) for each in times.items() for _ in range(30)]
    await asyncio.gather(*senders)
    assert scene.order[:200].count("slow") == pytest.approx(100, abs=5)


async def test_a_freed_slot_goes_to_the_process_whose_subject_has_fewest_open(join):
    slow, quick, pace = await join(), await join(), Pace("upstream", 0, 4)

    async def granted(store, load):
        return len((await store.claim(pace, 1, 0, GRANT_AHEAD, 0, load)).tickets)

    held = await claim(slow, pace, 4)
    assert [await granted(slow, 4), await granted(quick, 0)] == [0, 0]
    slow.vacate(pace, held.tickets[0])
    assert [await granted(slow, 3), await granted(quick, 0)] == [0, 1]


# Newcomers


@pytest.mark.parametrize("numbers", [{"in_flight": 4}, {"rate": 40}])
@on_a_fake_clock
async def test_beside_a_crawler_each_page_that_begins_is_whole(scene, numbers):
    queue = scene.queue(**numbers, max_wait=10)

    async def read(number):
        await asyncio.sleep(3 + 0.713 * number)
        if await scene.request(queue, f"ip-{number}", 0.1):
            return None
        return not any(await asyncio.gather(*scene.send(queue, f"ip-{number}", 20, 0.1)))

    crawled, *pages = await asyncio.gather(scene.crawl(queue, 120, 0.1, 40), *map(read, range(50)))
    await asyncio.gather(*crawled)
    assert pages.count(True) >= 5 and False not in pages


@on_a_fake_clock
async def test_newcomers_get_a_tenth_of_the_turns_among_many_subjects(scene):
    queue = scene.queue(in_flight=2, size=9999)
    sent = [task for n in range(100) for task in scene.send(queue, f"key-{n}", 5, takes=0.1)]
    sent += [scene.send(queue, f"ip-{number}", takes=0.1)[0] for number in range(500)]
    await asyncio.gather(*sent)
    assert sum(client.startswith("ip") for client in scene.order[:300]) == 30


@on_a_fake_clock
async def test_a_new_flood_sheds_and_delays_no_other_newcomer(scene):
    queue = scene.queue(in_flight=1, size=10)
    sent = scene.send(queue, "first", takes=0.5)
    await asyncio.sleep(0.1)
    sent += scene.send(queue, "ip-flood", 30) + scene.send(queue, "ip-other")
    await asyncio.gather(*sent)
    assert scene.order[:3] == ["first", "ip-flood", "ip-other"]


@on_a_fake_clock
async def test_while_the_queue_sheds_a_newcomers_read_waits_for_a_second_at_most(scene):
    queue = scene.queue(in_flight=1, max_wait=3)
    await scene.request(queue, "ip-known")
    holder = scene.send(queue, takes=100)

    async def waits(client, **options):
        began = scene.loop.now
        assert (await scene.request(queue, client, **options)).reason == "queue_timeout"
        return round(scene.loop.now - began, 2)

    await asyncio.sleep(1)
    assert [await waits("ip-1"), await waits("ip-2"), await waits("ip-known")] == [3, 1, 3]
    assert [await waits("key"), await waits("ip-3", gives_way=False)] == [3, 3]
    await asyncio.sleep(10)
    assert await waits("ip-4") == 3
    await asyncio.sleep(40)
    assert [await waits("key"), await waits("ip-known")] == [3, 1]  # its minute is over
    await asyncio.gather(*holder)


async def test_another_process_knows_who_was_served(join):
    one, other = await join(), await join()

    async def remembered(subject):
        answer = asyncio.get_running_loop().create_future()
        assert other.ask_served(subject, answer.set_result)
        return await answer

    one.note_served("192.0.2.1", 60 * SECOND)
    await claim(one, Pace("upstream", 0, 1), 1)  # calls run in order
    assert 30 * SECOND < await remembered("192.0.2.1") <= 60 * SECOND
    assert await remembered("192.0.2.2") == 0


# Bans, drains and uploads


@on_a_fake_clock
async def test_a_ban_refuses_its_subjects_waiting_requests_at_once(scene):
    queue = scene.queue(in_flight=1, size=9999)
    first, *waiting = scene.send(queue, "a", 3001, takes=5)
    other = scene.send(queue, "b")
    await asyncio.sleep(1)
    scene.banned.add("a")
    assert set(await asyncio.gather(*waiting)) == {"banned"} and scene.loop.now < 1.1
    assert await asyncio.gather(first, *other) == [None, None]


@on_a_fake_clock
async def test_an_upload_resumes_first_and_outlasts_a_full_queue_and_a_drain(scene):
    queue = scene.queue(in_flight=1, size=1)
    sent = scene.send(queue, "first", takes=1)
    await asyncio.sleep(0.1)
    sent += scene.send(queue, "pro") + scene.send(queue, "upload", 2)
    await asyncio.sleep(0.1)
    scene.room.shed_all()
    assert [bool(shed) for shed in await asyncio.gather(*sent)] == [False, True, False, False]
    assert len(scene.room) == 0


# Priority


@pytest.mark.parametrize("numbers", [{"rate": 1}, {"in_flight": 1}])
@on_a_fake_clock
async def test_tiers_leave_in_their_order_and_clients_take_turns_within_one(scene, numbers):
    queue = scene.queue(**numbers)
    sent = [scene.send(queue, f"free-{number}", takes=1)[0] for number in range(31)]
    await asyncio.sleep(0.5)
    for client in ("team-a", "pro-a", "pro-b"):
        sent += scene.send(queue, client, 2, takes=1)
    await asyncio.gather(*sent)
    assert scene.order[1:8] == ["pro-a", "pro-b", "pro-a", "pro-b", "team-a", "team-a", "free-1"]


@on_a_fake_clock
async def test_a_full_queue_sheds_from_the_lowest_tier_however_few_it_has(scene):
    queue = scene.queue(rate=1, size=5)
    sent = scene.send(queue, "first") + scene.send(queue, "free") + scene.send(queue, "team", 2)
    await asyncio.sleep(0.5)
    sent += scene.send(queue, "pro", 4)
    shed = [bool(outcome) for outcome in await asyncio.gather(*sent)]
    assert scene.order == ["team", "pro", "pro", "pro", "pro", "team"]
    assert shed == [True, True, *[False] * 6]


async def test_a_process_gives_way_to_one_whose_waiter_has_a_better_rank(join):
    free, paying, pace = await join(), await join(), Pace("upstream", 0, 2)

    async def granted(store, rank):
        return len((await store.claim(pace, 1, 0, GRANT_AHEAD, rank)).tickets)

    held = await claim(free, pace, 2)
    assert [await granted(free, 1), await granted(paying, 0)] == [0, 0]
    for ticket in held.tickets:
        free.vacate(pace, ticket)
    assert [await granted(free, 1), await granted(paying, 0), await granted(free, 1)] == [0, 1, 1]


# Pauses


@pytest.mark.parametrize("round_trip", [0, 0.05])
@pytest.mark.parametrize("rate", [10, 1000])
@on_a_fake_clock
async def test_nothing_leaves_during_a_pause_and_no_burst_follows_it(scene, rate, round_trip):
    scene.store.round_trip = round_trip
    queue = scene.queue(rate, size=9999)
    sent = scene.send(queue, count=3 * rate)
    await asyncio.sleep(0.9805)
    queue.pause(5, "other")
    queue.pause(1, "other")
    await asyncio.gather(*sent)
    later = [time for time in scene.times if time > 0.981]
    assert 5.98 <= later[0] < 6 + 2 * round_trip
    assert bisect_left(later, later[0] + 0.5) <= 0.51 * rate + 1


@on_a_fake_clock
async def test_who_caused_a_pause_goes_behind_all_who_wait_but_not_behind_later_ones(scene):
    queue = scene.queue(rate=1)
    queue.pause(2, "pro-a")
    sent = scene.send(queue, "pro-a", 2) + scene.send(queue, "free", 2)
    await asyncio.sleep(1)
    sent += scene.send(queue, "pro-b")
    await asyncio.sleep(1.5)
    await asyncio.gather(*sent, *scene.send(queue, "free", 2))
    assert scene.order == ["pro-b", "free", "free", "pro-a", "pro-a", "free", "free"]


@on_a_fake_clock
async def test_a_pause_changes_nobodys_turn_to_be_shed_and_is_in_the_stated_wait(scene):
    queue = scene.queue(rate=1, size=2)
    queue.pause(30, "pro")
    *served, shed = await asyncio.gather(*scene.send(queue, "pro", 2), *scene.send(queue, "free"))
    assert (served, shed.reason, shed.retry_after) == ([None, None], "queue_full", 32 * SECOND)


async def test_a_pause_holds_other_processes_and_tells_them_who_caused_it(shared, clock):
    pace = Pace("upstream", 0, 2)
    shared.pause(pace, 5 * SECOND, 2**32 - 1)
    shared.pause(pace, SECOND, 7)
    assert (await claim(shared, Pace("another", 0, 2), 1)).tickets
    clock.set(2)
    denied = await claim(shared, pace, 1)
    assert (denied.tickets, denied.pause, denied.paused_by) == ([], 3 * SECOND, 2**32 - 1)
    clock.set(-100)
    assert (await claim(shared, pace, 1)).pause == 3 * SECOND
    clock.set(-97)
    assert (await claim(shared, pace, 1)).tickets


@on_a_fake_clock
async def test_among_newcomers_visitors_go_first_and_the_oldest_cookie_first_of_all(scene):
    queue = scene.queue(in_flight=1)
    sent = scene.send(queue, "a", takes=0.1)
    await asyncio.sleep(0.01)
    for name, issued in ("ip-none", None), ("ip-young", 30), ("ip-old", 10), ("ip-middle", 20):
        sent += scene.send(queue, name, takes=0.1, cookie_issued=issued)
    await asyncio.gather(*sent)
    assert scene.order == ["a", "ip-old", "ip-middle", "ip-young", "ip-none"]


@on_a_fake_clock
async def test_a_full_queue_sheds_those_without_a_cookie_and_then_the_youngest(scene):
    queue = scene.queue(in_flight=1, size=2)
    sent = scene.send(queue, "a", takes=0.5)
    arrivals = ("ip-none", None), ("ip-young", 30), ("ip-old", 10), ("ip-middle", 20)
    for name, issued in arrivals:
        await asyncio.sleep(0.05)
        sent += scene.send(queue, name, cookie_issued=issued)
        await asyncio.sleep(0.01)
        assert sent[1].done() == (len(sent) > 3)
    await asyncio.gather(*sent)
    assert scene.order == ["a", "ip-old", "ip-middle"]


@on_a_fake_clock
async def test_a_newcomers_own_shorter_wait_ends_once_it_has_been_served(scene):
    queue = scene.queue(in_flight=1)
    (first,) = scene.send(queue, "ip-known", takes=8)
    await asyncio.sleep(0.5)
    (known,) = scene.send(queue, "ip-known", wait=3)
    assert (await scene.request(queue, "ip-new", wait=3)).reason == "queue_timeout"
    assert scene.loop.now == pytest.approx(3.5)
    assert await asyncio.gather(first, known) == [None, None]


@on_a_fake_clock
async def test_a_visitor_is_a_newcomer_only_after_fifteen_minutes(scene):
    queue = scene.queue(in_flight=1)
    await scene.request(queue, "ip-visitor", cookie_issued=0)
    await scene.request(queue, "ip-other")

    def newcomers():
        names = "ip-visitor", "ip-other"
        return [name for name in names if scene.room.is_newcomer(Waiter(None, name, 0, False))]

    await asyncio.sleep(890)
    assert newcomers() == ["ip-other"]
    await asyncio.sleep(20)
    assert newcomers() == ["ip-visitor", "ip-other"]


# With `in_flight = "auto"`


@on_a_fake_clock
async def test_auto_gives_way_before_a_newcomers_own_shorter_wait_ends(scene):
    queue = AutoQueue(scene.room, scene.store, Pace("upstream", 0, 0), 1000, 30)
    sent = []
    for number in range(400):
        sent += scene.send(queue, f"ip-{number}", takes=8, wait=3)
        await asyncio.sleep(0.25)
    assert await asyncio.gather(*sent) == [None] * 400


@on_a_fake_clock
async def test_auto_keeps_nothing_of_a_request_that_has_had_its_turn(scene):
    queue = AutoQueue(scene.room, scene.store, Pace("upstream", SECOND // 100, 0), 1000, 600)
    request = Request(scene, queue, "a")
    (await request.turn).release()
    kept = weakref.ref(request)
    del request
    await asyncio.sleep(1)
    gc.collect()
    assert kept() is None

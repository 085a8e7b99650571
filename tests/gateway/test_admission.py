"""Requests through a whole configuration with no sockets, on a clock that jumps."""

import asyncio
import json
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import parse_address
from gateway.config.loading import load
from gateway.http.body import Body
from gateway.http.request import describe_request
from gateway.limiter.admission import Admission
from gateway.limiter.limiter import Limiter, LimiterState
from gateway.metering.meter import Meter
from gateway.upstream.response_head import ResponseHead
from policies.changes.copy import Changes
from policies.changes.model import Change
from policies.model import SECOND
from policies.stores.memory import MemoryStore
from policies.waiting import holds
from tests.support.jumping import on_a_jumping_loop

CLIENTS = """
clients.chat = { keys = ["chat"], tier = "interactive" }
clients.jobs = { keys = ["jobs"], tier = "batch" }
clients.more = { keys = ["more"], tier = "batch" }
"""


class CountingStore:
    def __init__(self, clock):
        self.memory = MemoryStore(clock)
        self.checks = 0

    def __getattr__(self, name):
        return getattr(self.memory, name)

    def check(self, *asked):
        self.checks += 1
        self.memory.check(*asked)


class Call:
    def __init__(self, scene, target="/", ip="192.0.2.1", key=None, body=b"", method="GET"):
        headers = CIMultiDict({"Content-Length": str(len(body))})
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self.request = describe_request(
            "POST" if body else method, target, "", CIMultiDictProxy(headers), parse_address(ip)
        )
        self.scene, self.body = scene, body
        self.left = self.was_read = False
        self.decided = scene.loop.create_future()
        self.admission = Admission(scene.limiter, self.request, self)
        self.admission.start()

    def read_body(self, address, max_size, timeout, then):
        self.was_read = True
        then(Body(self.body, self.request.headers))

    def has_left(self):
        return self.left

    def on_decision(self, decision):
        self.decision, self.at = decision, round(self.scene.loop.now, 1)
        error = decision.error
        self.status = error.status if error else 429 if decision.refused_by else 200
        if self.status == 200:
            self.scene.passed.append(self)
        self.decided.set_result(decision)

    def leave(self):
        self.left = True
        self.admission.withdraw()

    def finish(self, meter=None):
        self.admission.release()
        return self.admission.finish(self.status, self.status == 200, meter=meter)

    async def served(self, takes=0):
        await self.decided
        await asyncio.sleep(takes if self.status == 200 else 0)
        self.finish()
        return self.status


class Scene:
    def __init__(self, loop):
        self.loop = loop
        self.store = CountingStore(loop.wall_clock)
        self.state = LimiterState(self.store, Changes(loop.wall_clock), loop.time)
        self.limiter = None
        self.passed = []

    def load(self, toml, queue=""):
        with tempfile.TemporaryDirectory() as folder:
            upstream = f'\n[upstreams.api]\nurl = "http://127.0.0.1:1"\n{queue}'
            (path := Path(folder, "gateway.toml")).write_text(CLIENTS + toml + upstream)
            self.limiter = Limiter(load(path), self.state, self.limiter)

    async def begin(self, *targets, **options):
        """In order, and each once the one before has a place or an answer."""
        calls = []
        for target in targets:
            calls.append(Call(self, target, **options))
            await asyncio.sleep(0.001)
        return calls

    async def statuses(self, calls, takes=0):
        return await asyncio.gather(*(call.served(takes) for call in calls))

    async def status(self, *target, **options):
        return await Call(self, *target, **options).served()

    @property
    def targets(self):
        return [call.request.target for call in self.passed]


on_a_fake_clock = on_a_jumping_loop(Scene)


# Holding


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_log", "fixed_window"])
@on_a_fake_clock
async def test_requests_leave_in_order_and_one_that_would_wait_too_long_is_refused_at_once(
    scene, algorithm
):
    scene.load(f'limits.a = {{ per = "ip", rate = "1/2s", max_wait = "4100ms", {algorithm=} }}')
    calls = await scene.begin("/0", "/1", "/2", "/3")
    assert await scene.statuses(calls) == [200, 200, 200, 429]
    assert [call.at for call in calls] == [0, 2, 4, 0]
    refusal = calls[3].decision
    assert (refusal.refused_by.limit, round(refusal.wait / SECOND)) == ("a", 6)
    assert not scene.state.holds.lines and len(scene.state.room) == 0


DEAR = 'costs = { path = "/dear", cost = 10 }'


@on_a_fake_clock
async def test_a_cheap_request_does_not_overtake_and_another_subject_does_not_wait(scene):
    scene.load(f'limits.a = {{ per = "query:u", rate = "10/2s", max_wait = "5s", {DEAR} }}')
    targets = ["/dear?u=a", "/dear?u=a&again", "/cheap?u=a", "/dear?u=b"]
    await scene.statuses(await scene.begin(*targets))
    assert scene.targets == [targets[index] for index in (0, 3, 1, 2)]


@on_a_fake_clock
async def test_a_client_that_leaves_is_not_charged_and_nobody_waits_out_its_turn(scene):
    scene.load(f"""
        limits.a = {{ per = "ip", rate = "10/hour", max_wait = "2h", {DEAR} }}
        limits.total = {{ per = "ip", rate = "10/day" }}
    """)
    first, leaving, last = calls = await scene.begin("/", "/dear", "/")
    leaving.leave()
    assert await scene.statuses(calls) == [200, 408, 200]
    assert (last.at, last.decision.verdict.status(1).remaining) == (first.at, 8)


@on_a_fake_clock
async def test_one_that_another_limit_refuses_keeps_no_place(scene):
    scene.load("""
        limits.all = { per = "global", rate = "1/min", max_wait = "150s" }
        limits.own = { per = "query:u", rate = "1/hour" }
    """)
    calls = await scene.begin("/?u=a", "/?u=a", "/?u=b", "/?u=a")
    assert await scene.statuses(calls) == [200, 429, 200, 429]
    assert [(calls[n].at, calls[n].decision.refused_by.limit) for n in (1, 3)] == [(0, "own")] * 2


@pytest.mark.parametrize(("rate", "at"), [("600/min", 0), ("1/s", 1)])
@on_a_fake_clock
async def test_higher_numbers_do_not_leave_new_requests_in_the_old_line(scene, rate, at):
    scene.load('limits.a = { per = "ip", rate = "1/min", max_wait = "90s" }')
    calls = await scene.begin("/", "/")
    scene.load(f'limits.a = {{ per = "ip", {rate=}, max_wait = "90s" }}')
    calls += await scene.begin("/")
    await asyncio.sleep(2)
    assert (calls[2].status, calls[2].at) == (200, at)


@pytest.mark.parametrize(
    ("own", "places"),
    [
        ('rate = "3/day"', 2),
        ('rate = "3/day", max_wait = "1s"', 2),
        ('quota = "2/month", overage = "50%"', 2),
        ("in_flight = 3", 3),
        ('rate = "2/min"', 7),  # which will have refilled by each one's turn
        ('rate = "1/day", shadow = true', 7),
    ],
)
@on_a_fake_clock
async def test_an_address_takes_no_more_places_than_its_own_limit_would_pass(scene, own, places):
    scene.load(f"""
        limits.own = {{ per = "ip", {own} }}
        limits.all = {{ per = "global", rate = "1/min", burst = 10, max_wait = "450s", {DEAR} }}
    """)
    assert await scene.status("/dear") == 200
    refused = [call for call in await scene.begin(*"/" * 10) if call.decided.done()]
    assert [call.decision.refused_by.limit for call in refused] == ["all"] * (10 - places)
    # A neighbour that is too dear to be held is told how long the line is.
    neighbour = await Call(scene, "/dear", "192.0.2.2").decided
    assert round(neighbour.wait / SECOND / 60) == places + 10


@pytest.mark.parametrize(("per", "places"), [("global", 7), ("ip", 7), ("query:u", 3)])
@on_a_fake_clock
async def test_a_line_loses_no_places_to_what_other_lines_hold(scene, per, places):
    scene.load(f"""
        limits.busy = {{ per = "{per}", in_flight = 3 }}
        limits.own = {{ per = "ip", rate = "1/min", burst = 10, max_wait = "450s", {DEAR} }}
    """)
    for ip in "192.0.2.1", "192.0.2.2":
        assert await scene.status("/dear?u=a", ip) == 200
        calls = await scene.begin(*["/?u=a"] * 10, ip=ip)
        assert sum(not call.decided.done() for call in calls) == places


@on_a_fake_clock
async def test_an_address_has_its_places_back_once_its_requests_have_passed(scene):
    scene.load("""
        limits.all = { per = "global", rate = "20/s", burst = 1, max_wait = "9s" }
        limits.own = { per = "ip", rate = "12/day" }
    """)
    for _ in range(3):
        assert await scene.statuses([Call(scene) for _ in range(4)]) == [200] * 4


@on_a_fake_clock
async def test_a_full_line_turns_away_whoever_has_most_in_it(scene):
    scene.load('limits.a = { per = "global", in_flight = 1, max_wait = "1h" }')
    flood = [Call(scene, key="jobs") for _ in range(holds.MAX_LINE + 1)]
    await asyncio.sleep(0.001)
    (other,) = await scene.begin("/", key="chat")
    assert [call.status for call in flood if call.decided.done()] == [200, 429]
    await scene.statuses([*flood, other])
    assert other in scene.passed[:3]


# Slots


@on_a_fake_clock
async def test_a_release_wakes_the_next_request(scene):
    scene.load('limits.a = { per = "ip", in_flight = 1, max_wait = "9s" }')
    assert await scene.statuses([Call(scene) for _ in range(60)], takes=0.002) == [200] * 60
    assert scene.loop.now < 0.13 and not scene.state.holds.lines


@on_a_fake_clock
async def test_a_thousand_held_subjects_hardly_ask_the_store_and_are_refused_in_time(scene):
    scene.load('limits.a = { per = "query:u", in_flight = 1, max_wait = "20s" }')
    calls = [Call(scene, f"/?u={number}") for number in range(1000) for _ in "ab"]
    await asyncio.sleep(5)
    before = scene.store.checks
    await asyncio.sleep(10)
    assert scene.store.checks - before <= 5_000
    await asyncio.gather(*(call.decided for call in calls))
    assert Counter((call.status, call.at) for call in calls) == {(200, 0): 1000, (429, 20): 1000}


@on_a_fake_clock
async def test_slow_requests_buy_no_larger_share_of_a_limits_slots(scene):
    scene.load('limits.a = { per = "global", in_flight = 4, max_wait = "1min" }')

    async def keep_sending(key, takes):
        while scene.loop.now < 20:
            await Call(scene, f"/{key}", key=key).served(takes)

    await asyncio.gather(*(keep_sending(*x) for x in [("jobs", 1), ("more", 0.05)] * 8))
    assert scene.targets.count("/more") * 0.05 / (4 * 20) == pytest.approx(0.5, abs=0.05)
    assert not scene.state.holds.lines


# Priority, bans and drains

PROVIDER = 'limits.provider = { per = "global", rate = "1/4s", max_wait = "30s" }'


@pytest.mark.parametrize(
    ("priority", "favoured"),
    [
        ('"interactive", "batch"', {"key": "chat"}),
        ('"interactive", { path = "/up/**" }, "batch"', {"key": "jobs"}),
        ('{ ip = "203.0.113.0/24" }', {"key": "jobs", "ip": "203.0.113.9"}),
        ("{ query.now = 1 }", {"key": "jobs"}),
        ('{ json."/urgent" = true }', {"key": "jobs", "body": b'{"urgent": true}'}),
    ],
)
@on_a_fake_clock
async def test_priority_orders_a_limits_line_even_when_that_is_full(scene, priority, favoured):
    scene.load(PROVIDER, f"queue = {{ in_flight = 64, priority = [{priority}] }}")
    calls = await scene.begin(*["/batch"] * 8, "/batch/../up/1", key="jobs")
    calls += await scene.begin("/up/1?now=1", **favoured)
    assert await scene.statuses(calls) == [200] * 8 + [429, 200]
    assert scene.targets[1] == "/up/1?now=1" and calls[-1].at == 4


@pytest.mark.parametrize("other", ['per = "global"', 'per = "client"'])
@on_a_fake_clock
async def test_priority_holds_against_requests_that_wait_for_another_limit(scene, other):
    dear = 'cost = 9, costs = { path = "/chat", cost = 100 }'
    limits = f"""
        limits.calls = {{ {other}, rate = "1/s", max_wait = "1min" }}
        limits.tokens = {{ per = "global", rate = "10/s", burst = 100, max_wait = "30s", {dear} }}
    """
    scene.load(limits, 'queue = { in_flight = 64, priority = ["interactive", "batch"] }')
    assert await scene.status("/chat", key="chat") == 200
    await asyncio.sleep(2)
    calls = await scene.begin(*["/batch"] * 20, key="jobs") + await scene.begin("/chat", key="chat")
    assert await scene.statuses(calls) == [200] * 21
    assert calls[-1].at < 13
    assert not scene.state.holds.lines and len(scene.state.room) == 0


@on_a_fake_clock
async def test_callers_take_turns_in_a_shared_line_and_newcomers_share_one(scene):
    scene.load('limits.a = { per = "global", rate = "1/s", max_wait = "1min" }')
    calls = await scene.begin(*["/jobs"] * 4, key="jobs")
    for number in range(9):
        calls += await scene.begin("/new", ip=f"198.51.100.{number}")
    calls += await scene.begin("/chat", "/chat", key="chat")
    await scene.statuses(calls)
    assert scene.targets[1:8] == ["/jobs", "/new", "/chat"] * 2 + ["/jobs"]


@on_a_fake_clock
async def test_a_ban_refuses_held_requests_at_once_and_a_drain_sheds_the_rest(scene):
    scene.load(PROVIDER)
    calls = await scene.begin("/", "/", "/", key="jobs") + await scene.begin("/", key="chat")
    scene.load(PROVIDER)
    await asyncio.sleep(1)
    now = scene.store.clock()
    scene.state.changes.put(Change("ban", "", "@jobs", now, now + 60 * SECOND))
    await asyncio.sleep(1)
    scene.state.room.shed_all()
    await scene.statuses(calls)
    assert [(call.status, call.at) for call in calls] == [(200, 0), (403, 1), (403, 1), (503, 2)]


# Bodies

LOGINS = """
limits.edge = { per = "ip", rate = "2/hour", algorithm = "sliding_log" }
limits.guesses = { per = "json:/user", rate = "1/hour" }
"""


def login(user):
    return json.dumps({"user": user, "padding": "x" * 20_000}).encode()


@on_a_fake_clock
async def test_an_address_limit_refuses_before_a_large_body_is_read_and_charges_once(scene):
    scene.load(LOGINS)
    calls = []
    for user, status in zip("aabc", [200, 429, 200, 429], strict=True):
        calls.append(Call(scene, body=login(user)))
        assert await calls[-1].served() == status
    assert [call.was_read for call in calls] == [True, True, True, False]
    assert [calls[n].decision.refused_by.limit for n in (1, 3)] == ["guesses", "edge"]


@on_a_fake_clock
async def test_a_body_that_may_exempt_its_request_is_still_read(scene):
    scene.load(LOGINS + 'routes = [{ json."/user" = "admin", exempt = true }, {}]')
    assert [await scene.status(body=login(user)) for user in "abc"] == [200, 200, 429]
    assert await scene.status(body=login("admin")) == 200


# Reservations

METERED = """
[limits.units]
per = "client"
quota = "100/day"
cost = 40
cost_from = "header:X-Cost"
"""


def reporting(call, fields):
    meter = Meter(call.decision.limits.cost_sources)
    meter.begin(ResponseHead(b"HTTP/1.1 200 OK\r\n%b\r\n" % fields))
    meter.end(True)
    return meter


@on_a_fake_clock
async def test_a_reservation_is_settled_to_the_true_cost_or_stands(scene):
    scene.load(METERED)
    first, second, crowded = await scene.begin("/", "/", "/", key="jobs")
    assert (crowded.status, crowded.decision.wait) == (429, SECOND)
    (cost,) = first.finish(reporting(first, b"X-Cost: 25\r\n")).costs
    assert (cost.limit, cost.units, cost.missing) == ("units", 25, ())
    (cost,) = second.finish(reporting(second, b"")).costs
    assert (cost.units, cost.missing) == (40, ("usage",))
    spent = await Call(scene, key="jobs").decided
    assert (spent.verdict.used(0), spent.wait > 3600 * SECOND) == (65, True)


@on_a_fake_clock
async def test_an_unsent_request_gets_its_reservation_back_and_its_decision_stays_as_it_was(scene):
    scene.load(METERED)
    (call,) = await scene.begin("/", key="jobs")
    outcome = call.admission.finish(503, sent=False)
    assert (call.decision.verdict.used(0), outcome.decision.verdict.used(0)) == (40, 0)
    assert (await Call(scene, key="jobs").decided).verdict.used(0) == 40


@on_a_fake_clock
async def test_a_refund_wakes_a_request_that_open_reservations_hold_up(scene):
    scene.load(METERED.replace('quota = "100/day"', 'rate = "100/day"\nmax_wait = "20s"'))
    first, _, held = await scene.begin("/", "/", "/", key="jobs")
    await asyncio.sleep(7.3)
    first.finish(reporting(first, b"X-Cost: 1\r\n"))
    assert (await held.served(), held.at) == (200, 7.3)

"""Which servers a pool pauses and takes out, on an injected clock."""

from pathlib import Path

import pytest

from gateway.config.upstreams import Upstream
from gateway.config.values import Surroundings
from gateway.net.watchdog import Watchdog
from gateway.upstream.pool import Pool
from gateway.upstream.response_head import ResponseHead
from tests.support.origin import response_bytes


class Servers:
    def __init__(self, count):
        self.now = 1000.0
        urls = [f"http://127.0.0.1:{port + 1}" for port in range(count)]
        settings = Upstream.model_validate({"url": urls}, context=Surroundings(Path()))
        self.pool = Pool("api", settings, Watchdog(), lambda: self.now)

    def answer(self, server, status, times=1, subject="@a", wait=None):
        """With `wait`, the status is in pause_on. Returns the queue's pause."""
        head = ResponseHead(response_bytes(b"", f"{status} X", {"Retry-After": wait or 0}))
        backend, pauses = self.pool.backends[server], wait is not None
        return [self.pool.on_response(backend, head, pauses, subject) for _ in range(times)][-1]

    def healthy_after(self, seconds=0):
        self.now += seconds
        for backend in self.pool.backends:
            backend.return_if_due(self.now)
        return [backend.healthy for backend in self.pool.backends]

    def chosen(self, subject=""):
        return self.pool.backends.index(self.pool._choose([], subject))


@pytest.mark.parametrize(
    ("status", "stays"),
    [(502, False), (503, False), (504, False), (529, False), (500, True), (429, True)],
)
def test_five_in_a_row_take_a_server_out(status, stays):
    servers = Servers(2)
    servers.answer(0, status, 4)
    servers.answer(0, 200)
    servers.answer(0, status, 4)
    assert servers.healthy_after() == [True, True]
    servers.answer(0, status)
    assert servers.healthy_after() == [stays, True]
    assert servers.chosen() == (0 if stays else 1)


@pytest.mark.parametrize("status", [401, 404, 429, 500])
@pytest.mark.parametrize("count", [2, 5])
def test_quick_errors_draw_no_more_than_an_even_share(status, count):
    servers = Servers(count)
    for busy in servers.pool.backends[1:]:
        busy.open = 3

    def share():
        return [servers.chosen() for servers.pool._turn in range(100)].count(0)

    servers.answer(0, status, 5)
    assert share() == 100 // count
    servers.answer(0, 200)
    assert share() == 100


def test_the_time_out_grows_to_a_bound_and_is_forgotten():
    servers = Servers(2)
    for quiet, seconds in [(0, 10), *((1, s) for s in (20, 40, 80, 160, 300, 300)), (300, 10)]:
        servers.healthy_after(quiet)
        servers.answer(0, 503, 50)  # most were already on their way
        servers.pool.backends[0].mark(True)  # as a passed check does
        assert servers.healthy_after(seconds - 1) == [False, True]
        assert servers.healthy_after(1) == [True, True]


@pytest.mark.parametrize(("count", "left"), [(1, 1), (2, 1), (3, 2), (4, 2), (5, 3)])
def test_half_of_a_pool_stays(count, left):
    servers = Servers(count)
    for server in range(count):
        servers.answer(server, 503, 10)
    assert sum(servers.healthy_after()) == left


def test_a_failing_server_is_better_than_one_that_is_down():
    servers = Servers(2)
    servers.answer(1, 503, 5)
    servers.pool.backends[0].mark(False)
    assert servers.chosen() == 1
    servers.healthy_after(10)
    servers.answer(1, 503, 5)
    assert servers.healthy_after() == [False, True]


def test_one_subject_cannot_take_out_a_server_that_serves_others():
    servers = Servers(2)
    servers.answer(0, 200, subject="@b")
    servers.answer(0, 200)
    servers.answer(0, 503, 100)
    assert servers.healthy_after() == [True, True]
    servers.answer(0, 503, subject="@b")
    servers.answer(0, 200, subject="@c")
    assert servers.healthy_after() == [False, True]


def test_a_slow_answer_to_another_subject_brings_the_server_back():
    servers = Servers(2)
    servers.answer(0, 503, 5)
    servers.answer(0, 200)
    assert servers.healthy_after(1) == [False, True]
    servers.answer(0, 200, subject="@b")
    assert servers.healthy_after() == [True, True]


def test_the_queue_pauses_only_when_no_server_can_be_used():
    servers = Servers(3)
    assert servers.answer(0, 429, wait=30) == 0
    assert servers.answer(1, 429, wait=5) == 0
    assert servers.chosen() == 2
    assert servers.answer(2, 429, wait=20) == 5
    servers.now += 5
    assert servers.chosen() == 1
    servers.pool.backends[1].mark(False)
    assert servers.answer(2, 429, wait=1) == 15
    assert Servers(1).answer(0, 429, wait=7) == 7


@pytest.mark.parametrize(("wait", "pause", "next_server"), [(2, 2, 1), (30, 10, 0)])
def test_the_queue_waits_for_a_paused_server_while_the_other_is_taken_out(wait, pause, next_server):
    servers = Servers(2)
    servers.answer(0, 503, 5)
    assert servers.answer(1, 429, wait=wait) == pause
    servers.healthy_after(pause)
    assert servers.chosen() == next_server


def test_only_its_own_sticky_subjects_leave_a_server_and_they_return():
    servers = Servers(3)

    def places():
        return [servers.chosen(f"@{number}") for number in range(60)]

    before = places()
    for status, wait in (503, None), (429, 10):
        servers.answer(0, status, 5, wait=wait)
        moved = [old for old, new in zip(before, places(), strict=True) if old != new]
        assert moved == [0] * before.count(0) != []
        servers.healthy_after(10)
        assert places() == before

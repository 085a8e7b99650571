"""Which thresholds are reported, with the memory store on a clock that the test moves."""

import asyncio

import pytest

from gateway.config.loading import load
from gateway.events.thresholds import Thresholds
from gateway.rules.metered import companion_rule
from policies import receipts
from policies.model import SECOND, StoreUnavailable
from policies.stores.memory import MemoryStore
from tests.support.jumping import JumpingLoop
from tests.support.stores import Clock, admit

METERED = 'cost_from = "header:X-Cost"'


class Quota:
    """A quota of 100 a month, the thresholds that watch it, and the events that they stored."""

    def __init__(self, folder, runner, more):
        (folder / "gateway.toml").write_text(f"""
            upstreams.api.url = "http://127.0.0.1:9000"
            [limits.monthly]
            per = "ip"
            quota = "100/month"
            notify_at = ["80%", "100%"]
            {more}
        """)
        self.limit = load(folder / "gateway.toml").settings.limits["monthly"]
        self.rule = self.limit.rule("monthly", self.limit)
        self.run, self.clock = runner.run, Clock()
        self.store = MemoryStore(self.clock, on_added=lambda *use: self.thresholds.on_added(*use))
        self.events, self.seen, self.outbox_is_down = [], 0, False
        self.restart()

    def restart(self):
        self.thresholds = Thresholds(self.store, self._send, self.clock)
        self.thresholds.configure({"monthly": self.limit})

    async def _send(self, events):
        if self.outbox_is_down:
            raise StoreUnavailable("it is down")
        self.events += events

    def begin(self, cost):
        reserved = [(companion_rule(self.rule), cost)] if self.limit.cost_from else []
        return self.run(admit(self.store, (self.rule, cost), *reserved))

    def end(self, verdict, true_cost=None, status=200):
        async def finish():
            if true_cost is not None:
                costs = [true_cost, 0][: len(verdict.subjects)]
                receipts.settle(self.store, verdict, dict(enumerate(costs)))
            self.thresholds.on_finished(verdict, status)

        self.run(finish())

    def spend(self, cost, **ending):
        self.end(self.begin(cost), **ending)

    def news(self):
        """The percent and use of each event since the last call."""
        self.run(asyncio.sleep(3))
        new, self.seen = self.events[self.seen :], len(self.events)
        return [(event["percent"], event["used"]) for event in new]


@pytest.fixture
def quota_with(tmp_path):
    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        yield lambda more="": Quota(tmp_path, runner, more)


def test_each_threshold_is_reported_once_in_a_period(quota_with):
    quota = quota_with()
    for cost, news in (79, []), (1, [(80, 80)]), (19, []), (1, [(100, 100)]), (1, []):
        quota.spend(cost)
        assert quota.news() == news
        quota.restart()
    quota.clock.now += 31 * 86_400 * SECOND
    quota.spend(100)
    assert quota.news() == [(80, 100), (100, 100)]
    assert [event["period_end"][:10] for event in quota.events[::2]] == ["2100-02-01", "2100-03-01"]
    assert len({event["id"] for event in quota.events}) == 4


def test_an_event_that_could_not_be_stored_is_not_marked_as_sent(quota_with):
    quota = quota_with()
    quota.outbox_is_down = True
    quota.spend(80)
    assert quota.news() == []
    quota.outbox_is_down = False
    assert quota.news() == [(80, 80)]


def test_a_refund_reaches_no_threshold_and_repeats_none(quota_with):
    quota = quota_with("refund_status = 500")
    quota.spend(80, true_cost=0, status=500)
    assert quota.news() == []
    refunded = quota.begin(40)
    quota.spend(40)
    assert quota.news() == [(80, 80)]
    quota.end(refunded, 0, status=500)
    quota.spend(45)
    assert quota.news() == []


@pytest.mark.parametrize("reserved", [1, 20])
def test_parallel_settlements_reach_a_threshold_together(quota_with, reserved):
    quota = quota_with(METERED)
    for verdict in [quota.begin(reserved) for _ in range(4)]:
        quota.end(verdict, 20)
    assert quota.news() == [(80, 80)]


def test_a_reservation_that_comes_back_reaches_none(quota_with):
    quota = quota_with(METERED)
    for _ in range(3):
        quota.spend(85, true_cost=5)
        assert quota.news() == []


@pytest.mark.parametrize(("spent", "news"), [(40, [(80, 80)]), (45, [(80, 85)]), (5, [])])
def test_an_open_reservation_counts_only_once_it_is_settled(quota_with, spent, news):
    quota = quota_with(METERED)
    slow = quota.begin(45)
    quota.spend(45, true_cost=40)
    assert quota.news() == []
    quota.end(slow, spent)
    assert quota.news() == news

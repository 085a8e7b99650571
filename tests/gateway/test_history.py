"""Summaries, their stores, and the timeline that is made of them."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from gateway.addresses import parse_address
from gateway.admin import history, timeline
from gateway.admin.history import Span
from gateway.admin.own_history import OwnHistory, steps
from gateway.admin.sampling import Sampler
from gateway.admin.summary import Event, Run, Summary, hashed_name
from gateway.http.request import NO_HEADERS, describe_request
from gateway.identity.caller import Caller
from gateway.limiter.decision import UNCHECKED, Decision
from gateway.rules.limit_set import NO_LIMITS
from gateway.rules.routes import NO_MATCH
from gateway.runtime.worker import Report
from gateway.telemetry.stats import Stats
from gateway.telemetry.top import Top, masked_path
from policies.history.file import FileHistory
from policies.history.model import Record, Slot
from policies.history.redis import RedisHistory
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location

DAY = 86_400
RUN = Run("a:1", "here", 0)


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/", "/"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("/.well-known/openid-configuration", "/.well-known/openid-configuration"),
        ("/wp-login.php", "/wp-login.php"),
        ("/oauth2/getUserInfo/", "/oauth2/getUserInfo/"),
        ("/users/1042/orders", "/users/*/orders"),
        ("/reset/9f86d081-884c-7d65-9a2f-eaa0c55ad015", "/reset/*"),
        ("/s/aZ3kQ9", "/s/*"),
        ("/s/dQwXgWcQ", "/s/*"),
        ("/s/xkqjzvwb", "/s/*"),
        ("/bot123456:ABC-DEF1234ghIkl/getChat", "/*/getChat"),
        ("/invite/ann@example.com", "/invite/*"),
        ("/invite/correct-horse-battery-staple", "/invite/*"),
        ("/cart;jsessionid=abc", "/*"),
        ("/a" * 4000, "/a" * 6 + "/**"),
    ],
)
def test_a_path_keeps_its_words_and_hides_what_may_be_a_secret(path, shown):
    assert masked_path(path) == shown


def test_a_sample_of_a_flood_has_the_true_total_and_finds_the_leader():
    random.seed(1)
    stats = Stats()
    stats.top = Top()

    def decision(address, path):
        peer = parse_address(address)
        caller = Caller(describe_request("GET", path, "h", NO_HEADERS, peer), peer)
        return Decision(caller, NO_MATCH, NO_LIMITS, UNCHECKED, None, None, "")

    flood, other = decision("2001:db8:1:2::7", "/login?user=x"), decision("192.0.2.7", "/")
    for _ in range(100):
        for number in range(1000):
            stats.record_decision(flood if number % 4 else other)
        stats.flush()
    paths, networks = (stats.top.tables["", measure] for measure in ("paths", "networks"))
    assert paths.total() == 100_000
    assert 70_000 < paths["/login"] < 80_000
    assert networks == {"2001:db8:1::/48": paths["/login"], "192.0.2.0/24": paths["/"]}


def test_older_history_is_coarser_and_no_count_is_lost():
    own, kept = OwnHistory(RUN, "id"), steps(7 * DAY)
    for time in range(0, 8 * DAY, 1200):
        sample = Summary()
        sample.counts["limits", "plan", "refused"] = 1
        own.add(sample, time, kept)
    hours = [summary for slot, summary in own.summaries.items() if slot.step == 3600]
    assert [summary.counts.total() for summary in hours] == [3] * (7 * 24 + 1)
    assert min(slot.start for slot in own.summaries if slot.step == 60) > 8 * DAY - 3 * 3600
    assert list(steps(3600)) == [5, 60] and steps(30 * DAY)[DAY] == 30 * DAY


def test_a_stored_summary_is_small_keeps_the_leaders_and_says_that_it_is_partial():
    summary, rng = Summary(), random.Random(1)
    for table in range(10):
        summary.top.count(f"l{table}", "refused", [rng.randbytes(8).hex() for _ in range(500)])
        summary.top.count(f"l{table}", "refused", ["heavy"] * 9)
    summary.top.count("few", "refused", ["one"])
    stored = Summary.decode(data := summary.encode())
    assert len(data) < 2000
    assert stored.top.tables["l9", "refused"]["heavy"] == 9
    assert stored.top.partial == {(f"l{table}", "refused") for table in range(10)}


def test_a_name_is_forgotten_in_every_form_and_no_other_name_is():
    summary = Summary()
    gone = ["@acme", "@acme/0123", "@acme|192.0.2.7", "192.0.2.7 @acme", "=acme", "/orgs/acme"]
    stay = ["@acme2", "@acme%20labs", "192.0.2.7", "/"]
    summary.top.count("plan", "refused", gone + stay)
    assert summary.forget({hashed_name("acme")})
    assert list(summary.top.tables["plan", "refused"]) == stay


def test_restarts_are_told_from_the_runs_with_their_length():
    total = Summary()
    total.runs = {
        Run("a:1", "a", 0): (200, True),
        Run("a:2", "a", 207): (500, False),
        Run("a:3", "a", 530): (1000, False),
        Run("b:1", "b", 300): (700, False),
        Run("c:1", "c", 0): (995, False),
    }
    total.events = {
        Event("a:3", "redis_down", "", 600): 640,
        Event("c:1", "redis_down", "", 601): 641,
    }
    events = timeline.events(total, Span(5, 100, 1000, {}, None))
    assert [(e["kind"], e["start"], e["end"], e["gateways"]) for e in events] == [
        ("restarted", 200, 207, ["a:2"]),
        ("started", 300, 300, ["b:1"]),
        ("restarted_after_crash", 500, 530, ["a:3"]),
        ("redis_down", 600, 641, ["a:3", "c:1"]),
        ("fell_silent", 700, 700, ["b:1"]),
    ]


async def test_a_gateway_is_not_called_silent_until_it_could_report_after_an_outage(monkeypatch):
    clock, gauges = SimpleNamespace(now=1000), Counter({("workers",): 1})
    monkeypatch.setattr(history, "time", SimpleNamespace(time=lambda: clock.now))
    other = Summary()
    other.runs = {Run("died:1", "d", 0): (950, False), Run("alive:1", "a", 0): (998, False)}

    async def report():
        return Report(Counter(), gauges)

    async def ask_one(_, __, method, *arguments):
        return {Slot(5, 995): "1"} if method == "versions" else [{"other": other.encode()}]

    settings = SimpleNamespace(
        upstreams={},
        server=SimpleNamespace(workers=1),
        store=SimpleNamespace(url="redis://127.0.0.1"),
        admin=SimpleNamespace(history=DAY),
    )
    past = history.History(
        SimpleNamespace(
            place="here",
            report=report,
            workers=SimpleNamespace(ask_one=ask_one),
            config=SimpleNamespace(settings=settings),
            stopping=SimpleNamespace(is_set=lambda: False),
        )
    )

    async def silent_after(seconds, store_up):
        gauges["store_up",] = store_up
        for _ in range(seconds):
            clock.now += 1
            span = await past.read(900, clock.now, "", with_subjects=False)
        events = timeline.events(await span.total(), span)
        return [name for e in events if e["kind"] == "fell_silent" for name in e["gateways"]]

    await silent_after(40, store_up=0)
    assert await silent_after(2, store_up=1) == ["died:1"]
    assert await silent_after(15, store_up=1) == ["died:1", "alive:1"]


@pytest.mark.parametrize(("answered", "events"), [(50, {}), (0, {"upstream_failing": (5, 20)})])
def test_an_upstream_is_failing_only_when_most_of_its_answers_are_errors(answered, events):
    settings = SimpleNamespace(upstreams={}, server=SimpleNamespace(workers=1))
    sampler, total = Sampler(RUN), Summary()
    for now in range(1, 21):
        counters = {"503": now, "200": now * answered}
        counters = Counter({("upstream_responses", "api", k): n for k, n in counters.items()})
        report = Report(counters, Counter({("workers",): 1, ("store_up",): 1}))
        total.add(sampler.sample(report, settings, now - 1, now))
    assert {event.kind: (event.start, end) for event, end in total.events.items()} == events


@pytest.mark.parametrize("kind", ["file", "redis"])
async def test_a_store_keeps_each_run_s_record_and_tells_when_a_slot_changes(
    kind, request, tmp_path
):
    store, client = FileHistory(tmp_path / "gateway.db"), None
    if kind == "redis":
        client = RedisClient(parse_location(request.getfixturevalue("redis").url), "gateway", 5)
        store = RedisHistory(client)
    first, second = Slot(60, 600), Slot(60, 660)
    assert await store.versions(60, 0, 999) == {}
    await store.write([Record(first, "a", b"\xff1", 99), Record(second, "a", b"2", 99)])
    before = await store.versions(60, 0, 999)
    await store.write([Record(second, "a", b"3", 99), Record(second, "b", b"4", 99)])
    after = await store.versions(60, 0, 999)
    assert before[first] == after[first] and before[second] != after[second]
    assert list(await store.versions(60, 601, 999)) == [second]
    assert await store.read([first, second]) == [{"a": b"\xff1"}, {"a": b"3", "b": b"4"}]
    if client:
        await store.write([Record(Slot(60, 6000), "a", b"5", 99)])
        assert list(await store.versions(60, 0, 9999)) == [Slot(60, 6000)]
        await client.close()


async def test_a_gateway_whose_clock_is_ahead_erases_nobody_s_history(redis):
    client = RedisClient(parse_location(redis.url), "gateway", 5)
    store, start = RedisHistory(client), redis.call("TIME")[0] // 3600 * 3600
    await store.write([Record(Slot(3600, start), "right", b"1", 7 * 86_400)])
    await store.write([Record(Slot(3600, start + 30 * 86_400), "ahead", b"2", 7 * 86_400)])
    assert list(await store.versions(3600, 0, start)) == [Slot(3600, start)]
    await client.close()

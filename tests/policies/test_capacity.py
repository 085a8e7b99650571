"""The controller behind `in_flight = "auto"`, against simulated upstreams."""

import math
from statistics import median

import pytest

from tests.support.capacity import (
    Cores,
    FailsFast,
    Pool,
    RateLimited,
    Thrashing,
    World,
    about,
    exponential,
    mixed,
    streams,
)

SETTLING = 15


def overloaded(upstream, seconds_each=0.1, **options):
    return World(upstream, 2.75 * upstream.workers / seconds_each, **options)


def assert_useful(world, share):
    assert world.share >= share
    assert world.slowdown < 2


@pytest.mark.parametrize(
    ("upstream", "workers", "share"),
    [
        *((kind, workers, 0.97) for kind in (Pool, Cores, FailsFast) for workers in (2, 8, 50)),
        *((RateLimited, workers, 0.93) for workers in (2, 8, 50)),
        *((Thrashing, workers, 0.9) for workers in (8, 50)),
    ],
)
def test_it_settles_in_fifteen_seconds(upstream, workers, share):
    assert_useful(overloaded(upstream(workers)).run(SETTLING).run(15), share)


@pytest.mark.parametrize("seed", range(5))
def test_a_slight_overload(seed):
    world = World(Pool(16), 192, processes=2, seed=seed)
    assert_useful(world.run(SETTLING).run(15), 0.95)


def test_an_overloaded_upstream_that_slows_down_is_not_starved():
    world = overloaded(Pool(16)).run(SETTLING)
    world.work = about(0.5)
    assert_useful(world.run(20).run(30), 0.95)


@pytest.mark.parametrize(
    ("upstream", "workers", "rate"),
    [(Pool, 4, 200), (Pool, 16, 800), (Cores, 8, 400), (Thrashing, 2, 55), (Thrashing, 8, 400)],
)
def test_a_cold_start_into_a_flood_seldom_leaves_a_backlog(upstream, workers, rate):
    worlds = [World(upstream(workers), rate, seed=seed).run(5) for seed in range(10)]
    spared = [w for w in worlds if w.slowest_answer < 1.2 and w.open <= 2.5 * workers]
    assert len(spared) >= 7


def test_five_hundred_workers():
    assert_useful(World(Pool(500), 6_500).run(6).run(4), 0.97)


def test_an_upstream_that_fails_when_full_is_spared_most_of_the_excess():
    world = overloaded(FailsFast(8)).run(SETTLING).run(15)
    assert world.errors < 0.7 * (world.rate * world.seconds - world.served)


@pytest.mark.parametrize("upstream", [Pool, Cores])
def test_callers_that_wait_for_each_answer(upstream):
    world = World(upstream(8), 0, max_wait=10)
    world.callers_in_a_loop(100)
    assert_useful(world.run(2 * SETTLING).run(15), 0.97)


@pytest.mark.parametrize(("before", "after"), [(16, 4), (4, 16)])
@pytest.mark.parametrize(
    ("processes", "redis_up"), [(1, True), (2, True), (4, True), (2, False), (4, False)]
)
def test_a_fleet_follows_a_change_as_one(before, after, processes, redis_up):
    world = World(Pool(before), 220, processes=processes).run(SETTLING)
    world.upstream.workers, world.redis_up = after, redis_up
    assert_useful(world.run(SETTLING).run(15), 0.97)
    world.redis_up = True
    assert_useful(world.run(10), 0.9)


@pytest.mark.parametrize("seed", range(8))
def test_processes_cut_off_from_each_other_do_not_take_a_backlog_for_the_usual_latency(seed):
    world = World(Pool(16), 220, processes=4, seed=seed).run(7)
    world.redis_up = False
    world.run(1).upstream.workers = 4
    assert_useful(world.run(SETTLING).run(10), 0.97)


@pytest.mark.parametrize("seed", range(3))
def test_processes_that_disagree_on_the_unloaded_latency_do_not_outbid_each_other(seed):
    world = World(Pool(16), 300, processes=2, seed=seed).run(10)
    world.redis_up = False
    sampler = world.processes[1].sampler
    sampler.follow(sampler.trial._replace(unloaded=1.5 * sampler.trial.unloaded))
    assert world.run(60).run(10).slowdown < 2.2


@pytest.mark.parametrize("processes", [2, 4])
def test_an_upstream_that_slows_down_while_redis_is_down_is_not_starved(processes):
    world = overloaded(Pool(16), processes=processes).run(SETTLING)
    world.work, world.redis_up = about(0.5), False
    assert_useful(world.run(30).run(30), 0.9)


def test_very_variable_latencies():
    for seed in range(10):
        world = World(Pool(8), 180, exponential(0.1), seed=seed)
        assert_useful(world.run(SETTLING).run(40), 0.95)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("by_path", "share"), [(True, 0.95), (False, 0.85)])
def test_mixed_requests(by_path, share, seed):
    world = World(Pool(4), 170, mixed(by_path), seed=seed)
    assert_useful(world.run(SETTLING).run(45), share)


@pytest.mark.parametrize("upstream", [Pool, Cores])
def test_streams(upstream):
    world = World(upstream(30), 4, streams, max_wait=10)
    world.tick = 1
    assert_useful(world.run(1_500).run(3_000), 0.95)


def test_no_drift_in_a_day():
    """Requests take ten seconds, so that a day is quick to simulate. Load rises and falls."""
    world = World(Pool(8), 0.4, about(10), max_wait=60)
    world.tick = 2.5
    for load in (0.5, 0.8, 1.1, 1.5, 2, 3, 3, 2, 1.5, 1.1, 0.5, 2):
        world.rate = load * 0.8
        assert_useful(world.run(1_200).run(6_000), 0.9 * min(load, 1))


def test_no_drift_in_a_thousand_trials():
    world = World(Pool(2), 30).run(SETTLING)
    while world.processes[0].sampler.trial.number < 1_000:
        assert_useful(world.run(100), 0.97)


@pytest.mark.parametrize(
    ("workers", "rate", "work", "burst", "seconds"),
    [
        (8, 40, about(0.1), 40, 60),
        (8, 40, exponential(0.1), 1, 120),
        (8, 60, mixed(False), 1, 120),
        (500, 400, exponential(0.3), 400, 10),
        (500, 4_000, about(0.1), 1, 3),
        (500, 200, about(2), 1, 20),
        (500, 20, streams, 1, 200),
    ],
)
def test_nothing_is_refused_while_there_is_room(workers, rate, work, burst, seconds):
    world = World(Pool(workers), rate, work)
    world.burst = burst
    assert world.run(seconds).refused == 0


@pytest.mark.parametrize(
    "work",
    [
        exponential(0.1),
        lambda rng: ("/", rng.lognormvariate(math.log(0.1), 0.5)),
        lambda rng: ("/", rng.choice([0.05, 0.25])),
        lambda rng: ("/", rng.choice([0.03, 0.03, 0.03, 2])),
    ],
)
def test_a_surge_of_uneven_requests_is_not_taken_for_overload(work):
    for seed in range(30):
        world = World(Pool(5_000), 300, work, seed=seed).run(1.2)
        assert not world.processes[0].sampler.trial.resting


@pytest.mark.parametrize(("seconds_each", "wait"), [(0.01, 0.15), (0.1, 0.4), (1, 0.1)])
def test_a_surge_waits_little_where_there_is_room(seconds_each, wait):
    worlds = [World(Pool(5_000), 10, about(seconds_each), seed=seed).run(10) for seed in range(5)]
    for world in worlds:
        world.rate = 800
    assert median(world.run(2).longest_wait for world in worlds) < wait


@pytest.mark.parametrize("processes", [1, 4])
@pytest.mark.parametrize(("work", "factor"), [(about, 5), (about, 30), (exponential, 5)])
def test_nothing_is_refused_when_it_is_slower_for_its_own_reasons(work, factor, processes):
    world = World(Pool(500), 100, work(0.1), processes).run(10)
    world.work = work(0.1 * factor)
    assert world.run(30).refused == 0


def test_the_limit_is_lifted_when_the_overload_ends():
    world = overloaded(Pool(8)).run(SETTLING)
    world.rate = 20
    world.run(10)
    world.upstream.workers, world.rate = 500, 2_000
    assert world.run(3).refused == 0


def test_one_subjects_errors_do_not_lower_the_limit():
    """The worst that it can do is to fail just while the higher limit is being tried."""
    world = overloaded(Pool(16))
    world.subjects = ["spoiler"] * 20 + world.subjects
    sampler = world.processes[0].sampler

    def status_for(request):
        return 503 * (request.subject == "spoiler" and sampler.trial.measures_high(world.now))

    world.status_for = status_for
    for _ in range(10):
        assert world.run(5).processes[0].sampler.trial.resting >= 18

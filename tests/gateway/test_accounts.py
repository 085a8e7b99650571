"""A customer's periods and their terms, through its whole life. On both stores."""

import random
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from gateway.control import client_actions, override_actions
from gateway.control.terms import are_current
from policies import receipts
from policies.model import SECOND, Lease, StoreUnavailable
from policies.outbox.model import Full
from policies.stores import admit
from policies.stores.ledger import PAGE_SIZE
from tests.support.accounts import DAY, FILE, HOUR, PLANS, Fleet, instant
from tests.support.redis import RedisServer
from tests.support.stores import plan


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis")).start()
    yield server
    server.stop()


@pytest.fixture(params=["file", "redis"])
async def fleet(request, tmp_path, shared_redis):
    shared_redis.call("FLUSHALL")
    fleet = await Fleet().start(tmp_path, shared_redis if request.param == "redis" else None)
    yield fleet
    await fleet.stop()


async def finish(fleet, date):
    for seconds in 0, HOUR:
        await fleet.go_to(date, seconds)
        await fleet.close_periods()


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
async def test_a_new_billing_day_waits_for_the_open_period(fleet, zone):
    fleet.configure(f'{FILE}timezone = "{zone}"')
    await fleet.go_to("03-16")
    await fleet.first.request("acme", day=15, cost=55)
    await fleet.first.request("acme", day=25)
    await fleet.go_to("04-16")
    await fleet.last.grant("acme", 7)
    # 10 days of 31, the grant, and half as much again
    verdicts = [await fleet.last.request("acme", cost=cost) for cost in (61, 60, 1)]
    assert [verdict.allowed for verdict in verdicts] == [False, True, False]
    await fleet.go_to("04-26")
    await fleet.first.request("acme")
    assert await fleet.table("used", "allowance", "overage") == [
        ("03-15", "04-15", 56, 100, 0),
        ("04-15", "04-25", 60, 40, 20),
        ("04-25", "05-25", 1, 100, 0),
    ]


async def test_keys_and_tokens_share_one_period(fleet):
    await fleet.go_to("03-16")
    await fleet.first.request("acme", day=15)
    await fleet.go_to("04-16")
    assert (await fleet.last.request("acme", cost=150)).allowed
    assert not (await fleet.first.request("acme", day=15)).allowed
    assert await fleet.table("used") == [("03-15", "04-15", 1), ("04-15", "05-15", 150)]


async def test_a_closed_row_has_the_terms_at_its_end(fleet):
    gateway = fleet.first
    for name in "expired", "trial":
        await gateway.request(name)
    await gateway.override("expired", 500, DAY)
    await gateway.set_plan("trial", "pro", seconds=DAY)
    for name in "cleared", "expired", "granted", "trial", "upgraded":
        await gateway.request(name)
    await gateway.request("unnamed", "gold")
    await gateway.grant("granted", 20)
    await gateway.override("cleared", 700, 0)
    await fleet.go_to("02-01", 1)
    await gateway.grant("granted", 5)
    await gateway.request("upgraded", "pro", cost=0)
    await gateway.act(override_actions.clear, "cleared", "monthly", "override")
    await fleet.close_periods()
    fleet.configure(FILE.replace('"100/', '"9/'))
    await finish(fleet, "02-02")
    assert {e["subject"]: (e["tier"], e["allowance"]) for e in fleet.events} == {
        "cleared": ("free", 700),
        "expired": ("free", 100),
        "granted": ("free", 120),
        "trial": ("free", 100),
        "unnamed": ("gold", 100),
        "upgraded": ("free", 100),
    }


async def test_a_file_that_is_newer_than_the_end_does_not_change_the_terms(fleet):
    await fleet.first.request("acme")
    await fleet.go_to("02-01", 5)
    fleet.configure(FILE.replace('"100/', '"9/') + "shadow = true")
    await finish(fleet, "02-02")
    assert await fleet.table("allowance", "final") == [("01-01", "02-01", 100, True)]


async def test_an_older_token_changes_neither_the_tier_nor_the_thresholds(fleet):
    new, old = [await fleet.first.request("acme", *token) for token in (("pro", 20), ("free", 10))]
    assert await fleet.table("tier", "allowance") == [("01-01", "02-01", "pro", 1000)]
    uses = [(verdict.plan.charges[0].rule, "@acme") for verdict in (new, old)]
    assert await are_current(fleet.last.limiter, uses) == [True, False]


async def test_a_refund_is_late_only_once_its_period_is_final(fleet):
    store = fleet.first.store
    first, second = [await fleet.first.request("acme", cost=60) for _ in range(2)]
    await fleet.go_to("02-01", HOUR - 1)
    await fleet.close_periods()
    receipts.settle(store, first, {0: 50})
    assert await fleet.table("used", "overage", "final") == [("01-01", "02-01", 110, 10, False)]
    await fleet.wait(1)
    await fleet.close_periods()
    receipts.settle(store, second, {0: 53})
    assert await fleet.table("used", "late", "final") == [
        ("01-01", "02-01", 110, 0, True),
        ("02-01", "03-01", 0, -7, False),
    ]
    assert (await fleet.last.request("acme")).used(0) == 1


async def test_nothing_closes_for_an_hour_after_a_jump(fleet):
    await fleet.first.request("acme")
    await fleet.go_to("02-05", jump=True)
    for seconds, final in (0, False), (HOUR - 1, False), (1, True):
        await fleet.wait(seconds)
        await fleet.close_periods()
        assert await fleet.table("final") == [("01-01", "02-01", final)]


async def test_a_clock_that_falls_back_into_a_final_period_leaves_it_alone(fleet):
    await fleet.first.request("acme", cost=5)
    await finish(fleet, "02-01")
    await fleet.go_to("01-20", jump=True)
    for _ in range(2):
        await fleet.first.request("acme")
    await fleet.go_to("02-02", jump=True)
    assert await fleet.table("used", "late") == [("01-01", "02-01", 5, 0), ("02-01", "03-01", 0, 2)]


async def test_closing_survives_a_kill_and_a_full_backlog(fleet, monkeypatch):
    monkeypatch.setattr("gateway.control.closing.STEP_EVERY", 0.01)
    names = [f"client-{number}" for number in range(2 * PAGE_SIZE + 9)]
    for name in names:
        await fleet.first.request(name)
    failures = iter([None, Full("period_closed", 1), StoreUnavailable("killed")])

    def fail(events):
        if failure := next(failures, None):
            raise failure

    fleet.failure = fail
    await finish(fleet, "02-01")
    assert 0 < len(fleet.events) < len(names)
    await fleet.restart(fleet.first)
    for _ in range(2):
        await fleet.close_periods()
    assert sorted(event["subject"] for event in fleet.events) == sorted(names)
    assert len({event["id"] for event in fleet.events}) == len(names)


async def test_a_client_is_erased_with_its_keys(fleet):
    verdict = await fleet.first.request("acme", "pro", day=15)
    await fleet.first.request("acme2")
    store = fleet.first.store
    for subject in "@acme/key", "=gpt|@acme", "@acme2/key":
        store.check(verdict.plan, (subject,), lambda _: None)
    assert [row["subject"] for row in await fleet.rows("acme")] == ["gpt|acme", "acme", "acme/key"]
    await store.ledger.erase("@acme")
    await fleet.restart(fleet.first)
    assert [row["subject"] for row in await fleet.rows()] == ["acme2", "acme2/key"]
    assert [list(page) for page in (await fleet.backup())[0] if page] == [["@acme2"]]
    assert (await fleet.first.request("acme", day=15)).used(0) == 1


class Life:
    """What a customer has been told and served."""

    def __init__(self, name, rng):
        self.name, self.day = name, rng.choice([1, 15, 28, 31])
        self.uses_keys = rng.random() < 0.6  # and otherwise tokens
        self.tokens = [("free", 1)]
        self.tiers, self.overrides, self.grants = [], [], []  # each with its time
        self.served = Counter()  # by time

    def terms_at(self, start, end):
        tier = [tier for at, tier in self.tiers if at < end][-1]
        override = [each for each in self.overrides if each[0] < end][-1:]
        units = override[0][2] if override and override[0][1] >= end else PLANS[tier]
        return tier, units, sum(units for at, units in self.grants if start <= at < end)


@pytest.mark.parametrize("seed", range(2))
async def test_random_lives(fleet, seed):
    rng, lives, receipts_held, final, seen = random.Random(seed), [], [], {}, Counter()
    unannounced = set()  # as they had ended before a restore

    async def request(gateway, life, token=None):
        tier, issued = token or life.tokens[-1]
        if not token:
            life.tiers.append((fleet.clock.now, tier))
        how = {"day": life.day} if life.uses_keys else {"issued": issued}
        verdict = await gateway.request(life.name, tier, cost=(cost := rng.randint(1, 9)), **how)
        if verdict.allowed:
            life.served[verdict.at] += cost
            receipts_held.append((gateway.store, life, verdict, cost))

    async def wait(seconds, gateway_is_away=False):
        await fleet.wait(seconds)
        if gateway_is_away or rng.random() < 0.7:  # or else changes come before the closing
            await fleet.close_periods()

    async def check():
        by_client = defaultdict(list)
        for row in await fleet.rows():
            by_client[row["subject"]].append(row)
            key = row["subject"], row["period_start"]
            assert final.get(key, row) == row
            if row["final"]:
                final[key] = row
        for life in lives:
            rows = by_client[life.name]
            assert all(one["period_end"] <= next["period_start"] for one, next in pairwise(rows))
            assert sum(row["used"] + row["late"] for row in rows) == life.served.total()
            for row in rows:
                start, end = instant(row["period_start"]), instant(row["period_end"])
                if not any(each["late"] for each in rows):
                    assert row["used"] == sum(n for t, n in life.served.items() if start <= t < end)
                tier, units, granted = life.terms_at(start, min(end, fleet.clock.now + 1))
                days = (end - start) // (DAY * SECOND)
                shares = {units - int(units * (1 - days / whole)) for whole in range(days, 32)}
                assert row["tier"] == tier and row["allowance"] - granted in shares
                assert days > 27 or row["allowance"] - granted < units
                seen.update(short=days < 28, late=row["late"] != 0, granted=granted > 0)
        assert sum(row["final"] for rows in by_client.values() for row in rows) == len(final)

    for step in range(260):
        gateway, action = rng.choice(fleet.gateways), rng.random()
        await fleet.wait(1)
        if not lives or (action < 0.03 and len(lives) < 6):
            lives.append(Life(f"client-{len(lives)}", rng))
            await request(gateway, lives[-1])
            continue
        life, now = rng.choice(lives), fleet.clock.now
        if action < 0.35:
            await request(gateway, life)
        elif action < 0.40 and not life.uses_keys:
            await request(gateway, life, rng.choice(life.tokens))
        elif action < 0.46:
            life.tokens.append((rng.choice([*PLANS]), len(life.tokens) + 1))
            await request(gateway, life)
        elif action < 0.54:
            life.day = rng.randint(1, 31)
            await (
                request(gateway, life)
                if life.uses_keys
                else gateway.set_plan(life.name, day=life.day)
            )
        elif action < 0.58:
            life.grants.append((now, rng.randint(1, 50)))
            await gateway.grant(life.name, life.grants[-1][1])
        elif action < 0.62:
            seconds, units = rng.randint(1, 40) * DAY, rng.randint(200, 300)
            life.overrides.append((now, now + seconds * SECOND, units))
            await gateway.override(life.name, units, seconds)
        elif action < 0.70 and receipts_held:
            store, life, verdict, cost = receipts_held.pop(rng.randrange(len(receipts_held)))
            receipts.settle(store, verdict, {0: 0})
            life.served[verdict.at] -= cost
        elif action < 0.72:
            await gateway.act(client_actions.adjust, life.name, "monthly", "3", "a correction")
            life.served[now] += 3
        elif action < 0.77 and fleet.redis:
            fleet.last.store.available = False
            for seconds in rng.choice([60, 9 * DAY]), rng.choice([60, 2 * HOUR]):
                await request(fleet.last, life)
                await wait(seconds, gateway_is_away=True)
            await fleet.last.store.heartbeat()
            await fleet.last.store.catch_up()
        elif action < 0.80:
            await fleet.settle()
            receipts_held = [each for each in receipts_held if each[0] is not gateway.store]
            await fleet.restart(gateway)
        elif action < 0.83:
            await fleet.close_periods()
            backup = await fleet.backup()
            if is_lost := rng.random() < 0.5:
                ended = (e for page in backup[1] for e in page if e.end <= now)
                unannounced |= {(entry.subject[1:], entry.end) for entry in ended}
                receipts_held.clear()
                await fleet.lose_everything()
            await fleet.restore(backup, f"store{step}" * is_lost)
            await fleet.close_periods()
        else:
            midnight = DAY - now // SECOND % DAY
            await wait(midnight + rng.randint(0, 7) * DAY + rng.choice([-5, 5, 2 * HOUR]) % DAY)
        if step % 10 == 0:
            await check()
    await fleet.close_periods()
    await check()
    sent = {(event["subject"], event["period_start"]): event for event in fleet.events}
    assert len(sent) == len(fleet.events) and all(
        seen[each] for each in ("short", "late", "granted")
    )
    for key, row in final.items():
        if key in sent or (key[0], instant(row["period_end"])) not in unannounced:
            assert sent[key] == row | {"id": sent[key]["id"], "type": "period_closed"}


async def test_a_reservation_that_outlasts_its_period_leaves_the_final_row_alone(fleet):
    gateway = fleet.first
    await fleet.go_to("02-01", -5)
    (charge,) = (await gateway.request("acme", cost=7)).plan.charges
    leased = plan((charge.rule, 50))
    leased.lease = Lease("call", {0: 47})
    await admit(gateway.store, leased, ("@acme",))
    await fleet.wait(HOUR + 10)
    await fleet.close_periods()
    final = ("01-01", "02-01", 7, 0, True)
    assert await fleet.table("used", "late", "final") == [final]
    gateway.store.end_lease("call")
    assert await fleet.table("used", "late", "final") == [final, ("02-01", "03-01", 0, 3, False)]

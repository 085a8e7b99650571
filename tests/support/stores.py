"""Rules in few words, and stores on a clock that the test moves."""

from policies.algorithms.pace import GRANT_AHEAD
from policies.model import SECOND, Charge, Plan, Rule
from policies.periods import Calendar
from policies.rates import LENGTHS, parse_quota, parse_rate
from policies.stores import admit as admit_plan
from policies.stores.fleet.store import FleetStore
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location

ALGORITHMS = ["token_bucket", "sliding_window", "sliding_log", "fixed_window"]
# Midnight UTC in 2100: Redis expires keys by its real clock, and must not meet these.
EPOCH = 4_102_444_800 * SECOND


class Clock:
    def __init__(self, now=EPOCH):
        self.now = now

    def __call__(self):
        return self.now

    def set(self, seconds):
        self.now = EPOCH + round(seconds * SECOND)


def rate(text, algorithm="token_bucket", burst=None, name="limit", per="client", **more):
    count, period = parse_rate(text)
    # `settles` keeps refusals out of the process's memory, which runs on the real clock.
    more = {"settles": True} | more
    return Rule(name, per, algorithm, count, period, burst or count, **more)


def quota(text, timezone="UTC", billing_day=1, name="quota", shadow=False, **more):
    count, unit = parse_quota(text)
    calendar = Calendar(unit, timezone, billing_day)
    return Rule(
        name,
        "client",
        "fixed_window",
        count,
        LENGTHS[unit],
        count,
        1,
        calendar,
        shadow,
        settles=True,
        **more,
    )


def slots(count, name="slots"):
    return Rule(name, "client", "slots", count, 0, count, settles=True)


def plan(*charges):
    return Plan([Charge(c, 1) if isinstance(c, Rule) else Charge(*c) for c in charges])


async def admit(store, *charges, subject="a"):
    return await admit_plan(store, plan(*charges), (subject,) * len(charges))


async def passes(store, times, *charges, subject="a"):
    """How many of so many tries are allowed."""
    return sum([(await admit(store, *charges, subject=subject)).allowed for _ in range(times)])


def claim(store, pace, wanted, earliest=0):
    return store.claim(pace, wanted, earliest, GRANT_AHEAD)


async def fleet_store(url, clock, redis_clock=None, timeout=10, **options):
    client = RedisClient(parse_location(url), "test", timeout)
    store = FleetStore(client, clock=clock, redis_clock=redis_clock, **options)
    await store.start()
    return store

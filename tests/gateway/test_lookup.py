"""How long the lookup service's answers last, on a clock that the test moves."""

import pytest
from structlog.testing import capture_logs

from gateway.identity.lookup import KeyLookup
from gateway.identity.provider import Unresolved
from tests.support.origin import always, response_bytes
from tests.support.stores import Clock
from tests.support.waiting import until

KNOWN = always(response_bytes(b'{"client": "acme"}'))
UNKNOWN = always(response_bytes(status="404 No"))


@pytest.fixture
def clock():
    return Clock(0)


@pytest.fixture
async def lookup(origin, clock):
    lookup = KeyLookup(origin.url, clock)
    yield lookup
    await lookup.close()


async def test_a_revoked_key_lasts_a_minute_and_an_unknown_one_five_seconds(lookup, origin, clock):
    origin.answer = KNOWN
    assert (await lookup.ask("k")).name == "acme"
    origin.answer = UNKNOWN
    for clock.now, known, calls in (50, True, 1), (60, False, 2), (64, False, 2), (65, False, 3):
        assert (bool(await lookup.ask("k")), len(origin.requests)) == (known, calls)


async def test_a_key_in_use_is_refreshed_before_anyone_must_wait(lookup, origin, clock):
    origin.answer = KNOWN
    first = await lookup.ask("k")
    clock.now = 58
    await until(lambda: lookup.recall("k") is not first)
    clock.now = 100
    assert lookup.recall("k").name == "acme" and len(origin.requests) == 2


async def test_made_up_keys_push_out_only_each_other(origin, monkeypatch):
    monkeypatch.setattr("gateway.identity.lookup.MAX_UNKNOWN", 3)
    lookup = KeyLookup(origin.url)
    origin.answer = KNOWN
    await lookup.ask("k")
    origin.answer = UNKNOWN
    for number in range(5):
        await lookup.ask(f"made-up-{number}")
    assert lookup.recall("k").name == "acme"
    assert (lookup.recall("made-up-0"), lookup.recall("made-up-4")) == (Unresolved.UNASKED, None)
    await lookup.close()


@pytest.mark.parametrize("answer", [response_bytes(status="500 X"), response_bytes(b"[]")])
async def test_a_known_key_stays_known_while_the_service_fails(lookup, origin, clock, answer):
    origin.answer = KNOWN
    await lookup.ask("k")
    origin.answer, clock.now = always(answer), 9999
    assert (await lookup.ask("k")).name == "acme"
    assert await lookup.ask("other") is Unresolved.UNANSWERED


async def test_gone_revokes_a_key_as_not_found_does(lookup, origin, clock):
    origin.answer = KNOWN
    await lookup.ask("k")
    origin.answer, clock.now = always(response_bytes(status="410 Gone")), 60
    assert await lookup.ask("k") is None and not lookup.down


@pytest.mark.parametrize("status", ["401 No", "403 No"])
async def test_a_refused_call_is_an_outage_that_is_explained_once(lookup, origin, clock, status):
    with capture_logs() as logged:
        for number in range(3):
            origin.answer = KNOWN
            await lookup.ask(f"k{number}")
            origin.answer = always(response_bytes(status=status))
            clock.now += 60
            assert (await lookup.ask(f"k{number}")).name == "acme" and lookup.down
    (error,) = [line for line in logged if line["log_level"] == "error"]
    assert error["event"] == "key_lookup_unavailable" and "answer 404" in error["fix"]

"""The fields and the 429, as real clients read them."""

import asyncio
import subprocess
import threading

import http_sfv
import httpbin
import pytest
import urllib3
from werkzeug.serving import make_server

from tests.support.origin import always, response_bytes

TWO_LIMITS = """
    limits.edge = { per = "ip", rate = "100000/day", algorithm = "sliding_log" }
    limits.search = { per = "ip", rate = "5/min", burst = 10, cost = 2 }
"""


def members(field):
    parsed = http_sfv.List()
    parsed.parse(field.encode())
    return [(member.value, dict(member.params)) for member in parsed]


async def curl(*arguments):
    command = ["curl", "--silent", "--noproxy", "*", *arguments]
    return await asyncio.to_thread(subprocess.check_output, command, text=True, timeout=60)


async def test_fields_on_a_success_and_on_a_refusal(start_gateway, store):
    gateway = await start_gateway(store + TWO_LIMITS)
    first = (await gateway.request()).headers
    assert [first[f"RateLimit-{n}"] for n in ("Limit", "Remaining", "Reset")] == ["10", "8", "24"]
    assert members(first["RateLimit"]) == [
        ("search", {"r": 8, "t": 24, "a": 8}),
        ("edge", {"r": 99_999, "t": 86_400, "a": 99_999}),
    ]
    assert members(first["RateLimit-Policy"]) == [
        ("search", {"q": 10, "w": 120}),
        ("edge", {"q": 100_000, "w": 86_400}),
    ]
    await gateway.statuses(4)
    refusal = await gateway.request()
    wait, fields = refusal.json["retry_after_seconds"], refusal.headers
    assert refusal.json == {"error": "rate_limited", "limit": "search", "retry_after_seconds": wait}
    assert 12 < wait <= 24 and wait == -(-int(fields["Retry-After-Ms"]) // 1000)
    assert fields["Retry-After"] == fields["RateLimit-Reset"] == str(wait)
    assert members(fields["RateLimit"])[0] == ("search", {"r": 0, "t": wait, "a": 0})
    assert (fields["Cache-Control"], fields["Content-Type"]) == ("no-store", "application/json")


async def test_the_longest_wait_names_the_refusal(start_gateway):
    gateway = await start_gateway("""
        limits.short = { per = "ip", rate = "1/min" }
        limits.long = { per = "ip", rate = "1/hour" }
    """)
    await gateway.request()
    with await gateway.connect() as wire:
        assert (await wire.request("/", "HEAD")).status == 429
        refusal = (await wire.request()).json
    assert refusal["limit"] == "long" and refusal["retry_after_seconds"] > 3500


@pytest.mark.parametrize(("theirs", "shown"), [("3", "3"), ("50", "8")])
async def test_the_upstreams_fields_stay_if_tighter(start_gateway, origin, theirs, shown):
    fields = {"RateLimit-Remaining": theirs, "RateLimit": '"own";r=3', "RateLimit-Policy": "9;w=1"}
    origin.answer = always(response_bytes(headers=fields))
    got = (await (await start_gateway(TWO_LIMITS)).request()).headers
    assert got.getall("RateLimit-Remaining") == [shown]
    assert [name for name, _ in members(got["RateLimit"])] == ["search", "edge", "own"]
    assert [name for name, _ in members(got["RateLimit-Policy"])] == ["search", "edge"]


async def test_a_listed_page_may_read_a_refusal(start_gateway):
    gateway = await start_gateway("""
        server.cors_origins = ["https://App.test/"]
        limits.one = { per = "ip", rate = "1/hour" }
    """)
    origins = ("https://app.test", "https://app.test", "https://other.test")
    passed, refused, other = [
        (await gateway.request(headers={"Origin": o})).headers for o in origins
    ]
    assert "RateLimit" in passed["Access-Control-Expose-Headers"]
    assert refused["Access-Control-Allow-Origin"] == "https://app.test"
    assert "Retry-After" in refused["Access-Control-Expose-Headers"]
    assert "Access-Control-Allow-Origin" not in {*passed, *other}


async def test_stock_clients_succeed_on_their_first_retry(start_gateway, origin):
    gateway = await start_gateway('limits.slow = { per = "ip", rate = "1/2s" }')
    await gateway.request()
    with urllib3.PoolManager(retries=urllib3.Retry(total=1)) as pool:
        response = await asyncio.to_thread(pool.request, "GET", gateway.url)
    assert (response.status, [each.status for each in response.retries.history]) == (200, [429])
    output = await curl("--retry", "1", gateway.url)
    assert "rate_limited" in output and output.endswith("ok")


async def test_retry_after_ms_is_enough_every_time(start_gateway, store):
    gateway = await start_gateway(store + 'limits.fast = { per = "ip", rate = "20/s", burst = 1 }')
    retried = 0
    with await gateway.connect() as wire:
        while retried < 15:
            if (response := await wire.request()).status == 429:
                await asyncio.sleep(int(response.headers["Retry-After-Ms"]) / 1000)
                assert (await wire.request()).status == 200
                retried += 1


async def test_the_one_liner_protects_a_server_that_we_did_not_write(start_gateway):
    server = make_server("127.0.0.1", 0, httpbin.app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    upstream = f"http://127.0.0.1:{server.port}"
    gateway = await start_gateway(
        arguments=["run", "--upstream", upstream, "--limit", "3/hour", "--listen", "127.0.0.1:0"]
    )
    try:
        assert '"name": "value"' in await curl("-F", "name=value", f"{gateway.url}/post")
        assert '"gzipped": true' in await curl("--compressed", f"{gateway.url}/gzip")
        assert len((await curl(f"{gateway.url}/stream/5")).splitlines()) == 5
        assert "429 Too Many Requests" in await curl("-i", f"{gateway.url}/get")
    finally:
        server.shutdown()

"""What the log, the metrics and `gateway top` say of refusals and faults."""

import asyncio
import os
import signal
from pathlib import Path

from gateway.summed_log import MAX_VALUES
from tests.support.gateway import ADMIN, command

CLIENT = """
    server.trusted_proxies = "private"
    clients.acme.keys = "k"
"""


async def top(gateway):
    options = "--admin", gateway.admin_url, "--token", "sesame"
    result = await asyncio.to_thread(command, "top", *options)
    return [" ".join(line.split()) for line in (result.stdout + result.stderr).splitlines()]


async def test_busiest_counts_the_requests_that_another_limit_refused(start_gateway):
    gateway = await start_gateway(
        f"""{ADMIN}{CLIENT}
        limits.edge = {{ per = "ip", rate = "99/day" }}
        limits.plan = {{ per = "client", rate = "2/day" }}
        limits.trial = {{ per = "client", rate = "1/day", shadow = true }}
        """
    )
    await gateway.statuses(9, key="k", ip="192.0.2.1")
    lines = await top(gateway)
    assert {"edge 192.0.2.1 9", "plan acme 7 acme 9", "trial acme 9"} <= set(lines)
    assert lines[lines.index("shadow limit subject would refuse") + 2] == "trial acme 1"


async def test_a_client_is_named_however_it_is_turned_away(start_gateway, gate):
    gateway = await start_gateway(
        f"""{ADMIN}{CLIENT}
        routes = [{{ path = "/closed", deny = true }}, {{ upstream = "api" }}]
        limits.edge = {{ per = "ip", rate = "1/day", match.path = "/hold" }}
        """,
        "queue = { in_flight = 1, size = 0 }",
    )
    for number in range(MAX_VALUES + 1):  # enough strangers to fill a log
        await gateway.request("/closed", ip=f"198.51.100.{number}")
    acme = {"key": "k", "ip": "192.0.2.1"}
    assert await gateway.statuses(2, "/closed", **acme) == [403] * 2
    with await gateway.begin("/hold", **acme):
        await gateway.metric_reaches(1, "gateway_upstream_open_requests")
        assert await gateway.statuses(3, "/hold", **acme) == [429] * 3
        assert await gateway.statuses(5, **acme) == [503] * 5
        gate.opened.set()
    expected = {"edge 192.0.2.1 (acme) 3 192.0.2.1 4", "queue_full acme 5", "forbidden acme 2"}
    assert expected <= set(await top(gateway))
    await gateway.stop()
    for event, fields, count in [
        ("refused", {"limit": "edge", "subject": "192.0.2.1"}, 3),
        ("shed", {"error": "queue_full"}, 5),
        ("denied", {"error": "forbidden"}, 2),
    ]:
        lines = [line for line in gateway.events(event) if line.get("client") == "acme"]
        assert all(fields.items() <= line.items() for line in lines)
        assert sum(line["count"] for line in lines) == count


async def test_a_frozen_worker_does_not_hold_up_the_reports(start_gateway, redis):
    store = f'store = {{ url = "{redis.url}", timeout = "5s" }}\n'
    gateway = await start_gateway(store + ADMIN + "server.workers = 2")
    await gateway.statuses(20)
    await gateway.metric_reaches(20, "gateway_responses_total")
    pid = gateway.process.pid
    worker = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
    os.kill(worker, signal.SIGSTOP)
    try:
        scrape, status, _ = await asyncio.gather(
            *(
                gateway.admin(path, token="sesame")
                for path in ("/metrics", "/api/status", "/api/top")
            )
        )
    finally:
        os.kill(worker, signal.SIGCONT)
    assert b'gateway_responses_total{status="200"} 20.0' in scrape.body  # no total dips
    assert (status.json["workers"], status.json["workers_configured"]) == (1, 2)
    await gateway.metric_reaches(2, "gateway_workers")
    assert not gateway.events("worker_stuck")  # so they answered before it could be replaced


async def test_the_access_log_has_the_user_agent_and_the_request_id(start_gateway):
    gateway = await start_gateway('log.access = true\nresponses.request_id = "X-Request-Id"')
    await gateway.request(headers={"User-Agent": 'a"b\\' + "c" * 600})
    await gateway.request(headers={"X-Request-Id": "abc-1", "Host": "h" * 9000})
    await gateway.stop()
    assert gateway.events("request")[1]["host"] == "h" * 260
    agents = [line.get("user_agent") for line in gateway.events("request")]
    assert agents == ['a"b\\' + "c" * 508, None]
    assert gateway.events("request")[1]["request_id"] == "abc-1"

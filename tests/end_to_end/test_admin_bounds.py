"""What is sent to the admin listener does not harm the proxy."""

import asyncio
import contextlib
import resource
from urllib.parse import urlsplit

from tests.support.gateway import ADMIN
from tests.support.wire import Wire, request_bytes


async def test_idle_connections_give_way_and_one_with_a_request_does_not(start_gateway):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    gateway = await start_gateway(ADMIN, preexec_fn=few_descriptors)
    port, body = urlsplit(gateway.admin_url).port, b'{"who": "192.0.2.1"}'
    headers = {"Host": "127.0.0.1", "Authorization": "Bearer sesame", "Expect": "100-continue"}
    headers |= {"Content-Type": "application/json", "Content-Length": len(body)}
    with contextlib.ExitStack() as wires:
        working = wires.enter_context(await Wire.to(port))
        working.send(request_bytes("/api/bans", "POST", headers))
        assert (await working.response()).status == 100
        idle = [wires.enter_context(await Wire.to(port)) for _ in range(250)]
        assert await gateway.statuses(1) == [200]
        assert (await asyncio.wait_for(gateway.admin("/healthz"), 10)).status == 200
        assert await idle[0].closed()
        working.send(body)
        assert (await working.response()).status == 200

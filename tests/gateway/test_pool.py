import asyncio
import socket
import sys

import pytest

from gateway.config.endpoints import Endpoint
from gateway.config.upstreams import Upstream
from gateway.net.watchdog import Watchdog
from gateway.upstream import health
from gateway.upstream.pool import Pool
from tests.support.mock_transport import Recorder
from tests.support.waiting import until
from tests.support.wire import request_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
async def test_traffic_follows_a_name_that_moves(start_origin, monkeypatch):
    old = await start_origin()
    new = await start_origin(host="127.0.0.2", port=old.port)
    address = "127.0.0.1"

    async def resolve(host, port, **_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
    monkeypatch.setattr(health, "_RESOLVE_EVERY", 0)
    pool = Pool("api", Upstream.model_construct(url=[Endpoint("api.test", old.port)]), Watchdog())
    (backend,) = pool.backends
    watcher = asyncio.create_task(health.watch(pool, backend))

    async def reaches(origin):
        connection = pool.take_idle() or await pool.connect()
        connection.send(request_bytes(), handler := Recorder(), 5, False)
        await until(lambda: handler.done)
        pool.release(connection)
        return origin.requests

    assert await reaches(old)
    address = "127.0.0.2"
    await until(lambda: reaches(new))
    assert old.connections == 1
    watcher.cancel()
    pool.retire()

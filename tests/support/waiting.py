import asyncio
import contextlib
import inspect
import os
import socket
import time

# Generous: a test that passes never waits this long.
PATIENCE = 20

_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = iter(range(20_000 + _worker, 32_000, 16))


async def until(condition, patience=PATIENCE):
    """The first true result of `condition`, which may be async."""
    deadline = time.monotonic() + patience
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)


def free_port():
    """One that nothing takes before its server does: not an ephemeral one, nor another worker's."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")

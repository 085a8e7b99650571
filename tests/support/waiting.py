import asyncio
import contextlib
import inspect
import itertools
import os
import socket
import time

# Generous: a test that passes never waits this long.
PATIENCE = 20

_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
# Two runs at once need ranges of their own.
_first_port = int(os.environ.get("TEST_PORT_BASE", 20_000))
_ports = itertools.cycle(range(_first_port + _worker, _first_port + 3_000, _workers))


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
    for port in itertools.islice(_ports, 1_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")

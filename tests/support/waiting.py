import asyncio
import inspect
import socket
import time

# Generous: a test that passes never waits this long.
PATIENCE = 20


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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]

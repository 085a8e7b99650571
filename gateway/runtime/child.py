"""A worker in a process of its own. It drains on SIGTERM, or when its parent is gone."""

import signal

if __name__ == "__main__":  # before the slow imports; the parent reloads us
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

import asyncio
import socket
import sys
from typing import Any

import uvloop

from gateway.runtime.calls import answer_calls
from gateway.runtime.worker import USAGE_LOST, Worker
from gateway.telemetry import logs


async def _work(channel: socket.socket) -> int:
    """Returns the exit status."""
    worker: Worker | None = None

    async def call(method: str, *arguments: Any) -> object:
        nonlocal worker
        if method != "start":
            return await getattr(worker, method)(*arguments)
        config, listeners, index = arguments
        sockets = [(socket.socket(fileno=descriptor), role) for descriptor, role in listeners]
        for listener, _ in sockets:
            listener.setblocking(False)
        starting = Worker(config, sockets, index)
        await starting.start(config)
        worker = starting
        return None

    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    answering = asyncio.create_task(answer_calls(channel, call))
    answering.add_done_callback(lambda _: stop.set())
    await stop.wait()
    return USAGE_LOST if worker and not await worker.drain() else 0


if __name__ == "__main__":
    logs.configure()
    sys.exit(uvloop.run(_work(socket.socket(fileno=int(sys.argv[1])))))

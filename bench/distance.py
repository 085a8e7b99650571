"""Puts a server at a distance. It uses threads, since an event loop's timers count in whole ms."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue

from bench.rig import LOOPBACK, Rig, Server


class Distance:
    """`server` is the far one, at another port. `delay` is added to each reply, and may change."""

    def __init__(self, rig: Rig, far: Server, delay: float) -> None:
        self.delay = delay
        listener = rig.enter_context(socket.create_server((LOOPBACK, 0)))
        rig.callback(listener.shutdown, socket.SHUT_RDWR)
        self.server = replace(far, port=listener.getsockname()[1])
        _in_thread(self._accept, listener, far.port)

    def _accept(self, listener: socket.socket, port: int) -> None:
        while True:
            _in_thread(self._connect, listener.accept()[0], port)

    def _connect(self, near: socket.socket, port: int) -> None:
        with near, socket.create_connection((LOOPBACK, port)) as far:
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
            _in_thread(_forward, near, far)
            _in_thread(_deliver, replies, near)
            try:
                while data := far.recv(1 << 20):
                    replies.put((time.monotonic() + self.delay, data))
            finally:
                replies.put((0, b""))
                near.shutdown(socket.SHUT_RDWR)


def _forward(near: socket.socket, far: socket.socket) -> None:
    try:
        while data := near.recv(1 << 20):
            far.sendall(data)
    finally:
        far.shutdown(socket.SHUT_RDWR)


def _deliver(replies: SimpleQueue[tuple[float, bytes]], near: socket.socket) -> None:
    for due, data in iter(replies.get, (0, b"")):
        time.sleep(max(0, due - time.monotonic()))
        near.sendall(data)


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # which is how each of them ends
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()

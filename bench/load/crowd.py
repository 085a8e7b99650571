"""Connections that cost their sender little: idle ones, slow ones and abandoned ones."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException, HTTPResponse
from pathlib import Path

from bench.load.traffic import CALLERS, Traffic
from bench.rig import LOOPBACK

_UNFINISHED = (
    b"GET /api/items/ HTTP/1.1\r\nHost: bench\r\nX-Slow: ",
    Traffic(folder="/api/upload", body="x" * 100_000).request(0).rstrip("x").encode(),
)


def _connect(port: int) -> socket.socket:
    return socket.create_connection((LOOPBACK, port), timeout=30)


@contextlib.contextmanager
def idle(port: int, count: int) -> Iterator[list[socket.socket]]:
    """Each has had one response, as a browser's kept-alive connection has."""
    with contextlib.ExitStack() as stack:
        connections = []
        for index in range(count):
            connections.append(stack.enter_context(_connect(port)))
            if not _serves(connections[-1], index):
                raise ConnectionError(f"idle connection {len(connections)} was not served")
        yield connections


def unserved(connections: list[socket.socket]) -> int:
    """How many of them fail a request now."""
    return sum(not _serves(connection, index) for index, connection in enumerate(connections))


def _serves(connection: socket.socket, index: int) -> bool:
    try:
        connection.sendall(Traffic().request(index % CALLERS).encode())
        with HTTPResponse(connection) as response:
            response.begin()
            response.read()
            return response.status == 200
    except (OSError, HTTPException):
        return False


@contextlib.contextmanager
def slow(port: int, count: int) -> Iterator[None]:
    """Half never finish their head, and half their body. Any that is cut off comes back."""
    stop = threading.Event()

    def begin(index: int) -> socket.socket:
        connection = _connect(port)
        connection.sendall(_UNFINISHED[index % 2])
        return connection

    def dribble() -> None:
        while not stop.wait(1):
            for index, connection in enumerate(connections):
                try:
                    connection.send(b"x")
                except OSError:
                    connection.close()
                    connections[index] = begin(index)

    connections = [begin(index) for index in range(count)]
    with ThreadPoolExecutor(1) as pool:
        dribbling = pool.submit(dribble)
        try:
            yield
        finally:
            stop.set()
            dribbling.result()
            for connection in connections:
                connection.close()


@contextlib.contextmanager
def abandoning(port: int, count: int, file: Path) -> Iterator[None]:
    """Half begin to download `file` and half to upload. After a moment they leave, and return."""
    stop = threading.Event()
    download = Traffic().request(0).replace("/api/items/0", f"/api/files/{file.name}").encode()

    def come_and_go() -> None:
        while not stop.is_set():
            with contextlib.ExitStack() as stack:
                for index in range(count):
                    connection = stack.enter_context(_connect(port))
                    connection.sendall(_UNFINISHED[1] + bytes(50_000) if index % 2 else download)
                stop.wait(0.2)

    with ThreadPoolExecutor(1) as pool:
        going = pool.submit(come_and_go)
        try:
            yield
        finally:
            stop.set()
            going.result()

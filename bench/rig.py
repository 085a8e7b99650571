"""One scenario's options, files and processes. None of them outlives it."""

import contextlib
import itertools
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from bench.host import PROXY_CORE, Failure

LOOPBACK = "127.0.0.1"

_PATIENCE = 60
_HTTP_GREETING = b"GET / HTTP/1.0\r\nHost: bench\r\n\r\n"
# Below the ephemeral range, so that no client's connection can take a port before its server does.
_PORTS = itertools.cycle(range(20_000, 30_000))


@dataclass(frozen=True)
class Options:
    rounds: int
    seconds: int
    subjects: int
    peers: list[str]
    charts: bool
    access_log: Path | None = None


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[bytes]
    startup_seconds: float

    @property
    def pid(self) -> int:
        return self.process.pid

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


class Rig(contextlib.ExitStack):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self._serials = itertools.count()

    def path(self, name: str) -> Path:
        """A new path each time."""
        return self.folder / f"{next(self._serials)}-{name}"

    def write(self, name: str, text: str | Iterable[str]) -> Path:
        path = self.path(name)
        with path.open("w") as file:
            file.writelines([text] if isinstance(text, str) else text)
        return path

    def spawn(self, *command: object, log: Path, pinned: bool = False) -> subprocess.Popen[bytes]:
        pin = ("taskset", "-c", PROXY_CORE) if pinned else ()
        with log.open("w") as output:
            process = subprocess.Popen(
                [*map(str, (*pin, *command))], stdout=output, stderr=output, cwd=self.folder
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def serve(
        self, port: int, *command: object, pinned: bool = False, greeting: bytes = _HTTP_GREETING
    ) -> Server:
        """Returns once the server answers. A pinned one runs on the proxy's core."""
        log, started = self.path("server.log"), time.monotonic()
        process = self.spawn(*command, log=log, pinned=pinned)

        def answers() -> bool:
            if process.poll() is not None:
                raise Failure(f"{command[0]} did not start: {log.read_text().strip()}")
            try:
                with socket.create_connection((LOOPBACK, port), _PATIENCE) as connection:
                    connection.sendall(greeting)
                    return bool(connection.recv(1))
            except OSError:
                return False

        wait_until(answers, f"{command[0]} to answer")
        return Server(port, process, time.monotonic() - started)


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {_PATIENCE} s for {what}")
        time.sleep(0.02)


def free_port() -> int:
    while True:
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port := next(_PORTS))):
            return port

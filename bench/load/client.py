"""One request at a time, for probes and large transfers."""

import time
from collections.abc import Mapping
from http.client import HTTPConnection
from pathlib import Path

from bench.host import MIB, Failure
from bench.load.traffic import identity
from bench.rig import LOOPBACK, Rig


class Client:
    def __init__(self, rig: Rig, port: int) -> None:
        self._connection = HTTPConnection(LOOPBACK, port, timeout=30)
        rig.callback(self.close)

    def close(self) -> None:
        self._connection.close()

    def ask(
        self, path: str, headers: Mapping[str, str], method: str = "GET", body: str | None = None
    ) -> bytes:
        self._connection.request(method, path, body, headers)
        return self._read()

    def status(self, path: str, headers: Mapping[str, str]) -> int:
        self._connection.request("GET", path, headers=headers)
        response = self._connection.getresponse()
        response.read()
        return response.status

    def time(self, path: str, headers: Mapping[str, str]) -> float:
        started = time.perf_counter()
        self.ask(path, headers)
        return time.perf_counter() - started

    def download(self, file: Path) -> None:
        self.drain(f"/api/files/{file.name}")

    def drain(self, path: str, method: str = "GET", body: str | None = None) -> None:
        """Not left to wrk, which reads 8 KiB at a time and would be the slowest party."""
        self._connection.request(method, path, body, identity(0))
        response, buffer = self._connection.getresponse(), bytearray(MIB)
        size = sum(iter(lambda: response.readinto(buffer), 0))
        if response.status != 200 or str(size) != response.headers["Content-Length"]:
            raise Failure(f"a download gave status {response.status} and {size} bytes")

    def upload(self, file: Path) -> None:
        headers = identity(0) | {"Content-Length": str(file.stat().st_size)}
        self._connection.request("POST", "/api/upload/", headers=headers)
        with file.open("rb") as body:
            self._connection.sock.sendfile(body)
        self._read()

    def _read(self) -> bytes:
        response = self._connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise Failure(f"expected status 200, got {response.status}: {body[:200]!r}")
        return body


def large_file(rig: Rig, mebibytes: int) -> Path:
    """Sparse, so that no disk is measured."""
    path = rig.path("large")
    with path.open("wb") as file:
        file.truncate(mebibytes * MIB)
    return path

"""Load from wrk, in the background."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

from bench.host import LOAD_CORES, Failure
from bench.load.traffic import Traffic
from bench.rig import LOOPBACK, Rig

_SCRIPT = Path(__file__).with_suffix(".lua")
# A run that nothing stops still ends.
_LONGEST = 600


@dataclass(frozen=True)
class Result:
    responses: int
    error_statuses: int  # 400 and above; no origin here redirects
    broken: int = 0
    seconds: float = 0
    median_us: int = 0
    p99_us: int = 0

    def all_allowed(self) -> "Result":
        if self.error_statuses or self.broken or not self.responses:
            raise Failure(f"every request should have passed: {self}")
        return self

    def all_refused(self) -> "Result":
        # The buckets refill a little even in a flood.
        if self.error_statuses <= 0.99 * self.responses or self.broken:
            raise Failure(f"the requests should have been refused: {self}")
        return self


class Run:
    def __init__(self, rig: Rig, *arguments: object) -> None:
        self._log = rig.path("wrk.log")
        self._process = rig.spawn("wrk", *arguments, log=self._log)

    @property
    def going(self) -> bool:
        return self._process.poll() is None

    def result(self) -> Result:
        failed = self._process.wait()
        output = self._log.read_text().strip()
        if failed:
            raise Failure(f"wrk failed: {output}")
        return Result(**json.loads(output.splitlines()[-1]))

    def stop(self) -> Result:
        self._process.send_signal(signal.SIGINT)
        return self.result()


class Wrk:
    def __init__(self, rig: Rig, port: int, traffic: Traffic, tls: bool = False) -> None:
        self._rig = rig
        self._connections = traffic.connections
        self._url = f"{'https' if tls else 'http'}://{LOOPBACK}:{port}"
        requests = (traffic.request(n) + "\0" for n in range(max(traffic.callers, traffic.urls)))
        self._requests = rig.write("requests", requests)

    def start(self, seconds: int = _LONGEST) -> Run:
        # Where there are cores to spare, the origin and Redis need theirs too.
        return self._run(max(1, min(len(LOAD_CORES) // 3, self._connections)), seconds)

    def send(self, count: int) -> Run:
        """This many requests, however long they take."""
        return self._run(1, _LONGEST, count)

    def _run(self, threads: int, seconds: int, *count: int) -> Run:
        shape = ("-t", threads, "-c", self._connections, "-d", seconds, "--timeout", 30)
        return Run(self._rig, *shape, "-s", _SCRIPT, self._url, "--", self._requests, *count)

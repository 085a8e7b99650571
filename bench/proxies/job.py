"""What every proxy is asked to do, and what it is once it runs."""

from dataclasses import dataclass
from pathlib import Path

from bench.rig import Server


@dataclass(frozen=True)
class Job:
    """Limit each address, each key, and each key under /api/, then forward to the origin."""

    origin_port: int
    burst: int = 80_000  # more than a caller sends in a run
    key_burst: int = 80_000  # of the second limit
    refill_seconds: float = 3600  # for one token: no bucket is full again, and forgotten, in a run
    pem: Path | None = None  # a key and its certificate, to serve TLS as well

    @property
    def bursts(self) -> tuple[int, int, int]:
        return self.burst, self.key_burst, self.burst


@dataclass(frozen=True)
class Proxy:
    server: Server
    redis: Server | None = None
    tls_port: int | None = None

    @property
    def port(self) -> int:
        return self.server.port

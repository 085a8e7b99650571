"""What every proxy is asked to do, and what it is once it runs."""

from dataclasses import dataclass
from pathlib import Path

from bench.rig import Server

# Buckets gain one token in this long, so that none is full again, and forgotten, during a run.
REFILL_SECONDS = 3600


@dataclass(frozen=True)
class Job:
    """Limit each address, each key, and each key under /api/, then forward to the origin."""

    origin_port: int
    burst: int = 80_000  # more than a caller sends in a run
    pem: Path | None = None  # a key and its certificate, to serve TLS as well


@dataclass(frozen=True)
class Proxy:
    server: Server
    redis: Server | None = None
    tls_port: int | None = None

    @property
    def port(self) -> int:
        return self.server.port

"""The gateway, run by its own command."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from bench import backends
from bench.load.traffic import CALLERS, key
from bench.proxies.job import Job, Proxy
from bench.rig import LOOPBACK, Rig, Server, free_port

COMMAND = (sys.executable, "-m", "gateway")
TOKEN = "bench-admin-token"
AS_ADMIN = {"Authorization": f"Bearer {TOKEN}"}
ACCEPT_ANY_KEY = '[keys]\nfrom = "header:X-API-Key"\nunlisted = "accept"\n'


@dataclass(frozen=True)
class Gateway:
    redis: bool = False
    algorithm: str = "token_bucket"
    clients: int = CALLERS
    rules: int = 3  # of limits and of routes; three limits and the last route match
    server: str = ""  # TOML, inside [server]
    first_routes: str = ""  # TOML
    last_per: str = "client"  # what the last limit counts by
    last_path: str = "/api/**"
    more: str = ""  # TOML, which starts inside the last limit

    def __call__(self, rig: Rig, job: Job) -> Proxy:
        return self.start(rig, job, backends.redis(rig) if self.redis else None)

    def start(self, rig: Rig, job: Job, redis: Server | None) -> Proxy:
        tls_port = free_port() if job.pem else None
        text = '[server]\ntrusted_proxies = ["127.0.0.1"]\n' + self.server
        if job.pem:
            files = f'cert = "{job.pem}", key = "{job.pem}"'
            text += f'tls = {{ listen = "{LOOPBACK}:{tls_port}", {files} }}\n'
        text += upstream(job.origin_port) + (store(redis) if redis else "") + self.policies(job)
        return Proxy(serve(rig, rig.write("gateway.toml", text)), redis, tls_port)

    def _numbers(self, job: Job, burst: int) -> str:
        period = f"{job.refill_seconds * 1000:.0f}ms"
        if self.algorithm == "token_bucket":
            return f'rate = "1/{period}"\nburst = {burst}\n'
        return f'algorithm = "{self.algorithm}"\nrate = "{burst}/{period}"\n'

    def policies(self, job: Job) -> str:
        numbers = self._numbers(job, job.burst)
        others = [f"/api/other{n}/**" for n in range(self.rules - 1)]
        counted = [*(("client", path) for path in others[2:]), (self.last_per, self.last_path)]
        return "".join(
            [
                *map(_client, range(self.clients)),
                self.first_routes,
                *(f'[[routes]]\npath = "{path}"\n' for path in others),
                # A key that went unrecognised is then an error, not a cheaper request.
                '[[routes]]\npath = "/api/**"\nrequire_key = true\n',
                f'[limits.address]\nper = "ip"\n{numbers}',
                f'[limits.key]\nper = "client"\n{self._numbers(job, job.key_burst)}',
                *(
                    f'[limits.path{n}]\nper = "{per}"\nmatch = {{ path = "{path}" }}\n{numbers}'
                    for n, (per, path) in enumerate(counted)
                ),
                self.more,
            ]
        )


def _client(caller: int) -> str:
    digest = hashlib.sha256(key(caller).encode()).hexdigest()
    return f'[clients.client-{caller}]\nkeys = ["sha256:{digest}"]\n'


def upstream(*ports: int) -> str:
    return f"[upstreams.origin]\nurl = {[f'http://{LOOPBACK}:{port}' for port in ports]}\n"


def store(redis: Server, on_failure: str = "deny") -> str:
    """Denies by default: a gateway that fell back to memory would be measured as one on Redis."""
    return f'[store]\nurl = "redis://{LOOPBACK}:{redis.port}"\non_failure = "{on_failure}"\n'


def admin(port: int) -> str:
    return f'[admin]\nlisten = "{LOOPBACK}:{port}"\ntoken = "{TOKEN}"\n'


def serve(rig: Rig, config: Path) -> Server:
    port = free_port()
    arguments = ("run", "-c", config, "--listen", f"{LOOPBACK}:{port}")
    return rig.serve(port, *COMMAND, *arguments, pinned=True)

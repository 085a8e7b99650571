"""One gateway that serves a recipe, and what its operator does to it."""

import csv
import json
import re
import subprocess
import time
import urllib.request
from decimal import Decimal
from pathlib import Path

from bench import host
from bench.proxies import gateway
from bench.rig import LOOPBACK, Rig, Server, free_port
from bench.suites.soak.recipes import Recipe, variables

# Time for the requests that a balancer has already sent to arrive.
_DEREGISTER = 0.5
_OPEN = "client_connections|upstream_open_requests|waiting_requests|pending_adjustments"
_GAUGES = re.compile(rf"^gateway_(?:{_OPEN})\b.* (\S+)$", re.M)


def write_recipe(rig: Rig, recipe: Recipe, redis: Server | None) -> str:
    """As `gateway init` writes it, with the addresses that it leaves out."""
    path = rig.path("gateway.toml")
    subprocess.check_output([*gateway.COMMAND, "init", *recipe.init, "-c", path])
    text = path.read_text()
    if "\n[admin]" not in text:
        text += '\n[admin]\nlisten = "${GATEWAY_ADMIN_LISTEN}"\ntoken = "${GATEWAY_ADMIN_TOKEN}"\n'
    if redis and "\n[store]" not in text:
        text += '\n[store]\nurl = "${REDIS_URL}"\n'
    return text


class Node:
    def __init__(self, rig: Rig, text: str, origin: str, redis: Server | None) -> None:
        self.port, self.admin_port = free_port(), free_port()
        self.in_service = False  # as a balancer sees it
        self.killed_at: float | None = None
        folder: Path = rig.path("node")
        folder.mkdir()
        self._rig, self._config = rig, folder / "gateway.toml"
        self._config.write_text(text)
        settings = variables(origin) | {
            "GATEWAY_LISTEN": f"{LOOPBACK}:{self.port}",
            "GATEWAY_ADMIN_LISTEN": f"{LOOPBACK}:{self.admin_port}",
            "REDIS_URL": f"redis://{LOOPBACK}:{redis.port}" if redis else "memory",
        }
        self._command = ("env", *map("=".join, settings.items()), *gateway.COMMAND)
        self.start()

    def start(self) -> None:
        self.server = self._rig.serve(self.port, *self._command, "run", "-c", self._config)
        self.in_service = True

    def reload(self) -> None:
        self._run("reload")

    def drain(self) -> None:
        self.in_service = False
        time.sleep(_DEREGISTER)
        self.server.stop()
        if status := self.server.process.returncode:
            raise host.Failure(f"a drain ended with status {status}")

    def kill(self) -> None:
        self.in_service = False
        self.server.process.kill()
        self.killed_at = time.monotonic()
        self.server.process.wait()

    def used(self, client: str) -> Decimal:
        rows = csv.DictReader(self._run("usage", "--all", "--csv").splitlines())
        return sum(Decimal(row["used"]) for row in rows if row["subject"] == client)

    def is_at_rest(self) -> bool:
        """Nothing is in flight, waiting, or yet to be sent to the store."""
        status = json.loads(self._read("/api/status"))
        gauges = map(float, _GAUGES.findall(self._read("/metrics")))
        return status["store"]["up"] and not any(gauges)

    def _run(self, *arguments: str) -> str:
        command = [*self._command, *arguments, "-c", self._config]
        ran = subprocess.run(command, capture_output=True, text=True)
        if ran.returncode:
            raise host.Failure(f"gateway {arguments[0]}: {ran.stderr.strip()}")
        return ran.stdout

    def _read(self, path: str) -> str:
        url = f"http://{LOOPBACK}:{self.admin_port}{path}"
        with urllib.request.urlopen(urllib.request.Request(url, None, gateway.AS_ADMIN)) as answer:
            return answer.read().decode()

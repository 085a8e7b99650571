"""The real command, as a process."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from gateway.admin import metrics
from tests.support.forking import forks
from tests.support.waiting import PATIENCE, until
from tests.support.wire import Wire, request_bytes

COMMAND = _INSTALLED = str(Path(sys.executable).with_name("gateway"))
ADMIN = 'admin = { listen = "127.0.0.1:0", token = "sesame" }\n'
ANY_KEY = 'keys = { unlisted = "accept", from = "header:X-API-Key" }\n'

METRIC_LABELS = {
    f"gateway_{name}{suffix}": {*labels.split(), *more_labels}
    for table, suffix, *more_labels in [
        (metrics.COUNTERS, "_total"),
        (metrics.GAUGES, ""),
        (metrics.HISTOGRAMS, "_count"),
        (metrics.HISTOGRAMS, "_sum"),
        (metrics.HISTOGRAMS, "_bucket", "le"),
    ]
    for name, (labels, *_) in table.items()
}


def _can_fork(env, options):
    """Otherwise the executable is started: for another release, a `preexec_fn`, and so on."""
    return COMMAND == _INSTALLED and options.keys() <= {"cwd", "input"} and forks.can_start(env)


def command(*arguments, env=None, **options):
    """Run a command that ends by itself. A traceback fails the test."""
    argv, env = [COMMAND, *map(str, arguments)], os.environ | (env or {})
    if _can_fork(env, options):
        result = forks.run(argv, timeout=60, env=env, **options)
    else:
        result = subprocess.run(
            argv, capture_output=True, text=True, timeout=60, env=env, **options
        )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def resident_mib(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


class Gateway:
    def __init__(self, folder, env=None):
        self.folder = folder
        self.file = folder / "gateway.toml"
        self.env = os.environ | (env or {})
        self._log = folder / "gateway.log"

    async def start(self, *arguments, **options):
        """Waits until it listens. `port` is that of the first listener."""
        with self._log.open("ab") as log:
            earlier = len(self.events("listening"))
            start = forks.start if _can_fork(self.env, options) else subprocess.Popen
            self.process = start(
                [COMMAND, *arguments],
                cwd=self.folder,
                env=self.env,
                stdout=log,
                stderr=log,
                **options,
            )
        await until(lambda: self.events("listening")[earlier:] or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        listening = self.events("listening")[-1]
        self.urls, self.admin_url = listening["urls"], listening["admin"]
        self.url = self.urls[0]
        self.port = urlsplit(self.url).port
        return self

    @property
    def log(self):
        return self._log.read_text()

    def events(self, *names):
        records = [json.loads(line) for line in self.log.split("\n")[:-1] if line[:1] == "{"]
        return [record for record in records if record.get("event") in names]

    async def logged(self, name, at_least=1):
        """Waits for so many of these events, and returns all that there are."""
        await until(lambda: len(self.events(name)) >= at_least)
        return self.events(name)

    async def connect(self, **options):
        return await Wire.to(self.port, **options)

    async def request(self, target="/", method="GET", **options):
        """On a connection of its own. See wire.request_bytes."""
        with await self.connect() as wire:
            return await wire.request(target, method, **options)

    async def statuses(self, count, target="/", method="GET", **options):
        return [(await self.request(target, method, **options)).status for _ in range(count)]

    async def begin(self, target="/", method="GET", **options):
        """Send a request and return its wire, without waiting for the response."""
        wire = await self.connect()
        wire.send(request_bytes(target, method, **options))
        return wire

    async def admin(self, target, method="GET", token=None, headers=()):
        fields = {"Host": "127.0.0.1", **dict(headers)}
        fields |= {"Authorization": f"Bearer {token}"} if token else {}
        with await Wire.to(urlsplit(self.admin_url).port) as wire:
            return await wire.request(target, method, headers=fields)

    async def samples(self, name, **labels):
        """The values that have these labels; maybe none. A name that does not exist fails."""
        assert name in METRIC_LABELS, f"there is no metric {name}"
        assert labels.keys() <= METRIC_LABELS[name], f"{name} has labels {METRIC_LABELS[name]}"
        families = text_string_to_metric_families((await self.admin("/metrics")).body.decode())
        samples = [sample for family in families for sample in family.samples]
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    async def metric(self, name, **labels):
        """The sum of the samples, which must exist. To expect none, use `samples`."""
        samples = await self.samples(name, **labels)
        assert samples, f"{name} has no sample with {labels}"
        return sum(samples)

    async def metric_reaches(self, value, name, **labels):
        async def reached():
            samples = await self.samples(name, **labels)
            return samples and sum(samples) == value

        await until(reached)

    async def reload(self, old="", new=""):
        """Edit the file, send SIGHUP, and return the logged outcome."""
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))
        earlier = len(self.events("reloaded", "reload_failed"))
        self.process.send_signal(signal.SIGHUP)
        return (await until(lambda: self.events("reloaded", "reload_failed")[earlier:]))[0]

    async def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        try:
            return await asyncio.to_thread(self.process.wait, 2 * PATIENCE)
        finally:
            self.process.kill()

"""How long each command takes to do a small job, which is mostly its start-up."""

import subprocess
import time
from functools import partial

from bench import backends, host
from bench.load.traffic import address
from bench.proxies import gateway
from bench.proxies.job import Job
from bench.rig import LOOPBACK, Rig, free_port
from bench.rounds import in_turns
from bench.table import Figures, Table

_QUOTA = '[limits.monthly]\nper = "client"\nquota = "1000/month"\n'
_LOG_LINE = f'{address(0)} - - [01/Jan/2025:00:00:00 +0000] "GET /api/ HTTP/1.1" 200 1 "-" "-"\n'


def commands(rig: Rig) -> Table:
    job, config = Job(backends.origin(rig).port), rig.folder / "gateway.toml"
    config.write_text(
        gateway.upstream(job.origin_port)
        + gateway.store(backends.redis(rig))
        + gateway.admin(free_port())
        + gateway.Gateway(clients=10, more=_QUOTA).policies(job)
    )
    server = gateway.serve(rig, config)
    log = rig.write("access.log", _LOG_LINE)

    def run(*arguments: object) -> Figures:
        command, started = [*gateway.COMMAND, *map(str, arguments)], time.monotonic()
        result = subprocess.run(command, cwd=rig.folder, capture_output=True, text=True, timeout=60)
        if result.returncode:
            raise host.Failure(result.stderr.strip())
        return {"Time, ms": (time.monotonic() - started) * 1000}

    def after(before: str, *arguments: object) -> Figures:
        run(*before.split())
        return run(*arguments)

    run("backup", saved := rig.path("backup"))
    lines = (
        *("--help", "check", "schema", "key new-client"),
        *(f"explain GET http://{LOOPBACK}/api/items", "top"),
        *("usage client-0", "usage --all", "reset client-0", "reload", "ban client-1", "bans"),
        *("override client-0 monthly 2000/month", "overrides", "grant client-0 monthly 5"),
    )
    trials = {line: partial(run, *line.split()) for line in lines} | {
        "init": lambda: run("init", "-c", rig.path("new.toml")),
        "simulate, one line": partial(run, "simulate", log),
        "unban": partial(after, "ban client-2", "unban", "client-2"),
        "backup": lambda: run("backup", rig.path("backup")),
        "restore": partial(run, "restore", saved),
    }
    rows = in_turns(trials, rig.options.rounds)
    rows["run, to its first answer"] = {"Time, ms": server.startup_seconds * 1000}
    return Table("From starting `gateway` to its exit, with a small file and Redis.", rows)


SCENARIOS = {"commands": commands}

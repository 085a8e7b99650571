"""The machine: its tools, its cores, and what the kernel says of them."""

import os
import platform
import re
import resource
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

MIB = 2**20
NGINX_MODULES = Path("/usr/lib/nginx/modules")

_TOOLS = {
    "wrk": "wrk",
    "nginx": "nginx-light",
    "haproxy": "haproxy",
    "redis-server": "redis-server",
}
_FILES = {
    NGINX_MODULES / "ngx_http_lua_module.so": "libnginx-mod-http-lua",
    Path("/usr/share/lua/5.1/nginx/redis.lua"): "lua-nginx-redis",
}
# The soak holds 11,000 connections, and the gateway gives clients only part of its descriptors.
_DESCRIPTORS = 16_384

*LOAD_CORES, PROXY_CORE = sorted(os.sched_getaffinity(0))


class Failure(Exception):
    """Something that makes a figure impossible or untrue."""


def prepare() -> None:
    """Leave the proxy's core free: this process and its children keep to the others."""
    os.environ["PATH"] += os.pathsep + "/usr/sbin"
    missing = [package for tool, package in _TOOLS.items() if not shutil.which(tool)]
    missing += [package for path, package in _FILES.items() if not path.exists()]
    if missing:
        raise Failure(f"tools are missing; on Debian: apt-get install {' '.join(missing)}")
    if not LOAD_CORES:
        raise Failure("two cores are needed: one for the proxy, and one for its load")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < _DESCRIPTORS:
        raise Failure(f"{_DESCRIPTORS} descriptors are needed, and `ulimit -Hn` is {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.sched_setaffinity(0, LOAD_CORES)


def describe() -> str:
    model = _find(r"Model name:\s*(.+)", "lscpu")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = {
        "Python": platform.python_version(),
        # -P, so that it is the installed one, and not the checkout's.
        "gateway": _find(r"version (.+)", sys.executable, "-P", "-m", "gateway", "--version"),
        **{name: version(name) for name in ("aiohttp", "uvloop")},
        **{tool: _find(r"(\d+\.\d+\.\d+)", tool, "-v") for tool in _TOOLS},
    }
    return (
        f"{model} ({platform.machine()}), {len(LOAD_CORES) + 1} cores, {memory:.0f} GiB,"
        f" Linux {platform.release()}.\n"
        + ", ".join(f"{name} {number}" for name, number in versions.items())
        + "."
    )


def _find(pattern: str, *command: str) -> str:
    ran = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"})
    found = re.search(pattern, ran.stdout + ran.stderr)
    return found[1] if found else "unknown"


class Ticks(NamedTuple):
    """How some cores have spent their time since boot."""

    total: int
    idle: int
    stolen: int

    def busy_since(self, start: "Ticks") -> float:
        return 1 - (self.idle - start.idle) / max(1, self.total - start.total)

    def stolen_since(self, start: "Ticks") -> float:
        return (self.stolen - start.stolen) / max(1, self.total - start.total)


def ticks(*cores: int) -> Ticks:
    names = {f"cpu{core}" for core in cores}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    rows = [map(int, fields[:8]) for name, *fields in lines if name in names]
    spent = [sum(column) for column in zip(*rows, strict=True)]
    _user, _nice, _system, idle, waiting, _irq, _softirq, stolen = spent
    return Ticks(sum(spent), idle + waiting, stolen)


def cpu_seconds(pid: int) -> float:
    # What clock_getcpuclockid(3) returns. /proc counts in 10 ms, too coarse for an idle Redis.
    return time.clock_gettime(~pid << 3 | 2)


def resident_mib(pid: int, peak: bool = False) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    return int(fields["VmHWM" if peak else "VmRSS"].removesuffix("kB")) / 1024


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))

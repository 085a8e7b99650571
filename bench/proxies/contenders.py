"""Who takes part, under the names that the tables and the command line use."""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bench.proxies import haproxy, nginx, stock_aiohttp
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job, Proxy
from bench.rig import LOOPBACK, Rig, free_port


class Contender(NamedTuple):
    name: str
    start: Callable[[Rig, Job], Proxy]
    peer: str | None = None  # its name for --peers; the gateway always runs

    def chosen(self, rig: Rig) -> bool:
        return not self.peer or self.peer in rig.options.peers


def _stock_aiohttp(rig: Rig, job: Job) -> Proxy:
    port, origin = free_port(), f"http://{LOOPBACK}:{job.origin_port}"
    # -P, or the modules beside that file would hide the packages of the same name.
    command = (sys.executable, "-P", stock_aiohttp.__file__, LOOPBACK, port, origin)
    return Proxy(
        rig.serve(port, *command, job.burst, job.key_burst, job.refill_seconds, pinned=True)
    )


ON_MEMORY = Contender("gateway, memory", Gateway())
ON_REDIS = Contender("gateway, Redis", Gateway(redis=True))
LUA = Contender("nginx + Lua, a call per limit", partial(nginx.lua, calls="call_per_limit"), "lua")
LUA_ONCE = Contender("nginx + Lua, one call", partial(nginx.lua, calls="one_call"), "lua-one-call")
AIOHTTP = Contender("stock aiohttp", _stock_aiohttp, "aiohttp")
LIMIT_REQ = Contender("nginx limit_req", nginx.limit_req, "nginx")
HAPROXY = Contender("HAProxy stick tables", haproxy.stick_tables, "haproxy")

EVERYONE = (ON_REDIS, LUA, LUA_ONCE, ON_MEMORY, AIOHTTP, LIMIT_REQ, HAPROXY)
PEERS = [contender.peer for contender in EVERYONE if contender.peer]

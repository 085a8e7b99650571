"""A recipe on each store, through a reload, a drain, a kill and a Redis outage, under attack."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from bench import backends, host
from bench.load.worst_inputs import Case
from bench.rig import Rig, wait_until
from bench.suites.soak import origin
from bench.suites.soak.node import Node, write_recipe
from bench.suites.soak.recipes import Recipe
from bench.suites.soak.senders import Senders, worst_cases
from bench.table import Figures, Table

# Longer than any lease, so that those of the open requests run out.
_OUTAGE_SECONDS = 16
_UNSAVED_SECONDS = 1  # of the quota file, at a kill
# The allocator keeps some of what the largest inputs took.
_MEMORY_SLACK = 1.15
# The quota file and Redis's connections open as they are needed.
_DESCRIPTOR_SLACK = 6


class Run:
    """With Redis there are two gateways, and the first is never restarted."""

    def __init__(self, rig: Rig, recipe: Recipe, url: str, cases: list[Case], fleet: bool) -> None:
        self._rig, self._recipe = rig, recipe
        self.redis = backends.redis(rig, saves=True) if fleet else None
        text = write_recipe(rig, recipe, self.redis)
        self.nodes = [Node(rig, text, url, self.redis) for _ in range(2 if fleet else 1)]
        self.senders = Senders(recipe, self.nodes, cases)
        self._redis_due = 0.0
        self._cold = host.descriptors(self.nodes[0].server.pid)

    def mishaps(self) -> list[Callable[[], object]]:
        first, last = self.nodes[0], self.nodes[-1]
        restart = [last.drain, last.start]
        outage = [self._stop_redis, first.reload, *restart, self._start_redis] if self.redis else []
        return [first.reload, *restart, last.kill, last.start, *outage]

    async def endure(self, mishaps: list[Callable[[], object]]) -> float:
        """Returns the first gateway's memory, once all are at rest."""
        async with self.senders.sending():
            for mishap in mishaps:
                await asyncio.sleep(self._rig.options.seconds)
                await asyncio.to_thread(mishap)
            await self.senders.send_every_case(self.nodes[0])
        for node in self.nodes:
            await asyncio.to_thread(wait_until, node.is_at_rest, "every slot to be freed")
            closed = partial(self._has_closed_all, node)
            await asyncio.to_thread(wait_until, closed, "every descriptor to be closed")
        return host.resident_mib(self.nodes[0].server.pid)

    def judge(self, warm_mib: float, last_mib: float) -> tuple[Figures, list[str]]:
        senders, recipe, killed = self.senders, self._recipe, self.nodes[-1]
        figures = {
            "Served": len(senders.served),
            "Failed": senders.failures.total(),
            "Cut by the kill": senders.cut,
            "Hostile requests": senders.hostile.total(),
            "Memory added, MiB": last_mib - warm_mib,
        }
        logs = "".join(log.read_text() for log in self._rig.folder.glob("*server.log"))
        promises = {
            f"honest requests failed: {dict(senders.failures)}": not senders.failures,
            "a hostile request got 500": not senders.hostile[500],
            "the hostile sender was never refused": senders.hostile[429],
            "memory grew": last_mib <= warm_mib * _MEMORY_SLACK,
            "a traceback was logged": "Traceback" not in logs,
            "the script failed in Redis": "user_script" not in logs,
        }
        if recipe.billed:
            extra = self.nodes[0].used(recipe.billed) / recipe.price - len(senders.served)
            ages = (killed.killed_at - at for node, at in senders.served if node is killed)
            unsaved = 0 if self.redis else sum(abs(age) < _UNSAVED_SECONDS for age in ages)
            figures["Billed, less served"] = float(extra)
            promises["what was billed is not what was served"] = -unsaved <= extra <= senders.cut
        return figures, [fault for fault, kept in promises.items() if not kept]

    def _has_closed_all(self, node: Node) -> bool:
        return host.descriptors(node.server.pid) <= self._cold + _DESCRIPTOR_SLACK

    def _stop_redis(self) -> None:
        self.redis.stop()
        self._redis_due = time.monotonic() + _OUTAGE_SECONDS

    def _start_redis(self) -> None:
        time.sleep(max(0, self._redis_due - time.monotonic()))
        self.redis = backends.redis(self._rig, self.redis.port, saves=True)


async def _soak(rig: Rig, recipe: Recipe, fleet: bool) -> tuple[Figures, list[str]]:
    cases = worst_cases()
    async with origin.serve([case.response for case in cases]) as url:
        run = await asyncio.to_thread(Run, rig, recipe, url, cases, fleet)
        warm_mib = await run.endure(run.mishaps())
        return run.judge(warm_mib, await run.endure([run.nodes[0].reload]))


def soak(recipe: Recipe, rig: Rig) -> Table:
    table = Table(
        "The recipe through a reload, a drain and a kill; on Redis, as two gateways, also through"
        " an outage with a reload and a drain in it. Beside the honest users are a flood, slow"
        " uploads, idle sockets and the worst inputs. Memory is what a second attack added.",
        {},
    )
    for store, fleet in ("memory", False), ("Redis", True):
        with Rig(rig.options) as own:
            table.rows[store], faults = asyncio.run(_soak(own, recipe, fleet))
        table.faults += [f"{store}: {fault}" for fault in faults]
    return table

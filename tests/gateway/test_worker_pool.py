"""Which silent worker the supervisor kills."""

import asyncio
import os
import sys
from types import SimpleNamespace

import pytest

from gateway.runtime import worker_pool
from gateway.runtime.worker_pool import ProcessPool


@pytest.mark.parametrize(
    ("cpu_a_wait", "answers_after", "waits", "killed"),
    [(0, None, 1, True), (9, 3, 3, False), (9, None, 6, True)],
    ids=["frozen", "busy", "in-an-endless-loop"],
)
async def test_a_busy_worker_is_not_a_stuck_one(
    monkeypatch, cpu_a_wait, answers_after, waits, killed
):
    readings, signals, answer = [], [], asyncio.Future()

    def cpu_seconds(pid):  # read before and after each wait
        readings.append(pid)
        if (len(readings) + 1) // 2 == answers_after and not answer.done():
            answer.set_result("here")
        return len(readings) // 2 * cpu_a_wait

    monkeypatch.setattr(worker_pool, "_STUCK_AFTER", 0.01)
    monkeypatch.setattr(worker_pool, "_cpu_seconds", cpu_seconds)
    pool = ProcessPool(None, [])
    pool._callers[0] = SimpleNamespace(call=lambda method: answer)
    pool._processes[0] = SimpleNamespace(pid=1, send_signal=signals.append)
    assert await pool.ask("ping") == ([] if killed else ["here"])
    assert ((len(readings) + 1) // 2, bool(signals)) == (waits, killed)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_cpu_time_of_a_process_is_read():
    before, read, after = os.times(), worker_pool._cpu_seconds(os.getpid()), os.times()
    assert 0 < sum(before[:2]) - 0.02 <= read <= sum(after[:2]) + 0.02

import asyncio
import gc
import weakref

from multidict import CIMultiDict, CIMultiDictProxy

from gateway.addresses import LOOPBACK
from gateway.config.loading import load
from gateway.http.request import describe_request
from gateway.limiter.admission import Admission
from gateway.limiter.limiter import Limiter, LimiterState
from policies.changes.copy import Changes
from policies.stores.memory import MemoryStore

TOML = """
server.trusted_proxies = ["127.0.0.1"]
upstreams.api.url = "http://127.0.0.1:1"
keys = { unlisted = "accept", from = "header:X-API-Key" }
limits.plan = { per = "client", rate = "9/min", match.path = "/api/**" }
"""


class Sender:
    def __init__(self):
        self.decided = asyncio.get_running_loop().create_future()
        self.on_decision = self.decided.set_result


async def remaining(limiter, request):
    admission = Admission(limiter, request, sender := Sender())
    admission.start()
    verdict = (await sender.decided).verdict
    admission.finish(200, True)
    return verdict.status(0).remaining


async def test_a_replaced_configuration_is_freed_and_its_counts_are_kept(tmp_path):
    (path := tmp_path / "gateway.toml").write_text(TOML)
    headers = CIMultiDictProxy(CIMultiDict({"X-API-Key": "k", "X-Forwarded-For": "192.0.2.1"}))
    request, store = describe_request("GET", "/api/a", "", headers, LOOPBACK, True), MemoryStore()
    state = LimiterState(store, Changes())
    limiter = Limiter(load(path), state)
    assert await remaining(limiter, request) == 8
    old = weakref.ref(limiter.settings)
    limiter = Limiter(load(path), state, limiter)
    gc.collect()
    assert old() is None
    assert await remaining(limiter, request) == 7

"""What it costs to read an LLM's usage from its responses."""

import json
from collections.abc import Callable
from dataclasses import replace

from bench import backends, host
from bench.load.client import Client
from bench.load.traffic import Traffic, identity
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job, Proxy
from bench.rig import Rig
from bench.rounds import Trial, in_turns
from bench.table import Figures, Rows, Table, with_ratios
from bench.trials import RATE, WARM_UP, Meter, throughput

_TOKENS = 10**9
_USED = 200  # by each of the origin's answers
_LIMIT = f'[limits.tokens]\nper = "client"\nquota = "{_TOKENS}/month"\n'
_CASES = {"unmetered": f"cost = {_USED}\n", "metered": 'cost_from = "llm"\n'}
_CHAT = {"model": "large", "stream": True, "messages": [{"role": "user", "content": "word " * 99}]}
_EMBED = {"model": "large", "input": ["word " * 20] * 20}


def _check_charge(client: Client, path: str, body: str) -> None:
    """A meter that found nothing would be measured as a fast one."""
    client.ask(path, identity(0), "POST", body)
    usage = json.loads(client.ask("/usage", identity(0)))
    if (tokens := usage["limits"]["tokens"])["used"] != _USED:
        raise host.Failure(f"a call should have cost {_USED} tokens: {tokens}")


def _compare(rig: Rig, path: str, body: str, prepare: Callable[[Proxy], Trial]) -> Rows:
    job, trials, cold = Job(backends.origin(rig).port), {}, {}
    for name, cost in _CASES.items():
        proxy = Gateway(redis=True, server='usage_path = "/usage"\n', more=_LIMIT + cost)(rig, job)
        cold[name] = proxy.server.pid, host.resident_mib(proxy.server.pid)
        _check_charge(Client(rig, proxy.port), path, body)
        trials[name] = prepare(proxy)
    rows = with_ratios(in_turns(trials, rig.options.rounds), "unmetered")
    for name, (pid, before) in cold.items():
        rows[name]["Peak memory added, MiB"] = host.resident_mib(pid, peak=True) - before
    return rows


def _streams(rig: Rig, query: str, manner: str, warm_up: int = WARM_UP) -> Table:
    body = json.dumps(_CHAT)
    traffic = Traffic(folder="/api/events", suffix=f"/v1/chat/completions{query}", body=body)
    path = f"{traffic.folder}/0{traffic.suffix}"
    rows = _compare(rig, path, body, lambda proxy: throughput(rig, proxy, traffic, warm_up=warm_up))
    caption = f"Chat streams of {backends.EVENTS_A_STREAM} events, {manner}."
    return Table(f"{caption} The client does not ask for usage, so the gateway does.", rows)


def llm_stream(rig: Rig) -> Table:
    return _streams(rig, "", "sent without a pause")


def llm_paced(rig: Rig) -> Table:
    # A stream takes a good part of a second, and those that a run's end cuts are not counted.
    with Rig(replace(rig.options, seconds=max(rig.options.seconds, 8))) as longer:
        return _streams(longer, "?pause=0.001", "each sent by itself, as a model does", 200)


def llm_embeddings(rig: Rig) -> Table:
    path, body = "/api/embed/v1/embeddings", json.dumps(_EMBED)

    def prepare(proxy: Proxy) -> Trial:
        client = Client(rig, proxy.port)

        def trial() -> Figures:
            meter, count = Meter(proxy), 0
            while meter.seconds < rig.options.seconds:
                client.drain(path, "POST", body)
                count += 1
            return {RATE: count / meter.seconds} | meter.costs(count)

        return trial

    caption = f"Embeddings responses of {backends.EMBEDDINGS_MIB} MiB, one at a time."
    return Table(caption, _compare(rig, path, body, prepare))


SCENARIOS = {"llm-stream": llm_stream, "llm-paced": llm_paced, "llm-embeddings": llm_embeddings}

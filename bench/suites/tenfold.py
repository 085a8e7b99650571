"""Each input at its usual size and at ten times that. No cost may grow faster than its input."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jwt

from bench import backends
from bench.load.client import Client
from bench.load.traffic import API_HEADERS, CALLERS, REALISTIC, Traffic, address, identity
from bench.load.wrk import Wrk
from bench.proxies import gateway
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job
from bench.rig import Rig, free_port
from bench.rounds import Trial, in_turns
from bench.table import Figures, Rows, Table
from bench.trials import PROXY_CPU, throughput

_PLAIN = Gateway(redis=True)
_REQUESTS = replace(REALISTIC, urls=CALLERS)
_SECRET = "a secret that only the benchmark uses"
_QUOTA = '[limits.monthly]\nper = "client"\nquota = "1000000000/month"\n'
_WARM_UP = 2_000

Case = tuple[Gateway, Traffic]


def _request_fields(times: int) -> Case:
    more = {f"X-Context-{n}": "c" * 30 for n in range(12 * (times - 1))}
    return _PLAIN, replace(_REQUESTS, headers=API_HEADERS | more)


def _url(times: int) -> Case:
    suffix = "/items" + "/s%C3%A9ction" * 2 * times + "?user=CALLER" + "&tag=blue" * 3 * times
    return replace(_PLAIN, last_per="query:user"), replace(_REQUESTS, suffix=suffix)


def _cookies(times: int) -> Case:
    cookies = "; ".join(f"cookie{n}={'c' * 60}" for n in range(8 * times - 1))
    others = {name: value for name, value in API_HEADERS.items() if name != "Cookie"}

    def with_cookies(caller: int) -> dict[str, str]:
        return identity(caller) | {"Cookie": f"{cookies}; session={caller:032x}"}

    traffic = replace(_REQUESTS, identity=with_cookies, headers=others)
    return replace(_PLAIN, last_per="cookie:session"), traffic


def _response_fields(times: int) -> Case:
    return _PLAIN, _REQUESTS if times == 1 else replace(_REQUESTS, folder="/api/long-head")


def _token(times: int) -> Case:
    def holder(caller: int) -> dict[str, str]:
        claims = {"sub": f"client-{caller}", "scope": "read:items " * 30 * times}
        bearer = f"Bearer {jwt.encode(claims, _SECRET)}"
        return {"X-Forwarded-For": address(caller), "Authorization": bearer}

    verifying = replace(_PLAIN, clients=0, more=f'[keys.jwt]\nsecret = "{_SECRET}"\n')
    return verifying, replace(_REQUESTS, identity=holder)


def _limits_met(times: int) -> Case:
    more = (f'[limits.more{n}]\nper = "client"\nrate = "80000/day"\n' for n in range(3 * times - 3))
    return replace(_PLAIN, more="".join(more)), _REQUESTS


def _json_body(times: int) -> Case:
    items = [{"id": n, "note": f"line {n} of the order", "paid": True} for n in range(35 * times)]
    body = json.dumps({"items": items, "user": "user-CALLER"})
    return replace(_PLAIN, last_per="json:/user"), replace(_REQUESTS, body=body)


def _form(times: int) -> Case:
    body = "".join(f"field{n}=some+text%21&" for n in range(10 * times)) + "user=user-CALLER"
    headers = API_HEADERS | {"Content-Type": "application/x-www-form-urlencoded"}
    return replace(_PLAIN, last_per="form:user"), replace(_REQUESTS, body=body, headers=headers)


def _chat(messages: int, events: int) -> Case:
    conversation = [{"role": "user", "content": "word " * 99}] * messages
    body = json.dumps({"model": "large", "stream": True, "messages": conversation})
    suffix = f"/v1/chat/completions?events={events}"
    metering = replace(_PLAIN, more=_QUOTA + 'cost_from = "llm"\n')
    return metering, Traffic(folder="/api/events", suffix=suffix, body=body)


_INPUTS: dict[str, Callable[[int], Case]] = {
    "12 request fields": _request_fields,
    "11 response fields": _response_fields,
    "A URL of 90 bytes, with escapes": _url,
    "8 cookies, one of them counted by": _cookies,
    "A JWT of 550 bytes": _token,
    "3 limits met": _limits_met,
    "A JSON body of 2 KiB, counted by": _json_body,
    "A form of 10 fields, counted by": _form,
    "A metered chat of 8 messages": lambda times: _chat(8 * times, 20),
    "A metered stream of 200 events": lambda times: _chat(1, 200 * times),
}


def _growth(rows: Rows, measure: str, unit: str) -> Figures:
    usual, tenfold = (row[measure] for row in rows.values())
    return {f"Usual, {unit}": usual, f"Tenfold, {unit}": tenfold, "Growth": tenfold / usual}


def tenfold(rig: Rig) -> Table:
    rows: Rows = {}
    for name, case_of in _INPUTS.items():
        with Rig(rig.options) as own:
            job, trials = Job(backends.origin(own).port), {}
            for times in 1, 10:
                start, traffic = case_of(times)
                trials[f"{name}, times {times}"] = throughput(
                    own, start(own, job), traffic, warm_up=_WARM_UP
                )
            rows[name] = _growth(in_turns(trials, rig.options.rounds), PROXY_CPU, "µs")
    return Table("The gateway's CPU for a request, on Redis.", rows)


def _admin_calls(rig: Rig, job: Job, clients: int) -> dict[str, Trial]:
    """Every client has used a quota. A tenth have an override, and as many addresses a ban."""
    port = free_port()
    proxy = replace(_PLAIN, clients=clients, more=_QUOTA + gateway.admin(port))(rig, job)
    Wrk(rig, proxy.port, Traffic(callers=clients)).send(2 * clients).result().all_allowed()
    admin = Client(rig, port)

    def call(method: str, path: str, document: object = None) -> Figures:
        headers = gateway.AS_ADMIN | {"Content-Type": "application/json"}
        started = time.perf_counter()
        admin.ask(path, headers, method, json.dumps(document) if document else None)
        return {"ms": (time.perf_counter() - started) * 1000}

    for n in range(clients // 10):
        call("POST", "/api/bans", {"who": address(clients + n)})
        call("PUT", f"/api/overrides/monthly/client-{n}", {"number": "2000/month"})
    reads = "/metrics /api/status /api/top /api/history /api/fleet /api/quotas /api/usage/client-1"
    reads += " /api/usage /api/bans /api/overrides /api/backup"
    calls = [
        *(("GET", path) for path in reads.split()),
        ("DELETE", "/api/usage/client-1"),
        ("POST", "/api/bans", {"who": "client-2"}),
        ("PUT", "/api/overrides/monthly/client-3", {"number": "3000/month"}),
        ("POST", "/api/grants", {"client": "client-4", "limit": "monthly", "units": 5}),
        ("POST", "/api/reload"),
    ]
    return {" ".join(each[:2]): partial(call, *each) for each in calls}


def admin_api(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port)
    usual, large = (_admin_calls(rig, job, times * CALLERS) for times in (1, 10))
    rows = {
        name: _growth(
            in_turns({name: usual[name], f"{name}, times 10": large[name]}, rig.options.rounds),
            "ms",
            "ms",
        )
        for name in usual
    }
    return Table(f"One call, with {CALLERS:,} clients on Redis and with ten times as many.", rows)


SCENARIOS = {"tenfold": tenfold, "admin-api": admin_api}

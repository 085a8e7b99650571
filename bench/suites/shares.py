"""Throughput with a feature, as a share of that without it: on Redis, with realistic heads."""

import asyncio
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import IPv4Address
from statistics import median
from timeit import repeat

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm
from mmdb_writer import MMDBWriter
from netaddr import IPSet
from redis import Redis

from bench import backends, host
from bench.distance import Distance
from bench.load.client import Client
from bench.load.traffic import API_HEADERS, CALLERS, REALISTIC, Traffic, address, identity
from bench.proxies import gateway
from bench.proxies.contenders import LUA
from bench.proxies.gateway import Gateway
from bench.proxies.job import Job, Proxy
from bench.rig import LOOPBACK, Rig, Server, free_port
from bench.rounds import Trial, Worst, in_turns
from bench.table import Figures, Rows, Table, with_ratios
from bench.trials import throughput
from gateway.addresses import LOOPBACK as LOOPBACK_ADDRESS
from gateway.config.visitors import Visitors
from gateway.identity.visitors import VisitorCookies
from policies.changes.model import PAGE, Change, Swap
from policies.changes.redis import RedisChanges
from policies.clock import wall_clock
from policies.stores.redis.client import RedisClient
from policies.stores.redis.link import parse_location

_PLAIN = Gateway(redis=True)
_SECRET = "a secret that only the benchmark uses"
_RANGES, _BANS = 500_000, 100_000
_FIRST_BLOCKED = IPv4Address("64.0.0.0")  # only ever written in a header
_NETWORKS, _SYSTEMS = 20_000, 1_000  # more networks than a cache of addresses holds
_PROBE_PAUSE = 0.002
_SAAS_USERS, _USERS_AN_ORGANISATION = 4_000, 4


def _shares(rig: Rig, traffic: Traffic, cases: dict[str, Gateway]) -> Rows:
    """Ratios are to the first case."""
    with Rig(rig.options) as own:
        job = Job(backends.origin(own).port)
        trials = {name: throughput(own, start(own, job), traffic) for name, start in cases.items()}
        return with_ratios(in_turns(trials, rig.options.rounds), next(iter(cases)))


def sources(rig: Rig) -> Table:
    def with_session(caller: int) -> dict[str, str]:
        cookie = f"session={caller:032x}; region=eu-west"
        return identity(caller) | {"X-Forwarded-For": address(caller << 8), "Cookie": cookie}

    traffic = replace(
        REALISTIC,
        identity=with_session,
        folder="/api/v2/projects/CALLER/items",
        suffix="?limit=50&user=user-CALLER",
        headers={name: value for name, value in API_HEADERS.items() if name != "Cookie"},
    )
    cases = {
        "plain": _PLAIN,
        "path": replace(_PLAIN, last_per="path:id", last_path="/api/v2/projects/{id}/**"),
        "query": replace(_PLAIN, last_per="query:user"),
        "cookie": replace(_PLAIN, last_per="cookie:session"),
        "subnet": replace(_PLAIN, last_per="ip/24"),
        # Under another name than the one that these requests have, so that each needs an id made.
        "request ids": replace(_PLAIN, more='[responses]\nrequest_id = "X-Correlation-Id"\n'),
    }
    caption = "The third limit counts by client, or by one of 1,000 values from elsewhere."
    return Table(caption, _shares(rig, traffic, cases))


def asn(rig: Rig) -> Table:
    writer, path = MMDBWriter(6, ipv4_compatible=True), rig.path("asn.mmdb")
    for network in range(_NETWORKS):
        number = 64_512 + network % _SYSTEMS
        record = {"autonomous_system_number": number, "autonomous_system_organization": "Example"}
        writer.insert_network(IPSet([f"{_FIRST_BLOCKED + (network << 8)}/24"]), record)
    writer.to_db_file(str(path))

    def crawler(caller: int) -> dict[str, str]:
        forwarded = _FIRST_BLOCKED + (caller << 8)
        return identity(caller % CALLERS) | {"X-Forwarded-For": str(forwarded)}

    by_asn = replace(_PLAIN, last_per="asn", more=f'[geo]\nfiles = "{path}"\n')
    rows: Rows = {}
    for count in CALLERS, _NETWORKS:
        cases = {f"plain, {count:,} addresses": _PLAIN, f"asn, {count:,} addresses": by_asn}
        rows |= _shares(rig, replace(REALISTIC, callers=count, urls=count, identity=crawler), cases)
    caption = (
        f"The third limit counts by client, or by `asn` in a database of {_NETWORKS:,} networks."
        " With the larger number of addresses, no lookup is in the cache."
    )
    return Table(caption, rows)


def visitor(rig: Rig) -> Table:
    cookies = VisitorCookies(Visitors(secret=_SECRET))

    def with_cookie(caller: int) -> dict[str, str]:
        ours = cookies.issue(LOOPBACK_ADDRESS, False).partition(";")[0]
        return identity(caller % CALLERS) | {"Cookie": f"{API_HEADERS['Cookie']}; {ours}"}

    headers = {name: value for name, value in API_HEADERS.items() if name != "Cookie"}
    checking = replace(_PLAIN, more=f'[visitors]\nsecret = "{_SECRET}"\n')
    rows: Rows = {}
    for count in CALLERS, REALISTIC.urls:
        identities = list(map(with_cookie, range(count)))
        traffic = replace(
            REALISTIC, callers=count, identity=identities.__getitem__, headers=headers
        )
        cases = {f"plain, {count:,} cookies": _PLAIN, f"checked, {count:,} cookies": checking}
        rows |= _shares(rig, traffic, cases)
    caption = (
        "Every request has a visitor's cookie, which [visitors] checks and takes out."
        " With the larger number of cookies, no signature is in the cache."
    )
    return Table(caption, rows)


def _token_holder(caller: int, claims: dict[str, object], *signing: object) -> dict[str, str]:
    token = jwt.encode(claims | {"exp": int(time.time()) + 86_400}, *signing)
    return {"X-Forwarded-For": address(caller), "Authorization": f"Bearer {token}"}


def claim(rig: Rig) -> Table:
    tokens = [
        _token_holder(n, {"sub": f"client-{n}", "team": f"team-{n}"}, _SECRET)
        for n in range(CALLERS)
    ]
    plain = replace(_PLAIN, clients=0, more=f'[keys.jwt]\nsecret = "{_SECRET}"\n')
    cases = {"plain": plain, "claim": replace(plain, last_per="claim:team")}
    rows = _shares(rig, replace(REALISTIC, identity=tokens.__getitem__), cases)
    return Table("Callers have JWTs. The third limit counts by client, or by a claim.", rows)


def json_body(rig: Rig) -> Table:
    items = [{"id": n, "name": f"item {n}", "tags": ["a", "b"], "price": 9.5} for n in range(31)]
    body = json.dumps({"items": items, "user": "user-CALLER"})
    traffic = replace(REALISTIC, body=body)
    cases = {"plain": _PLAIN, "JSON body": replace(_PLAIN, last_per="json:/user")}
    caption = (
        f"POSTs of {len(body):,} bytes. The third limit counts by client, or by the last field."
    )
    return Table(caption, _shares(rig, traffic, cases))


def breakdown(rig: Rig) -> Table:
    quota = '[limits.monthly]\nper = "client"\nquota = "1000000000/month"\n'
    parts = 'breakdown = ["day", "key", "host"]\n'
    cases = {"quota": replace(_PLAIN, more=quota), "breakdown": replace(_PLAIN, more=quota + parts)}
    caption = (
        f"A monthly quota for {CALLERS:,} clients, without a `breakdown` and with three parts."
    )
    return Table(caption, _shares(rig, REALISTIC, cases))


def _blocked(number: int) -> str:
    """Apart, so that no two ranges merge into one."""
    return str(_FIRST_BLOCKED + (number << 9))


def _denying(rig: Rig, count: int, in_file: bool = True) -> Gateway:
    ranges = [f"{_blocked(n)}/24" for n in range(count)]
    listed = "file:" + str(rig.write("blocked.txt", "\n".join(ranges))) if in_file else ranges
    return replace(_PLAIN, first_routes=f"[[routes]]\nip = {json.dumps(listed)}\ndeny = true\n")


async def _store_bans(redis: Server) -> None:
    """Straight into the store, since the admin API takes one at a time. A tenth are ranges."""
    client = RedisClient(parse_location(f"redis://{LOOPBACK}:{redis.port}"), "gateway", timeout=10)
    store = RedisChanges(client)
    for first in range(0, _BANS, PAGE):
        subjects = (_blocked(n) + "/24" * (n % 10 == 0) for n in range(first, first + PAGE))
        bans = (Change("ban", "", who, wall_clock(), reason="a scanner") for who in subjects)
        await store.swap([Swap(ban.id, "", ban) for ban in bans])
    await client.close()


def blocklists(rig: Rig) -> Table:
    job, holding_bans = Job(backends.origin(rig).port), backends.redis(rig)
    asyncio.run(_store_bans(holding_bans))
    blocking = {
        f"{_RANGES:,} ranges in a file": _denying(rig, _RANGES)(rig, job),
        f"{_BANS:,} bans": _PLAIN.start(rig, job, holding_bans),
    }
    for name, proxy in blocking.items():
        stranger = identity(0) | {"X-Forwarded-For": _blocked(_BANS - 1)}
        if Client(rig, proxy.port).status("/api/items/", stranger) != 403:
            raise host.Failure(f"{name}: a blocked address was let in")
    proxies = {"plain": _PLAIN(rig, job), **blocking}
    trials = {name: throughput(rig, proxy, REALISTIC) for name, proxy in proxies.items()}
    rows = with_ratios(in_turns(trials, rig.options.rounds), "plain")
    for name, proxy in proxies.items():
        rows[name]["Memory, MiB"] = host.resident_mib(proxy.server.pid)
        rows[name]["Start to first answer, s"] = proxy.server.startup_seconds
    return Table("Callers that none of the entries blocks.", rows)


def reload(rig: Rig) -> Table:
    job = Job(backends.origin(rig).port, burst=2_000_000, key_burst=2_000_000, refill_seconds=60)

    def prepare(denying: Gateway) -> Trial:
        admin_port = free_port()
        proxy = replace(denying, more=gateway.admin(admin_port))(rig, job)
        admin, probe = Client(rig, admin_port), Client(rig, proxy.port)
        probe.ask("/api/items/", identity(0))

        def trial() -> Figures:
            started, waits = time.monotonic(), []
            with ThreadPoolExecutor(1) as pool:
                reloading = pool.submit(admin.ask, "/api/reload", gateway.AS_ADMIN, "POST")
                while not reloading.done():
                    waits.append(probe.time("/api/items/", identity(0)))
                    time.sleep(_PROBE_PAUSE)
            reloading.result()
            seconds = time.monotonic() - started
            return {"Probe's worst latency, ms": Worst(max(waits) * 1000), "Reload, s": seconds}

        return trial

    trials = {
        "50,000 ranges in gateway.toml": prepare(_denying(rig, 50_000, in_file=False)),
        f"{_RANGES:,} ranges in a file": prepare(_denying(rig, _RANGES)),
    }
    caption = "A probe calls while the gateway reloads, on the one core."
    return Table(caption, in_turns(trials, rig.options.rounds))


def decide(rig: Rig) -> Table:
    job, port = Job(backends.origin(rig).port), free_port()
    deciding = f'[decide]\nlisten = "{LOOPBACK}:{port}"\nproxy = "nginx"\n'
    proxy = replace(_PLAIN, more=deciding)(rig, job)
    questions = replace(REALISTIC, asks=True)
    trials = {
        "proxying": throughput(rig, proxy, REALISTIC),
        "deciding": throughput(
            rig, Proxy(replace(proxy.server, port=port), proxy.redis), questions
        ),
    }
    rows = with_ratios(in_turns(trials, rig.options.rounds), "proxying")
    return Table("One gateway, through each of its listeners; it is asked as nginx asks.", rows)


def distant_redis(rig: Rig) -> Table:
    job, trials, pings = Job(backends.origin(rig).port), {}, {}
    for delay in (0, 1, 5):
        redis = backends.redis(rig)
        redis = Distance(rig, redis, delay / 1000).server if delay else redis
        with Redis(LOOPBACK, redis.port) as client:
            ping = median(repeat(client.ping, number=1, repeat=21)) * 1000
        proxy = _PLAIN.start(rig, job, redis)
        for connections in (64, 512) if delay == 5 else (64,):
            name = f"{delay} ms away, {connections} connections"
            trials[name] = throughput(rig, proxy, replace(REALISTIC, connections=connections))
            pings[name] = ping
    rows = with_ratios(in_turns(trials, rig.options.rounds), next(iter(trials)))
    rows = {name: row | {"PING, ms": pings[name]} for name, row in rows.items()}
    caption = (
        "Redis behind a relay that delays its replies. A connection has one request at a time."
    )
    return Table(caption, rows)


def saas(rig: Rig) -> Table:
    origin, redis = backends.origin(rig), backends.redis(rig)
    origin_url, issuer = f"http://{LOOPBACK}:{origin.port}", f"http://{LOOPBACK}/issuer"
    key = ec.generate_private_key(ec.SECP256R1())
    public = ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "1", "alg": "ES256"}
    key_set = rig.write("jwks.json", json.dumps({"keys": [public]}))
    variables = {
        "GATEWAY_UPSTREAM": origin_url,
        "GATEWAY_ADMIN_LISTEN": f"{LOOPBACK}:{free_port()}",
        "GATEWAY_EVENTS_URL": f"{origin_url}/hooks",
        "GATEWAY_EVENTS_SECRET": "c2VjcmV0" * 6,
        "REDIS_URL": f"redis://{LOOPBACK}:{redis.port}",
        "JWKS_URL": f"{origin_url}/api/files/{key_set.name}",
        "JWT_ISSUER": issuer,
        "JWT_AUDIENCE": "bench",
    }
    path = rig.path("gateway.toml")
    subprocess.run([*gateway.COMMAND, "init", "saas", "-c", path], check=True, capture_output=True)
    text = path.read_text().replace("# trusted_proxies", "trusted_proxies")
    text = re.sub(r"\$\{(\w+).*?\}", lambda found: variables.get(found[1], found[0]), text)
    if any(f"//{LOOPBACK}:" not in url for url in re.findall(r"(?m)^\w*url = .*", text)):
        raise host.Failure("the recipe calls a URL that this scenario does not replace")
    path.write_text(text)

    def user(number: int) -> dict[str, str]:
        claims = {"sub": f"user-{number}", "org_id": f"org-{number // _USERS_AN_ORGANISATION}"}
        claims |= {"plan": "pro", "iss": issuer, "aud": "bench"}
        return _token_holder(number, claims, key, "ES256", {"kid": "1"})

    users = list(map(user, range(_SAAS_USERS)))
    traffic = replace(REALISTIC, callers=_SAAS_USERS, identity=users.__getitem__)
    trials = {
        "gateway, SaaS recipe": throughput(rig, Proxy(gateway.serve(rig, path), redis), traffic)
    }
    if LUA.chosen(rig):
        trials[LUA.name] = throughput(rig, LUA.start(rig, Job(origin.port)), REALISTIC)
    caption = (
        f"`gateway init saas` with its own limits and numbers, and {_SAAS_USERS:,} users with JWTs,"
        " beside the three plain limits of nginx + Lua."
    )
    return Table(caption, with_ratios(in_turns(trials, rig.options.rounds), LUA.name))


SCENARIOS = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (
        sources,
        asn,
        visitor,
        claim,
        json_body,
        breakdown,
        blocklists,
        reload,
        decide,
        distant_redis,
        saas,
    )
}

"""`gateway simulate`, on the logs that people have."""

import bz2
import gzip
import json
import lzma
import resource
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pytest

from gateway.addresses import Networks
from gateway.simulation import findings
from gateway.simulation.formats import LineReader
from policies.model import SECOND, Rule
from tests.support.gateway import command

UPSTREAM = 'upstreams.api.url = "http://127.0.0.1:9000"\n'


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(toml, lines):
    Path("gateway.toml").write_text(UPSTREAM + toml)
    return json.loads(command("simulate", "--json", "-", input="".join(lines)).stdout)


def line(address, second, request="GET / HTTP/1.1", tail=' "-" "agent/1.0"'):
    return f'{address} - - [29/Jan/2025:10:00:{second:02} +0100] "{request}" 200 5{tail}\n'


LOG = "".join(
    [
        *[line("192.0.2.1", 5)] * 4,
        line("2001:db8:1::1", 20, tail=""),
        line("2001:db8:1::2", 10, "OPTIONS * HTTP/1.0"),
        "site.test:443 " + line("2001:db8:1::3", 20, "GET http://site.test/a HTTP/1.1"),
        line("192.0.2.9", 7, r"\x16\x03\x01"),
        "\n",
        "garbage\n",
    ]
)


@pytest.mark.parametrize("form", ["plain", "gzip", "xz", "bzip2", "windows", "stdin", "split"])
def test_simulate(form):
    Path("gateway.toml").write_text(f"""{UPSTREAM}
        limits.edge = {{ per = "ip", rate = "1/5s", burst = 2 }}
        limits.parallel = {{ per = "header:X-Tenant", in_flight = 1 }}
    """)
    saved = {
        "gzip": gzip.compress(LOG.encode()),
        "xz": lzma.compress(LOG.encode()),
        "bzip2": bz2.compress(LOG.encode()),
        "windows": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    }
    Path("log").write_bytes(saved.get(form, LOG.encode()))
    for index in 0, 1:
        Path(f"part{index}").write_text("".join(LOG.splitlines(keepends=True)[index::2]))
    names = {"stdin": ["-"], "split": ["part1", "part0"]}.get(form, ["log"])
    found = json.loads(command("simulate", "--json", *names, input=LOG).stdout)
    assert [found[key] for key in ("requests", "skipped", "refused")] == [7, 2, 2]
    edge = found["limits"]["edge"]
    assert edge["top"] == [{"subject": "192.0.2.1", "refused": 2}]
    assert (edge["share_of_subjects"], edge["burst_for_99_percent"], edge["cannot_evaluate"]) == (
        0.5,
        4,
        [],
    )
    assert len(found["limits"]["parallel"]["cannot_evaluate"]) == 2


def test_simulate_says_when_it_can_read_nothing():
    Path("gateway.toml").write_text(UPSTREAM)
    Path("cut.gz").write_bytes(gzip.compress(LOG.encode())[:-20])
    assert "cannot read cut.gz" in command("simulate", "cut.gz").stderr
    Path("bad.xz").write_bytes(lzma.compress(LOG.encode())[:20] + bytes(200))
    assert "cannot read bad.xz" in command("simulate", "bad.xz").stderr
    assert "none of the 2 lines" in command("simulate", "-", input="a\nb\n").stderr


class Visit(NamedTuple):
    address: str
    second: int
    method: str
    target: str
    status: int
    agent: str

    @property
    def at(self):
        return datetime(2025, 1, 29, 9, 0, self.second, tzinfo=UTC)

    @property
    def request(self):
        return f"{self.method} {self.target} HTTP/1.1"


def combined(visit, peer=None, more="", quote='\\"'):
    tail = ' "-" "{}"{}'.format(visit.agent.replace('"', quote), more)
    text = line(peer or visit.address, visit.second, visit.request, tail)
    return text.replace('" 200 ', f'" {visit.status} ')


def alb(visit):
    agent = visit.agent.replace('"', '\\"')
    return (
        f"h2 {visit.at:%FT%T.%fZ} app/lb/1 {visit.address}:4711 10.0.0.1:80 0.000 0.001 0.000"
        f' {visit.status} - 34 366 "{visit.method} https://site.test:443{visit.target} HTTP/2.0"'
        f' "{agent}" - - arn:tg "Root=1-2" "-" "-" 0 {visit.at:%FT%T.%fZ} "forward" "-" "-"\n'
    )


def caddy(visit, ts):
    headers = {"User-Agent": [visit.agent], "X-Forwarded-For": [visit.address]}
    request = {"remote_ip": "10.0.0.7", "method": visit.method, "uri": visit.target}
    request |= {"host": "site.test", "headers": headers}
    return {"logger": "http.log.access.log0", "ts": ts, "request": request, "status": visit.status}


FORMATS = {
    "main": lambda v: combined(v, "10.0.0.7", f' "198.51.100.66, {v.address}"', quote=r"\x22"),
    "main, direct": lambda v: combined(v, more=' "198.51.100.66"'),
    "main, with more": lambda v: combined(v, "10.0.0.7", f' 0.1 "{v.address}" "site.test"'),
    "host first": lambda v: "site.test " + combined(v),
    "address as host": lambda v: "198.51.100.1 " + combined(v),
    "forwarded first": lambda v: combined(v, f"{v.address}, 10.0.0.8, 10.0.0.7"),
    "forwarded first, with no spaces": lambda v: combined(v, f"unknown,{v.address},10.0.0.7"),
    "forwarded first, quoted": lambda v: combined(v, f'"{v.address}"'),
    "forwarded, after the host": lambda v: combined(v, f"site.test {v.address}, 10.0.0.7"),
    "forwarded, after the peer": lambda v: combined(v, f"10.0.0.7 {v.address}, 10.0.0.8"),
    "forwarded, before the peer": lambda v: combined(v, f"{v.address} 10.0.0.7"),
    "alb": alb,
    "caddy": lambda v: caddy(v, v.at.timestamp()),
    "caddy, milliseconds": lambda v: caddy(v, v.at.timestamp() * 1000),
    "traefik": lambda v: {
        "ClientHost": v.address,
        "StartUTC": f"{v.at:%FT%T}.000000000Z",
        "RequestMethod": v.method,
        "RequestPath": v.target,
        "RequestHost": "site.test",
        "DownstreamStatus": v.status,
        "request_User-Agent": v.agent,
        "msg": "",
    },
    "nginx json": lambda v: {
        "remote_addr": "10.0.0.7",
        "http_x_forwarded_for": v.address,
        "time_iso8601": v.at.isoformat(),
        "request": v.request,
        "status": str(v.status),
        "http_user_agent": v.agent,
    },
    "nginx json, in parts": lambda v: {
        "remote_addr": v.address,
        "msec": f"{v.at.timestamp():.3f}",
        "request_method": v.method,
        "request_uri": v.target,
        "status": v.status,
        "http_user_agent": v.agent,
    },
    "own": lambda v: {
        "event": "request",
        "timestamp": f"{v.at:%FT%T}.000Z",
        "ip": v.address,
        "method": v.method,
        "host": "site.test",
        "path": v.target.partition("?")[0],
        "status": v.status,
        "user_agent": v.agent,
    },
}
VISITS = [
    *(Visit("192.0.2.1", 5 + n // 3, "GET", f"/a?n={n}", 200, 'a "bot"') for n in range(9)),
    *(Visit("2001:db8::1", 20 + n, "POST", "/login", 401 if n else 200, "app") for n in range(4)),
]
LIMITS = """
    server.trusted_proxies = "private"
    limits.edge = { per = "ip", rate = "1/s", burst = 6 }
    limits.login = { per = "ip", rate = "2/h", match.path = "/login", refund_status = 200 }
    limits.agents = { per = "header:User-Agent", rate = "8/h", shadow = true }
"""


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_report(name):
    written = map(FORMATS[name], VISITS)
    lines = [each if isinstance(each, str) else json.dumps(each) + "\n" for each in written]
    found = report(LIMITS, lines)
    assert found == report(LIMITS, map(combined, VISITS))
    assert (found["requests"], found["skipped"], found["warnings"]) == (13, 0, [])
    assert {name: limit["top"] for name, limit in found["limits"].items()} == {
        "edge": [{"subject": "192.0.2.1", "refused": 1}],
        "login": [{"subject": "2001:db8::/64", "refused": 1}],
        "agents": [{"subject": 'a "bot"', "refused": 1}],
    }


STAMP = "2025-01-29T09:00:05.123456789Z"
WRAPPERS = {
    "docker": lambda text: json.dumps({"log": text, "stream": "stdout", "time": STAMP}) + "\n",
    "journald": lambda text: json.dumps({"MESSAGE": text.strip(), "_PID": "7"}) + "\n",
    "docker logs -t": f"{STAMP} {{}}".format,
    "compose": "web-1  | {}".format,
    "compose, in colour": "\x1b[36mweb_1 |\x1b[0m {}".format,
    "compose -t": f"web-1 | {STAMP} {{}}".format,
    "containerd": f"{STAMP} stdout F {{}}".format,
    "kubectl": "[pod/web-1/nginx] {}".format,
    "syslog": "Jan  9 09:00:05 web nginx: {}".format,
    "syslog, as sent": "<190>Jan 29 09:00:05 10.0.0.7 nginx[7]: {}".format,
    "rsyslog": f"{STAMP} web docker/web[7]: {{}}".format,
    "RFC 5424": f'<190>1 {STAMP} web nginx 7 - [a b="c"] {{}}'.format,
}


def fields_of(text):
    entry = LineReader(["user-agent"], Networks()).read(text)
    return entry.time, entry.peer.text, entry.target, entry.status, entry.host, entry.headers


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_format_is_read_inside_another_log(wrapper):
    for write in FORMATS.values():
        for each in map(write, (VISITS[0], VISITS[-1]._replace(address="2001:db8::"))):
            text = each if isinstance(each, str) else json.dumps(each) + "\n"
            assert fields_of(WRAPPERS[wrapper](text)) == fields_of(text)


@pytest.mark.parametrize("trusted, subjects", [("[]", 2), ('"private"', 1)])
def test_a_forwarded_list_whose_proxy_is_not_trusted_is_pointed_out(trusted, subjects):
    lines = [combined(visit, f"{visit.address}, 198.51.100.7") for visit in VISITS]
    found = report(LIMITS.replace('"private"', trusted), lines)
    assert found["limits"]["edge"]["subjects"] == subjects
    (warning,) = found["warnings"]
    assert "X-Forwarded-For list" in warning and "trusted_proxies" in warning


def steady(day, count):
    """A request each second."""
    return [
        line("192.0.2.1", n % 60).replace("29/Jan/2025:10:00", f"{day}/Jan/2025:10:{n // 60:02}")
        for n in range(count)
    ]


def test_logs_that_were_joined_give_no_false_refusals():
    toml = 'limits.a = { per = "ip", rate = "2/s" }'
    found = report(toml, steady(29, 500) + steady(28, 2000))
    assert (found["requests"], found["refused"], found["out_of_order"]) == (2500, 0, 0)
    found = report(toml, steady(29, 2000) + steady(28, 100))
    assert (found["requests"], found["refused"], found["out_of_order"]) == (2000, 0, 100)
    result = command("simulate", "-", input="".join(steady(29, 2000) + steady(28, 2000)))
    assert result.returncode == 1 and not result.stdout
    assert "goes back at line 2,001 of standard input, as when logs are joined" in result.stderr


def test_a_deny_route_refuses_and_a_queue_is_said_to_be_left_out():
    toml = """
        upstreams.api.queue.in_flight = 1
        routes = [{ path = "/login", deny = true }, { headers.X-Bad = "*", deny = true }, {}]
    """
    found = report(toml, map(combined, VISITS))
    assert (found["refused"], found["denied"]) == (4, 4)
    queue, route = found["cannot_evaluate"]
    assert "queue is not replayed" in queue and "routes[1]: the log lacks the header" in route
    shown = command("simulate", "-", input="".join(map(combined, VISITS))).stdout
    assert "4 of them by a deny route" in shown and queue in shown


@pytest.mark.parametrize(
    "per_hour, peaks, burst, heavy",
    [
        (60, [1] * 30 + [2, 3, 4] + [120, 400, 1239], 4, 3),
        (60, [1, 900], 1, 1),
        (180_000, [1] * 30 + [100, 120], 120, 0),  # pages with many assets
        (180_000, [1] * 30 + [120, 2000], 120, 1),
    ],
)
def test_the_heaviest_senders_do_not_set_the_burst(per_hour, peaks, burst, heavy):
    hour = 3600 * SECOND
    rule = Rule(
        limit="a", per="ip", algorithm="token_bucket", count=per_hour, period=hour, capacity=1
    )
    found = findings.Findings()
    for subject, peak in enumerate(peaks):
        for _ in range(peak):
            found.count(rule, 1, str(subject), 0)
    summary = found.summary()
    assert (summary["burst_for_99_percent"], summary["heavy_senders"]) == (burst, heavy)


@pytest.mark.parametrize("trusted, more", [("[]", ' "192.0.2.1"'), ('"private"', "")])
def test_a_log_of_one_balancer_is_pointed_out(trusted, more):
    lines = [combined(visit, "10.0.0.7", more) for visit in VISITS]
    (warning,) = report(f"server.trusted_proxies = {trusted}", lines)["warnings"]
    assert "private address 10.0.0.7" in warning
    assert ("trusted_proxies" in warning) == (trusted == "[]")
    assert warning in command("simulate", "-", input="".join(lines)).stdout


def test_a_broken_record_is_skipped_and_another_event_is_ignored():
    good = [record for write in FORMATS.values() if isinstance(record := write(VISITS[0]), dict)]
    odd = [None, [], {}, {"a": 1}, [1], 1.5, "", "9" * 400, True]
    broken = [record | {key: value} for record in good for key in record for value in odd]
    found = report(LIMITS, [json.dumps(record) + "\n" for record in broken])
    assert found["skipped"] > 100 and found["requests"] > 10
    others = [{"msg": "serving"}, caddy(VISITS[0], 1) | {"logger": "http.log.error"}, good[0]]
    found = report(LIMITS, [json.dumps(record) + "\n" for record in others])
    assert (found["requests"], found["skipped"]) == (1, 0)


def test_long_urls_are_not_all_held_at_once():
    Path("gateway.toml").write_text(UPSTREAM)
    megabyte = gzip.compress(line("192.0.2.1", 5, f"GET /{'a' * 100_000} HTTP/1.1").encode() * 10)
    Path("log.gz").write_bytes(megabyte * 300)
    cap = 250 << 20
    result = command(
        "simulate",
        "log.gz",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    assert result.stdout.startswith("3,000 requests")


def test_very_many_subjects_are_estimated_from_a_sample(monkeypatch):
    monkeypatch.setattr(findings, "MAX_SUBJECTS", 1000)
    rule = Rule(limit="a", per="ip", algorithm="token_bucket", count=1, period=SECOND, capacity=1)
    found = findings.Findings()
    for n in range(10_000):
        for _ in range(3 if n % 10 else 7):
            found.count(rule, 1, f"10.0.{n >> 8}.{n & 255}", 0)
    summary = found.summary()
    assert summary["subjects_estimated"] and 9000 < summary["subjects"] < 11_000
    assert (summary["requests"], summary["burst_for_99_percent"]) == (34_000, 7)


SCAN = [
    *(Visit("192.0.2.1", n, "GET", "/", 200, "browser") for n in range(10)),
    *(Visit("192.0.2.2", n, "GET", f"/{n}.php", 404, "scanner") for n in range(4)),
    *(Visit("192.0.2.2", n, "GET", "/", 200, "scanner") for n in (20, 30, 40)),
]


@pytest.mark.parametrize(
    "more, refused, banned",
    [("", 1, 0), (', ban = "30s"', 3, 1), (', ban = "30s", shadow = true', 0, 0)],
)
def test_statuses_are_counted_and_bans_last_on_the_logs_clock(more, refused, banned):
    toml = f'limits.a = {{ per = "ip", rate = "1/5s", burst = 3, count_status = "4xx"{more} }}'
    found = report(toml, map(combined, SCAN))
    limit = found["limits"]["a"]
    assert (found["refused"], limit["subjects_banned"], limit["requests"]) == (refused, banned, 17)
    assert limit["top"] == [{"subject": "192.0.2.2", "refused": refused or 1}]


def test_a_request_that_would_be_held_counts_and_is_not_refused():
    toml = 'limits.a = { per = "ip", rate = "1/s", burst = 1, max_wait = "2s" }'
    limit = report(toml, [line("192.0.2.1", 0)] * 5)["limits"]["a"]
    assert (limit["requests"], limit["refused"]) == (5, 2)


def test_conditions_use_what_the_log_has_and_name_what_it_lacks():
    toml = """
        limits.bots = { per = "global", rate = "1/h", match.user_agent = "*APP*" }
        limits.search = { per = "global", rate = "1/h", match.query.n = ["1", "2"] }
        limits.login = { per = ["form:user", "host", "cookie:id"], rate = "99/s" }
    """
    limits = report(toml, map(combined, VISITS))["limits"].values()
    found = [(limit["refused"], len(limit["cannot_evaluate"])) for limit in limits]
    assert found == [(3, 0), (1, 0), (0, 3)]

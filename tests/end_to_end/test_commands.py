"""The commands that need no running gateway, and the demo."""

import asyncio
import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gateway import command
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
UPSTREAM = 'upstreams.api.url = "http://127.0.0.1:9000"\n'


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_init_writes_the_starter_once_and_check_accepts_it():
    assert "gateway init" in command("check").stderr
    assert command("init").returncode == 0
    assert Path("gateway.toml").read_text() == (ROOT / "gateway.toml").read_text()
    Path("gateway.toml").rename("mine.toml")
    assert "already exists" in command("init", "-c", "mine.toml").stderr
    checked = command("check", env={"GATEWAY_CONFIG": "mine.toml"})
    assert (checked.returncode, checked.stderr) == (0, "")
    assert re.search(r"plan .* 5/s, burst 20 +60/min, burst 15 +50/s, burst 200", checked.stdout)


@pytest.mark.parametrize("name", ["check", "run"])
def test_a_wrong_file_gives_every_error_and_exit_2(name):
    Path("gateway.toml").write_text(
        UPSTREAM + 'server.workers = 2\nlimits.a = { per = "ip", rate = "x" }'
    )
    result = command(name)
    assert result.returncode == 2
    assert [line.split(": ")[:2] for line in result.stderr.splitlines()] == [
        ["gateway.toml", "server.workers = 2"],
        ["gateway.toml", 'limits.a.rate = "x"'],
    ]


def test_it_runs_as_a_module():
    assert "simulate" in subprocess.check_output([sys.executable, "-m", "gateway", "-h"], text=True)


async def test_the_demos_own_lines_work(start_gateway):
    gateway = await start_gateway(arguments=["demo", "--listen", "127.0.0.1:0"])
    await until(lambda: "/#token=" in gateway.log)
    lines = "\n".join(line for line in gateway.log.splitlines() if "curl " in line)
    output = await asyncio.to_thread(
        subprocess.check_output,
        ["bash", "-ec", lines],
        text=True,
        env=gateway.env | {"no_proxy": "*"},
    )
    for expected in '"limit": "plan"', '"client": "acme"', '"limit": "exports"', '"remaining": 0':
        assert expected in output


def test_explain_says_what_is_met_and_why_the_rest_is_not():
    Path("gateway.toml").write_text(f"""{UPSTREAM}
        clients.acme = {{ keys = "MARKER", tier = "pro" }}
        limits.edge = {{ per = "ip", rate = "9/s", tiers.pro = "unlimited" }}
        limits.office = {{ per = "ip", rate = "9/s", unless.ip = "192.0.2.0/24" }}
        limits.login = {{ per = "ip", rate = "1/s", match.path = "/login" }}
        limits.plan = {{ per = "client", rate = "9/s", costs = [{{ path = "/search", cost = 5 }}] }}
    """)
    arguments = "get", "https://api.test//Search?q", "-H", "X-API-Key: MARKER", "--ip", "192.0.2.1"
    output = " ".join(command("explain", *arguments).stdout.split())
    for expected in (
        "read as /search address 192.0.2.1 client acme tier pro",
        "plan acme 9/s 5",
        "edge tier pro is unlimited",
        "office its `unless` holds: from 192.0.2.0/24",
        "login it matches only /login",
    ):
        assert expected in output
    assert "MARKER" not in output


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


@pytest.mark.parametrize("form", ["plain", "gzip", "windows", "stdin", "split"])
def test_simulate(form):
    Path("gateway.toml").write_text(f"""{UPSTREAM}
        limits.edge = {{ per = "ip", rate = "1/5s", burst = 2 }}
        limits.parallel = {{ per = "header:X-Tenant", in_flight = 1 }}
    """)
    saved = {
        "gzip": gzip.compress(LOG.encode()),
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
    assert "none of the 2 lines" in command("simulate", "-", input="a\nb\n").stderr

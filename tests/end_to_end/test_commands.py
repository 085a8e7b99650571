"""The commands that need no running gateway, and the demo."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.config.loading import load
from gateway.config.problems import ConfigError
from gateway.handlers import proxy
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
    assert output.count("ms_at_origin") == 240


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
        "plan client acme 9/s 5",
        "edge tier pro is unlimited",
        "office its `unless` holds: from 192.0.2.0/24",
        "login it matches only /login",
    ):
        assert expected in output
    assert "MARKER" not in output


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["/checkout/pay", "--tier", "pro"], "priority 1 of 2: /checkout/**"),
        (["/", "--tier", "pro"], "priority 2 of 2: pro"),
        (["/"], "priority last"),
    ],
)
def test_explain_gives_the_place_in_a_queue(arguments, expected):
    Path("gateway.toml").write_text("""
        upstreams.api.url = "http://127.0.0.1:9000"
        upstreams.api.queue = { in_flight = 1, priority = [{ path = "/checkout/**" }, "pro"] }
        clients.acme = { keys = "k", tier = "pro" }
    """)
    assert expected in command("explain", "GET", *arguments).stdout


EXPLAINED = f"""{UPSTREAM}
    keys.lookup = "http://127.0.0.1:9000/keys"
    clients.bigco = {{ keys = "big", tier = "pro", limits.plan = "99/s" }}
    limits.plan = {{ per = "client", rate = "1/s", tiers.pro = "9/s" }}
    limits.login = {{ per = ["form:user", "ip/24"], rate = "5/h", match.path = "/login" }}
    limits.big = {{ per = "json:/model", rate = "2/h", match = {{ path = "/v1", json."/n" = 2 }} }}
    limits.scans = {{ per = "ip", rate = "3/h", count_status = 404 }}
"""


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["/", "-H", "X-API-Key: new"], "name it with --client"),
        (["/", "-H", "X-API-Key: new", "--client", "acme"], "plan client acme 1/s 1"),
        (["/", "--client", "acme", "--tier", "pro"], "plan client acme 9/s 1"),
        (["/", "--tier", "pro"], "plan client any-client 9/s 1"),
        (["/", "--tier", "prro"], 'did you mean "pro"?'),
        (["/", "--client", "bigco", "--tier", "free"], "pro: from its [clients] table"),
        (["/", "--client", "bigco"], "plan client bigco 99/s 1"),
        (["/", "--tier", "pro", "-H", "X-API-Key: big"], "key already names bigco"),
        (["/"], "scans ip 203.0.113.1 3/hour 1, if the status"),
        (["/login", "-d", "user=%41dmin"], "login form:user + ip/24 admin|203.0.113.0/24"),
        (["/login", "-d", "user=a&user=b"], "400 bad_request"),
        (["/v1", "-d", "@body.json"], "big json:/model gpt 2/hour 1"),
        (["/v1", "-d", '{"model": "gpt", "n": 1}'], "big it matches only"),
        (["/v1", "-d", "{"], "400 bad_request"),
        (["/v1", "-d", "@missing"], "cannot read missing"),
    ],
)
def test_explain_takes_a_client_a_tier_and_a_body(arguments, expected):
    Path("gateway.toml").write_text(EXPLAINED)
    Path("body.json").write_text('{"model": "GPT", "n": 2}')
    result = command("explain", "POST", *arguments)
    assert expected in " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    "upstream, warned",
    [
        ('url = "https://api.test"', True),
        ('url = "https://api.test", preserve_host = false', False),
        ('url = "https://api.test", preserve_host = true', False),
        ('url = "https://api.test", set_headers.Host = "api.test"', False),
    ],
)
def test_a_strict_check_fails_for_an_https_upstream_that_gets_the_clients_host(upstream, warned):
    Path("gateway.toml").write_text(f"upstreams.api = {{ {upstream} }}")
    strict = command("check", "--strict")
    assert (strict.returncode, "preserve_host = false" in strict.stderr) == (warned, warned)
    if warned:
        assert command("check").returncode == 0


@pytest.mark.parametrize(
    "text, named",
    [
        ("[log]\n\xa0\xa0access = true", "non-breaking space (U+00A0)"),
        ("[log]\naccess\xa0= true", "non-breaking space"),
        ("[log]\naccess =\u202ftrue", "narrow non-breaking space"),
        ("[log]\naccess = true\xa0# all", "non-breaking space"),
        ("[log]\u200b\naccess = true", "zero width space"),
        ("```toml\n[log]\n```", "Markdown code fence"),
        ("[log]\n  ~~~", "Markdown code fence"),
        ("[log]\naccess = True # a\xa0comment", "look at access"),
        ("[log]\naccess =", "look at access"),
    ],
)
def test_what_a_paste_brought_along_is_named(text, named):
    Path("gateway.toml").write_text(text)
    with pytest.raises(ConfigError, match=re.escape(named)):
        load(Path("gateway.toml"))


def test_check_names_the_limits_that_a_decision_for_another_proxy_leaves_out():
    Path("gateway.toml").write_text(f"""{UPSTREAM}
        decide = {{ listen = 8081, proxy = "caddy" }}
        limits.parallel = {{ per = "ip", in_flight = 1 }}
        limits.edge = {{ per = "ip", rate = "1/s" }}
    """)
    checked = command("check", "--strict")
    assert checked.returncode == 0 and "parallel" in checked.stderr and "edge" not in checked.stderr


@pytest.mark.parametrize("recipe", ["saas", "llm", "website"])
def test_init_writes_a_recipe_that_is_valid_once_the_variables_it_names_are_set(recipe):
    said = command("init", recipe).stdout
    written = re.sub(
        '"[0-9a-f]{64}"', '"${GATEWAY_VISITOR_SECRET}"', Path("gateway.toml").read_text()
    )
    assert written == (ROOT / f"gateway/recipes/{recipe}.toml").read_text()
    names = re.findall(r"\b[A-Z]+_[A-Z_]+", said)
    variables = {name: str(number) * 44 for number, name in enumerate(names)}
    checked = command("check", "--strict", env=variables)
    assert checked.returncode == 0, checked.stderr


async def test_the_version_and_the_first_log_line_say_which_build_is_running(start_gateway):
    gateway = await start_gateway('server.client_ip_header = "Forwarded"')  # which is warned of
    first = json.loads(gateway.log.partition("\n")[0])
    compiled = not proxy.__file__.endswith(".py")
    assert (first["event"], first["build"]) == ("starting", "compiled" if compiled else "plain")
    assert command("--version").stdout.endswith(f"{first['version']} ({first['build']})\n")


@pytest.mark.parametrize("recipe, mode", [("website", 0o600), ("saas", 0o644)])
def test_init_keeps_a_file_with_a_secret_private(recipe, mode):
    subprocess.run([sys.executable, "-m", "gateway", "init", recipe], umask=0o022, check=True)
    assert Path("gateway.toml").stat().st_mode & 0o777 == mode


def test_check_fits_the_website_recipe_in_100_columns():
    command("init", "website")
    shown = command("check").stdout
    assert max(map(len, shown.splitlines())) <= 100 and "/**/cgi-bin/**" in shown


def test_check_shows_overage_and_no_number_for_a_tier_that_a_limit_skips():
    command("init", "saas")
    shown = command("check", env={"GATEWAY_EVENTS_SECRET": "a" * 44}).stdout
    assert re.search(r"limit .* default +anonymous +pro\n", shown)
    assert re.search(r"monthly .* 10000/month +- +1000000/month, overage 20%\n", shown)
    assert re.search(r"strangers .* - +300/min +-\n", shown)
    assert "monthly applies to: all; except of tier anonymous or /auth/**, /billing/**" in shown

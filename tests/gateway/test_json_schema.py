"""The JSON Schema accepts what the loader accepts, and catches the mistakes that an editor can."""

import json
import re
from pathlib import Path

import pytest
import tomli
from jsonschema import Draft202012Validator

from gateway.config.loading import load
from gateway.config.problems import ConfigError
from tests.support.gateway import command

ROOT = Path(__file__).parents[2]
UPSTREAM = 'upstreams.api.url = "http://127.0.0.1:9000"\n'


@pytest.fixture(scope="module")
def faults():
    schema = json.loads(command("schema").stdout)
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    return lambda text: [error.json_path for error in validator.iter_errors(tomli.loads(text))]


def test_every_example_and_recipe_passes(faults):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    texts = [t for p in pages for t in re.findall(r"```toml\n(.*?)```", p.read_text(), re.DOTALL)]
    texts += [p.read_text() for part in ("gateway", "docs") for p in (ROOT / part).rglob("*.toml")]
    assert len(texts) > 10
    assert {text: found for text in texts if (found := faults(text))} == {}


@pytest.mark.parametrize(
    "text",
    [
        "server = { listen = 8080, drain_delay = 0 }",
        'server = { listen = [8080, "[::1]:81"], trusted_proxies = [], workers = "${UNSET:-1}" }',
        'server.workers = "1"\nlog.access = "${UNSET:-true}"',
        'log.access = "Yes"',
        'store = { on_failure = "${UNSET:-deny}", prefix = "${UNSET:-a}" }',
        'routes = [{ max_body = 1024, path = "/a" }, { max_body = "1MiB", headers.A = ["b"] }]',
        'keys.from = ["bearer"]\nclients.a = { keys = "k", billing_day = 3 }',
        'clients.a.limits.a = 3\nlimits.a = { per = "client", in_flight = 1, tiers.b = 2 }',
        'limits.a = { per = ["ip"], rate = "1/s", tiers.c = "unlimited", refund_status = 500 }',
        'limits.a = { per = "ip/24", rate = "1/s", count_status = [401, "5xx"], ban = "1h" }',
        'limits.a = { per = "ip", rate = "$5/h", burst = "$1", cost_from = "llm" }\n'
        'prices."*" = { input = 1, output = 2.5 }',
        'routes = [{ ip = "private", query.page = 1, json = { "/stream" = [true, "*"] } }]',
    ],
)
def test_every_way_to_write_a_value_passes(faults, text, tmp_path):
    (tmp_path / "gateway.toml").write_text(UPSTREAM + text)
    load(tmp_path / "gateway.toml")
    assert faults(UPSTREAM + text) == []


@pytest.mark.parametrize(
    "text",
    [
        "server.wrokers = 1",
        "server.workers = 0",
        'server.workers = "two"',
        'log.access = "perhaps"',
        'store.on_failure = "panic"',
        'limits.a = { rate = "1/s" }',
        'limits.a = { per = "ip", rate = 100 }',
        'limits.a = { per = "ip", rate = "1/s", match.paht = "/" }',
        'routes = { path = "/" }',
    ],
)
def test_a_mistake_fails_as_it_does_in_the_loader(faults, text, tmp_path):
    (tmp_path / "gateway.toml").write_text(UPSTREAM + text)
    with pytest.raises(ConfigError):
        load(tmp_path / "gateway.toml")
    assert faults(UPSTREAM + text)

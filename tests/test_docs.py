"""What the manual and the deployment files show is what the gateway accepts."""

import ast
import asyncio
import hashlib
import json
import re
import subprocess
import textwrap
import tomllib
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, get_origin

import click
import pytest

from gateway.admin import metrics
from gateway.admin.api import Admin
from gateway.cli import main
from gateway.config import limits, schema
from gateway.config.advice import warnings
from gateway.config.conditions import Condition
from gateway.config.loading import load
from gateway.config.section import Section
from gateway.telemetry.stats import ERROR_EVENTS
from policies.stores.faults import Fault
from tests.support.origin import always, response_bytes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = sorted(ROOT.glob("gateway/recipes/*.toml"))
COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}


def read(name):
    return (ROOT / f"docs/{name}.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def section(name, heading):
    """The text under a heading, up to the next of its level or above."""
    level = len(heading.split()[0])
    return re.split(rf"\n\n#{{2,{level}}} ", read(name).partition(f"\n{heading}\n")[2])[0]


def first_column(text):
    """The code spans in the first column of the text's tables."""
    return re.findall("`(.*?)`", " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE)))


def examples():
    for page in PAGES:
        for number, text in enumerate(blocks(page.read_text(), "toml")):
            yield pytest.param(text, id=f"{page.stem}-{number}")
    yield from (pytest.param(file.read_text(), id=file.name) for file in RECIPES)
    yield pytest.param((ROOT / "docs/deploy/gateway.toml").read_text(), id="compose")
    manifest = (ROOT / "docs/deploy/kubernetes.yaml").read_text()
    yield pytest.param(textwrap.dedent(manifest.split("|\n")[1].split("---")[0]), id="kubernetes")


@pytest.mark.parametrize("text", list(examples()))
def test_every_example_loads_without_a_warning(text, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, hashlib.sha256(name.encode()).hexdigest())  # valid base64 too
    (tmp_path / "gateway.toml").write_text(text)
    assert not list(warnings(load(tmp_path / "gateway.toml")))


def test_each_recipe_is_linked_beside_the_command_that_writes_it():
    linked = re.findall(r"`gateway init (\w+)` writes \[.*?\]\(\.\./(.*?)\)", read("recipes"))
    assert {name: ROOT / path for name, path in linked} == {file.stem: file for file in RECIPES}


def test_the_storage_page_has_exactly_the_tables_of_the_quota_file():
    source = "".join(file.read_text() for file in ROOT.glob("policies/**/*.py"))
    made = set(re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?(\w+)", source))
    dropped = set(re.findall(r"DROP TABLE (\w+)", source))
    assert set(first_column(section("storage", "## The quota file"))) == made - dropped


def test_the_architecture_page_has_exactly_the_layers():
    contracts = tomllib.loads((ROOT / "tests/layers.toml").read_text())["tool"]["importlinter"]
    layers = [set(layer.split(" | ")) for layer in contracts["contracts"][0]["layers"]]
    rows = section("architecture", "## The layers").partition("`policies`")[0].splitlines()
    assert [set(names) for row in rows if (names := first_column(row))] == layers[1:]


def keys_of(model, prefix=""):
    """With those of the tables that are nested in it, as `tls.cert`."""
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        yield key
        named = ".NAME" if get_origin(field.annotation) is dict else ""
        for inner in get_args(field.annotation):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from keys_of(inner, f"{key}{named}.")


REFERENCE = {
    "[server]": {*keys_of(schema.Server)},
    "[store]": {*keys_of(schema.Store)},
    "[admin] and [log]": {*keys_of(schema.Admin, "admin."), *keys_of(schema.Log, "log.")},
    "[responses]": {*keys_of(schema.Responses)},
    "[upstreams.NAME]": {*keys_of(schema.Upstream)},
    "[[routes]]": schema.Route.model_fields.keys() - Condition.model_fields.keys(),
    "[keys] and [clients.NAME]": {
        *keys_of(schema.Keys, "keys."),
        *keys_of(schema.Client, "clients.NAME."),
    },
    "[limits.NAME]": {*limits.Limit.model_fields},
    "Conditions": {*keys_of(Condition)},
    '[prices."PATTERN"]': {*keys_of(schema.Price)},
    "[geo]": {*keys_of(schema.Geo)},
    "[events]": {*keys_of(schema.Events)},
    "[visitors]": {*keys_of(schema.Visitors)},
    "[decide]": {*keys_of(schema.Decide)},
}


@pytest.mark.parametrize("heading", REFERENCE)
def test_each_sections_table_has_exactly_its_keys(heading):
    table = section("configuration", f"## {heading}").partition("\n### ")[0]
    assert {key.removesuffix(".NAME") for key in first_column(table)} == REFERENCE[heading]


def test_the_reference_has_every_section():
    assert set(re.findall(r"\[(\w+)", " ".join(REFERENCE))) == set(schema.Settings.model_fields)


def test_the_table_of_metrics_has_exactly_their_names_and_labels():
    counters = {f"{name}_total": about for name, about in metrics.COUNTERS.items()}
    real = {
        name: labels.split()
        for name, (labels, _) in (counters | metrics.GAUGES | metrics.HISTOGRAMS).items()
    }
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|", section("operating", "## Metrics"), re.MULTILINE)
    listed = {
        name: re.findall(r"\w+", labels)
        for names, labels in rows
        for name in re.findall(r"\w+", names)
    }
    assert listed == real
    for page in [*PAGES, ROOT / "docs/deploy/alerts.yaml"]:
        assert set(re.findall(r"\bgateway_(\w+)", page.read_text())) <= real.keys(), page.name


def literal_events():
    """Each name that the source passes to a logger as it stands, or as one of two."""
    logger = re.compile(r"log\.(info|warning|error|exception)|SummedLog|.*actor\.log")
    files = [*ROOT.glob("gateway/**/*.py"), *ROOT.glob("policies/**/*.py")]
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Call) and node.args and logger.fullmatch(ast.unparse(node.func)):
            first = node.args[0]
            names = (first.body, first.orelse) if isinstance(first, ast.IfExp) else (first,)
            yield from (name.value for name in names if isinstance(name, ast.Constant))


def test_the_tables_of_log_events_have_exactly_those_that_are_logged():
    # From the source, since a compiled class does not show its attributes' defaults.
    identity = "".join(path.read_text() for path in (ROOT / "gateway/identity").glob("*.py"))
    services = re.findall(r'^    service = "(\w+)"', identity, re.MULTILINE)
    computed = {
        *get_args(Fault),
        *ERROR_EVENTS,
        *(f"{name}_{state}" for name in services for state in ("unavailable", "recovered")),
        *("refused", "shadow_refused", "quota_threshold", "override_cleared", "grant_cleared"),
    }
    tables = section("operating", "## Logs").partition("### The access log")[0]
    assert set(first_column(tables)) == {*literal_events(), *computed}


def test_the_reference_has_exactly_the_commands():
    assert set(re.findall(r"^### (.*)", read("commands"), re.MULTILINE)) == set(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_shown_with_exactly_its_options(name):
    def options_in(text):
        return set(
            re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", " ".join(re.findall("`(.*?)`", text)))
        )

    options = [each for each in COMMANDS[name].params if isinstance(each, click.Option)]
    real = {spelling for option in options for spelling in option.opts}
    shown = options_in(section("commands", f"### {name}"))
    assert shown <= real <= shown | options_in(section("commands", "## Common options"))


async def test_the_reference_has_exactly_the_admin_routes():
    without_sockets = SimpleNamespace(admin_endpoints=[], admin_sockets=[], workers=None, place="")
    runner = await Admin(without_sockets).serve()
    await runner.cleanup()
    real = {
        re.sub(r"\{\w+\}", "*", f"{route.method} {route.resource.canonical}")
        for route in runner.app.router.routes()
        if route.method != "HEAD"
    }
    listed = [each for each in first_column(read("admin-api")) if re.match("[A-Z]+ /", each)]
    assert {re.sub("(?<=/)[A-Z]+", "*", each.partition("?")[0]) for each in listed} == real


def without_times(value):
    """Nor what a rate has used, which falls as time passes."""
    if isinstance(value, list):
        return [without_times(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = {"since", "until", "reset_seconds", "resets_at", "period_start", "period_end"}
    varying |= {"used", "remaining"} if value.get("policy", "").endswith("/min") else set()
    return {key: None if key in varying else without_times(item) for key, item in value.items()}


async def test_the_admin_api_answers_as_its_examples_show(start_gateway):
    page, env = read("admin-api"), {"GATEWAY_ADMIN_TOKEN": "token", "ACME_KEY": "key"}
    env["HELPDESK_TOKEN"] = "another"
    toml = blocks(page, "toml")[0].replace("http://127.0.0.1:9000", "$ORIGIN")
    gateway = await start_gateway(toml.replace(":9090", ":0"), env=env)
    assert await gateway.statuses(1, headers={"X-API-Key": "key"}) == [200]
    function = blocks(page, "sh")[0].replace("http://127.0.0.1:9090", gateway.admin_url)
    calls = re.findall(r"^\$ (.*)\n([^$]*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert len(calls) > 5
    for call, shown in calls:
        script = ["bash", "-c", function + call]
        answer = await asyncio.to_thread(subprocess.check_output, script, env=gateway.env)
        assert without_times(json.loads(answer)) == without_times(json.loads(shown)), call


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall("^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert not [link for link in links if not leads_somewhere(link)]


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert {ROOT / link for link in re.findall(r"\]\((.*?)\)", index)} == set(PAGES[1:])


@pytest.mark.parametrize("failure", ["302 Found", "303 See Other", "200 OK", "401 Unauthorized"])
async def test_the_login_recipe_limits_guesses_however_the_app_fails_them(
    start_gateway, origin, failure
):
    (recipe,) = blocks(section("recipes", "## Login protection"), "toml")
    origin.answer = always(response_bytes(status=failure))
    gateway = await start_gateway(recipe.replace("http://127.0.0.1:9000", "$ORIGIN"))
    assert await gateway.statuses(8, "/login", "POST") == [int(failure[:3])] * 5 + [429] * 3
    assert await gateway.statuses(1, "/login.json", "POST") == [429]
    assert len(origin.requests) == 5

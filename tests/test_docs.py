"""What the manual and the deployment files show is what the gateway accepts."""

import re
import textwrap
from pathlib import Path
from typing import get_args

import pytest

from gateway.admin import metrics
from gateway.config import limits, schema
from gateway.config.advice import warnings
from gateway.config.loading import load
from gateway.config.section import Section
from tests.support.origin import always, response_bytes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples():
    for page in PAGES:
        for number, text in enumerate(
            re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
        ):
            yield pytest.param(text, id=f"{page.stem}-{number}")
    yield pytest.param((ROOT / "docs/deploy/gateway.toml").read_text(), id="compose")
    manifest = (ROOT / "docs/deploy/kubernetes.yaml").read_text()
    yield pytest.param(textwrap.dedent(manifest.split("|\n")[1].split("---")[0]), id="kubernetes")


@pytest.mark.parametrize("text", list(examples()))
def test_every_example_loads_without_a_warning(text, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, f"value-of-{name}")
    (tmp_path / "gateway.toml").write_text(text)
    assert not list(warnings(load(tmp_path / "gateway.toml")))


def keys_in_table(heading):
    """The names in the first column of the tables under this heading of the reference."""
    page = (ROOT / "docs/configuration.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return {name.removesuffix(".NAME") for name in re.findall("`(.*?)`", " ".join(first_cells))}


def keys_of(model, prefix=""):
    """With those of the tables that are nested in it, as `tls.cert`."""
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        yield key
        for inner in get_args(field.annotation):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from keys_of(inner, f"{key}.")


REFERENCE = {
    "[server]": {*keys_of(schema.Server)},
    "[store]": {*keys_of(schema.Store)},
    "[admin] and [log]": {*keys_of(schema.Admin, "admin."), *keys_of(schema.Log, "log.")},
    "[upstreams.NAME]": {*keys_of(schema.Upstream)},
    "[[routes]]": {*keys_of(schema.Route)} - {*keys_of(limits.Condition)},
    "[keys] and [clients.NAME]": {
        *keys_of(schema.Keys, "keys."),
        *keys_of(schema.Client, "clients.NAME."),
    },
    "[limits.NAME]": {*limits.Limit.model_fields},
    "Conditions": {*keys_of(limits.Condition)},
}


@pytest.mark.parametrize("heading", REFERENCE)
def test_each_sections_table_has_exactly_its_keys(heading):
    assert keys_in_table(heading) == REFERENCE[heading]


def test_the_reference_has_every_section():
    assert set(re.findall(r"\[(\w+)", " ".join(REFERENCE))) == set(schema.Settings.model_fields)


def test_the_manual_names_every_metric():
    operating = (ROOT / "docs/operating.md").read_text()
    names = {*metrics.GAUGES, *metrics.HISTOGRAMS, *(f"{name}_total" for name in metrics.COUNTERS)}
    assert all(f"`{name}`" in operating for name in names)
    assert set(re.findall(r"\bgateway_(\w+)", operating)) <= names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize("failure", ["302 Found", "303 See Other", "200 OK", "401 Unauthorized"])
async def test_the_login_recipe_limits_guesses_however_the_app_fails_them(
    start_gateway, origin, failure
):
    section = (ROOT / "docs/recipes.md").read_text().partition("## Login protection")[2]
    recipe = re.search(r"```toml\n(.*?)```", section, re.DOTALL)[1]
    origin.answer = always(response_bytes(status=failure))
    gateway = await start_gateway(recipe.replace("http://127.0.0.1:9000", "$ORIGIN"))
    assert await gateway.statuses(8, "/login", "POST") == [int(failure[:3])] * 5 + [429] * 3
    assert await gateway.statuses(1, "/login.json", "POST") == [429]
    assert len(origin.requests) == 5

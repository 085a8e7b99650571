"""What the manual and the deployment files show is what the gateway accepts."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gateway.admin import metrics
from gateway.config import limits, schema
from gateway.config.advice import warnings
from gateway.config.loading import load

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


def test_the_reference_names_every_key_and_metric():
    words = set(re.findall(r"\w+", (ROOT / "docs/configuration.md").read_text()))
    for module in schema, limits:
        for model in vars(module).values():
            fields = getattr(model, "model_fields", {}) if isinstance(model, type) else {}
            assert {field.alias or name for name, field in fields.items()} <= words
    operating = (ROOT / "docs/operating.md").read_text()
    names = {*metrics.GAUGES, *metrics.HISTOGRAMS, *(f"{name}_total" for name in metrics.COUNTERS)}
    assert all(f"`{name}`" in operating for name in names)
    assert set(re.findall(r"\bgateway_(\w+)", operating)) <= names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


async def test_the_images_command_serves_and_its_health_check_tells(start_gateway, origin):
    dockerfile = (ROOT / "Dockerfile").read_text()
    (_, *check), arguments = map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    arguments = [argument.replace("0.0.0.0:8080", "127.0.0.1:0") for argument in arguments]
    gateway = await start_gateway(arguments=arguments)
    check = [sys.executable, *(part.replace("8080", str(gateway.port)) for part in check)]
    assert subprocess.run(check).returncode == 0 and not origin.requests
    assert await gateway.stop() == 0
    assert subprocess.run(check, capture_output=True).returncode == 1

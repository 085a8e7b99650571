"""The rules of docs/architecture.md."""

import ast
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import aiohttp.http

import gateway

ROOT = Path(__file__).parent.parent
PUBLIC_MODULES = {f"aiohttp{x}" for x in ("", ".abc", ".hdrs", ".http", ".typedefs", ".web")}
# Public names of the standard library that only look private.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_make", "_replace"}

IMPORT_ALL = """
import importlib, pkgutil, sys, policies
for module in pkgutil.walk_packages(policies.__path__, "policies."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_policies_knows_no_http():
    loaded = subprocess.check_output([sys.executable, "-c", IMPORT_ALL], text=True).split()
    assert "policies.stores.fleet.store" in loaded
    assert not {"aiohttp", "gateway"} & set(loaded)


def test_imports_run_one_way_with_no_cycles():
    linter = Path(sys.executable).with_name("lint-imports")
    result = subprocess.run(
        [linter, "--config", "tests/layers.toml", "--no-cache"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " 0 broken" in result.stdout, result.stdout + result.stderr


def nodes():
    for path in (ROOT / "gateway").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT), node


def test_only_aiohttps_public_names_are_imported():
    imported = set()
    for _, node in nodes():
        if isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
    ours = {name for name in imported if name.startswith("aiohttp.")}
    assert "aiohttp.http.HttpRequestParser" in ours
    for module, _, name in (name.rpartition(".") for name in ours):
        assert module in PUBLIC_MODULES and not name.startswith("_"), (module, name)
        assert module != "aiohttp.http" or name in aiohttp.http.__all__, name


def private_names(tree):
    """Those that it defines, those that it uses on `self`, and those that it uses on others."""
    defined, on_self, on_others = set(), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            is_self = ast.unparse(node.value) in ("self", "super()")
            (on_self if is_self else on_others).add(node.attr)
            if is_self and isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
    return defined, on_self, on_others


def foreign_private_names(sources):
    """On `self`, a name may be inherited from another file. On anything else it may not."""
    found = [private_names(ast.parse(source)) for source in sources]
    anywhere = set().union(*(defined for defined, _, _ in found))
    foreign = ((on_self - anywhere) | (on_others - here) for here, on_self, on_others in found)
    return set().union(*foreign) - DOCUMENTED


def test_no_private_attribute_of_a_library_is_used():
    paths = [*(ROOT / "gateway").rglob("*.py"), *(ROOT / "policies").rglob("*.py")]
    assert not foreign_private_names(path.read_text() for path in paths)


def test_a_private_name_of_ours_does_not_excuse_a_librarys():
    sources = ["def _accept(self): self._accept()", "listener._accept()"]
    assert foreign_private_names(sources) == {"_accept"}


def test_no_class_of_aiohttps_is_extended():
    """A subclass could set private attributes that the test above would take for our own."""
    for found in pkgutil.walk_packages(gateway.__path__, "gateway."):
        for value in vars(importlib.import_module(found.name)).values():
            if isinstance(value, type) and value.__module__ == found.name:
                bases = [base for base in value.__mro__ if base.__module__.startswith("aiohttp")]
                assert all(base.__module__ == "aiohttp.abc" for base in bases), value

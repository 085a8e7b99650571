import subprocess
import sys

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

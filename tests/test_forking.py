"""What the other tests assume when they fork the command, and what forking could hide."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.cli import main
from tests.support.forking import forks
from tests.support.gateway import ADMIN, command

# Prints each place where the product draws randomness or reads the environment as it is imported.
WATCH_IMPORTS = """
import os, random, runpy, sys

def watched(function):
    def call(*arguments):
        frame = sys._getframe(1)
        while frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith(("gateway", "policies")):
            if not str(arguments[-1]).startswith(("PYDANTIC", "PYTHON", "LANG", "LC_")):
                print(frame, arguments[-1])
        return function(*arguments)
    return call

os.urandom = random._urandom = watched(os.urandom)
type(os.environ).__getitem__ = watched(type(os.environ).__getitem__)
runpy.run_path(sys.argv[1])["import_product"]()
"""


def test_imports_leave_no_state_that_forks_would_share():
    server = Path(__file__).parent / "support/fork_server.py"
    found = subprocess.check_output([sys.executable, "-P", "-c", WATCH_IMPORTS, server], text=True)
    assert found == "", "do this at first use, and not at import"


@pytest.mark.parametrize(
    "arguments", [["check"], ["check", "-c", "missing.toml"], ["explain", "/"], ["nonsense"]]
)
def test_a_fork_answers_as_the_executable_does(tmp_path, arguments):
    (tmp_path / "gateway.toml").write_text('upstreams.api.url = "${API}"')

    def outcome():
        result = command(*arguments, cwd=tmp_path, env={"API": "http://127.0.0.1:9"})
        return result.returncode, result.stdout, result.stderr

    forked = outcome()
    forks.enabled = False
    assert forked == outcome()


async def test_a_killed_fork_reports_its_signal(start_gateway):
    gateway = await start_gateway()
    assert await gateway.stop(signal.SIGKILL) == -signal.SIGKILL


async def test_a_fork_logs_before_it_answers(start_gateway):
    gateway = await start_gateway(ADMIN)
    assert (await gateway.admin("/api/reload", "POST", token="wrong")).status == 401
    assert gateway.events("admin_token_rejected")


@pytest.mark.no_fork
async def test_the_executable_writes_its_buffered_lines_before_it_exits(start_gateway):
    gateway = await start_gateway("log.access = true")
    await gateway.statuses(3)
    assert await gateway.stop() == 0
    assert len(gateway.events("request")) == 3 and gateway.events("stopped")


ONE_COMMAND_OF_EACH_MODULE = {
    main.get_command(None, name).callback.__module__: name for name in main.list_commands(None)
}


@pytest.mark.no_fork
@pytest.mark.parametrize("name", ONE_COMMAND_OF_EACH_MODULE.values())
def test_each_command_imports_what_it_needs_by_itself(name):
    assert command(name, "--help").stdout.startswith(f"Usage: gateway {name}")

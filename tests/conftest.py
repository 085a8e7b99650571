import gc
import os
import signal
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gateway.net.watchdog import raise_descriptor_limit
from tests.support.forking import forks
from tests.support.gateway import Gateway
from tests.support.origin import Gate, Origin
from tests.support.redis import RedisServer

sys.dont_write_bytecode = False  # or every run would rewrite the assertions of every test

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# All their tests are marked `main`. Together they should take about a minute.
MAIN_FILES = [
    Path(__file__).parent / f"end_to_end/test_{name}.py"
    for name in ("proxying", "limits", "identity", "queue", "lifecycle", "admin")
]


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start the executable in every test")


def pytest_configure(config):
    if config.option.markexpr == "main":
        assert all(path.exists() for path in MAIN_FILES), "a file of MAIN_FILES has moved"
    config.add_cleanup(forks.stop)
    raise_descriptor_limit()  # some tests hold both ends of hundreds of connections


def pytest_xdist_auto_num_workers():
    return min(3 * os.cpu_count(), 12)  # tests spend most of their time waiting


def pytest_itemcollected(item):
    if item.path in MAIN_FILES:
        item.add_marker("main")


def pytest_collection_finish():
    # A full collection over all that the tests import would stall one of them in mid-request.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    forks.enabled = not (item.config.option.no_fork or item.get_closest_marker("no_fork"))


@pytest.fixture(autouse=True)
def not_across_midnight():
    """Quotas and long windows start again at midnight UTC, so a test waits until it has passed."""
    left = -time.time() % 86_400
    if left < 90:
        time.sleep(left + 1)


@pytest.fixture
async def start_origin():
    origins = []

    async def start(answer=None, reads_body=True, **where):
        origins.append(await Origin(answer, reads_body).start(**where))
        return origins[-1]

    yield start
    for origin in origins:
        await origin.stop()


@pytest.fixture
async def origin(start_origin):
    return await start_origin()


@pytest.fixture
def gate(origin):
    origin.answer = Gate()
    return origin.answer


@pytest.fixture
def start_redis(tmp_path):
    servers = []

    def start(*arguments, **options):
        servers.append(RedisServer(tmp_path / f"redis{len(servers)}", *arguments, **options))
        return servers[-1].start()

    yield start
    for server in servers:
        server.stop()
        for network in server.networks:
            network.stop()


@pytest.fixture
def redis(start_redis):
    return start_redis()


@pytest.fixture(params=["memory", "redis"])
def store(request, start_redis):
    """The store's line of TOML, for a test that must hold on both."""
    return (
        f'store = {{ url = "{start_redis().url}", timeout = "5s" }}\n'
        if request.param == "redis"
        else ""
    )


@pytest.fixture
async def start_gateway(request, tmp_path, origin, start_redis):
    """Starts `gateway run` on a free port, with this TOML.

    `$ORIGIN` in it is the `origin` fixture's URL. If it has no upstream, it gets that one, with
    the lines of `upstream`. `arguments` replace the whole command line. This fixture asks for
    `start_redis` so that gateways stop before their Redis does.

    A logged traceback fails the test. So does any trouble with Redis, unless it is marked `outage`.
    """
    gateways = []

    async def start(toml="", upstream="", *, files=None, env=None, arguments=None, **options):
        folder = tmp_path / f"gateway{len(gateways)}"
        folder.mkdir()
        gateway = Gateway(folder, env)
        toml = textwrap.dedent(toml)
        if "upstreams." not in toml:
            toml += f'\n[upstreams.api]\nurl = "$ORIGIN"\n{textwrap.dedent(upstream)}\n'
        gateway.file.write_text(toml.replace("$ORIGIN", origin.url))
        for name, content in (files or {}).items():
            (folder / name).write_text(content)
        gateways.append(gateway)
        return await gateway.start(*(arguments or ["run", "--listen", "127.0.0.1:0"]), **options)

    yield start
    for gateway in gateways:
        if gateway.process.poll() is None:
            await gateway.stop(signal.SIGKILL if gateway.events("draining") else signal.SIGTERM)
    for gateway in gateways:
        assert "Traceback" not in gateway.log and '"exception"' not in gateway.log, gateway.log
        assert not gateway.events("store_operation_failed")
        assert request.node.get_closest_marker("outage") or not gateway.events("store_unavailable")


@pytest.fixture
def short_tmp():
    """For Unix sockets, whose paths may be only about 100 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)

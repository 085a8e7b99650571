"""Reload and drain."""

import asyncio
import os
import signal
import sys
import time

import pytest

from gateway.runtime import watch
from tests.support.gateway import ADMIN
from tests.support.waiting import PATIENCE, until
from tests.support.wire import Wire

HOURLY = 'limits.hourly = { per = "ip", rate = "2/hour" }\n'


async def test_a_reload_keeps_the_units_used(start_gateway, store):
    gateway = await start_gateway(store + HOURLY)
    assert await gateway.statuses(3) == [200, 200, 429]
    await gateway.reload()
    assert await gateway.statuses(1) == [429]
    await gateway.reload("2/hour", "5/hour")
    assert await gateway.statuses(4) == [200, 200, 200, 429]


async def test_a_reload_keeps_connections_and_queues(start_gateway, origin, gate):
    gateway = await start_gateway(ADMIN, "queue = { in_flight = 1 }")
    idle, first, second = [await gateway.connect(), *[await gateway.begin("/hold") for _ in "ab"]]
    await gateway.metric_reaches(1, "gateway_queue_depth")
    await gateway.reload("in_flight = 1", "in_flight = 1, size = 5")
    assert await gateway.metric("gateway_queue_depth") == 1
    gate.opened.set()
    assert [(await r).status for r in (first.response(), second.response(), idle.request())] == [
        200
    ] * 3
    assert (gate.most_held, origin.connections) == (1, 1)


async def test_a_bad_file_changes_nothing_and_a_fixed_setting_is_named(start_gateway):
    gateway = await start_gateway(HOURLY + 'store.prefix = "a"')
    failed = await gateway.reload("2/hour", "9/fortnight")
    assert "limits.hourly.rate" in failed["errors"][0]
    assert await gateway.statuses(3) == [200, 200, 429]
    await gateway.reload('9/fortnight" }\nstore.prefix = "a"', '3/hour" }\nstore.prefix = "b"')
    assert gateway.events("restart_needed")[0]["settings"] == ["store.prefix"]
    assert await gateway.statuses(2) == [200, 429]


async def test_watch_follows_renames_and_swapped_links(start_gateway):
    gateway = await start_gateway(HOURLY, arguments=["run", "--watch", "--listen", "127.0.0.1:0"])
    folder, text = gateway.folder, gateway.file.read_text()

    async def limit_becomes(count):
        await until(lambda: len(gateway.events("reloaded")) == count - 2)
        assert (await gateway.request()).headers["RateLimit-Limit"] == str(count)

    def swap_link(name, target):
        os.symlink(target, folder / "link")
        os.replace(folder / "link", folder / name)

    (folder / "saved").write_text(text.replace("2/hour", "3/hour"))
    os.replace(folder / "saved", gateway.file)
    await limit_becomes(3)
    for count in 4, 5:  # as Kubernetes updates a ConfigMap
        (folder / f"..v{count}").mkdir()
        (folder / f"..v{count}" / "gateway.toml").write_text(
            text.replace("2/hour", f"{count}/hour")
        )
        swap_link("..data", f"..v{count}")
        if not gateway.file.is_symlink():
            swap_link("gateway.toml", "..data/gateway.toml")
        await limit_becomes(count)


async def test_watch_sees_an_edit_that_was_made_during_the_start(start_gateway, tmp_path):
    # Python runs this as it starts. The gateway binds after it has read the file.
    (tmp_path / "sitecustomize.py").write_text("""
import pathlib, sys
def edit(event, details):
    if event == "socket.bind":
        file = pathlib.Path("gateway.toml")
        file.write_text(file.read_text().replace("2/hour", "3/hour"))
sys.addaudithook(edit)
""")
    gateway = await start_gateway(
        HOURLY,
        arguments=["run", "--watch", "--listen", "127.0.0.1:0"],
        env={"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"},
    )
    await until(lambda: gateway.events("reloaded"))
    assert (await gateway.request()).headers["RateLimit-Limit"] == "3"


async def test_watch_polls_a_folder_that_it_cannot_get_events_from(tmp_path):
    file = tmp_path / "later" / "gateway.toml"
    changes = watch.changes(lambda: [file], time.time_ns(), asyncio.Event())
    changed = asyncio.ensure_future(anext(changes))
    await asyncio.sleep(0)  # it tries the folder, which is not there yet
    file.parent.mkdir()
    file.touch()
    await asyncio.wait_for(changed, PATIENCE)


@pytest.mark.parametrize("name", ["clients.toml", "gateway.toml"])
async def test_a_reload_refuses_a_file_that_is_being_rewritten(start_gateway, name):
    gateway = await start_gateway(
        'keys.file = "clients.toml"\nroutes = [{ require_key = true }]',
        files={"clients.toml": 'clients.acme.keys = "k"'},
        arguments=["run", "--watch", "--listen", "127.0.0.1:0"],
    )
    text = (gateway.folder / name).read_text()
    (gateway.folder / name).write_text("")
    (outcome,) = await until(lambda: gateway.events("reloaded", "reload_failed"))
    assert await gateway.statuses(1, key="k") == [200]
    assert name in outcome["errors"][0]
    (gateway.folder / name).write_text(text)
    await until(lambda: gateway.events("reloaded"))


async def test_a_keys_file_may_begin_empty_and_be_emptied_with_a_comment(start_gateway):
    gateway = await start_gateway(
        'keys.file = "c.toml"\nroutes = [{ require_key = true }]', files={"c.toml": ""}
    )
    for text, status in ("", 401), ('clients.acme.keys = "k"', 200), ("# nobody", 401):
        (gateway.folder / "c.toml").write_text(text)
        assert (await gateway.reload())["event"] == "reloaded"
        assert await gateway.statuses(1, key="k") == [status]


@pytest.mark.skipif(sys.platform != "linux", reason="workers share a port only on Linux")
@pytest.mark.parametrize("process", ["gateway", "gateway.runtime.child", "gateway.runtime.reload"])
async def test_a_sighup_during_the_imports_is_survived(start_gateway, redis, tmp_path, process):
    # Python runs this as it starts. It sends the signal at a set point among the slow imports.
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, signal, sys

def hang_up(event, details):
    if event == "import" and details[0] == "pydantic":
        if any(os.path.basename(word) == "{process}" for word in sys.orig_argv):
            open("hung-up", "w").close()
            os.kill(os.getpid(), signal.SIGHUP)

sys.addaudithook(hang_up)
""")
    gateway = await start_gateway(
        f'store = {{ url = "{redis.url}", timeout = "5s" }}\nserver.workers = 2',
        env={"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"},
    )
    if process == "gateway":  # the signal is not lost
        await until(lambda: gateway.events("reloaded"))
    assert (await gateway.reload())["event"] == "reloaded"
    assert await gateway.statuses(1) == [200]
    assert (gateway.folder / "hung-up").exists() and not gateway.events("worker_died")


async def test_a_storm_of_sighups_is_merged(start_gateway):
    gateway = await start_gateway(ADMIN)
    for _ in range(60):
        gateway.process.send_signal(signal.SIGHUP)
        await asyncio.sleep(0.001)  # or the kernel would merge them for us
    # Reloads take turns, so these two end after all that the signals caused.
    for _ in range(2):
        assert (await gateway.admin("/api/reload", "POST", token="sesame")).status == 200
    assert await gateway.metric("gateway_reloads_total", outcome="ok") - 2 in (1, 2)


async def test_a_drain_finishes_what_it_has_begun(start_gateway, origin, gate):
    gateway = await start_gateway(f"""{ADMIN}
        server.drain_delay = "3s"
        upstreams.api.url = "$ORIGIN"
        upstreams.slow = {{ url = "$ORIGIN", queue = {{ rate = "1/hour", max_wait = "1h" }} }}
        routes = [{{ path = "/queued", upstream = "slow" }}, {{ upstream = "api" }}]
    """)
    idle, slow = await gateway.connect(), await gateway.begin("/hold")
    upload = await gateway.begin("/", "POST", headers={"Content-Length": "4"}, body=b"ab")
    await gateway.request("/queued")
    queued = await gateway.begin("/queued")
    gateway.process.send_signal(signal.SIGTERM)
    await until(lambda: gateway.events("draining"))
    assert (await gateway.admin("/readyz")).status == 503
    assert (await gateway.admin("/healthz")).status == (await gateway.request()).status == 200
    assert await idle.closed()
    with pytest.raises(ConnectionRefusedError):
        await gateway.connect()
    gate.opened.set()
    upload.send(b"cd")
    responses = [await wire.response() for wire in (slow, upload, queued)]
    assert [(r.status, r.headers["Connection"]) for r in responses] == [
        (status, "close") for status in (200, 200, 503)
    ]
    assert await asyncio.to_thread(gateway.process.wait, 20) == 0
    assert origin.requests[-1].body == b"abcd" and not gateway.events("drain_timed_out")


async def test_a_drain_waits_for_a_cost_from_an_upstream_that_was_replaced(
    start_gateway, start_origin, origin, gate
):
    gateway = await start_gateway(f"""{ADMIN}
        server.drain_timeout = "200ms"
        limits.cost = {{ per = "ip", rate = "9/day", cost_from = "header:X-Cost" }}
    """)
    with await gateway.begin("/hold"):
        await until(lambda: gate.held)
    await gateway.metric_reaches(0, "gateway_client_connections")
    await gateway.reload(origin.url, (await start_origin()).url)
    await gateway.stop()
    assert gateway.events("drain_timed_out")[0]["connections"] == 0


async def test_a_drain_ends_at_its_timeout(start_gateway, gate):
    gateway = await start_gateway('server.drain_timeout = "200ms"')
    with await gateway.begin("/hold") as wire:
        await until(lambda: gate.held)
        assert await gateway.stop() == 0 and await wire.closed()
    assert gateway.events("drain_timed_out")[0]["connections"] == 1


@pytest.mark.parametrize("leaves", [True, False])
async def test_a_client_that_owes_a_body_does_not_hold_up_a_drain(start_gateway, leaves):
    # One that stays is waited for through 2 s of silence; one that has left, not at all.
    gateway = await start_gateway(f"""
        server.drain_timeout = "{1.5 if leaves else 10}s"
        routes = [{{ deny = true }}]
    """)
    with await gateway.begin("/", "POST", headers={"Content-Length": "100"}) as wire:
        assert (await wire.response()).status == 403
        if leaves:
            wire.close()
        assert await gateway.stop() == 0
    assert gateway.events("stopped") and not gateway.events("drain_timed_out")


async def test_a_websocket_that_opens_during_a_drain_is_closed(start_gateway, origin):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}

    async def late(request, wire):
        await until(lambda: gateway.events("draining"))
        await asyncio.sleep(0.1)
        return b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"

    origin.answer = late
    gateway = await start_gateway('server.drain_timeout = "10s"')
    with await gateway.begin(headers=upgrade):
        await until(lambda: origin.requests)
        assert await gateway.stop() == 0 and not gateway.events("drain_timed_out")


async def test_a_draining_gateway_leaves_its_successors_socket(start_gateway, gate, short_tmp):
    path = short_tmp / "gateway.sock"
    arguments = ["run", "--listen", "127.0.0.1:0", "--listen", f"unix:{path}"]
    old = await start_gateway(arguments=arguments)
    with await old.connect() as idle, await old.begin("/hold") as slow:
        await until(lambda: gate.held)
        old.process.send_signal(signal.SIGTERM)
        assert await idle.closed()  # so the listeners have closed too
        await start_gateway(arguments=arguments)
        gate.opened.set()
        assert (await slow.response()).status == 200
    await until(lambda: old.process.poll() == 0)
    with Wire(*await asyncio.open_unix_connection(path)) as wire:
        assert (await wire.request()).status == 200

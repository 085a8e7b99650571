"""The client for all but requests, and the servers that it and the channel may meet."""

import asyncio
import re
from contextlib import closing, suppress
from pathlib import Path

import hiredis
import pytest
import trustme
from structlog.testing import capture_logs

from policies.model import StoreUnavailable
from policies.stores.redis.client import RedisClient, Script
from policies.stores.redis.connection import Refused
from policies.stores.redis.link import parse_location
from tests.support.stores import admit, fleet_store, rate
from tests.support.waiting import free_port, until


@pytest.fixture
async def connect():
    clients = []

    def connect(url, timeout=5):
        clients.append(RedisClient(parse_location(url), "test", timeout))
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()


async def test_tasks_share_one_connection_and_an_error_fails_only_its_own(connect, redis):
    client, double = connect(redis.url), Script("return 2 * ARGV[1]")
    asked = [client.run(double, ["key"], number) for number in range(20)]
    failing = client.command("HGET")
    error, *answers = await asyncio.gather(failing, *asked, return_exceptions=True)
    assert isinstance(error, Refused) and answers == list(range(0, 40, 2))
    assert await client.command("CLIENT", "ID") == await client.command("CLIENT", "ID")
    assert redis.call("INFO", "clients")["connected_clients"] == 2  # with the one that asks


async def test_a_command_that_may_have_run_is_not_sent_again(connect, redis):
    network = redis.at_a_distance()
    client = connect(network.url)
    network.swallowed = "replies"
    asking = asyncio.create_task(client.command("INCR", "count"))
    await until(lambda: redis.call("GET", "count"))
    network.restore()
    with pytest.raises(StoreUnavailable):
        await asking
    await until(lambda: not network.swallowed)
    assert await client.command("GET", "count") == b"1"


async def test_silence_ends_in_an_error_and_a_new_connection(connect, redis):
    client = connect(redis.url, timeout=0.05)
    first = await client.command("CLIENT", "ID", patience=10)
    redis.freeze()
    with pytest.raises(StoreUnavailable, match=r"no answer within 0\.05s"):
        await client.command("PING", patience=0)
    redis.thaw()
    assert await client.command("CLIENT", "ID", patience=10) != first


async def test_a_node_named_by_its_address_may_show_the_urls_certificate(
    connect, start_redis, tmp_path
):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in "localhost", "127.0.0.1", "other.example":
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    ports, bus = [free_port(), free_port()], [free_port(), free_port()]
    seed, owner = nodes = [
        start_redis(
            config=f"""
                tls-port {port}
                tls-cert-file {tmp_path}/localhost
                tls-key-file {tmp_path}/localhost
                tls-ca-cert-file {tmp_path}/ca.pem
                tls-auth-clients no
                tls-cluster yes
                cluster-enabled yes
                cluster-port {own}
            """
        )
        for port, own in zip(ports, bus, strict=True)
    ]
    owner.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    seed.call("CLUSTER", "MEET", "127.0.0.1", ports[1], bus[1])
    await until(lambda: all(b"state:ok" in node.call("CLUSTER", "INFO") for node in nodes))
    url = f"rediss+cluster://localhost:{ports[0]}?ssl_ca_certs={tmp_path}/ca.pem"

    def show(name):
        file = str(tmp_path / name)
        owner.call("CONFIG", "SET", "tls-cert-file", file, "tls-key-file", file)

    for name in "localhost", "127.0.0.1":
        show(name)
        store = await fleet_store(url, lambda: 0)
        assert (await admit(store, rate("9/s"))).shared
        # All of these are redirected, and none is lost with the first one's connection.
        asked = (store.client.command("EXISTS", "key") for _ in range(5))
        assert await asyncio.gather(*asked) == [0] * 5
        await store.close()
    show("other.example")
    with pytest.raises(StoreUnavailable, match="certificate"):
        await connect(url).command("EXISTS", "key")


@pytest.mark.parametrize(
    ("error", "named"),
    [
        ("ERR user_script:2: unexpected symbol near '#'", "#!lua"),
        (
            "ERR Error running script: script tried accessing undeclared key",
            "keys that it declares",
        ),
        ("NOPERM this user has no permissions to run the 'eval' command", "ACL"),
    ],
)
async def test_the_log_names_what_a_server_lacks(error, named):
    """A stand-in gives each error, since the servers that do are not at hand."""

    async def refuse(reader, writer):
        commands = hiredis.Reader()
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                commands.feed(data)
                while command := commands.gets():
                    reply = "NOSCRIPT No matching script" if command[0] == b"EVALSHA" else error
                    writer.write(f"-{reply}\r\n".encode())

    port = free_port()
    async with await asyncio.start_server(refuse, "127.0.0.1", port):
        with capture_logs() as lines:
            store = await fleet_store(f"redis://127.0.0.1:{port}", lambda: 0)
            await store.close()
    (logged,) = lines
    assert (logged["event"], logged["cause"]) == ("store_unavailable", error)
    assert named in logged["fix"]


def documented_acl():
    text = (Path(__file__).parents[2] / "docs/fleet.md").read_text()
    return re.search(r"^ACL SETUSER .*", text, re.MULTILINE)[0].split()


async def test_the_documented_acl_cannot_harm_another_application(connect, redis):
    admin = connect(redis.url)
    await admin.command(*documented_acl())

    async def allows(*words):
        return await admin.command("ACL", "DRYRUN", "gateway", *words) == b"OK"

    assert await allows("DEL", "gateway:ours")
    assert not await allows("DEL", "theirs") and not await allows("GET", "theirs")
    keyless = set()  # the pattern of keys does not bind these
    for command in await admin.command("COMMAND"):
        for name, arity, flags, *_, key_specs, _ in command[9] or [command]:
            words = name.decode().split("|")
            if not key_specs and await allows(*words, *["1"] * (abs(arity) - len(words))):
                assert not {b"write", b"admin"} & set(flags), name
                keyless.add(name.decode())
    assert {"scan", "time"} <= keyless
    assert not {"script|flush", "script|kill", "client|kill", "keys"} & keyless

"""Addresses, TLS, the PROXY protocol and WebSockets."""

import asyncio
import contextlib
import socket
import ssl
import sys
import time

import pytest
import trustme
import websockets

from tests.support.gateway import ADMIN, command
from tests.support.origin import always, response_bytes
from tests.support.waiting import free_port, until
from tests.support.wire import Wire, request_bytes

TLS = 'tls = { listen = "127.0.0.1:0", cert = "site.pem", key = "site.pem" }\n'
V1 = b"PROXY TCP4 192.0.2.1 192.0.2.9 50000 80\r\n"
V2 = (
    b"\r\n\r\n\x00\r\nQUIT\n\x21\x21\x00\x28"
    + socket.inet_pton(socket.AF_INET6, "2001:db8::1")
    + bytes(20)
    + b"\x04\x00\x01\x00"
)


class Site:
    def __init__(self):
        authority = trustme.CA()
        self.pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes().decode()
        self.client = ssl.create_default_context()
        authority.configure_trust(self.client)


def tls_port(gateway):
    return int(gateway.urls[-1].rpartition(":")[2])


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


async def test_several_addresses_and_a_unix_socket(start_gateway, origin, short_tmp):
    path = short_tmp / "gateway.sock"
    socket.create_server(str(path), family=socket.AF_UNIX).close()  # as a crash leaves it
    port = free_port()
    toml = f'server.listen = ["127.0.0.1:0", {port}, "unix:{path}"]'
    gateway = await start_gateway(toml, arguments=["run"])
    for wire in await Wire.to(port), Wire(*await asyncio.open_unix_connection(path)):
        assert (await wire.request()).status == 200
    for taken in port, f"unix:{path}":
        second = command("run", "--listen", taken, cwd=gateway.folder)
        assert second.returncode == 1 and second.stderr.count("\n") == 1
        assert f"{taken}: address already in use" in second.stderr
    await gateway.stop()
    assert not path.exists()


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
async def test_ipv6(start_gateway, origin):
    gateway = await start_gateway(arguments=["run", "--listen", "[::1]:0"])
    await (await gateway.connect(host="::1")).request()
    assert origin.requests[0].headers["X-Forwarded-For"] == "::1"


async def test_tls_with_a_certificate_that_a_reload_renews(start_gateway, origin):
    old, new = Site(), Site()
    gateway = await start_gateway("[server]\n" + TLS, files={"site.pem": old.pem})
    kept = await Wire.to(tls_port(gateway), ssl=old.client)
    (gateway.folder / "site.pem").write_text("half written")
    assert (await gateway.reload())["event"] == "reload_failed"
    (gateway.folder / "site.pem").write_text(new.pem)
    await gateway.reload()
    for wire in kept, await Wire.to(tls_port(gateway), ssl=new.client):
        assert (await wire.request("/", "POST", body=bytes(3_000_000))).status == 200
    assert origin.requests[0].headers["X-Forwarded-Proto"] == "https"
    with await Wire.to(tls_port(gateway)) as plain:
        plain.send(request_bytes())
        assert b"HTTP" not in await plain.read_to_end()


async def test_the_name_that_a_client_asks_for_picks_the_certificate(start_gateway):
    authority, client = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    client.check_hostname = False

    def pem(*names):
        return authority.issue_cert(*names).private_key_and_cert_chain_pem.bytes().decode()

    files = {"a.pem": pem("a.test"), "any.pem": pem("*.b.test"), "www.pem": pem("www.b.test")}
    gateway = await start_gateway(
        f'[server.tls]\nlisten = "127.0.0.1:0"\ncert = {[*files]}\nkey = {[*files]}', files=files
    )

    async def shown(*names):
        seen = []
        for name in names:
            with await Wire.to(tls_port(gateway), ssl=client, server_hostname=name) as wire:
                assert (await wire.request()).status == 200
                seen.append(wire.writer.get_extra_info("peercert")["subjectAltName"][0][1])
        return seen

    assert await shown("WWW.b.test", "x.b.test") == ["www.b.test", "*.b.test"]
    assert await shown("a.test", "b.test", "y.x.b.test", "127.0.0.1") == ["a.test"] * 4
    (gateway.folder / "www.pem").write_text(pem("new.test"))
    (gateway.folder / "any.pem").write_text("half written")
    assert "cert[1]" in str((await gateway.reload())["errors"])
    assert await shown("new.test", "x.b.test") == ["a.test", "*.b.test"]
    (gateway.folder / "any.pem").write_text(pem("*.c.test"))
    await gateway.reload()
    assert await shown("new.test", "x.c.test") == ["new.test", "*.c.test"]

    (gateway.folder / "www.pem").write_text(pem("192.0.2.1"))
    assert "no DNS name" in str((await gateway.reload())["errors"])
    failed = await gateway.reload("key = ['a.pem', ", "key = [")
    assert "one key for each cert" in str(failed["errors"])

    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        client.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="odd.test").do_handshake()
    with await Wire.to(tls_port(gateway)) as wire:
        wire.send(hello.read().replace(b"odd.test", b"\xff\xff\xff.test"))
        await wire.read_to_end()
    assert all(line.startswith("{") for line in gateway.log.splitlines())


async def test_plain_requests_are_redirected_to_https(start_gateway, origin):
    site = Site()
    gateway = await start_gateway(
        "log.access = true\n[server]\n" + TLS.replace("}", ", redirect = true }"),
        files={"site.pem": site.pem},
    )
    port = tls_port(gateway)
    with await gateway.connect() as wire:
        for host, expected in {
            "a.test": "a.test",
            "a.test:80": "a.test",
            "a.test:8080": f"a.test:{port}",
            "[::1]": "[::1]",
        }.items():
            forged = {"Host": host, "X-Forwarded-Proto": "https"}
            moved = await wire.request("/a%20b?c=d", "POST", headers=forged, body=b"x")
            assert (moved.status, moved.headers["Location"]) == (
                308,
                f"https://{expected}/a%20b?c=d",
            )
    assert (await until(lambda: gateway.events("request")))[0]["status"] == 308
    assert await gateway.statuses(1, headers={"Host": ""}) == [400]
    assert await gateway.statuses(1, "/.well-known/acme-challenge/../../admin") == [308]
    assert not origin.requests

    assert await gateway.statuses(1, "/.well-known/acme-challenge/aB_1-x") == [200]
    with await Wire.to(port, ssl=site.client) as wire:
        assert (await wire.request()).status == 200
    await gateway.reload("[server]", '[server]\ntrusted_proxies = "127.0.0.1"')
    assert await gateway.statuses(1, headers={"X-Forwarded-Proto": "https"}) == [200]
    assert await gateway.statuses(1, headers={"X-Forwarded-Proto": "http"}) == [308]


async def test_the_proxy_protocol_names_the_client_also_before_tls(start_gateway, origin):
    site = Site()
    gateway = await start_gateway(
        '[server]\nproxy_protocol = true\ntrusted_proxies = "127.0.0.1"\n' + TLS,
        files={"site.pem": site.pem},
    )
    for header in V1, V2, b"PROXY UNKNOWN\r\n":
        with await gateway.connect() as wire:
            wire.send(header + request_bytes(ip="198.51.100.1"))
            assert (await wire.response()).status == 200
    with await Wire.to(tls_port(gateway)) as wire:
        wire.send(V1)
        await wire.writer.start_tls(site.client, server_hostname="127.0.0.1")
        await wire.request()
    seen = [request.headers["X-Forwarded-For"] for request in origin.requests]
    assert seen == ["192.0.2.1", "2001:db8::1", "198.51.100.1, 127.0.0.1", "192.0.2.1"]
    with await gateway.begin() as headerless:
        assert await headerless.closed()


async def test_an_untrusted_peer_cannot_use_the_proxy_protocol(start_gateway, origin):
    gateway = await start_gateway(
        'server = { proxy_protocol = true, trusted_proxies = "10.0.0.1" }'
    )
    with await gateway.connect() as wire:
        wire.send(V1 + request_bytes())
        assert (await wire.response()).status == 400


@pytest.fixture
async def echo_server():
    async def echo(connection):
        await connection.send("hello")
        async for message in connection:
            await (
                connection.close(4001, "bye") if message == "close" else connection.send(message)
            )

    def refuse(connection, request):
        return connection.respond(403, "no") if request.path == "/closed" else None

    async with websockets.serve(
        echo, "127.0.0.1", 0, subprotocols=["b"], process_request=refuse, max_size=None
    ) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def dial(url, **options):
    options = {"subprotocols": ["a", "b"], "max_size": None, "compression": None} | options
    return websockets.connect(url.replace("http", "ws"), proxy=None, **options)


@pytest.mark.parametrize("secure", [False, True])
async def test_a_websocket_is_relayed_as_it_is(start_gateway, echo_server, secure):
    site = Site()
    gateway = await start_gateway(
        f"""upstreams.api = {{ url = "{echo_server}", read_timeout = "1s" }}
        limits.handshakes = {{ per = "ip", rate = "2/hour" }}
        [server]
        idle_timeout = "500ms"
        {TLS}""",
        files={"site.pem": site.pem},
    )
    url, options = (gateway.urls[1], {"ssl": site.client}) if secure else (gateway.url, {})
    async with dial(url, **options) as connection:
        assert (connection.subprotocol, await connection.recv()) == ("b", "hello")
        assert connection.response.headers["RateLimit-Remaining"] == "1"
        await asyncio.sleep(1.4)
        await connection.send(message := bytes(range(256)) * 20_480)
        assert await connection.recv() == message
        await connection.send("close")
        await connection.wait_closed()
        assert (connection.close_code, connection.close_reason) == (4001, "bye")
    for status in 403, 429:
        with pytest.raises(websockets.InvalidStatus) as refused:
            await dial(url + "/closed", **options)
        assert refused.value.response.status_code == status


async def test_a_websocket_holds_a_slot_and_does_not_hold_up_a_drain(start_gateway, echo_server):
    gateway = await start_gateway(f"""
        upstreams.api.url = "{echo_server}"
        limits.parallel = {{ per = "ip", in_flight = 1 }}
    """)

    async def redial():
        with contextlib.suppress(websockets.InvalidStatus):
            return await dial(gateway.url)

    async with dial(gateway.url):
        assert await gateway.statuses(1) == [429]
    connection = await until(redial)
    assert await gateway.stop() == 0 and not gateway.events("drain_timed_out")
    await connection.wait_closed()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says when all was delivered")
async def test_closing_tls_delivers_the_tail_and_waits_for_no_goodbye(start_gateway, origin):
    origin.answer, site = always(response_bytes(bytes(900_000))), Site()
    gateway = await start_gateway(ADMIN + "[server]\n" + TLS, files={"site.pem": site.pem})

    def download_late():
        plain = socket.socket()
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        plain.connect(("127.0.0.1", tls_port(gateway)))
        client = site.client.wrap_socket(plain, server_hostname="127.0.0.1")
        client.sendall(request_bytes(headers={"Connection": "close"}))
        time.sleep(2.5)
        return client, b"".join(iter(lambda: client.recv(65536), b""))

    client, received = await asyncio.to_thread(download_late)
    with client:
        assert len(received.partition(b"\r\n\r\n")[2]) == 900_000
        await gateway.metric_reaches(0, "gateway_client_connections")

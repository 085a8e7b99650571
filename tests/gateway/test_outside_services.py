"""Key sets, the outbound proxy and certificates, against servers on loopback."""

import asyncio
import base64
import contextlib
import json
import socket
import ssl
from itertools import product

import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ed448, ed25519, rsa
from jwt.algorithms import OKPAlgorithm, RSAAlgorithm

from gateway.config.keys import Jwt
from gateway.config.tls import Tls
from gateway.identity.lookup import KeyLookup
from gateway.identity.provider import Unresolved
from gateway.identity.tokens import TokenVerifier
from gateway.net.outbound import as_written, proxy_for
from tests.support.origin import always, response_bytes
from tests.support.stores import Clock
from tests.support.waiting import until
from tests.support.wire import Wire


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in "https_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
async def verifier(origin):
    verifier = TokenVerifier(Jwt(jwks_url=f"{origin.url}/keys?sig=a%2Fb", audience="*"))
    yield verifier
    await verifier.close()


def key_set(key, **marks):
    kind = RSAAlgorithm if isinstance(key, rsa.RSAPrivateKey) else OKPAlgorithm
    entry = kind.to_jwk(key.public_key(), True) | marks
    return always(response_bytes(json.dumps({"keys": [entry]}).encode()))


def token(key, algorithm):
    return jwt.encode({"sub": "acme"}, key, algorithm, {"kid": "a"})


RSA_KEY = rsa.generate_private_key(65537, 2048)


@pytest.mark.parametrize(
    ("key", "marks", "taken", "refused"),
    [
        (RSA_KEY, {"alg": "RS256"}, ["RS256"], ["PS512", "RS512"]),
        (RSA_KEY, {}, ["RS256", "PS512"], []),
        (ed25519.Ed25519PrivateKey.generate(), {"alg": "Ed25519"}, ["EdDSA", "Ed25519"], ["Ed448"]),
        (ed448.Ed448PrivateKey.generate(), {}, ["EdDSA", "Ed448"], ["Ed25519"]),
    ],
)
async def test_a_key_verifies_what_its_alg_says(verifier, origin, key, marks, taken, refused):
    origin.answer = key_set(key, kid="a", **marks)
    await verifier.ask(token(key, taken[0]))
    assert origin.requests[0].target == "/keys?sig=a%2Fb"
    for algorithm in taken:
        assert verifier.recall(token(key, algorithm)).name == "acme"
    for algorithm in refused:
        assert verifier.recall(token(key, algorithm)) is None
        assert verifier.last_rejection == "wrong algorithm"


@pytest.mark.parametrize("odd", [1, ["a"]])
async def test_a_key_whose_id_is_not_text_spoils_no_other(verifier, origin, odd):
    entry = RSAAlgorithm.to_jwk(RSA_KEY.public_key(), True)
    keys = [entry | {"kid": odd}, entry | {"kid": "a"}]
    origin.answer = always(response_bytes(json.dumps({"keys": keys}).encode()))
    assert (await verifier.ask(token(RSA_KEY, "RS256"))).name == "acme"


async def test_a_key_sets_retry_after_is_obeyed(verifier, origin, monkeypatch):
    async def busy(request, wire):
        times.append(asyncio.get_running_loop().time())
        return response_bytes(status="429 Slow", headers={"Retry-After": "0.3"})

    monkeypatch.setattr("gateway.identity.tokens._FETCH_GAP", 0.01)
    origin.answer, times = busy, []
    assert await verifier.ask(token(RSA_KEY, "RS256")) is Unresolved.UNANSWERED
    await until(lambda: times[1:])
    assert times[1] - times[0] >= 0.3


async def test_a_lookups_retry_after_holds_for_that_key(origin):
    lookup = KeyLookup(origin.url, clock := Clock(0))
    origin.answer = always(response_bytes(status="503 Busy", headers={"Retry-After": 30}))
    for clock.now, key, calls in (0, "a", 1), (29, "a", 1), (29, "b", 2), (30, "a", 3):
        assert (await lookup.ask(key), len(origin.requests)) == (Unresolved.UNANSWERED, calls)
    await lookup.close()


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("https://a.test/x%2Fy/%7E?sig=a%2Fb%3D+c&to=%3A#part", "/x%2Fy/%7E?sig=a%2Fb%3D+c&to=%3A"),
        ("https://u:p%40@bücher.test/é?q=é", "/%C3%A9?q=%C3%A9"),
        ("http://[::1]:9000", "/"),
    ],
)
def test_a_url_is_sent_as_written(written, sent):
    url = as_written(written)
    assert url.raw_path_qs == sent and url.raw_host in ("a.test", "xn--bcher-kva.test", "::1")


@pytest.mark.parametrize(
    ("url", "no_proxy", "proxied"),
    [
        ("https://id.example.com", "", True),
        ("https://id.example.com", "ample.com,10.0.0.0/8,,example.com:8443", True),
        ("https://id.example.com", "other.test, .Example.com", False),
        ("https://id.example.com", "*.example.com", False),
        ("https://id.example.com", "example.com:443", False),
        ("https://id.example.com", "*", False),
        ("https://10.1.2.3:8443", "10.0.0.0/8", False),
        ("https://[fd00::1]", "[fd00::1]", False),
        ("https://localhost", "", False),
        ("https://127.0.0.1", "", False),
        ("http://id.example.com", "", False),
    ],
)
def test_which_urls_use_the_proxy(monkeypatch, url, no_proxy, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(as_written(url)) == ("http://127.0.0.1:3128" if proxied else None)


async def test_the_lookup_is_called_directly(start_origin, monkeypatch):
    proxy, service = await start_origin(), await start_origin(always(b"not TLS"))
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    monkeypatch.setattr("gateway.identity.provider._CALL_TIMEOUT", 0.3)
    lookup = KeyLookup(f"https://keys.test:{service.port}")
    await lookup.ask("k")
    await lookup.close()
    await until(lambda: service.connections)
    assert not proxy.connections


async def test_the_key_set_and_the_webhook_go_through_the_proxy(
    start_gateway, start_origin, tmp_path
):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("outside.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    outside = await start_origin(key_set(RSA_KEY, kid="a"), ssl=context)

    async def copy(source, sink):
        while data := await source.reader.read(65536):
            sink.send(data)
        sink.writer.close()

    async def tunnel(request, wire):
        with await Wire.to(outside.port) as onward:
            wire.send(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(copy(wire, onward), copy(onward, wire))

    proxy = await start_origin(tunnel, reads_body=False)
    gateway = await start_gateway(
        """
        keys.jwt = { jwks_url = "https://outside.test/keys", audience = "*" }
        events.url = "https://outside.test/hooks?sig=a%2Fb"
        limits.daily = { per = "client", quota = "1/day", notify_at = "100%" }
        """,
        env={
            "HTTPS_PROXY": proxy.url.replace("//", "//me:secret@"),
            "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
        },
    )
    assert await gateway.statuses(1, key=token(RSA_KEY, "RS256")) == [200]
    (event,) = await until(lambda: [each for each in outside.requests if each.body])
    assert (event.target, event.json["subject"]) == ("/hooks?sig=a%2Fb", "acme")
    assert {(each.target, each.headers["Proxy-Authorization"]) for each in proxy.requests} == {
        ("outside.test:443", "Basic " + base64.b64encode(b"me:secret").decode())
    }
    assert not any("Proxy-Authorization" in each.headers for each in outside.requests)


def test_a_name_with_two_kinds_of_certificate_serves_either_client(tmp_path):
    authority, paths = trustme.CA(), []
    for names in "a.test", "b.test":
        for key_type in trustme.KeyType.ECDSA, trustme.KeyType.RSA:
            paths.append(tmp_path / f"{len(paths)}.pem")
            issued = authority.issue_cert(names, key_type=key_type)
            issued.private_key_and_cert_chain_pem.write_to_path(paths[-1])
    server = Tls.model_construct(cert=paths, key=paths).context()
    for kind, name in product(["RSA", "ECDSA"], ["a.test", "b.test", None]):
        client = ssl.create_default_context()
        authority.configure_trust(client)
        client.maximum_version, client.check_hostname = ssl.TLSVersion.TLSv1_2, bool(name)
        client.set_ciphers(f"ECDHE-{kind}-AES128-GCM-SHA256")
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)
        for end in ends * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
        assert ends[0].getpeercert()["subjectAltName"] == (("DNS", name or "a.test"),)

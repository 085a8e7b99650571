"""Keys that live elsewhere: in another file, in tokens, and behind a lookup service."""

import asyncio
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support.gateway import ADMIN, command
from tests.support.origin import response_bytes
from tests.support.waiting import free_port, until

KEYED = 'routes = [{ path = "/open" }, { require_key = true }]\n'
SECRET = "0123456789abcdef" * 2


def token(key=SECRET, algorithm="HS256", kid=None, **claims):
    claims = {
        "sub": "acme",
        "plan": "pro",
        "iss": "id",
        "aud": "api",
        "exp": time.time() + 86_400,
    } | claims
    return jwt.encode(claims, key, algorithm, {"kid": kid} if kid else None)


def public_pem(private):
    return private.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


async def statuses(gateway, *keys):
    return [(await gateway.request(key=key)).status for key in keys]


async def test_a_made_key_works_from_the_keys_file(start_gateway, origin):
    made = command("key", "acme", "--tier", "pro")
    key = made.stderr.split()[6]
    gateway = await start_gateway(KEYED + 'keys.file = "c.toml"', files={"c.toml": made.stdout})
    assert key not in made.stdout
    assert await statuses(gateway, key, made.stdout.split('"')[1]) == [200, 401]
    assert origin.requests[0].headers["X-Gateway-Tier"] == "pro"


async def test_only_a_valid_token_is_a_key(start_gateway, origin):
    gateway = await start_gateway(f"""{KEYED}
        keys.jwt = {{ secret = "{SECRET}", issuer = "id", audience = "api", tier_claim = "plan" }}
    """)
    assert await statuses(gateway, token(), token(sub=7, plan="a\r\nX-Evil: 1")) == [200, 200]
    seen = [(r.headers["X-Gateway-Client"], r.headers["X-Gateway-Tier"]) for r in origin.requests]
    assert seen == [("acme", "pro"), ("7", "a%0D%0AX-Evil: 1")]
    invalid = [
        token("another" * 9),
        token(None, "none"),
        token(exp=time.time() - 1),
        token(nbf=time.time() + 999),
        token(iss="other"),
        token(aud="other"),
        token(sub=["x"]),
        token(exp="soon"),
        "ey.e.y",
    ]
    assert set(await statuses(gateway, *invalid)) == {401}
    brief = token(exp=time.time() + 2)
    assert await statuses(gateway, brief) == [200]
    await asyncio.sleep(2.1)
    assert await statuses(gateway, brief) == [401]


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        ("RS256", lambda: rsa.generate_private_key(65537, 2048)),
        ("ES256", lambda: ec.generate_private_key(ec.SECP256R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate),
    ],
)
async def test_a_public_key_pins_its_algorithms(start_gateway, monkeypatch, algorithm, make):
    private = make()
    pem = public_pem(private)
    gateway = await start_gateway(
        KEYED + 'keys.jwt.public_key = "k.pem"', files={"k.pem": pem.decode()}
    )
    monkeypatch.setattr(jwt.algorithms.HMACAlgorithm, "prepare_key", lambda self, key: key)
    assert await statuses(gateway, token(private, algorithm), token(pem)) == [200, 401]


async def test_a_key_set_survives_rotation_and_outages(start_gateway, start_origin):
    keys = {kid: ec.generate_private_key(ec.SECP256R1()) for kid in ("old", "new", "next")}
    published = ["old"]

    async def key_set(request, wire):
        as_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        listed = [as_jwk(keys[kid].public_key(), True) | {"kid": kid} for kid in published]
        return response_bytes(json.dumps({"keys": listed}).encode())

    provider = await start_origin(key_set, port=free_port())
    gateway = await start_gateway(
        KEYED + f'keys.jwt = {{ jwks_url = "{provider.url}/jwks", audience = "api" }}'
    )
    old, new, unpublished = (token(key, "ES256", kid) for kid, key in keys.items())
    assert await statuses(gateway, old) == [200]
    assert await statuses(gateway, token(keys["old"], "ES256", "old", aud="other")) == [401]
    published[:] = ["new"]
    assert await statuses(gateway, new) == [200]
    strangers = await asyncio.gather(*(gateway.request(key=old) for _ in range(20)))
    assert {response.status for response in strangers} == {401} and len(provider.requests) <= 4
    await provider.stop()
    assert await statuses(gateway, unpublished, token(keys["new"], "ES256", "new")) == [503, 200]


@pytest.fixture
async def directory(start_origin):
    async def answer(request, wire):
        await asyncio.sleep(0.05)
        if request.json["key"].startswith("real"):
            return response_bytes(b'{"client": "acme", "tier": "pro", "billing_day": 9}')
        return response_bytes(status="404 No")

    return await start_origin(answer, port=free_port())


async def test_one_lookup_serves_all_who_wait_and_costs_a_real_key_nothing(
    start_gateway, directory, origin
):
    gateway = await start_gateway(f"""{KEYED}
        keys.lookup = "{directory.url}"
        limits.edge = {{ per = "ip", rate = "21/day" }}
    """)
    responses = await asyncio.gather(*(gateway.request(key="real") for _ in range(20)))
    assert {response.status for response in responses} == {200} and len(directory.requests) == 1
    assert origin.requests[0].headers["X-Gateway-Client"] == "acme"
    assert await statuses(gateway, "real", "real") == [200, 429]


@pytest.mark.parametrize("at_once", [False, True])
async def test_made_up_keys_cannot_flood_the_service(start_gateway, store, directory, at_once):
    gateway = await start_gateway(f"""{store}
        keys.lookup = "{directory.url}"
        limits.edge = {{ per = "ip", rate = "5/day" }}
        limits.plan = {{ per = "client", rate = "99/day", tiers.anonymous = "1/day" }}
    """)
    asked = [gateway.request(key=f"fake{n}") for n in range(30)]
    responses = await asyncio.gather(*asked) if at_once else [await each for each in asked]
    assert sorted(response.status for response in responses) == [200] + [429] * 29
    assert len(directory.requests) == 5


async def test_an_unchecked_key_is_anonymous_or_a_503(start_gateway, directory, origin):
    gateway = await start_gateway(KEYED + f'keys.lookup = "{directory.url}"')
    assert await statuses(gateway, "real", "fake") == [200, 401]
    await directory.stop()
    await gateway.reload()
    assert await statuses(gateway, "real", "real-but-new") == [200, 503]
    assert (await gateway.request("/open", key="real-but-new")).status == 200
    assert "X-Gateway-Client" not in origin.requests[-1].headers
    await until(lambda: gateway.events("key_lookup_unavailable"))
    assert "real" not in gateway.log


@pytest.mark.parametrize("target", ["/keyed", "/exempt"])
async def test_neither_a_real_key_nor_an_exempt_route_buys_more_lookups(
    start_gateway, directory, target
):
    gateway = await start_gateway(f"""
        keys.lookup = "{directory.url}"
        clients.acme = {{ keys = "listed", tier = "pro" }}
        routes = [{{ path = "/exempt", exempt = true }}, {{ path = "/keyed" }}]
        limits.edge = {{ per = "ip", rate = "5/day", tiers.pro = "unlimited" }}
    """)
    for number in range(20):
        headers, key = {"Authorization": f"Bearer fake{number}"}, "listed" * (target == "/keyed")
        assert await gateway.statuses(1, target, key=key, headers=headers) == [200]
    assert len(directory.requests) == 5


async def test_a_request_with_an_unknown_key_is_settled_like_any_other(start_gateway, directory):
    gateway = await start_gateway(f"""
        keys.lookup = "{directory.url}"
        limits.logins = {{ per = "ip", rate = "2/day", refund_status = 200 }}
    """)
    assert await statuses(gateway, *(f"fake{number}" for number in range(5))) == [200] * 5


async def test_a_key_set_without_ids_rotates_and_odd_entries_are_passed_over(
    start_gateway, start_origin
):
    async def key_set(request, wire):
        usable = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), True)
        return response_bytes(
            json.dumps({"keys": [{"kty": "oct"}, {"alg": "none"}, 7, usable]}).encode()
        )

    key = ec.generate_private_key(ec.SECP256R1())
    provider = await start_origin(key_set)
    gateway = await start_gateway(
        KEYED + f'keys.jwt = {{ jwks_url = "{provider.url}", audience = "*" }}'
    )
    assert await statuses(gateway, before := token(key, "ES256")) == [200]
    key = ec.generate_private_key(ec.SECP256R1())
    assert await statuses(gateway, token(key, "ES256"), before) == [200, 401]


JWT = f'server.usage_path = "/usage"\nkeys.jwt.secret = "{SECRET}"\n'
MONTHLY = 'limits.monthly = { per = "client", quota = "9/month", tiers.pro = "99/month" }\n'


async def standing(gateway, key):
    """The key's tier, and the day on which its quota restarts."""
    usage = (await gateway.request("/usage", key=key)).json
    return usage["tier"], int(usage["limits"]["monthly"]["resets_at"][8:10])


async def test_any_audience_takes_tokens_with_one_or_none(start_gateway):
    gateway = await start_gateway(KEYED + JWT + 'keys.jwt.audience = "*"')
    assert await statuses(gateway, token(), jwt.encode({"sub": "acme"}, SECRET)) == [200, 200]


async def test_a_key_may_be_as_long_as_a_header_line(start_gateway, directory):
    gateway = await start_gateway(KEYED + JWT + f'keys.lookup = "{directory.url}"')
    long, longest = token(groups="g" * 7500), token(groups="g" * 24_000)
    assert await statuses(gateway, long, longest, longest[:-9] + "A" * 9) == [200, 200, 401]
    assert await statuses(gateway, *["real" * 2000] * 2, "fake" * 2000) == [200, 200, 401]
    assert len(directory.requests) == 2


@pytest.mark.parametrize(
    ("name", "claims", "tier"),
    [
        ("app.plan", {"app": {"plan": "pro"}}, "pro"),
        ("app.plan", {"app": {"plan": "free"}, "app.plan": "pro"}, "pro"),
        ("app.plan", {"app": "plan"}, "default"),
        ("https://a.test/app.plan", {"https://a.test/app": {"plan": "pro"}}, "pro"),
        ("realm.roles", {"realm": {"roles": ["user", {}, "pro", "gold"]}}, "pro"),
        ("roles", {"roles": ["user"]}, "default"),
    ],
)
async def test_a_claim_is_a_name_or_a_path(start_gateway, origin, name, claims, tier):
    gateway = await start_gateway(f"""{JWT}{MONTHLY}
        keys.jwt.client_claim = "org.id"
        keys.jwt.tier_claim = "{name}"
        clients.other.keys = "k"
        clients.other.tier = "gold"
    """)
    await gateway.request(key=token(org={"id": 7}, **claims))
    seen = origin.requests[0].headers
    assert (seen["X-Gateway-Client"], seen["X-Gateway-Tier"]) == ("7", tier)


async def test_a_cached_list_of_roles_follows_the_files_tiers(start_gateway):
    gateway = await start_gateway(JWT + MONTHLY + 'keys.jwt.tier_claim = "roles"')
    key = token(roles=["gold", "pro"])
    assert await standing(gateway, key) == ("pro", 1)
    await gateway.reload("tiers.pro", "tiers.gold")
    assert await standing(gateway, key) == ("gold", 1)


async def test_a_rejected_tokens_reason_is_logged_and_summed(start_gateway):
    gateway = await start_gateway(JWT + 'keys.jwt.issuer = "id"\nkeys.jwt.audience = "api"')
    rejected = {
        "wrong issuer": token(iss="i"),
        "wrong audience": token(aud="other"),
        "no aud claim": token(aud=None),
        "expired": token(exp=time.time() - 1),
        "not valid yet": token(nbf=time.time() + 999),
        "wrong signature": token("another" * 9),
        "no name in the sub claim": token(sub=""),
        "malformed": "ey.e.y",
    }
    await statuses(gateway, *[*rejected.values()] * 20)
    explained = command(
        "explain", "GET", "/", "-H", f"X-API-Key: {rejected['expired']}", cwd=gateway.folder
    )
    assert "rejected (expired)" in explained.stdout
    await gateway.stop()
    for reason, key in rejected.items():
        counts = [e["count"] for e in gateway.events("token_rejected") if e["reason"] == reason]
        assert sum(counts) == 20 and len(counts) <= 4 and key not in gateway.log


async def test_a_listed_client_has_one_period_with_a_key_or_a_token(start_gateway, store):
    gateway = await start_gateway(f"""{store}{JWT}{MONTHLY}
        keys.jwt.tier_claim = "plan"
        clients.acme = {{ keys = "k", tier = "pro", billing_day = 15 }}
    """)
    for key in "k", token(plan="free"):
        assert await standing(gateway, key) == ("pro", 15)


async def test_what_a_listing_states_wins_and_a_reload_reaches_cached_keys(
    start_gateway, directory
):
    gateway = await start_gateway(f"""{ADMIN}{JWT}{MONTHLY}
        keys.lookup = "{directory.url}"
        keys.jwt.tier_claim = "plan"
        clients.acme.billing_day = 15
    """)
    keys = "real", token()
    assert [await standing(gateway, key) for key in keys] == [("pro", 15)] * 2
    usage = (await gateway.admin("/api/usage/acme", token="sesame")).json
    assert (usage["tier"], usage["limits"]["monthly"]["resets_at"][8:10]) == ("pro", "15")
    await gateway.reload("billing_day = 15", 'tier = "default"')
    assert [await standing(gateway, key) for key in keys] == [("default", 9)] * 2
    assert len(directory.requests) == 1


@pytest.mark.parametrize("listing", ["", 'clients.acme.keys = "listed"'])
async def test_the_lookups_billing_day_holds_for_the_clients_other_keys(
    start_gateway, directory, listing
):
    gateway = await start_gateway(f'{JWT}{MONTHLY}keys.lookup = "{directory.url}"\n{listing}')
    others = [token(), "listed"] if listing else [token()]
    await statuses(gateway, "real")
    assert {(await standing(gateway, key))[1] for key in (*others, "real")} == {9}


async def test_watch_follows_the_public_keys_file(start_gateway):
    old, new = (ed25519.Ed25519PrivateKey.generate() for _ in range(2))
    gateway = await start_gateway(
        KEYED + 'keys.jwt.public_key = "k.pem"',
        files={"k.pem": public_pem(old).decode()},
        arguments=["run", "--watch", "--listen", "127.0.0.1:0"],
    )
    keys = token(old, "EdDSA"), token(new, "EdDSA")
    (gateway.folder / "k.pem").write_bytes(b"")
    await until(lambda: gateway.events("reload_failed"))
    assert await statuses(gateway, *keys) == [200, 401]
    (gateway.folder / "k.pem").write_bytes(public_pem(new))
    await until(lambda: gateway.events("reloaded"))
    assert await statuses(gateway, *keys) == [401, 200]


async def test_an_unknown_key_costs_its_address_once_however_long_it_is_held(
    start_gateway, store, directory, gate
):
    gateway = await start_gateway(f"""{store}
        keys.lookup = "{directory.url}"
        limits.edge = {{ per = "ip", rate = "99/day", algorithm = "sliding_log" }}
        limits.parallel = {{ per = "global", in_flight = 1, max_wait = "20s" }}
    """)
    with await gateway.begin("/hold"):
        await until(lambda: gate.held)
        with await gateway.begin(key="fake") as held:
            await until(lambda: directory.requests)
            await asyncio.sleep(0.3)  # it asks for the slot many times meanwhile
            gate.opened.set()
            assert '"edge";r=97' in (await held.response()).headers["RateLimit"]

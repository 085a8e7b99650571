"""Commands that could seem to succeed while doing something else."""

import jwt
import pytest

from tests.end_to_end.test_changes import SECRET, SITE, VISITOR, api, status
from tests.end_to_end.test_identity import directory as directory
from tests.support.gateway import ADMIN, ANY_KEY

JWT = f'keys.jwt = {{ secret = "{SECRET}", tier_claim = "tier" }}\n'
QUOTA = '[limits.monthly]\nper = "client"\nquota = "3/month"\n'


async def grant(gateway, client):
    body = {"client": client, "limit": "monthly", "units": 1}
    return await api(gateway, "POST", "/api/grants", body)


async def test_a_ban_on_an_ipv6_network_spares_ipv4(start_gateway):
    gateway = await start_gateway(SITE)
    for who in "::1", "::/8":
        await api(gateway, "POST", "/api/bans", {"who": who})
        assert [await status(gateway, ip=ip) for ip in ("::1", VISITOR)] == [403, 200]
    await api(gateway, "POST", "/api/bans", {"who": f"::ffff:{VISITOR}/120"})
    assert await status(gateway, ip=VISITOR) == 403


async def test_a_key_within_a_name_is_refused_and_not_logged(start_gateway):
    gateway = await start_gateway(SITE + JWT)
    token = jwt.encode({"sub": "acme"}, SECRET)
    for who in "acme/acme-key", "Bearer acme-key", f"acme/{token}", f"bearer {token}":
        answer = await api(gateway, "POST", "/api/bans", {"who": who})
        assert answer.status == 400 and "--key" in answer.json["message"]
    await gateway.stop()
    assert "acme-key" not in gateway.log and token not in gateway.log


async def test_a_mistyped_key_id_is_refused(start_gateway):
    gateway = await start_gateway(SITE)
    for who in "acme/", "acme/1f2e3d", "acme/some-unlisted-key":
        assert (await api(gateway, "POST", "/api/bans", {"who": who})).status == 400


async def test_a_grant_adds_to_the_override_of_an_unlimited_tier(start_gateway):
    gateway = await start_gateway(SITE + QUOTA + 'tiers.staff = "unlimited"')
    assert (await grant(gateway, "zen")).status == 400
    await api(gateway, "PUT", "/api/overrides/monthly/zen", {"number": "1/month"})
    assert (await grant(gateway, "zen")).status == 200
    assert await gateway.statuses(3, key="zen-key") == [200, 200, 429]


async def test_a_grant_waits_until_the_clients_period_is_known(start_gateway):
    """Or one that lasts a month would be added to each day's allowance."""
    gateway = await start_gateway(SITE + JWT + QUOTA + 'tiers.staff = "1/day"')
    assert "first request" in (await grant(gateway, "new")).json["message"]
    token = jwt.encode({"sub": "new", "tier": "staff"}, SECRET)
    assert await gateway.statuses(2, key=token) == [200, 429]
    assert (await grant(gateway, "new")).status == 200
    assert await gateway.statuses(2, key=token) == [200, 429]


async def change_all(gateway, who):
    """The statuses of a ban, an override and a grant."""
    ban = await api(gateway, "POST", "/api/bans", {"who": who})
    override = await api(gateway, "PUT", f"/api/overrides/monthly/{who}", {"number": "9/month"})
    return [answer.status for answer in (ban, override, await grant(gateway, who))]


@pytest.mark.parametrize("accepts", [False, True])
async def test_an_unlisted_key_is_never_stored_as_a_name(start_gateway, directory, origin, accepts):
    keys = ANY_KEY if accepts else f'keys.lookup = "{directory.url}"\n'
    gateway = await start_gateway(ADMIN + keys + QUOTA)
    assert await status(gateway, key="real-used") == 200
    for who in "real-used", "real-unused", "acme/real-used", "nobody/real-used":
        assert await change_all(gateway, who) == [400] * 3
    for who in "Bearer real-used", *["@real-used"] * (not accepts):
        assert "--key" in (await api(gateway, "POST", "/api/bans", {"who": who})).json["message"]
    assert await change_all(gateway, origin.requests[0].headers["X-Gateway-Client"]) == [200] * 3
    assert await status(gateway, key="real-used") == 403
    await gateway.stop()
    assert b"real-" not in gateway.log.encode() + (gateway.folder / "gateway.db").read_bytes()


async def test_a_new_name_needs_the_lookups_word_or_a_mark(start_gateway, directory):
    gateway = await start_gateway(f'{ADMIN}keys.lookup = "{directory.url}"\n{QUOTA}')
    assert await change_all(gateway, "newcomer") == [200] * 3
    await directory.stop()
    assert await change_all(gateway, "another") == [400] * 3
    assert (await api(gateway, "POST", "/api/bans", {"who": "@another"})).status == 200
    assert (await api(gateway, "DELETE", "/api/bans/another")).status == 200

"""Overrides and grants, through the real commands."""

from tests.end_to_end.test_changes import QUOTA, SITE, api, restart, run, status
from tests.support.gateway import ADMIN, ANY_KEY, command
from tests.support.waiting import until


async def test_an_override_keeps_the_units_used_coming_and_going(start_gateway, store):
    gateway = await start_gateway(store + SITE + QUOTA)
    assert await gateway.statuses(4, key="acme-key") == [200, 200, 200, 429]
    said = await run(gateway, "override", "acme", "monthly", "5/month", "--reason", "launch")
    assert said == "For acme, monthly is now 5/month, with no end.\n"
    assert (await gateway.request(key="acme-key")).headers["RateLimit-Remaining"] == "1"
    await restart(gateway)
    assert await gateway.statuses(2, key="acme-key") == [200, 429]
    assert await gateway.statuses(4, key="zen-key") == [200, 200, 200, 429]
    assert (await run(gateway, "overrides")).split()[-5:] == [
        "acme",
        "monthly",
        "5/month",
        "never",
        "launch",
    ]

    await api(gateway, "PUT", "/api/overrides/monthly/acme", {"number": "unlimited"})
    assert await gateway.statuses(3, key="acme-key") == [200] * 3
    await run(gateway, "override", "acme", "monthly", "--clear")
    assert await status(gateway, key="acme-key") == 429
    assert (await api(gateway, "DELETE", "/api/overrides/monthly/acme")).status == 404
    assert gateway.events("overridden")[0]["reason"] == "launch"


async def test_an_override_wins_over_the_file_until_its_end(start_gateway, store):
    gateway = await start_gateway(
        store
        + ADMIN
        + """
        clients.acme = { keys = ["acme-key"], limits.plan = "2/hour" }
        limits.plan = { per = "client", rate = "1/hour" }
        limits.parallel = { per = "client", in_flight = 1 }
        """
    )
    body = {"number": "1/min", "burst": 4, "for": "2s"}
    assert (await api(gateway, "PUT", "/api/overrides/plan/acme", body)).status == 200
    assert (await api(gateway, "PUT", "/api/overrides/parallel/acme", {"number": 7})).status == 200
    assert await gateway.statuses(5, key="acme-key") == [200] * 4 + [429]

    async def limits():
        usage = (await api(gateway, "GET", "/api/usage/acme")).json["limits"]
        return usage["plan"]["limit"], usage["parallel"]["limit"]

    async def ended():
        return await limits() == (2, 7)

    await until(ended)
    assert await status(gateway, key="acme-key") == 429
    await gateway.reload("in_flight = 1", 'rate = "9/s"')
    (left,) = (await api(gateway, "GET", "/api/overrides")).json["overrides"]
    assert "no longer fits" in left["problem"]
    assert await limits() == (2, 9)


async def test_grants_add_up_and_end_with_the_clients_period(start_gateway, store):
    client = 'clients.acme = { keys = ["acme-key"], billing_day = 15 }\n'
    budget = 'limits.budget = { per = "client", quota = "$5/month", cost = "$0.01" }\n'
    gateway = await start_gateway(store + ADMIN + client + QUOTA + budget)
    assert await gateway.statuses(4, key="acme-key") == [200, 200, 200, 429]
    await run(gateway, "grant", "acme", "monthly", "1")
    body = {"client": "acme", "limit": "monthly", "units": 2}
    grant = (await api(gateway, "POST", "/api/grants", body)).json["grant"]
    assert grant["units"] == 3 and grant["until"].endswith("-15T00:00:00Z")
    await restart(gateway)
    assert await gateway.statuses(4, key="acme-key") == [200, 200, 200, 429]
    await api(gateway, "PUT", "/api/overrides/monthly/acme", {"number": "4/month"})
    assert await gateway.statuses(2, key="acme-key") == [200, 429]

    assert "in dollars" in await run(gateway, "grant", "acme", "budget", "2", fails=True)
    assert "has $2.50 extra" in await run(gateway, "grant", "acme", "budget", "$2.5")
    await run(gateway, "grant", "acme", "monthly", "--clear")
    usage = (await api(gateway, "GET", "/api/usage/acme")).json["limits"]
    assert (usage["monthly"]["limit"], usage["budget"]["limit"]) == (4, 7.5)


async def test_overage_is_the_clients_or_its_tiers_or_the_limits_through_changes(start_gateway):
    gateway = await start_gateway(f"""{ADMIN}
        clients.plain.keys = "p"
        clients.capped = {{ keys = "c", tier = "free" }}
        clients.own = {{ keys = "o", limits.monthly = {{ quota = "2/month", overage = "100%" }} }}
        [limits.monthly]
        per = "client"
        quota = "2/month"
        overage = "50%"
        tiers.free = {{ quota = "2/month", overage = "0%" }}
    """)
    for name, at_first, in_all in ("plain", 3, 9), ("capped", 2, 6), ("own", 4, 12):
        assert (await gateway.statuses(5, key=name[0])).count(200) == at_first
        await api(gateway, "PUT", f"/api/overrides/monthly/{name}", {"number": "4/month"})
        await api(gateway, "POST", "/api/grants", {"client": name, "limit": "monthly", "units": 2})
        assert (await gateway.statuses(9, key=name[0])).count(200) == in_all - at_first


def test_only_a_quotas_tier_has_an_overage(tmp_path):
    file = tmp_path / "gateway.toml"
    plan = 'per = "client"\nrate = "1/s"\ntiers.pro = { rate = "2/s", overage = "5%" }\n'
    file.write_text(f'{ANY_KEY}upstreams.api.url = "http://127.0.0.1:9000"\n[limits.a]\n{plan}')
    result = command("check", "-c", file)
    assert result.returncode == 2
    assert "limits.a.tiers.pro.overage" in result.stderr and "only a quota" in result.stderr

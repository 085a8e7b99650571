"""A gateway with customers, and the operator's ways to read what they have used."""

import asyncio
import json

from tests.support.gateway import ADMIN, command

PLANS = f"""{ADMIN}
clients.acme.keys = "a"
clients.bigco = {{ keys = "b", tier = "partner" }}
[limits.monthly]
per = "client"
quota = "5/month"
tiers.partner = "unlimited"
"""


async def ask(gateway, *arguments, succeeds=True):
    where = "--admin", gateway.admin_url, "--token", "sesame"
    result = await asyncio.to_thread(command, *arguments, *where)
    assert (result.returncode == 0) == succeeds, result.stderr
    return result


async def used(gateway, who):
    answer = await gateway.admin(f"/api/usage/{who}", token="sesame")
    return answer.json["limits"]["monthly"]["used"]


async def exported(gateway, period=""):
    answer = await gateway.admin("/api/usage" + (period and f"?period={period}"), token="sesame")
    rows = json.loads(answer.body)["usage"]
    totals = {row["subject"]: row["used"] for row in rows}
    assert len(totals) == len(rows)
    return totals

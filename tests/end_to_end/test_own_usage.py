"""What `usage_path` shows: the true figures, of the limits that the caller can meet."""

import json

from tests.support.waiting import until

FILE = """
    server.usage_path = "/usage"
    clients.acme = { keys = ["k1", "k2"], tier = "pro" }
    clients.other.keys = "o"
    [limits]
    models = { per = ["client", "json:/model"], quota = "10/month" }
    keyed = { per = ["key", "query:team"], rate = "10/hour", unless.methods = "GET" }
    strangers = { per = "ip", rate = "99/hour", match.tier = "anonymous" }
    others = { per = "client", rate = "99/hour", match = { client = "other", path = "/x" } }
    free = { per = "client", rate = "99/hour", unless.tier = "pro" }
    logins = { per = "json:/user", rate = "99/hour" }
"""


async def post(gateway, key, model):
    body = json.dumps({"model": model}).encode()
    assert (await gateway.request("/?team=red", "POST", key=key, body=body)).status == 200


async def limits(gateway, **options):
    return (await gateway.request("/usage", **options)).json["limits"]


async def test_compound_subjects_are_found_and_others_limits_are_left_out(start_gateway, store):
    gateway = await start_gateway(store + FILE)
    for key, model in ("k1", "big"), ("k1", "big"), ("k2", "small"), ("o", "secret"):
        await post(gateway, key, model)
    shown = await limits(gateway, key="k1")
    assert list(shown) == ["models", "keyed"]
    assert (shown["models"]["used"], shown["models"]["remaining"]) == (2, 8)
    assert shown["models"]["subjects"] == [
        {"subject": "acme|big", "used": 2, "remaining": 8},
        {"subject": "acme|small", "used": 1, "remaining": 9},
    ]
    assert [each["used"] for each in shown["keyed"]["subjects"]] == [2]  # not its colleague's
    assert list(await limits(gateway, key="o")) == ["models", "keyed", "others", "free"]
    assert "strangers" in await limits(gateway)

    await gateway.stop()
    await gateway.start("run", "--listen", "127.0.0.1:0")

    async def found_again():
        return (await limits(gateway, key="k2"))["models"]["used"] == 2

    await until(found_again)

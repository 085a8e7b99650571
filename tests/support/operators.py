"""Calls to the admin API with named tokens, and a relay that loses an answer."""

import asyncio
import contextlib
from types import SimpleNamespace

import aiohttp

from gateway.config.digests import digest

KEY = "acme-key-0123456789"
TOKENS = {"read": "looking", "support": "helping", "admin": "sesame"}
FILE = f"""
admin.listen = "127.0.0.1:0"
admin.token = "sesame"
admin.tokens.viewer = {{ token = "sha256:{digest("looking").hex()}", role = "read" }}
admin.tokens.helpdesk = {{ token = "helping", role = "support" }}
clients.acme.keys = "{KEY}"
limits.monthly = {{ per = "client", quota = "100/month" }}
"""
GRANT = {"client": "acme", "limit": "monthly", "units": 5, "reason": "outage"}


async def call(gateway, method, path, body=None, token="sesame", key=None, **options):
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    headers |= {} if key is None else {"Idempotency-Key": key}
    url = gateway.admin_url + path
    async with aiohttp.request(method, url, json=body, headers=headers, **options) as response:
        is_json = response.content_type == "application/json" and method != "HEAD"
        content = await (response.json() if is_json else response.read())
        return SimpleNamespace(status=response.status, headers=response.headers, body=content)


async def trail(gateway, query=""):
    return (await call(gateway, "GET", f"/api/audit{query}")).body["audit"]


async def granted(gateway):
    return sum(
        each["units"] for each in (await call(gateway, "GET", "/api/overrides")).body["grants"]
    )


@contextlib.asynccontextmanager
async def losing_relay(port, marker, times=1, hold=False):
    """Passes on what holds `marker`, and then hangs up, or with `hold` stays silent."""
    relay = SimpleNamespace(lost=0, times=times)
    writers = []

    async def connect(near_reader, near):
        far_reader, far = await asyncio.open_connection("127.0.0.1", port)
        writers.extend((near, far))
        marked = False

        async def ask():
            nonlocal marked
            while data := await near_reader.read(2**16):
                marked = marked or (marker in data and relay.lost < relay.times)
                far.write(data)
            far.close()

        async def answer():
            while data := await far_reader.read(2**16):
                if marked and b"NOSCRIPT" not in data:
                    relay.lost += 1
                    if hold:
                        return
                    break
                near.write(data)
            near.close()

        await asyncio.gather(ask(), answer(), return_exceptions=True)

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    relay.port = server.sockets[0].getsockname()[1]
    try:
        yield relay
    finally:
        server.close()
        for writer in writers:
            writer.close()

"""The proxy that aiohttp's manual leads to: an Application, a ClientSession, buckets in a dict."""

import sys
import time
from collections.abc import Mapping

import uvloop
from aiohttp import ClientSession, DummyCookieJar, TCPConnector, web

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "upgrade"}


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]


async def _application(
    origin: str, usual_burst: int, key_burst: int, refill_seconds: int
) -> web.Application:
    session = ClientSession(
        origin, connector=TCPConnector(limit=0), cookie_jar=DummyCookieJar(), auto_decompress=False
    )
    buckets: dict[tuple[str, str], tuple[float, float]] = {}

    def take(limit: str, subject: str, burst: int = usual_burst) -> bool:
        now = time.monotonic()
        tokens, at = buckets.get((limit, subject), (burst, now))
        tokens = min(burst, tokens + (now - at) / refill_seconds)
        if tokens >= 1:
            buckets[limit, subject] = tokens - 1, now
        return tokens >= 1

    async def forward(request: web.Request) -> web.Response:
        address, key = request.headers["X-Forwarded-For"], request.headers["X-API-Key"]
        if not (take("address", address) and take("key", key, key_burst) and take("path", key)):
            return web.json_response({"error": "rate_limited"}, status=429)
        async with session.request(
            request.method,
            request.rel_url,
            headers=_end_to_end(request.headers),
            data=request.content if request.body_exists else None,
            allow_redirects=False,
        ) as response:
            headers = _end_to_end(response.headers)
            return web.Response(status=response.status, headers=headers, body=await response.read())

    application = web.Application()
    application.router.add_route("*", "/api/{rest:.*}", forward)
    return application


if __name__ == "__main__":
    host, port, origin, *numbers = sys.argv[1:]
    application = _application(origin, *map(int, numbers))
    loop = uvloop.new_event_loop()
    web.run_app(application, host=host, port=int(port), access_log=None, loop=loop)

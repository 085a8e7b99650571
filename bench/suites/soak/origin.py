"""One mock for all that a recipe calls: the app, the model, the key set and the webhook."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator

from aiohttp import web

from bench.rig import LOOPBACK, free_port
from bench.suites.soak.recipes import USAGE, key_set

# A request's headers may ask for a pause in seconds, or for one of the given responses.
PAUSE, ANSWER = "X-Pause", "X-Answer"
LAST_WORDS = b"the end"  # of the text of every response that is whole

_LONGEST_HEAD = 1 << 17
_CLOSING = b"OK\r\nConnection: close\r\n"


async def _complete(request: web.BaseRequest, call: dict, pause: float) -> web.StreamResponse:
    text, bill = {"content": LAST_WORDS.decode()}, {"model": call["model"], "usage": USAGE}
    if not call["stream"]:
        await asyncio.sleep(pause)
        return web.json_response({"choices": [{"message": text}]} | bill)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in {"choices": [{"delta": text}]}, {"choices": []} | bill:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await asyncio.sleep(pause / 2)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


@contextlib.asynccontextmanager
async def serve(answers: list[bytes]) -> AsyncIterator[str]:
    """Yields its URL."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        with contextlib.suppress(ConnectionError):
            body, pause = await request.content.read(), float(request.headers.get(PAUSE, 0))
            if ANSWER in request.headers:
                answer = answers[int(request.headers[ANSWER])]
                request.transport.write(answer.replace(b"OK\r\n", _CLOSING, 1))
                request.transport.close()
            elif request.path == "/jwks":
                return web.json_response(key_set())
            elif request.path.endswith("/completions") and body.startswith(b'{"model"'):
                return await _complete(request, json.loads(body), pause)
            await asyncio.sleep(pause)
        return web.Response(body=LAST_WORDS)

    limits = dict.fromkeys(("max_line_size", "max_field_size", "max_headers"), _LONGEST_HEAD)
    # aiohttp answers some of the worst inputs with 400, and would print each of them.
    silent = logging.Logger(__name__, logging.CRITICAL)
    runner = web.ServerRunner(
        web.Server(handle, handler_cancellation=True, logger=silent, **limits)
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, port := free_port()).start()
        yield f"http://{LOOPBACK}:{port}"
    finally:
        await runner.cleanup()

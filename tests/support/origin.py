"""An origin that records what it gets, and answers with exactly the bytes a test chooses."""

import asyncio
import contextlib

from tests.support.wire import Wire

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def response_bytes(body=b"ok", status="200 OK", headers=()):
    pairs = headers.items() if isinstance(headers, dict) else headers
    lines = [f"HTTP/1.1 {status}", *(f"{name}: {value}" for name, value in pairs)]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode("latin-1") + body


def always(data):
    async def answer(request, wire):
        return data

    return answer


class Gate:
    """An answer that holds requests for /hold until it is opened, and notes who hangs up."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.held = self.most_held = self.hung_up = 0

    async def __call__(self, request, wire):
        if request.target.startswith("/hold"):
            self.held += 1
            self.most_held = max(self.most_held, self.held)
            while not self.opened.is_set() and not wire.ended:
                await asyncio.sleep(0.005)
            self.held -= 1
            self.hung_up += wire.ended
        return response_bytes()


class Origin:
    """`answer(request, wire)` is async. It returns the bytes to send, or writes to the wire itself.

    With `reads_body` off it is called once the head is in, and the body is left to it.
    """

    def __init__(self, answer=None, reads_body=True):
        self.answer = answer
        self.reads_body = reads_body
        self.requests = []
        self.connections = 0
        self._tasks = set()

    async def start(self, port=0, host="127.0.0.1", path=None, ssl=None):
        options = {"limit": 1 << 20, "ssl": ssl, "backlog": 1024}
        if path:
            self._server = await asyncio.start_unix_server(self._serve, path, **options)
            self.url = f"unix:{path}"
        else:
            self._server = await asyncio.start_server(self._serve, host, port, **options)
            self.port = self._server.sockets[0].getsockname()[1]
            self.url = f"{'https' if ssl else 'http'}://{host}:{self.port}"
        return self

    async def stop(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self.connections += 1
        self._tasks.add(asyncio.current_task())
        ended = (asyncio.IncompleteReadError, asyncio.CancelledError, OSError)
        with Wire(reader, writer) as wire, contextlib.suppress(*ended):
            while not writer.is_closing():
                request = await wire.head()
                if self.reads_body:
                    await wire.body(request)
                self.requests.append(request)
                if data := await self.answer(request, wire) if self.answer else response_bytes():
                    wire.send(data)
        self._tasks.discard(asyncio.current_task())

"""An origin that records what it gets, and answers with exactly the bytes a test chooses."""

import asyncio
import contextlib

from tests.support.wire import Wire


def response_bytes(body=b"ok", status="200 OK", headers=()):
    pairs = headers.items() if isinstance(headers, dict) else headers
    lines = [f"HTTP/1.1 {status}", *(f"{name}: {value}" for name, value in pairs)]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode("latin-1") + body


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

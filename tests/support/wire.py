"""An HTTP client that sends the bytes it is given and changes nothing of what comes back."""

import asyncio
import json
from dataclasses import dataclass

from multidict import CIMultiDict

from tests.support.waiting import PATIENCE


@dataclass
class Message:
    """A request or a response. Header text is Latin-1, so each character is one byte."""

    head: bytes
    body: bytes = b""

    def __post_init__(self):
        self.start, *lines = self.head.decode("latin-1").split("\r\n")[:-2]
        pairs = (line.split(":", 1) for line in lines)
        self.headers = CIMultiDict((name, value.strip(" \t")) for name, value in pairs)

    @property
    def status(self):
        return int(self.start.split()[1])

    @property
    def target(self):
        return self.start.split()[1]

    @property
    def json(self):
        return json.loads(self.body)


def request_bytes(target="/", method="GET", headers=(), body=b"", key=None, ip=None):
    """`headers` is a dict or a list of pairs. `key` and `ip` fill X-API-Key and X-Forwarded-For."""
    fields = CIMultiDict(headers)
    fields.setdefault("Host", "gateway.test")
    fields.extend({n: v for n, v in {"X-API-Key": key, "X-Forwarded-For": ip}.items() if v})
    if body and "Transfer-Encoding" not in fields:
        fields.setdefault("Content-Length", str(len(body)))
    lines = [f"{method} {target} HTTP/1.1", *(f"{n}: {v}" for n, v in fields.items()), "", ""]
    return "\r\n".join(lines).encode("latin-1") + body


class Wire:
    """Either end of a connection."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    @classmethod
    async def to(cls, port, host="127.0.0.1", **options):
        return cls(*await asyncio.open_connection(host, port, limit=1 << 20, **options))

    def send(self, data):
        self.writer.write(data)

    # Not wait_for: on Python 3.11 it loses a cancel that comes just as the read ends.
    async def read_until(self, marker):
        async with asyncio.timeout(PATIENCE):
            return await self.reader.readuntil(marker)

    async def read_exactly(self, size):
        async with asyncio.timeout(PATIENCE):
            return await self.reader.readexactly(size)

    async def read_to_end(self):
        async with asyncio.timeout(PATIENCE):
            return await self.reader.read()

    async def head(self):
        return Message(await self.read_until(b"\r\n\r\n"))

    async def chunk(self):
        size = int(await self.read_until(b"\r\n"), 16)
        return (await self.read_exactly(size + 2))[:-2]

    async def body(self, message):
        if "Transfer-Encoding" in message.headers:
            while chunk := await self.chunk():
                message.body += chunk
        elif "Content-Length" in message.headers:
            message.body = await self.read_exactly(int(message.headers["Content-Length"]))
        elif message.start.startswith("HTTP/"):
            message.body = await self.read_to_end()
        return message

    async def response(self, method="GET"):
        message = await self.head()
        bodiless = method == "HEAD" or message.status in (204, 304) or message.status < 200
        return message if bodiless else await self.body(message)

    async def request(self, target="/", method="GET", **options):
        self.send(request_bytes(target, method, **options))
        return await self.response(method)

    @property
    def ended(self):
        return self.reader.at_eof() or bool(self.reader.exception())

    async def closed(self):
        """Whether the other end closes, or resets, without sending more."""
        try:
            return await self.read_to_end() == b""
        except ConnectionError:
            return True

    def close(self):
        self.writer.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

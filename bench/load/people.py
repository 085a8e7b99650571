"""A small website, and browsers that each call from a loopback address of their own."""

import asyncio
import contextlib
import re
from typing import NamedTuple

from bench.load.traffic import BROWSER_HEADERS
from bench.rig import LOOPBACK

_HEADERS = "".join(f"{n}: {v}\r\n" for n, v in BROWSER_HEADERS.items() if n != "Cookie")
_WANTED_STATUS = re.compile(rb"\r\nX-Status: (\d+)")


class Site:
    """It has so many workers, and like most servers it works on for callers who have left."""

    def __init__(self, workers: int, seconds: float) -> None:
        self.capacity = workers / seconds  # pages a second
        self.served = 0
        self._workers, self._seconds = asyncio.Semaphore(workers), seconds

    async def listen(self, port: int) -> asyncio.Server:
        return await asyncio.start_server(self._serve, LOOPBACK, port, backlog=4096)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.suppress(*ended), contextlib.closing(writer):
            while True:
                wanted = _WANTED_STATUS.search(await reader.readuntil(b"\r\n\r\n"))
                async with self._workers:
                    await asyncio.sleep(self._seconds)
                self.served += 1
                if not writer.is_closing():
                    head = b"HTTP/1.1 %b Done\r\nX-Site: yes\r\nContent-Length: 0\r\n\r\n"
                    writer.write(head % (wanted[1] if wanted else b"200"))


class Answer(NamedTuple):
    from_site: bool
    refresh: int  # seconds, if it is the waiting page


class Browser:
    def __init__(self, port: int, address: str, cookie: str = "") -> None:
        self.cookie = cookie
        self.waits_with_cookie: list[float] = []  # for each page, from when it had one
        self._port, self._address = port, address

    async def ask(self, target: str = "/", method: str = "GET", status: int = 200) -> Answer:
        """`status` is the one with which the site will answer."""
        cookie = f"Cookie: {self.cookie}\r\n" if self.cookie else ""
        own = f"Host: bench\r\nConnection: close\r\nX-Status: {status}\r\n{cookie}"
        source = self._address, 0
        reader, writer = await asyncio.open_connection(LOOPBACK, self._port, local_addr=source)
        with contextlib.closing(writer):
            writer.write(f"{method} {target} HTTP/1.1\r\n{own}{_HEADERS}\r\n".encode())
            lines = (await reader.read()).partition(b"\r\n\r\n")[0].decode().split("\r\n")
        fields = dict(line.split(": ", 1) for line in lines[1:])
        self.cookie = fields.get("Set-Cookie", self.cookie).partition(";")[0]
        return Answer("X-Site" in fields, int(fields.get("Refresh", "0").partition(";")[0]))

    async def load(self, patience: float) -> bool:
        """Whether the page came in time, through any waiting pages."""
        clock, since, arrived = asyncio.get_running_loop().time, None, False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while True:
                    since = since or (clock() if self.cookie else None)
                    arrived, refresh = await self.ask()
                    if not refresh:
                        break
                    await asyncio.sleep(refresh)
        if since:
            self.waits_with_cookie.append(clock() - since)
        return arrived

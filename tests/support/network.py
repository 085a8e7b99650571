"""A TCP proxy that puts a server at a distance, and breaks the way to it on request."""

import asyncio
import contextlib
import threading
import time


class Network:
    """It runs in a thread, so that a test that blocks does not stop it."""

    def __init__(self, port, round_trip=0.0):
        self.round_trip = round_trip
        self.swallowed = None  # "requests" or "replies": these vanish, and nobody is told
        self.down = False  # new connections are closed at once
        self._port = port
        self._writers = set()
        self._ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        self._thread.start()
        self._ready.wait()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def drop(self):
        """Close every connection, with whatever is on its way."""
        self._loop.call_soon_threadsafe(lambda: [w.transport.abort() for w in self._writers])

    def restore(self):
        if self.swallowed:  # a stream with a hole in it cannot go on
            self.drop()
        self._loop.call_soon_threadsafe(vars(self).update, {"swallowed": None, "down": False})

    def stop(self):
        self.drop()
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        self._ready.set()
        await self._stopping.wait()
        server.close()

    async def _connect(self, near_reader, near):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(near):
            if self.down:
                return
            far_reader, far = await asyncio.open_connection("127.0.0.1", self._port)
            self._writers |= {near, far}
            await asyncio.gather(
                self._carry("requests", near_reader, far), self._carry("replies", far_reader, near)
            )
            self._writers -= {near, far}

    async def _carry(self, kind, reader, writer):
        under_way = asyncio.Queue()

        async def deliver():
            while True:
                due, data = await under_way.get()
                await asyncio.sleep(due - time.monotonic())
                if not data or writer.is_closing():
                    return writer.close()
                writer.write(data)

        delivering = asyncio.create_task(deliver())
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                if self.swallowed != kind:
                    under_way.put_nowait((time.monotonic() + self.round_trip / 2, data))
        under_way.put_nowait((0, b""))
        await delivering

"""For driving a connection's protocol with no socket."""

import asyncio


class MockTransport(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__()
        self.protocol = protocol
        self.written = b""
        self.reading = True
        self.ended = None  # "eof", "closed" or "aborted"
        protocol.connection_made(self)

    def write(self, data):
        assert not self.ended
        self.written += data

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def get_write_buffer_size(self):
        return 0

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.ended = "eof"

    def is_closing(self):
        return self.ended in ("closed", "aborted")

    def close(self, how="closed"):
        if not self.is_closing():
            self.ended = how
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    def abort(self):
        self.close("aborted")

    async def receive(self, *pieces):
        """Deliver each piece in a turn of the loop of its own."""
        for piece in pieces:
            if piece and not self.is_closing():
                self.protocol.data_received(piece)
            await asyncio.sleep(0)


class Recorder:
    """Notes what an upstream connection tells its handler."""

    def __init__(self):
        self.heads, self.body, self.done, self.error = [], b"", False, None

    def on_interim_response(self, head):
        self.heads.append(head)

    def on_response(self, head, body, done):
        self.heads.append(head)
        self.on_response_body(body, done)

    def on_response_body(self, body, done):
        assert not (self.done or self.error)
        self.body += body
        self.done = done

    def on_upstream_writable(self):
        pass

    def fail(self, error):
        assert not (self.done or self.error)
        self.error = error

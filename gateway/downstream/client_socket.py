"""How a client's socket ends: gently, after lingering, or at once. It knows no HTTP."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Final, cast

from gateway.net import kernel
from gateway.net.outbox import Writer
from gateway.net.watchdog import Watchdog

# Closing on unread data resets the connection, and the client may lose our answer. So we read
# on, until it falls silent or has had long enough.
_LINGER_SILENCE: Final = 2.0
_LINGER_TOTAL: Final = 30.0


class ClientSocket(Writer):
    def __init__(self, watchdog: Watchdog, descriptor: int, secure: bool, timeout: float) -> None:
        """From when it is accepted: a PROXY header and TLS may come before a transport."""
        super().__init__()
        self.secure = secure
        self.stop_opening: Callable[[], object] | None = None
        self.deadline = monotonic() + timeout
        self._watchdog = watchdog
        self._descriptor = descriptor
        self._linger_until = 0.0
        self._stall: asyncio.TimerHandle | None = None
        self._delivered = False
        watchdog.watched.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.stop_opening = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.watched.discard(self)
        self.transport = self.stop_opening = None
        if self._stall:
            self._stall.cancel()

    def expire(self) -> None:
        """The deadline has passed while it was opening or closing."""
        if not self.transport:
            self.evict()
            return
        # TLS would wait for the client's close_notify, which an idle one never sends. So it is
        # enough that nothing was left to deliver at two sweeps in a row.
        delivered, self._delivered = self._delivered, self._unsent() == (0, 0)
        if delivered and self._delivered:
            self.transport.abort()

    def _linger(self, transport: asyncio.Transport) -> None:
        self._linger_until = monotonic() + _LINGER_TOTAL
        self._linger_on()
        if transport.can_write_eof():
            transport.write_eof()

    def _linger_on(self) -> None:
        if self._linger_until:
            self.deadline = min(monotonic() + _LINGER_SILENCE, self._linger_until)

    def _close_gently(self, transport: asyncio.Transport, stall_timeout: float) -> None:
        """Deliver what was written first."""
        transport.close()
        self._linger_until = 0.0
        self.deadline = monotonic() if self.secure else inf
        self._watch_stall(stall_timeout)

    def _unsent(self) -> tuple[int, int | None]:
        """Bytes in our buffer and the kernel's. Ours alone hides a slow reader's progress."""
        assert self.transport
        return self.transport.get_write_buffer_size(), kernel.unacknowledged(self._descriptor)

    def _watch_stall(self, timeout: float, before: object = None) -> None:
        """Give up on a client that takes nothing of what we wrote for a whole `timeout`."""
        if self._stall:
            self._stall.cancel()
        if not self.transport or not (self.secure or self.transport.get_write_buffer_size()):
            return
        if (unsent := self._unsent()) == before:
            self.abort()
        else:
            loop = asyncio.get_running_loop()
            self._stall = loop.call_later(timeout, self._watch_stall, timeout, unsent)

    def abort(self) -> None:
        """Reset the connection: even a client that reads until the close sees the fault."""
        if self.transport:
            with contextlib.suppress(OSError, AttributeError):  # it is closed already
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
        self.evict()

    def evict(self) -> None:
        """Give up the descriptor now."""
        self._watchdog.watched.discard(self)
        if self.transport:
            self.flush()  # a whole response may be waiting for the turn's end
            self.transport.abort()
        elif self.stop_opening:
            self.stop_opening()

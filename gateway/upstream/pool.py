"""An upstream's servers, and the connections kept open to them."""

import asyncio
import ssl
from collections.abc import Callable
from hashlib import blake2b
from math import inf
from time import monotonic

from gateway.config.upstreams import Upstream
from gateway.http.errors import NO_DESCRIPTORS, HttpError, UpstreamError
from gateway.http.fields import encode
from gateway.net.watchdog import Watchdog
from gateway.upstream import backend as backends
from gateway.upstream.connection import UpstreamConnection
from gateway.upstream.response_head import ResponseHead
from gateway.upstream.retry_after import pause_length

Backend = backends.Backend[UpstreamConnection]

# Errors are quick, so a server that gives nothing else always has fewest open requests. After this
# many in a row, it is chosen only in its turn.
_MANY_ERRORS = 5


def _rank(backend: Backend, subject: str) -> bytes:
    """Rendezvous hashing: every gateway agrees, and a lost server moves only its own subjects."""
    place = backend.name.rpartition("://")[2]
    return blake2b(encode(f"{place} {subject}"), digest_size=8).digest()


def _unfitness(backend: Backend, avoid: list[Backend], now: float) -> tuple[bool, bool, bool, bool]:
    """Sorts the best first. An unfit server is still tried when there is no better."""
    return backend in avoid, not backend.responsive, backend.paused_until > now, backend.taken_out


class Pool:
    def __init__(
        self,
        name: str,
        settings: Upstream,
        watchdog: Watchdog,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        """`clock` times the servers' pauses, and how long they are taken out."""
        self.backends = [Backend(name, each, label) for label, each in settings.servers.items()]
        self.clock = clock
        self._only = self.backends[0] if len(self.backends) == 1 else None
        self._watchdog = watchdog
        self._turn = 0
        self._retired = False
        self.configure(settings, None, alone=True)

    def configure(self, settings: Upstream, tls: ssl.SSLContext | None, alone: bool) -> None:
        """`alone` says that there is no other upstream to leave descriptors for."""
        self.settings = settings
        self._idle_timeout = settings.idle_timeout
        self._tls = tls
        self._alone = alone

    @property
    def open(self) -> int:
        return sum(backend.open for backend in self.backends)

    def _choose(self, avoid: list[Backend], subject: str) -> Backend:
        """Of the fittest servers, the subject's own, or else the one with fewest open requests."""
        now = self.clock()
        if subject:
            return min(self.backends, key=lambda b: (_unfitness(b, avoid, now), _rank(b, subject)))
        first = self._turn % len(self.backends)
        in_turn = self.backends[first]
        return min(
            self.backends[first:] + self.backends[:first],
            key=lambda backend: (
                _unfitness(backend, avoid, now),
                backend.consecutive_errors >= _MANY_ERRORS and backend is not in_turn,
                backend.open,
            ),
        )

    def take_idle(self, subject: str = "") -> UpstreamConnection | None:
        """A kept connection to the server whose turn it is. A sticky pool is given a `subject`."""
        backend = self._only or self._choose([], subject)
        while backend.idle:
            connection = backend.idle.popitem()[0]
            if connection.deadline > monotonic():
                backend.open += 1
                self._turn += 1
                return connection
            connection.close()
        return None

    def take_pinned(
        self, connection: UpstreamConnection, subject: str = ""
    ) -> UpstreamConnection | None:
        """The client's own connection. If it has closed, another, where it signs in again."""
        if not connection.transport:
            return self.take_idle(subject)
        connection.backend.open += 1
        self._turn += 1
        return connection

    async def connect(self, avoid: Backend | None = None, subject: str = "") -> UpstreamConnection:
        """A new connection to the best server that takes one. Raises HttpError."""
        if subject:  # one closed connection is no reason to leave the subject's server
            avoid = None
        tried: list[Backend] = []
        while True:
            if not self._watchdog.has_room_for_upstream(0 if self._alone else self.open):
                raise HttpError(NO_DESCRIPTORS)
            backend = self._choose(tried or ([avoid] if avoid else []), subject)
            backend.open += 1
            self._turn += 1
            try:
                return await self.dial(backend)
            except BaseException as error:
                backend.open -= 1
                if not isinstance(error, OSError):
                    raise
                timed_out = isinstance(error, TimeoutError)
                cause = "connect_timeout passed" if timed_out else str(error)
                backend.mark(False, cause)
                tried.append(backend)
                if len(tried) == len(self.backends):
                    raise UpstreamError(cause, timed_out) from None

    async def dial(self, backend: Backend) -> UpstreamConnection:
        self._watchdog.dialling += 1
        try:
            async with asyncio.timeout(self.settings.connect_timeout):
                return await self._dial(backend)
        finally:
            self._watchdog.dialling -= 1

    async def _dial(self, backend: Backend) -> UpstreamConnection:
        loop, endpoint = asyncio.get_running_loop(), backend.endpoint
        connection = UpstreamConnection(backend, self._watchdog)
        if endpoint.path:
            await loop.create_unix_connection(lambda: connection, endpoint.path)
            return connection
        if not backend.addresses:
            await backend.resolve()
        tls, name = (self._tls, endpoint.host) if endpoint.tls else (None, None)
        addresses = backend.addresses
        for address in addresses:
            connection.address = address
            try:
                async with asyncio.timeout(self.settings.connect_timeout / len(addresses)):
                    await loop.create_connection(
                        lambda: connection, address, endpoint.port, ssl=tls, server_hostname=name
                    )
                break
            except OSError:
                if address == addresses[-1]:
                    raise
        if connection.address != addresses[0] and backend.addresses is addresses:
            backend.addresses = sorted(addresses, key=connection.address.__ne__)
        return connection

    def on_response(
        self, backend: Backend, head: ResponseHead, pauses: bool, subject: str = ""
    ) -> float:
        """Takes note of a final response. Returns the seconds for which the queue must pause.

        `pauses` says that its status is in `pause_on`, and that its subject may cause a pause.
        `subject` is the caller's client or address, so that one caller cannot take a server out.
        """
        backend.consecutive_failures = 0
        if self._only:
            return pause_length(head) if pauses else 0.0
        now = self.clock()
        backend.consecutive_errors = backend.consecutive_errors + 1 if head.status >= 400 else 0
        if backend.statuses.add(head.status, subject, now) and self._can_spare(backend):
            backend.take_out(head.status, now)
        if not (pauses and (seconds := pause_length(head))):
            return 0.0
        backend.paused_until = max(backend.paused_until, now + seconds)
        # A server that is down or taken out cannot take the requests of those that are paused.
        ends = [
            max(each.paused_until, each.statuses.out_until)
            for each in self.backends
            if each.responsive and each is not backend
        ]
        return max(min([backend.paused_until, *ends]) - now, 0.0)

    def _can_spare(self, backend: Backend) -> bool:
        """Half of the pool stays, so that errors from overload do not bring more of it."""
        left = sum(each.healthy for each in self.backends if each is not backend)
        return 2 * left >= len(self.backends)

    def release(self, connection: UpstreamConnection) -> bool:
        """Returns whether it stays open. A pinned one is then its client's to keep."""
        backend, keep_alive = connection.backend, connection.keep_alive
        backend.open -= 1
        current = connection.address in backend.addresses or not connection.address
        if not (keep_alive and current) or self._retired:
            connection.close()
            return False
        connection.reused, connection.keep_alive = True, 0.0
        if connection.pinned:
            connection.deadline = inf
        else:
            # Short of the upstream's own timeout: a POST that meets a closing connection fails.
            safe = keep_alive - 1 if keep_alive > 2 else keep_alive / 2
            idle = safe if safe < self._idle_timeout else self._idle_timeout
            connection.deadline = monotonic() + idle
            backend.idle[connection] = None
        return True

    def retire(self) -> None:
        """Requests in progress finish, and their connections close."""
        self._retired = True
        for backend in self.backends:
            backend.close_idle()

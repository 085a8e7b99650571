"""Carries operations to Redis in order, many to a script call and several calls at a time.

A lone operation leaves at once. Under load, those that arrive close together share a call.

Each call has an id, under which Redis keeps its reply. A call that is sent again gets that reply,
and does not run again. So a lost connection costs nothing, and after an outage Redis can say which
of the unanswered calls it ran.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from math import inf
from struct import Struct
from time import monotonic
from typing import Any, Final, NamedTuple, Protocol

import structlog
from redis.exceptions import RedisError

from policies.batching import is_busy, soon
from policies.cache import BoundedCache
from policies.clock import Clock
from policies.model import SECOND, StoreUnavailable
from policies.stores.redis.client import RedisClient
from policies.stores.redis.connection import Connection, Refused
from policies.stores.redis.link import Link
from policies.stores.redis.script import RESUME, SCRIPT, SHA
from policies.tickets import new_ticket

# A full call holds Redis for a few milliseconds. One byte numbers its operations.
MAX_BATCH: Final = 256
# In every key but the billing record's, which is under v2: older gateways cannot read it.
FORMAT_VERSION: Final = 1

# A call by itself costs each side as much as several operations in it. Past this many questions
# there is little more to save, and the loop would be left with nothing to do while Redis works.
_FLUSH_SIZE: Final = 22
# How long a call may gather while the loop has other work, and while Redis has an earlier call.
_LONGEST_GATHERING: Final = 0.003
_LONGEST_IDLE_WAIT: Final = 0.001

# The timeout is counted in ticks, each a turn of our own loop. A loop that stalls delays its
# ticks with it, so a busy gateway never takes its own lateness for Redis's.
_TICKS: Final = 10
# In an outage no request waits for Redis, so a slow one can still receive pending adjustments.
_OUTAGE_TIMEOUT: Final = 1.5
_MIGRATION_PAUSE: Final = 0.005
# A call that is sent again gets a new timeout, and a handshake gets two; but this many at most.
_MOST_TIMEOUTS: Final = 4

# Redis keeps replies for well over a billing month, since a gateway that stopped in an outage asks
# about its calls only when it starts again. After a clean stop nobody will ask.
_KEPT_MS: Final = 50 * 24 * 3600 * 1000
_KEPT_AFTER_STOP_MS: Final = 3600 * 1000

log = structlog.get_logger()


class Operation(NamedTuple):
    text: bytes  # JSON, for the script
    width: int  # of its reply, whose last number is the time at which it ran


class CallId(NamedTuple):
    sender: str
    field: int  # of the sender's hash of replies; no two unanswered calls share one
    number: int


class NoReply(StoreUnavailable):
    """If `call` is set, the operation may have run, and its numbers would begin at `offset`."""

    def __init__(self, cause: str, call: CallId | None = None, offset: int = 0) -> None:
        super().__init__(cause)
        self.call = call
        self.offset = offset

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StoreUnavailable, (str(self),)


class OperationFailed(NoReply):
    """The script raised an error in this operation. Redis itself is well."""


Numbers = tuple[int, ...]
Reply = bytes | NoReply  # its numbers, packed
OnReply = Callable[[Reply, Any], None]
Request = tuple[Operation, Iterable[str], str]  # with its keys and its ticket

# By a reply's length.
UNPACK: Final = BoundedCache[int, Callable[[bytes], Numbers]](
    512, lambda size: Struct(f"<{size // 8}q").unpack
)


class _Call:
    id: CallId
    first_sent_at: float
    due: tuple[int, int]  # the tick at which it times out, and the latest that this can become
    sent: tuple[int, float]  # the tick and the time

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.kinds: dict[bytes, int] = {}  # each operation's text goes once, however often it runs
        self.order = bytearray()
        self.tickets: list[str] = []
        self.handlers: list[tuple[OnReply, Any, int]] = []
        self.questions = 0  # operations that answer with more than the time, as admissions do
        self.raw_reply: asyncio.Future[Numbers] | None = None  # instead of handlers


def _resolve(reply: Reply, future: asyncio.Future[Numbers]) -> None:
    if future.cancelled():
        return
    if isinstance(reply, NoReply):
        future.set_exception(reply)
        future.exception()  # mark it retrieved, or asyncio logs those that nobody awaits
    else:
        future.set_result(UNPACK[len(reply)](reply))


class Observer(Protocol):
    """Is told how Redis is doing."""

    def on_outage(self, cause: str, answered: bool) -> None:
        """`answered` means that the cause is Redis's own error reply."""

    def on_script_error(self, cause: str) -> None: ...

    def on_rollback(self, seconds: float) -> None:
        """Redis no longer has the calls that it answered in this long before we lost it."""


class Channel:
    def __init__(
        self,
        client: RedisClient,
        observer: Observer,
        on_latency: Callable[[float], None] | None = None,
        clock: Clock | None = None,
    ) -> None:
        """It makes its own connection to the client's Redis. In tests, `clock` is Redis's."""
        self.prefix = f"{client.namespace}v{FORMAT_VERSION}:"
        self.timeout = client.timeout
        self.responsive = False  # whether a call has been answered in time since the last failure
        self.last_sent_at = 0.0  # of the call whose replies are being handed out
        self._observer = observer
        self._on_latency = on_latency
        self._link = Link(client.location)
        self._closed = False
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._gathering: _Call | None = None
        self._gathered_since = 0.0
        self._flush_timer: asyncio.TimerHandle | None = None
        self._unanswered: dict[_Call, None] = {}  # oldest first
        self._sender = new_ticket()
        self._calls_made = 0
        self._free_fields: list[int] = []
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._has_answered = False  # on this connection
        self._last_numbers = b""  # of the latest reply
        self._tick = 0
        self._ticker: asyncio.TimerHandle | None = None

    @property
    def connection(self) -> Connection | None:
        """Once Redis has answered on it."""
        return self._connection if self._has_answered else None

    def submit(
        self,
        operation: Operation,
        keys: Iterable[str],
        ticket: str,
        on_reply: OnReply,
        context: object,
    ) -> None:
        """Later calls `on_reply(reply, context)`, exactly once."""
        call = self._gathering
        if call is None:
            call = self._gathering = _Call()
            self._gathered_since = monotonic()
            soon(self._consider, call)
        call.keys += keys
        call.order.append(call.kinds.setdefault(operation.text, len(call.kinds)))
        if ticket:
            call.tickets.append(ticket)
        call.handlers.append((on_reply, context, operation.width))
        call.questions += operation.width > 1
        # While Redis has calls waiting, a larger one keeps nobody idle.
        is_enough = call.questions >= _FLUSH_SIZE and len(self._unanswered) <= 1
        if is_enough or len(call.handlers) == MAX_BATCH:
            self._flush()

    def ask(
        self, operation: Operation, keys: Iterable[str], ticket: str
    ) -> asyncio.Future[Numbers]:
        """As `submit`, for a coroutine. The future raises NoReply."""
        future: asyncio.Future[Numbers] = self._loop.create_future()
        self.submit(operation, keys, ticket, _resolve, future)
        return future

    def call_once(self, id: CallId, requests: Iterable[Request] = ()) -> asyncio.Future[Numbers]:
        """The numbers of the call with this id. If Redis has run none, it runs these as that call.

        So with no requests, this asks whether a call ran, and makes sure that it never will.
        """
        self._flush()
        call = _Call()
        call.raw_reply = self._loop.create_future()
        for operation, keys, ticket in requests:
            call.keys += keys
            call.order.append(call.kinds.setdefault(operation.text, len(call.kinds)))
            call.tickets.append(ticket)
        self._begin(call, id)
        return call.raw_reply

    async def follow_primary(self) -> None:
        with contextlib.suppress(RedisError, OSError):  # Redis itself may be well
            if self._connection and await self._link.superseded():
                self._reconnect()

    async def close(self) -> None:
        self._closed = True
        if self._connection and not (self._unanswered or self._gathering):
            expire = "PEXPIRE", f"{self.prefix}replies:{self._sender}", _KEPT_AFTER_STOP_MS
            await asyncio.wait([self._connection.ask(expire)], timeout=self.timeout)
        self._fail("the gateway is stopping")
        await self._link.close()

    # Sending

    def _consider(self, call: _Call) -> None:
        """Send the call, unless more operations are likely to join it soon."""
        if call is not self._gathering:
            return
        gathered_for = monotonic() - self._gathered_since
        busy = len(call.handlers) > 1 and is_busy()
        due = call.questions >= _FLUSH_SIZE or gathered_for >= _LONGEST_GATHERING
        if due or not (busy or self._unanswered):
            self._flush()
        elif busy:
            self._loop.call_soon(self._consider, call)
        elif not self._flush_timer:  # a near Redis answers first, and its reply ends this wait
            self._flush_timer = self._loop.call_later(_LONGEST_IDLE_WAIT, self._flush)

    def _flush(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
        call, self._gathering, self._flush_timer = self._gathering, None, None
        if call:
            self._calls_made = number = self._calls_made + 1
            field = self._free_fields.pop() if self._free_fields else number
            self._begin(call, CallId(self._sender, field, number))

    def _begin(self, call: _Call, id: CallId) -> None:
        timeout = self.timeout if self.responsive else max(self.timeout, _OUTAGE_TIMEOUT)
        ticks = round(_TICKS * timeout / self.timeout)
        call.id, call.due = id, (self._tick + ticks, self._tick + _MOST_TIMEOUTS * ticks)
        call.first_sent_at = monotonic()
        self._unanswered[call] = None
        if not self._ticker:
            self._ticker = self._loop.call_later(self.timeout / _TICKS, self._count_tick)
        if self._connection:
            self._send(call, self._connection)
        elif self._connecting:
            self._extend(call, 2)
        else:
            self._reconnect()

    def _extend(self, call: _Call, timeouts: int) -> None:
        due, latest = call.due
        call.due = max(due, min(self._tick + timeouts * _TICKS, latest)), latest

    def _send(self, call: _Call, connection: Connection, with_script: bool = False) -> None:
        sender, field, number = call.id
        command = (
            *(("EVAL", SCRIPT) if with_script else ("EVALSHA", SHA)),
            *(len(call.keys) + 2, f"{self.prefix}fleet:clock", f"{self.prefix}replies:{sender}"),
            *call.keys,
            *(field, number, _KEPT_MS),
            *(self._clock() if self._clock else "", bytes(call.order)),
            *call.kinds,
            "\n".join(call.tickets),
        )
        call.sent = self._tick, monotonic()
        connection.send(command, partial(self._answered, call, connection))

    def _resend(self, call: _Call, connection: Connection, with_script: bool = False) -> None:
        if connection is self._connection:
            self._extend(call, 1)
            self._send(call, connection, with_script)

    # Receiving

    def _answered(self, call: _Call, connection: Connection, reply: object) -> None:
        if not isinstance(reply, bytes):
            self._refused(call, connection, str(reply))
            return
        del self._unanswered[call]
        self._has_answered = True
        self.responsive = self.responsive or self._tick - call.sent[0] <= _TICKS
        self.last_sent_at = call.first_sent_at
        if self._on_latency:
            self._on_latency(monotonic() - call.sent[1])
        error, _, packed = reply[8:].partition(b"\n")
        if error:
            self._observer.on_script_error(error.decode(errors="replace"))
        if call.raw_reply:
            _resolve(packed, call.raw_reply)
            return
        self._free_fields.append(call.id.field)
        self._last_numbers = packed
        if self._flush_timer:
            self._flush()
        end = 0
        for on_reply, context, width in call.handlers:
            start, end = end, end + 8 * width
            try:
                if not error or any(packed[end - 8 : end]):
                    on_reply(packed[start:end], context)
                else:
                    on_reply(OperationFailed(error.decode(errors="replace")), context)
            except Exception:  # the other operations' callers are waiting too
                log.exception("request_failed")

    def _refused(self, call: _Call, connection: Connection, error: str) -> None:
        code, _, details = error.partition(" ")
        if code == "NOSCRIPT":
            self._resend(call, connection, with_script=True)
        elif code == "MOVED":
            self._link.redirect(details.rpartition(" ")[2])
            self._reconnect()
        elif code in ("ASK", "TRYAGAIN"):  # our keys are split between two nodes for now
            self._loop.call_later(_MIGRATION_PAUSE, self._resend, call, connection)
        else:
            self._fail(error, answered=True)

    # Losing the connection

    def _reconnect(self) -> None:
        self._disconnect()
        self._connecting = self._loop.create_task(self._connect())
        for call in self._unanswered:
            self._extend(call, 2)

    def _disconnect(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self._connection:
            self._connection.close()
        self._connection = self._connecting = None

    async def _connect(self) -> None:
        try:
            connection = await self._link.connect(self._connection_lost)
        except Exception as error:  # whatever it was, nobody may be left waiting
            self._connecting = None
            answered = isinstance(error, Refused)
            self._fail(str(error) if answered else f"{type(error).__name__}: {error}", answered)
            return
        self._connection, self._connecting, self._has_answered = connection, None, False
        answered_at = abs(int.from_bytes(self._last_numbers[-8:], "little", signed=True))
        keys = f"{self.prefix}fleet:clock", f"{self.prefix}fleet:gaps"
        now = self._clock() if self._clock else ""
        connection.send(("EVAL", RESUME, len(keys), *keys, answered_at, now), self._resumed)
        for call in self._unanswered:
            self._resend(call, connection)

    def _resumed(self, lost: object) -> None:
        """If Redis refuses that script, it refuses the calls too, and they deal with it."""
        if isinstance(lost, int) and lost:
            self._last_numbers = b""
            self._observer.on_rollback(lost / SECOND)

    def _connection_lost(self, cause: str) -> None:
        """Redis and its proxies close connections for many harmless reasons."""
        if self._has_answered or not self._unanswered:
            self._disconnect()
            if self._has_answered:
                self._reconnect()
        else:
            self._fail(cause)

    def _count_tick(self) -> None:
        self._tick += 1
        self._ticker = None
        if min((call.due[0] for call in self._unanswered), default=inf) < self._tick:
            timeout = self.timeout if self.responsive else max(self.timeout, _OUTAGE_TIMEOUT)
            self._fail(f"no answer within {timeout:g}s")
        elif self._unanswered:
            self._ticker = self._loop.call_later(self.timeout / _TICKS, self._count_tick)

    def _fail(self, cause: str, answered: bool = False) -> None:
        """Fail every operation that waits, so that only the first waits out a timeout."""
        self._disconnect()
        self._link.try_next()
        self.responsive = False
        failed: list[tuple[_Call, CallId | None]] = [(call, call.id) for call in self._unanswered]
        failed += [(self._gathering, None)] if self._gathering else []
        self._unanswered, self._gathering = {}, None
        # A new sender name starts a new hash, so the failed calls' replies are not overwritten.
        self._sender, self._free_fields = new_ticket(), []
        if not self._closed:
            self._observer.on_outage(cause, answered)
        for call, id in failed:
            if call.raw_reply:
                _resolve(NoReply(cause), call.raw_reply)
            offset = 0
            for on_reply, context, width in call.handlers:
                try:
                    on_reply(NoReply(cause, id, offset), context)
                except Exception:
                    log.exception("request_failed")
                offset += width

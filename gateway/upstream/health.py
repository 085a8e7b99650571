"""Keeps a pool's view of its servers true, off the request path."""

import asyncio
import contextlib
from time import monotonic

from gateway.http.errors import HttpError, UpstreamError
from gateway.upstream.backend import Backend
from gateway.upstream.connection import UpstreamConnection
from gateway.upstream.pool import Pool
from gateway.upstream.request_head import probe_head
from gateway.upstream.response_head import ResponseHead

_CHECK_EVERY = 1.0
_RESOLVE_EVERY = 5.0
# One bad answer may be chance; two take a server out. One good one brings it back.
_FAILED_CHECKS = 2


async def watch(pool: Pool, backend: Backend[UpstreamConnection]) -> None:
    resolved_at, failures = monotonic(), 0
    while True:
        backend.return_if_due(pool.clock())
        stale = not backend.responsive or monotonic() - resolved_at > _RESOLVE_EVERY
        if backend.addresses and stale:
            resolved_at = monotonic()
            with contextlib.suppress(OSError):  # the last known addresses are better than none
                await backend.resolve()
        if pool.settings.health_path or not backend.responsive:
            cause = await _check(pool, backend)
            failures = failures + 1 if cause else 0
            if failures >= _FAILED_CHECKS or not (cause or backend.responsive):
                backend.mark(not cause, cause)
        await asyncio.sleep(_CHECK_EVERY)


async def _check(pool: Pool, backend: Backend[UpstreamConnection]) -> str:
    """What is wrong, if anything. Without a health_path, taking a connection is enough."""
    settings = pool.settings
    try:
        with contextlib.closing(await pool.dial(backend)) as connection:
            if not settings.health_path:
                return ""
            probe, timeout = _Probe(), settings.connect_timeout
            connection.send(probe_head(settings, backend.endpoint), probe, timeout, False)
            with contextlib.suppress(TimeoutError):  # the body is read to spare it a broken pipe
                await asyncio.wait_for(probe.ended.wait(), timeout + _CHECK_EVERY)
            return probe.problem
    except OSError as error:
        return str(error) or "connect_timeout passed"


class _Probe:
    """Receives the response to a check."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.problem = "health_path did not answer"
        self._answered = False

    def on_response(self, head: ResponseHead, body: bytes, done: bool) -> None:
        self._answered = True
        self.problem = "" if head.status < 400 else f"health_path answered {head.status}"
        self.on_response_body(body, done)

    def on_response_body(self, body: bytes, done: bool) -> None:
        if done:
            self.ended.set()

    def fail(self, error: HttpError) -> None:
        if isinstance(error, UpstreamError) and not self._answered:
            self.problem = f"health_path failed: {error.cause}"
        self.ended.set()

    def on_interim_response(self, head: ResponseHead) -> None:
        pass

    def on_upstream_writable(self) -> None:
        pass

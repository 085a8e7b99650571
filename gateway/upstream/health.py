"""Keeps a pool's view of its servers true, off the request path."""

import asyncio
import contextlib
from time import monotonic

from gateway.server.request import Failure
from gateway.upstream.heads.request import probe_head
from gateway.upstream.pool import Member, Pool

_CHECK_EVERY = 1.0
_RESOLVE_EVERY = 5.0
# One bad answer may be chance; two take a server out. One good one brings it back.
_FAILED_CHECKS = 2


async def watch(pool: Pool, member: Member) -> None:
    resolved_at, failures = monotonic(), 0
    while True:
        if member.addresses and (not member.healthy or monotonic() - resolved_at > _RESOLVE_EVERY):
            resolved_at = monotonic()
            with contextlib.suppress(OSError):  # the last known addresses are better than none
                await member.resolve()
        if pool.settings.health_path or not member.healthy:
            cause = await _check(pool, member)
            failures = failures + 1 if cause else 0
            if failures >= _FAILED_CHECKS or not (cause or member.healthy):
                member.mark(not cause, cause)
        await asyncio.sleep(_CHECK_EVERY)


async def _check(pool: Pool, member: Member) -> str:
    """What is wrong, if anything. Without a health_path, taking a connection is enough."""
    settings = pool.settings
    try:
        with contextlib.closing(await pool.dial(member)) as connection:
            if not settings.health_path:
                return ""
            head = probe_head(settings, member.endpoint)
            message, body = await connection.send(head, settings.connect_timeout)
            if not isinstance(body, bytes):  # spare the server a broken pipe
                with contextlib.suppress(Failure, TimeoutError):
                    await asyncio.wait_for(body.wait_eof(), _CHECK_EVERY)
            return "" if message.code < 400 else f"health_path answered {message.code}"
    except OSError as error:
        return str(error) or "connect_timeout passed"
    except Failure as failure:
        return failure.objection.message

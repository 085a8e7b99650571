"""Answers that are too long to hold, made of pages that a worker reads from the store."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import structlog
from aiohttp import web

from gateway.admin.common import AdminError, in_worker
from policies.model import StoreUnavailable
from policies.stores.ledger import Cursor

Page = TypeVar("Page")

log = structlog.get_logger()


async def pages(
    request: web.Request, read: Callable[..., Awaitable[tuple[Page, Cursor]]], *arguments: Any
) -> AsyncIterator[Page]:
    """Runs `read(limiter, *arguments, cursor)` in a worker until it gives no cursor."""
    cursor = None
    while True:
        page, cursor = await in_worker(request, read, *arguments, cursor)
        yield page
        if cursor is None:
            return


async def stream(
    request: web.Request, chunks: AsyncIterator[bytes], headers: dict[str, str]
) -> web.StreamResponse:
    """A failure before the first chunk is raised. A later one cuts the connection, so that
    nobody takes a part for the whole."""
    first = await anext(chunks)
    response = web.StreamResponse(headers=headers)
    try:
        await response.prepare(request)
        await response.write(first)
        async for chunk in chunks:
            if chunk:
                await response.write(chunk)
    except ConnectionError:
        pass  # the caller has left
    except (StoreUnavailable, AdminError) as cause:
        log.warning("admin_answer_cut_short", path=request.path, cause=str(cause))
        if request.transport:
            request.transport.abort()
    return response

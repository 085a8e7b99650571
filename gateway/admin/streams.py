"""Streams answers that are too long for memory, from pages that a worker reads from the store."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import structlog
from aiohttp import web

from gateway.admin.common import AdminError, in_worker
from policies.model import StoreUnavailable
from policies.stores.ledger import Cursor

Item = TypeVar("Item")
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


async def json_list(
    name: str, source: AsyncIterator[list[Item]], show: Callable[[Item], object]
) -> AsyncIterator[bytes]:
    """An object with one list, with an item to a line. Nothing is sent before the first page."""
    start, separator = f'{{"{name}": [', "\n"
    async for items in source:
        text = ",\n".join(json.dumps(show(item)) for item in items)
        yield (start + (text and separator + text)).encode()
        start, separator = "", ",\n" if text else separator
    yield b"\n]}\n"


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

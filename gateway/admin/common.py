"""What the modules of admin routes share."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from aiohttp import web

from gateway.runtime.supervisor import Supervisor

Result = TypeVar("Result")

SUPERVISOR = web.AppKey("supervisor", Supervisor)


class AdminError(Exception):
    """Raised by a route, and answered as {"error", "message"}."""

    def __init__(self, status: int, error: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.error = error


async def in_worker(
    request: web.Request, function: Callable[..., Awaitable[Result]], *arguments: Any
) -> Result:
    """Run `function(limiter, *arguments)` in one worker.

    It is pickled by name, so it must be a top-level function. After 10 s the answer is 503.
    """
    return cast(Result, await ask_one(request, "run", function, *arguments))


async def ask_one(request: web.Request, method: str, *arguments: Any) -> Any:
    try:
        return await request.app[SUPERVISOR].workers.ask_one(method, *arguments)
    except ConnectionError:
        raise AdminError(503, "overloaded", "no worker answered; try again") from None

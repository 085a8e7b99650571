"""What the modules of admin routes share."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from aiohttp import web

from gateway.config.values import suggest
from gateway.runtime.supervisor import Supervisor

Result = TypeVar("Result")
Route = TypeVar("Route", bound=Callable[..., Any])

SUPERVISOR = web.AppKey("supervisor", Supervisor)

_NO_BODY = (b"", b"{}", b"null")


class AdminError(Exception):
    """Raised by a route, and answered as {"error", "message"}."""

    def __init__(self, status: int, error: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.error = error


def takes(*parameters: str) -> Callable[[Route], Route]:
    """Names the query parameters of a route under /api/. Any other gets 400."""

    def mark(route: Route) -> Route:
        vars(route)["parameters"] = parameters
        return route

    return mark


async def refuse_unread_input(request: web.Request) -> None:
    """An option that was ignored would widen a reset or an export to everything."""
    known: tuple[str, ...] = getattr(request.match_info.handler, "parameters", ())
    for name in request.query:
        if name not in known:
            choices = f"this route takes {', '.join(known) or 'none'}"
            problem = f'unknown parameter "{name[:40]}"; {suggest(name[:40], known)}{choices}'
            raise AdminError(400, "bad_request", problem)
        if len(request.query.getall(name)) > 1:
            raise AdminError(400, "bad_request", f"give {name} only once")
    if request.method in ("GET", "DELETE") and (await request.read()).strip() not in _NO_BODY:
        problem = f"a {request.method} takes no body; put its parameters in the query"
        raise AdminError(400, "bad_request", problem)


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

"""What the modules of admin routes share. Each route is declared with `needs` or `changes`."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeVar, cast

from aiohttp import web

from gateway.config.admin import Role
from gateway.config.values import suggest
from gateway.runtime.supervisor import Supervisor
from policies.model import SECOND
from policies.rates import parse_duration

Result = TypeVar("Result")
Route = TypeVar("Route", bound=Callable[..., Any])
Needed = Role | Literal["anyone"]
Receive = Callable[[web.Request], Awaitable[bytes]]

SUPERVISOR = web.AppKey("supervisor", Supervisor)

_NO_BODY = (b"", b"{}", b"null")


class AdminError(Exception):
    """Raised by a route, and answered as {"error", "message"}."""

    def __init__(self, status: int, error: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.error = error


def error_response(status: int, error: str, message: str, **more: object) -> web.Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    body = {"error": error, "message": message, **more}
    return web.json_response(body, status=status, headers=challenge)


class Action(NamedTuple):
    name: str
    repeatable: bool
    needs_store: bool
    receive: Receive


def _mark(**marks: object) -> Callable[[Route], Route]:
    def mark(route: Route) -> Route:
        vars(route).update(marks)
        return route

    return mark


def needs(role: Needed) -> Callable[[Route], Route]:
    """Declares a route that only reads, with the least role that may use it."""
    return _mark(role=role)


def changes(
    name: str,
    role: Role,
    *,
    repeatable: bool = False,
    needs_store: bool = True,
    receive: Receive = web.Request.read,
) -> Callable[[Route], Route]:
    """Declares a route that changes something. It is audited, and takes an Idempotency-Key.

    The entry has this `name`, and the request's `who` or `client`, `reason` and other members.
    If the route answers with a 4xx, it must have changed nothing.

    repeatable: running it twice with one `actor.call` is the same as once, so a retry may run it
        when it is unknown whether the first try took effect. Otherwise that retry gets 409.
    needs_store: if False, it runs even while its entry cannot be stored.
    receive: reads the body, which the route then finds in `call_of(request).body`.
    """
    return _mark(role=role, action=Action(name, repeatable, needs_store, receive))


def takes(*parameters: str) -> Callable[[Route], Route]:
    """Names the query parameters of a route under /api/. Any other gets 400."""
    return _mark(parameters=parameters)


def declaration(route: web.AbstractRoute) -> tuple[Needed, Action | None]:
    """Raises TypeError if it has none, or may change something without being audited."""
    role, action = getattr(route.handler, "role", None), getattr(route.handler, "action", None)
    if not role or not (action or route.method in ("GET", "HEAD")):
        raise TypeError(f"declare {route} with @needs(ROLE), or with @changes if it is no GET")
    return role, action


async def refuse_unread_input(request: web.Request) -> None:
    """An unknown parameter is an error: ignored, a misspelt filter would reset everything."""
    known: tuple[str, ...] = getattr(request.match_info.handler, "parameters", ())
    known += ("reason",) if request.method == "DELETE" else ()  # for the audit trail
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


def time_parameter(request: web.Request, name: str, default: float) -> float:
    """In seconds since 1970, from a date, a time, or a length of time before now."""
    if (text := request.query.get(name)) is None:
        return default
    with contextlib.suppress(ValueError, OverflowError):
        given = datetime.fromisoformat(text.strip())
        return given.replace(tzinfo=given.tzinfo or UTC).timestamp()
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(text) / SECOND
    problem = (
        f'{name} is a length of time such as "3d", or a date or time such as 2027-03-01T22:00Z'
    )
    raise AdminError(400, "bad_request", problem)


async def in_worker(
    request: web.Request, function: Callable[..., Awaitable[Result]], *arguments: Any
) -> Result:
    """Run `function(limiter, *arguments)` in one worker.

    It is pickled by name, so it must be a top-level function. Pass and return plain values: most
    compiled classes cannot be unpickled. After 10 s the answer is 503.
    """
    return cast(Result, await ask_one(request, "run", function, *arguments))


async def ask_one(request: web.Request, method: str, *arguments: Any) -> Any:
    try:
        return await request.app[SUPERVISOR].workers.ask_one(method, *arguments)
    except ConnectionError:
        raise AdminError(503, "overloaded", "no worker answered; try again") from None

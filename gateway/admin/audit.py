"""The route that reads the audit trail."""

import contextlib
from datetime import UTC, datetime

from aiohttp import web

from gateway.admin.common import AdminError, needs, takes
from gateway.admin.streams import json_list, stream
from gateway.admin.trail import TRAIL
from gateway.control import audit
from policies.model import SECOND
from policies.rates import parse_duration
from policies.stores import wall_clock

routes = web.RouteTableDef()


def _since(text: str | None) -> int:
    if text is None:
        return 0
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(text.strip())
        return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp()) * SECOND
    try:
        return wall_clock() - parse_duration(text)
    except ValueError:
        problem = 'since is a length of time such as "7d", or a date such as 2027-03-01'
        raise AdminError(400, "bad_request", problem) from None


@routes.get("/api/audit", allow_head=False)
@needs("admin")
@takes("since")
async def _audit(request: web.Request) -> web.StreamResponse:
    since = _since(request.query.get("since"))
    chunks = json_list("audit", request.app[TRAIL].pages(since), lambda entry: audit.show(*entry))
    return await stream(request, chunks, {"Content-Type": "application/json"})

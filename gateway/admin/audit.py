"""The route that reads the audit trail."""

from aiohttp import web

from gateway.admin.common import needs, takes, time_parameter
from gateway.admin.streams import json_list, stream
from gateway.admin.trail import TRAIL
from gateway.control import audit
from policies.model import SECOND

routes = web.RouteTableDef()


@routes.get("/api/audit", allow_head=False)
@needs("admin")
@takes("since")
async def _audit(request: web.Request) -> web.StreamResponse:
    since = round(time_parameter(request, "since", 0) * SECOND)
    chunks = json_list("audit", request.app[TRAIL].pages(since), lambda entry: audit.show(*entry))
    return await stream(request, chunks, {"Content-Type": "application/json"})
